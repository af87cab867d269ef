"""The scripts stand alone, and their repeated sections stay the same."""

import ast
import re
import sys
import tomllib
from pathlib import Path

import sync_scripts
from helpers import ROOT, SCRIPTS, failure, finish, launch, tiny_flags, train


def test_repeated_sections_are_identical():
    copies = {}
    for path in SCRIPTS:
        for title, section in sync_scripts.repeated(path).items():
            copies.setdefault(title, []).append(section)
        below = path.read_text().split("# ==== The fold ====")[1]
        assert all(title.endswith("(repeated) ----") for title in re.findall("(?m)^# ---- .*", below))
    assert min(map(len, copies.values())) == 3
    assert [title for title, sections in copies.items() if len(set(sections)) > 1] == []


def test_one_command_copies_an_edit_of_the_repeated_part_and_nothing_else():
    edit = lambda text: text.replace("FORMAT_VERSION = 2", "FORMAT_VERSION = 7")
    Path("source.py").write_text(edit(SCRIPTS[0].read_text()).replace("    seed: ", "    seed:  "))
    Path("target.py").write_text(SCRIPTS[3].read_text())
    sync_scripts.main(["source.py", "target.py"])
    assert Path("target.py").read_text() == edit(SCRIPTS[3].read_text()) != SCRIPTS[3].read_text()


def test_a_script_trains_without_the_optional_packages_and_says_what_it_misses(one_script, monkeypatch, capsys):
    monkeypatch.setattr(one_script, "find_spec", lambda name: None)
    assert train(one_script, "run")["updates"] == 4
    assert "package fused_step" in failure(one_script, capsys, tiny_flags(one_script, "--fused-step on"), 2)
    assert "package extra_envs" in failure(one_script, capsys, ["--env-id", "LunarLander-v3"], 2)


def test_each_script_lists_the_projects_dependencies_and_imports_none_of_its_files():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    own = {path.stem for path in [*ROOT.iterdir(), *ROOT.glob("benchmark/*.py")]} - sys.stdlib_module_names
    for path in SCRIPTS:
        header = re.search(r"# /// script\n(.*?)# ///", source := path.read_text(), re.DOTALL)[1]
        metadata = tomllib.loads(re.sub("(?m)^# ?", "", header))
        assert set(metadata["dependencies"]) == {x for x in project["dependencies"] if not x.startswith("pillow")}
        assert metadata["requires-python"] == project["requires-python"]
        imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
        assert not own & {getattr(node, "module", node.names[0].name).split(".")[0] for node in imports}


def test_importing_a_script_does_not_start_jax(tmp_path):
    names = ", ".join(path.stem for path in SCRIPTS)
    code = f"import jax, {names}; jax.config.update('jax_num_cpu_devices', 3); print(jax.device_count())"
    assert finish(launch("-c", code)).splitlines()[-1] == "3" and not list(tmp_path.iterdir())


def test_the_offered_names_exist(script):
    assert {"Args", "preset", "train", "init", "update", "make_env", "load_policy"} <= set(script.__all__)
    assert all(callable(getattr(script, name)) for name in script.__all__)

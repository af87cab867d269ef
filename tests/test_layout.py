"""The scripts stand alone, and their repeated sections stay the same."""

import ast
import re
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
from helpers import ROOT, SCRIPTS, finish, launch, rows, slow, tiny_flags
from nnx_rl.commands import sync_scripts

PACKAGES = ["extra_envs", "fused_step", "old_formats", "ssl_env"]


def test_repeated_sections_are_identical():
    copies = {}
    for path in SCRIPTS:
        for title, section in sync_scripts.repeated(path.read_text()).items():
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


@pytest.mark.parametrize(
    ("text", "words"), [("x = 1", "no fold"), ("class Run: ...\n# ==== The fold ====\n", "defines Run")]
)
def test_a_file_that_cannot_be_brought_up_to_date_is_left_alone(text, words):
    Path("other.py").write_text(text)
    with pytest.raises(ValueError, match=words):
        sync_scripts.main(["ppo_nnx", "other.py"])
    assert [path.read_text() for path in Path().iterdir()] == [text]


def alone(script, flags, status=0):
    """Run a copy in this folder, in a process that can import none of our packages."""
    shutil.copy(script.__file__, "lone.py")
    code = f"import sys; sys.modules.update(dict.fromkeys({PACKAGES})); import lone; lone.main()"
    return finish(launch("-c", code, *tiny_flags(script, flags)), status)


@pytest.mark.parametrize(
    "env_id",
    ["toy_envs:clock", *slow("CartPole-v1", "brax/hopper", "craftax-classic")],
)
def test_a_lone_copy_trains(one_script, env_id):
    output = alone(one_script, f"--env-id {env_id} --fused-step auto --run-dir run")
    assert "needs nnx-rl's package fused_step" in output and len(rows("run")) == 4


@pytest.mark.slow
def test_a_lone_copy_names_the_package_that_it_misses(one_script):
    assert "package fused_step" in alone(one_script, "--fused-step on", 2)
    assert "packages extra_envs and ssl_env" in alone(one_script, "--env-id LunarLander-v3", 2)


def test_the_loose_files_of_benchmark_are_commands_and_import_no_other():
    commands = {path.stem: path.read_text() for path in ROOT.glob("benchmark/*.py")}
    assert [name for name, text in commands.items() if "run_tool(main)" not in text] == ["memory_tasks"]  # an --env-id
    for path in ROOT.glob("benchmark/**/*.py"):
        assert not commands.keys() & set(re.findall(r"(?m)^ *(?:from|import) (\w+)", path.read_text())), path


def test_each_script_lists_the_projects_dependencies_and_imports_none_of_its_files():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    own = {path.stem for path in [*ROOT.iterdir(), *ROOT.glob("benchmark/*"), *ROOT.glob("benchmark/lib/*")]}
    own -= sys.stdlib_module_names
    assert set(PACKAGES) <= own
    for path in SCRIPTS:
        header = re.search(r"# /// script\n(.*?)# ///", source := path.read_text(), re.DOTALL)[1]
        metadata = tomllib.loads(re.sub("(?m)^# ?", "", header))
        assert set(metadata["dependencies"]) == {x for x in project["dependencies"] if not x.startswith("pillow")}
        assert metadata["requires-python"] == project["requires-python"]
        imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
        assert not own & {getattr(node, "module", node.names[0].name).split(".")[0] for node in imports}


@pytest.mark.slow
def test_importing_a_script_does_not_start_jax(tmp_path):
    names = ", ".join(path.stem for path in SCRIPTS)
    code = f"import jax, {names}; jax.config.update('jax_num_cpu_devices', 3); print(jax.device_count())"
    assert finish(launch("-c", code)).splitlines()[-1] == "3" and not list(tmp_path.iterdir())


def test_the_offered_names_exist(script):
    assert {"Args", "preset", "train", "init", "update", "make_env", "load_policy"} <= set(script.__all__)
    assert all(callable(getattr(script, name)) for name in script.__all__)

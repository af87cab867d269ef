"""The scripts stand alone, and their repeated sections stay the same."""

import ast
import re
import sys
import tomllib

from helpers import ROOT, SCRIPTS, finish, launch


def test_repeated_sections_are_identical():
    copies = {}
    for path in SCRIPTS:
        for section in re.split(r"(?m)^(?=# ---- )", path.read_text()):
            if (title := section.split("\n")[0]).endswith("(repeated) ----"):
                copies.setdefault(title, []).append(section)
    assert sorted(map(len, copies.values())) == [3, 3, 4, 4, 4]
    assert [title for title, sections in copies.items() if len(set(sections)) > 1] == []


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

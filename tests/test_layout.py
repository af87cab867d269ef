"""The scripts stand alone, and their repeated sections stay the same."""

import ast
import re
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
import toy_envs
from helpers import ROOT, SCRIPTS, failure, finish, launch, rows, tiny_flags, train
from nnx_rl.commands import sync_scripts

PACKAGES = ["extra_envs", "fused_step", "nnx_rl", "ssl_env"]


def test_repeated_sections_are_identical():
    copies = {}
    for path in SCRIPTS:
        for title, section in sync_scripts.repeated(path.read_text()).items():
            copies.setdefault(title, []).append(section)
        below = path.read_text().split("# ==== The fold ====")[1]
        assert all(title.endswith("(repeated) ----") for title in re.findall("(?m)^# ---- .*", below))
    assert min(map(len, copies.values())) == 3
    assert [title for title, sections in copies.items() if len(set(sections)) > 1] == []


@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: path.stem)
def test_a_script_stays_short(path):
    """These numbers may only fall."""
    above, fold, below = path.read_text().partition("# ==== The fold ====")
    repeated = (fold + below).splitlines()
    assert len(repeated) <= 998 and sum(len(line) > 100 for line in repeated) <= 107
    assert len(above.splitlines()) <= (860 if "trxl" in path.stem else 600)
    assert "fmt: " not in below and "noqa" not in below  # so the formatter keeps one statement to a line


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


@pytest.mark.parametrize("env_id", ["toy_envs:mixed", "brax/hopper", "craftax-classic"])
@pytest.mark.slow
def test_a_lone_copy_trains(one_script, env_id):
    output = alone(one_script, f"--env-id {env_id} --fused-step auto --run-dir run")
    assert "The fused step needs nnx-rl's packages" in output and len(rows("run")) == 4


@pytest.fixture
def no_packages(monkeypatch):
    for name in PACKAGES:
        monkeypatch.setitem(sys.modules, name, None)


def test_a_lone_copy_sorts_its_options_and_refuses_an_inherited_limit(one_script, no_packages):
    assert one_script.make_env("toy_envs:with_options", {"size": 3}).source[0].options == {"size": 3}
    env = one_script.make_env("MemoryChain-bsuite", {"num_bits": 3, "memory_length": 7})
    assert env.obs_size == 5 and env.source[1].memory_length == 7
    with pytest.raises(one_script.UsageError, match="would last one step"):
        one_script.make_env("test_layout:unlimited")
    assert one_script.make_env("test_layout:unlimited", {"max_steps_in_episode": 1}).obs_size == 2


def unlimited():
    return toy_envs.Clock(), toy_envs.Params(max_steps_in_episode=toy_envs.environment.EnvParams().max_steps_in_episode)


@pytest.mark.slow
def test_a_lone_copy_resumes_evaluates_and_acts_as_one_with_the_packages(script, request, monkeypatch):
    monkeypatch.setattr("nnx_rl.compiling.rates_of", lambda *_: {})  # constants, as a lone copy has them
    flags = "--env-id toy_envs:masked --eval-episodes 2"
    expected = train(script, "installed", flags)
    request.getfixturevalue("no_packages")
    train(script, "lone", f"{flags} --stop-after-updates 2")
    script.main(["--run-dir", "lone"])
    assert rows("lone") == rows("installed") and train(script, "lone", flags) | {"wall_time": 0} == expected | {
        "wall_time": 0
    }
    assert script.load_policy("lone")({"action_mask": [1, 0, 0, 0, 1], "clock": [0.0, 0.5]}) == (0, 2)


@pytest.mark.parametrize(
    "flags",
    [
        "--fused-step on",
        "--env-id LunarLander-v3",
        "--env-id ssl/Shoot",
        "--env-id toy_envs:shifted",
        "--env-id toy_envs:only_is_terminal",
        "--env-id toy_envs:named",
        "--env-id host_envs:Strict --env-kwargs form dict",
        "--init-from other",
        "--env-kwargs die_at 2",  # after another
    ],
)
def test_a_lone_copy_says_in_one_line_what_needs_the_packages(one_script, no_packages, capsys, flags):
    (line,) = failure(one_script, capsys, tiny_flags(one_script, flags), 2).splitlines()
    assert "needs nnx-rl's packages, which `pip install .` installs" in line


def test_the_loose_files_of_benchmark_import_no_other():
    loose = {path.stem for path in ROOT.glob("benchmark/*.py")}
    for path in ROOT.glob("benchmark/**/*.py"):
        assert not loose & set(re.findall(r"(?m)^ *(?:from|import) (\w+)", path.read_text())), path


def test_each_script_lists_the_projects_dependencies_and_imports_none_of_its_files():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    own = {path.stem for path in [*ROOT.iterdir(), *ROOT.glob("benchmark/*")]}
    own -= sys.stdlib_module_names
    assert set(PACKAGES) <= own
    for path in SCRIPTS:
        header = re.search(r"# /// script\n(.*?)# ///", source := path.read_text(), re.DOTALL)[1]
        metadata = tomllib.loads(re.sub("(?m)^# ?", "", header))
        assert set(metadata["dependencies"]) == {
            x for x in project["dependencies"] if not x.startswith(("pillow", "orbax"))
        }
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

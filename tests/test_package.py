"""The project as a user installs it: from a wheel or a git URL, and away from the checkout."""

import ast
import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from helpers import ROOT, SCRIPTS
from nnx_rl import launcher

PACKAGES = {"nnx_rl", "fused_step", "extra_envs", "ssl_env"}
TINY = "--num-envs 8 --num-steps 8 --num-minibatches 1 --update-epochs 1 --hidden-size 8 --total-timesteps 128"
PAGE = (ROOT / "docs/python.md").read_text()


class Installation:
    """A new environment that borrows our dependencies, but not our editable install."""

    def __init__(self, folder, requirement):
        self.folder = folder
        self.variables = {name: x for name, x in os.environ.items() if name != "PYTHONPATH"}
        self.variables["PATH"] = f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        (self.packages,) = folder.glob("lib/*/site-packages")
        (self.packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        flags = "--no-index --no-deps --no-build-isolation --ignore-installed --disable-pip-version-check"
        self.call("python", "-m", "pip", "install", *flags.split(), requirement)

    def call(self, *command, status=0):
        done = subprocess.run(command, env=self.variables, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def shell(self, line, status=0):
        return self.call("bash", "-ec", line, status=status)

    def files(self):
        ours = [path for path in self.packages.rglob("*") if not re.search("dist-info|__pycache__", str(path))]
        return {path.relative_to(self.packages): path.read_bytes() for path in ours if path.is_file()}


def copy_of_the_project(folder):
    ignored = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__", "images", "released")
    return shutil.copytree(ROOT, folder / "source", ignore=ignored)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = copy_of_the_project(folder := tmp_path_factory.mktemp("wheel"))
    build = "import setuptools.build_meta as backend; backend.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    shutil.rmtree(source)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def installed(wheel):
    return Installation(wheel.parent / "venv", wheel)


def test_the_help_lists_every_tool_with_a_line_and_each_has_its_starter(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["nnx-rl", "--help"])
    with pytest.raises(SystemExit):
        launcher.main()
    listed = re.findall(r"(?m)^  (\w+) +\w+ \w+ .*", capsys.readouterr().out)
    assert sorted(listed) == sorted(path.stem for path in ROOT.glob("benchmark/nnx_rl/commands/[a-z]*.py"))
    assert all(f'run("{tool}")' in (ROOT / f"benchmark/{tool}.py").read_text() for tool in listed)


def test_no_tool_edits_the_import_path():
    for path in [*ROOT.glob("benchmark/*.py"), *ROOT.glob("benchmark/nnx_rl/**/*.py")]:
        attributes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute)]
        assert "sys.path" not in map(ast.unparse, attributes), path


@pytest.mark.slow
def test_the_wheel_has_four_scripts_and_four_packages_whole_and_nothing_twice(wheel):
    with zipfile.ZipFile(wheel) as archive:
        files = {name: archive.read(name) for name in archive.namelist() if ".dist-info" not in name}
    assert {name.split("/")[0] for name in files} == PACKAGES | {path.name for path in SCRIPTS}
    sources = [*SCRIPTS, *ROOT.glob("benchmark/forks/*.patch"), *ROOT.glob("benchmark/results/*.json")]
    for package in PACKAGES:
        folder = ROOT / package if package == "ssl_env" else ROOT / "benchmark" / package
        sources += [path for path in folder.rglob("*.*") if "__pycache__" not in path.parts]
    digest = lambda content: hashlib.sha256(content).hexdigest()
    assert sorted(map(digest, files.values())) == sorted(digest(path.read_bytes()) for path in sources)


@pytest.mark.slow
def test_a_git_url_installs_what_the_wheel_does(installed, tmp_path):
    source = copy_of_the_project(tmp_path)
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.org commit -qm all"):
        subprocess.run(["git", *command.split()], cwd=source, check=True)
    from_git = Installation(tmp_path / "venv", f"git+{source.as_uri()}")
    shutil.rmtree(source)
    assert from_git.files() == installed.files()
    assert "reproduce" in from_git.shell("nnx-rl --help")


@pytest.mark.slow
def test_installed_a_script_and_every_tool_run_beside_a_users_own_lib_and_benchmark(installed):
    Path("benchmark").mkdir()
    Path("benchmark/__init__.py").write_text("LENGTH = 5\n")
    Path("lib.py").write_text(
        "import benchmark, gymnax\n"
        "def make():\n"
        "    env, params = gymnax.make('CartPole-v1')\n"
        "    return env, params.replace(max_steps_in_episode=benchmark.LENGTH)\n"
    )
    assert installed.shell("python -c 'import nnx_rl; print(nnx_rl.__file__)'").startswith(str(installed.folder))
    installed.shell(f"ppo_nnx --env-id lib:make {TINY} --fused-step off --eval-episodes 4 --run-dir run")
    assert "| eval/episodic_length | 5 |" in installed.shell("nnx-rl evaluate run --episodes 4")
    installed.shell("nnx-rl export run --output policy.onnx; nnx-rl fork pqn")
    installed.shell(
        "nnx-rl check_env nnx_rl.memory_tasks:proof_of_memory; nnx-rl check_fused_step lib:make --steps 100"
    )
    assert Path("policy.onnx").exists() and Path("pqn_nnx.py").exists()
    assert "name the forks" in installed.shell("nnx-rl sync_scripts pqn_nnx.py", status=2)
    assert "need a clone" in installed.shell("nnx-rl reproduce quick --record", status=2)
    jobs = installed.shell("nnx-rl reproduce memory --only proof_of_memory --sweep --commands")
    assert jobs.startswith("python -m nnx_rl sweep ")
    assert "nnx_rl.memory_tasks:proof_of_memory" in installed.shell(f"{jobs.strip()} --commands")


@pytest.mark.slow
def test_installed_the_manuals_study_leads_to_a_figure_and_a_table(installed):
    (study,) = [block for block in re.findall(r"(?s)```python\n(.*?)```", PAGE) if "optuna" in block]
    (paper,) = [block for block in re.findall(r"(?s)```sh\n(.*?)```", PAGE) if "best.txt" in block]
    output = installed.call("python", "-c", study)
    assert "pruned" in output and 0 < len(list(Path("runs").glob("*/result.json"))) < 8
    installed.shell(paper)
    table = Path("plots/table.csv").read_text().splitlines()
    assert [row.split(",")[1:4:2] for row in table[1:]] == [["ppo_nnx", "5"], ["pqn_nnx", "5"]]
    assert float(table[1].split(",")[4]) > 200 and Path("plots/curves.png").stat().st_size
    assert "no recorded curve" not in installed.shell("nnx-rl plot runs/paper/pqn --baseline ppo_nnx")

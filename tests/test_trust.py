"""A run directory that someone has sent runs none of its sender's code, unless the user says to trust it."""

import hashlib
import json
import py_compile
import shutil
from importlib.util import cache_from_source
from pathlib import Path

import pytest
from helpers import ROOT, train
from nnx_rl import patches, trust
from nnx_rl.commands import evaluate, export
from nnx_rl.scripts import load_script, script_of

OURS = (ROOT / "ppo_nnx.py").read_text()
LEAVES_A_TRACE = "open('ran', 'w').close()\n"
TOOLS = [evaluate, export]


@pytest.fixture(autouse=True)
def on_a_new_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))


def sent(source, env_id="CartPole-v1", **env_kwargs):
    (run := Path("mail/run")).mkdir(parents=True)
    (run / "script.py").write_text(source)
    config = {"format_version": 2, "args": {"env_id": env_id, "env_kwargs": env_kwargs}}
    (run / "config.json").write_text(json.dumps(config))
    (run / "policies").mkdir()
    shutil.make_archive(run / "policies/latest", "zip", run / "policies")
    (run / "policies/latest.zip").rename(run / "policies/latest.npz")
    return run


def mark(content):
    (folder := Path("caches/nnx-rl/trusted")).mkdir(parents=True)
    (folder / hashlib.sha256(content.encode()).hexdigest()).touch()


@pytest.mark.parametrize("tool", TOOLS)
def test_a_strangers_script_is_executed_only_with_trust(tool):
    run = sent(LEAVES_A_TRACE)
    with pytest.raises(ValueError, match="script.py is not a script of nnx-rl.*--trust"):
        tool.main([str(run)])
    assert not Path("ran").exists()
    with pytest.raises(ValueError, match="its end is missing"):
        tool.main([str(run), "--trust"])
    assert Path("ran").exists()


def test_a_baseline_and_a_script_that_has_trained_here_need_no_word():
    trust.require_known_script(Path(), patches.forked(patches.FORKS["pqn"]).encode())
    mark(source := "main = 'mine'\n")
    assert script_of(sent(source)).main == "mine"


@pytest.mark.slow
def test_training_a_fork_is_what_makes_it_known_on_a_machine(monkeypatch):
    Path("my_fork.py").write_text(OURS.replace("hidden_size: Size = 64", "hidden_size: Size = 65"))
    script = load_script("my_fork.py")
    train(script, "run", updates=1)
    assert script_of(Path("run")).Args().hidden_size == 65
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("elsewhere").resolve()))
    with pytest.raises(ValueError, match="--trust"):
        script_of(Path("run"))


def test_bytecode_beside_a_known_script_is_not_executed():
    run = sent(OURS)
    Path("other.py").write_text(LEAVES_A_TRACE)
    unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
    py_compile.compile("other.py", cache_from_source(run / "script.py"), invalidation_mode=unchecked)
    assert script_of(run).Args().env_id == "CartPole-v1" and not Path("ran").exists()


@pytest.mark.parametrize("tool", TOOLS)
def test_a_config_cannot_name_any_function_as_its_factory(tool):
    with pytest.raises(ValueError, match="calls os:makedirs with the env_kwargs.*--trust"):
        tool.main([str(sent(OURS, "os:makedirs", name="ran"))])
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("env_id", "doubt"),
    [
        ("mine:make", None),
        ("mine:Robot", None),
        ("envs.maze:make", None),
        ("mine:makedirs", "does not define makedirs"),
        ("mail.run.theirs:make", "came with the run"),
        ("mail.theirs:make", "came with the run"),
        ("nnx_rl.scripts:load_script", "is a tool or a script"),
        ("ppo_nnx:make_env", "is a tool or a script"),
        ("gymnasium/os:Env-v0", "is not in the working directory or on PYTHONPATH"),
    ],
)
def test_only_a_factory_that_the_user_has_written_needs_no_word(env_id, doubt):
    run = sent(OURS)
    Path("envs").mkdir()
    for name in ("mine", "envs/maze", "mail/theirs", "mail/run/theirs"):
        Path(f"{name}.py").write_text(f"from os import makedirs\ndef make(): ...\nclass Robot: ...\n{LEAVES_A_TRACE}")
    assert trust.doubt_about_factory(run, env_id) == doubt and not Path("ran").exists()


def test_an_installed_factory_that_has_trained_here_needs_no_word():
    mark("their_suite.tasks:make")
    assert trust.doubt_about_factory(sent(OURS), "their_suite.tasks:make") is None

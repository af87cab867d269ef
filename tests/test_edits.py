"""A result is never passed off as that of code which has changed since."""

import json
import sys
from pathlib import Path

import pytest
from helpers import ROOT, contents, forked, rows, tiny_flags, train
from nnx_rl.commands import sweep

import ppo_nnx

COMMENT = "     metrics |= losses\n+\n+    # A comment is no change.\n"
EDIT = "     metrics |= losses\n+    metrics['mine'] = 1.0\n"


def fork(script, diff, name):
    """Under a name of its own, as a module is loaded once."""
    Path(name).mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(name)
        return forked(script, diff)


def test_a_finished_run_refuses_an_edited_script_and_an_unfinished_one_records_it(capsys):
    result = train(ppo_nnx, "run")
    before = contents("run")
    assert train(fork(ppo_nnx, COMMENT, "commented"), "run") == result
    mended = fork(ppo_nnx, EDIT, "mended")
    with pytest.raises(ValueError, match="the script has changed .* new --run-dir"):
        train(mended, "run")
    assert contents("run") == before

    train(mended, "run", updates=6)
    (edit,) = mended.read_config("run")["edits"]
    assert edit["after_update"] == 4 and Path("run", edit["before"]).read_bytes() == ppo_nnx.SOURCE
    assert ["mine" in row for row in rows("run")] == [False] * 4 + [True] * 2
    assert "the script has changed" in capsys.readouterr().out


@pytest.mark.slow
def test_a_finished_grid_refuses_an_edited_script_and_names_the_setting():
    flags = tiny_flags(ppo_nnx, "--run-dir grid --seeds 1 --grid gamma=0.5,0.9")
    sweep.main([ppo_nnx.__file__, *flags])
    with pytest.raises(ValueError, match="setting gamma=0.5: the script has changed"):
        sweep.main([fork(ppo_nnx, EDIT, "mended").__file__, *flags])


@pytest.mark.slow
def test_the_file_of_a_factory_counts_as_the_script_does(one_script, monkeypatch, capsys):
    def write_factory(old, new):
        Path("mine.py").write_text((ROOT / "tests/toy_envs.py").read_text().replace(old, new, 1))
        sys.modules.pop("mine", None)

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(Path.cwd())
    write_factory("", "")
    train(one_script, "run", "--env-id mine:clock")
    write_factory("        return 1.0", "        return 1.0  # a step")
    assert train(one_script, "run", "--env-id mine:clock")["updates"] == 4
    write_factory("        return 1.0", "        return 2.0")
    with pytest.raises(ValueError, match="the environment's file has changed .* new --run-dir"):
        train(one_script, "run", "--env-id mine:clock")

    train(one_script, "run", "--env-id mine:clock", updates=5)
    (edit,) = json.loads(Path("run/config.json").read_text())["edits"]
    assert (
        "return 2.0" not in Path("run", edit["before"]).read_text()
        and "return 2.0" in Path("run/env_source.py").read_text()
    )
    assert "the environment's file has changed" in capsys.readouterr().out
    sys.modules.pop("mine")

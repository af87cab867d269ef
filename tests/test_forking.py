"""docs/forking.md, followed as it is written."""

import re
import shlex
from pathlib import Path

import pytest
from helpers import ROOT, edited, finish, launch, weights
from nnx_rl.runs import read_run
from nnx_rl.scripts import load_script

PAGE = (ROOT / "docs/forking.md").read_text()
LSTM, DEBUG = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
METRIC, *OTHERS = re.findall(r"```diff\n(.*?)```", PAGE, re.DOTALL)


def fork(*diffs):
    """The LSTM, and these edits. All are made above the fold."""
    source, *below = (ROOT / "ppo_trxl_nnx.py").read_text().partition("# ==== The fold")
    source, count = re.subn(r"(?ms)^class Memory\(.*?(?=^# ---- )", lambda _: LSTM + "\n\n", source)
    assert count == 1
    Path("my_fork.py").write_text("".join([edited(source, *diffs), *below]))


@pytest.mark.slow
def test_an_lstm_in_the_transformers_place_learns_memory_chain(optimised):
    fork(METRIC)
    load_script("my_fork.py").main(shlex.split(re.search("python my_fork.py (--env-id MemoryChain.*)", PAGE)[1]))
    run = read_run(*Path("runs").iterdir())
    assert run.final() >= 0.95 and max(row["losses/first_log_ratio"] for row in run.rows) < 1e-4
    assert 0.9 / 32 < run.rows[-1]["charts/reward_mean"] < 1 / 25


@pytest.mark.slow
def test_the_other_edits_together_learn_and_evaluate_as_they_train():
    fork(*OTHERS)
    script = load_script("my_fork.py")
    flags = "--total-timesteps 6e4 --num-steps 32 --gamma 0.5 --learning-rate 3e-3 --run-dir run"
    script.main(["--env-id", "toy_envs:bounded", *flags.split()])
    run = read_run(Path("run"))
    first = run.rows[0]
    assert run.final() > first["charts/episodic_return"] / 3
    assert run.result["eval/episodic_return"] == pytest.approx(run.final(), rel=0.2)
    assert run.final("losses/reconstruction_loss") < first["losses/reconstruction_loss"] / 3
    assert max(row["losses/first_log_ratio"] for row in run.rows) < 1e-4
    assert next(x for name, x in weights("run").items() if ".mean" in name).any()


@pytest.mark.slow
def test_an_update_runs_without_jit():
    fork()
    assert float(finish(launch("-c", DEBUG)).splitlines()[-1]) < 1e-5


@pytest.mark.slow
def test_the_tests_can_be_pointed_at_a_fork_and_catch_its_fault():
    fork()
    command = "-m", "pytest", "-p", "no:cacheprovider", ROOT / "tests/test_transformer.py", "--script=my_fork.py"
    Path("my_fork.py").write_text(Path("my_fork.py").read_text().replace("None] == 0, 0, part", "None] < 0, 0, part"))
    output = finish(launch(*command, "-k", "neither_a_reset or plain"), status=1)
    assert "1 failed, 4 skipped" in output and "neither_a_reset_nor_environments[my_fork]" in output

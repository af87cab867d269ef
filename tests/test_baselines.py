"""The patches of benchmark/forks/: they apply, their mathematics is right, and they learn."""

import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import rlax
from flax import nnx
from helpers import ROOT, rows
from nnx_rl.commands import fork
from nnx_rl.patches import FOLD, FORKS
from nnx_rl.runs import read_run
from nnx_rl.scripts import load_script


def made(name):
    fork.main([name])
    return load_script(f"{name}_nnx.py")


def final_return(script, flags):
    script.main(f"{flags} --fused-step off --eval-episodes 16 --run-dir run".split())
    return read_run(Path("run")).final()


@pytest.mark.parametrize("name", FORKS)
def test_a_patch_gives_a_clean_script_with_the_same_repeated_part(name):
    source = Path(made(name).__file__).read_text()
    above, below = source.split(FOLD)
    assert below == (ROOT / "ppo_nnx.py").read_text().split(FOLD)[1] and above.count("\n") < 600
    pytest.importorskip("ruff")
    for check in (["check"], ["format", "--check"]):
        command = [sys.executable, "-m", "ruff", *check, "--config", ROOT / "pyproject.toml", f"{name}_nnx.py"]
        assert subprocess.run(command).returncode == 0


def test_an_edited_script_is_not_overwritten_and_a_patch_that_does_not_fit_is_named():
    Path("pqn_nnx.py").write_text("mine")
    Path("stale.patch").write_text("--- ppo_nnx.py\n+++ x\n@@ -1 +1 @@\n-gone\n+new\n")
    Path("text.patch").write_text("hello")
    cases = {"pqn": "left alone", "dqn": "There are: ppo_gru", "stale.patch": "hunk 1", "text.patch": "not a unified"}
    for name, message in cases.items():
        with pytest.raises(ValueError, match=message):
            fork.main([name])
    assert [path.read_text() for path in Path().glob("*.py")] == ["mine"]


def test_q_lambda_matches_rlax_and_bootstraps_once_at_a_time_limit():
    q_lambda, random = made("pqn").q_lambda, np.random.default_rng(0)
    reward, value = random.normal(size=(2, 20, 5)).astype(np.float32)
    ended = random.random((20, 5)) < 0.2
    oracle = jax.vmap(rlax.lambda_returns, (1, 1, 1, None), 1)(reward, 0.9 * ~ended, value, 0.65)
    np.testing.assert_allclose(q_lambda(reward, value, ended, ended, 0.9, 0.65), oracle, atol=1e-5)
    cut = q_lambda(reward, value, np.zeros_like(ended), ended, 0.9, 0.65)
    np.testing.assert_allclose(cut[ended], (reward + 0.9 * value)[ended], atol=1e-5)


def test_pqn_draws_its_convolutions_with_hes_variance():
    script = made("pqn")
    env = script.make_env("Breakout-MinAtar")
    agent = jax.jit(lambda key: script.Agent(script.preset(env.id), env, nnx.Rngs(key)))(jax.random.key(0))
    (kernel,) = [x for x in jax.tree.leaves(agent) if x.ndim == 4]
    assert np.var(kernel) == pytest.approx(2 / (3 * 3 * 4), rel=0.15)


def test_pqn_refuses_continuous_actions():
    script = made("pqn")
    with pytest.raises(ValueError, match="one discrete action"):
        script.train(script.preset("Pendulum-v1"))


@pytest.mark.slow
def test_the_gru_remembers_a_cue_and_learns_on_what_it_acted_on(optimised):
    flags = "--env-id MemoryChain-bsuite --env-kwargs memory_length 30 --total-timesteps 2e5"
    assert final_return(made("ppo_gru"), flags) >= 0.95
    assert max(row["losses/first_log_ratio"] for row in rows("run")) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(("coef", "found"), [(0.5, True), (0, False)])
def test_rnd_finds_the_treasure_only_with_its_bonus(coef, found, optimised):
    flags = f"--env-id DeepSea-bsuite --env-kwargs size 14 --total-timesteps 3e5 --int-coef {coef}"
    assert (final_return(made("ppo_rnd"), flags) > 0.9) == found


@pytest.mark.slow
def test_pqn_learns_cartpole(optimised):
    assert final_return(made("pqn"), "--env-id CartPole-v1") >= 400


@pytest.mark.slow
def test_pqn_explores_among_legal_actions_only():
    flags = "--env-id Taxi-v4 --env-kwargs masks True --total-timesteps 8192 --end-e 0.5"
    final_return(made("pqn"), flags)
    returns = [row["charts/episodic_return"] for row in rows("run") if "charts/episodic_return" in row]
    assert returns and min(returns) >= -200  # a step costs 1, and an illegal pick-up 10

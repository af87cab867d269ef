"""Real learning. The three-seed pass marks are benchmark/reproduce.py's."""

from pathlib import Path

import pytest
from common import read_run
from helpers import kind

CHAIN = "--env-id MemoryChain-bsuite --env-kwargs memory_length 30"


def score(script, flags):
    script.train(script.parse_args(f"{flags} --eval-episodes 0 --run-dir run".split()))
    return read_run(Path("run")).final("charts/eval_return" if kind(script) == "es" else "charts/episodic_return")


def small(script, steps):
    if kind(script) == "es":
        return "--total-generations 60"
    return f"--total-timesteps {steps} --num-envs 16 --num-steps 32 --gamma 0.5"


def test_cartpole(script, optimised):
    assert score(script, "--env-id CartPole-v1") >= 475


def test_two_branches_learn_from_a_dict_of_an_image_and_an_integer(script):
    explore = "--ent-coef 0.05" * (kind(script) == "trxl")  # or it turns deterministic with a case still wrong
    assert score(script, f"--env-id toy_envs:mixed {small(script, 3e4)} {explore}") > 0.95  # chance is 0.42


def test_continuous_actions_learn_within_uneven_bounds(script):
    # PPO's spread is one slow parameter, while large steps can strand IMPALA's mean beyond the tanh.
    rate = {"impala": "--learning-rate 5e-4", "es": ""}.get(kind(script), "--learning-rate 3e-3 --ent-coef 0")
    assert score(script, f"--env-id toy_envs:bounded {small(script, 5e4)} {rate}") > -1  # the middle gives -3.75


def test_memory_chain(trxl, optimised):
    assert score(trxl, f"{CHAIN} --total-timesteps 2e5") >= 0.95


def test_memory_chain_stays_at_chance_when_the_cue_is_out_of_reach(trxl, optimised):
    if not hasattr(trxl.Memory(trxl.Args(), trxl.nnx.Rngs(0)), "layers"):
        pytest.skip("this fork's memory is not the transformer")
    assert abs(score(trxl, f"{CHAIN} --total-timesteps 2e5 --trxl-memory-length 8")) < 0.15

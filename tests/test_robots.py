"""A user's own robot: docs/robots.md, followed as it is written."""

import re
import shlex
from pathlib import Path

import pytest
from helpers import ROOT
from nnx_rl.commands import evaluate
from nnx_rl.runs import read_run

import ppo_nnx

pytestmark = pytest.mark.slow


def test_the_cart_learns_on_the_fused_step_with_its_metrics(optimised, monkeypatch):
    blocks = dict(re.findall(r"(?s)```(\w+)\n(.*?)```", (ROOT / "docs/robots.md").read_text()))
    Path("cart.xml").write_text(blocks["xml"])
    Path("cart.py").write_text(blocks["python"])
    monkeypatch.syspath_prepend(Path.cwd())
    ppo_nnx.main([*shlex.split(blocks["sh"])[2:], "--fused-step", "on"])
    run = read_run(Path("runs/cart"))
    assert run.config["fused"] and run.result["eval/episodic_length"] == 50
    assert run.result["eval/success_rate"] > 0.5 and run.result["eval/metrics/distance"] < 0.15  # standing still: 0.5
    evaluate.main(["runs/cart", "--episodes", "0", "--video", "cart.gif", "--video-steps", "3"])
    assert Path("cart.gif").exists()


def wrapped():
    from brax import envs

    return envs.create("inverted_pendulum", episode_length=7, action_repeat=2, backend="spring")


def from_playground():
    from mujoco_playground import registry

    return registry.load("CartpoleBalance", config_overrides={"impl": "jax", "episode_length": 9})


@pytest.mark.parametrize(("factory", "limit", "repeat"), [("wrapped", 7, 2), ("from_playground", 9, 1)])
def test_a_robot_keeps_its_time_limit_and_loses_its_training_wrappers(factory, limit, repeat):
    robot, params = ppo_nnx.make_env(f"test_robots:{factory}").source
    assert (params.max_steps_in_episode, robot.action_repeat) == (limit, repeat)
    assert "Wrapper" not in type(robot.inner).__name__

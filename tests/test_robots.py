"""A user's own robot: docs/robots.md as it is written, and endings, metrics and actions with known answers."""

import re
import shlex
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, edited
from nnx_rl.commands import check_env, evaluate
from nnx_rl.runs import read_run

import ppo_nnx

KEYS = jax.random.split(jax.random.key(0), 2)


@pytest.mark.slow
def test_the_cart_learns_on_the_fused_step_with_its_metrics(optimised, monkeypatch):
    blocks = dict(re.findall(r"(?s)```(\w+)\n(.*?)```", (ROOT / "docs/robots.md").read_text()))
    Path("cart.xml").write_text(blocks["xml"])
    Path("cart.py").write_text(edited(blocks["python"], blocks["diff"]))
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


@pytest.mark.slow
@pytest.mark.parametrize(("factory", "limit", "repeat"), [("wrapped", 7, 2), ("from_playground", 9, 1)])
def test_a_robot_keeps_its_time_limit_and_loses_its_training_wrappers(factory, limit, repeat):
    robot, params = ppo_nnx.make_env(f"test_robots:{factory}").source
    assert (params.max_steps_in_episode, robot.action_repeat) == (limit, repeat)
    assert "Wrapper" not in type(robot.inner).__name__


def episode(name, steps, revision=None, **options):
    """Of one episode: the observations, rewards, terminations and endings, and the extras at its last step."""
    env = ppo_nnx.make_env(f"toy_robots:{name}", options, revision or ppo_nnx.REVISION)

    def step(state, _):
        obs, state, *outcome = env.step(KEYS[0], state, env.no_action)
        return state, (obs[0], *outcome)

    *columns, extras = jax.jit(lambda: jax.lax.scan(step, env.reset(KEYS[0])[1], length=steps)[1])()
    return *(x.tolist() for x in columns), extras


def test_training_wrappers_come_off_under_a_users_own():
    obs, reward, terminated, done, _ = episode("buried", 2)
    assert (obs, terminated, done) == ([3, 6], [False, False], [False, True])
    assert reward == pytest.approx([3.03, 3.06])


def test_a_stored_run_keeps_the_arrays_of_its_state():
    names = ppo_nnx.leaves_by_name(ppo_nnx.make_env("toy_robots:buried", revision=2).state_types)
    assert {"inner.info.first_obs", "time"} <= set(names) and not [name for name in names if name.startswith("sums")]


@pytest.mark.parametrize(("name", "paid"), [("repeated", 2), ("buried", 2.03)])
def test_an_ending_amid_repeated_actions_ends_the_episode_there(name, paid):
    assert episode(name, 1, done_at=2)[:4] == ([2], [pytest.approx(paid)], [True], [True])


@pytest.mark.parametrize("time_out", [False, True])
def test_an_ending_by_a_robots_own_clock_is_a_time_limit(time_out):
    assert episode("Ticker", 2, done_at=2, time_out=time_out)[2:4] == ([False, not time_out], [False, True])


@pytest.mark.slow
def test_the_fall_of_braxs_pendulum_is_a_death_though_it_says_time_out():
    env = ppo_nnx.make_env("test_robots:wrapped", {"max_steps_in_episode": 1000})
    state, step, done = jax.jit(env.reset)(KEYS[0])[1], jax.jit(env.step), False
    while not done:
        _, state, _, terminated, done, _ = step(KEYS[0], state, np.ones(1, "float32"))
    assert terminated and state.inner.info["time_out"] == 1


def test_a_metric_is_logged_at_the_last_step_and_as_a_sum():
    *_, done, extras = episode("Ticker", 50, max_steps_in_episode=50)
    assert done[-1] and (extras["metrics/reward/x"][-1], extras["metric_sums/reward/x"][-1]) == (1, 50)


def test_an_observation_may_be_a_nested_dict():
    env = ppo_nnx.make_env("toy_robots:Ticker", {"nest": True})
    assert env.parts == {"all": (0, (2,)), "arm/label": (2, (1,)), "arm/time": (3, (1,))}
    label = jax.random.uniform(KEYS[0])
    assert env.reset(KEYS[0])[0].tolist() == [0, label, label, 0]


@pytest.mark.slow
def test_a_model_with_no_actuators_is_refused():
    with pytest.raises(ppo_nnx.UsageError, match="no actuators"):
        ppo_nnx.make_env("toy_robots:Servo", {"actuators": 0})


@pytest.mark.slow
@pytest.mark.parametrize(("options", "reach"), [({"own_space": True}, 3), ({"scale": 3}, 1)])
def test_a_robot_reaches_its_range_by_its_own_space_or_its_own_scale(capsys, options, reach):
    assert ppo_nnx.make_env("toy_robots:Servo", options).decode(jnp.ones(1)) == reach
    assert "never reach" not in capsys.readouterr().out


@pytest.mark.slow
def test_a_range_that_is_never_reached_is_named(capsys):
    check_env.main(["toy_robots:Servo", "--episodes", "1", "--env-kwargs", "max_steps_in_episode", "2"])
    assert "never reach the range of actuator 0 (-3 to 3)" in capsys.readouterr().out


def on_warp():
    from mujoco_playground import registry

    return registry.load("CartpoleBalance")


@pytest.mark.slow
def test_playgrounds_default_of_warp_gives_way_to_mjx():
    env = ppo_nnx.make_env("test_robots:on_warp")
    _, outcome = jax.jit(jax.vmap(lambda key: env.advance(key, env.start(key), env.no_action)))(KEYS)
    assert env.source[0].inner.mjx_model.impl.value == "jax" and (outcome.reward > 0.5).all()

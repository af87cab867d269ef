"""The tasks with a real robot's faults, and the model that drives one from tracking data alone."""

import json
import math
import re
from types import SimpleNamespace

import jax
import numpy as np
import onnx
import pytest
from extra_envs.layers import Wrapper
from helpers import ROOT
from nnx_rl import export_ssl
from nnx_rl.commands import export
from test_export import exported, make_run

import ssl_env
from ssl_env import tracking
from ssl_env.example import Skill

KEYS = jax.random.split(jax.random.key(0), 512)


def play(actions, **options):
    """The states [steps, episodes] of GoToPoseReal under these actions."""
    env, params = ssl_env.make("GoToPoseReal")
    params = params.replace(**options)

    def step(state, inputs):
        obs, state, *_ = env.step_env(inputs[0], state, inputs[1], params)
        return state, (obs, state)

    episode = lambda key: jax.lax.scan(
        step, env.reset_env(key, params)[1], (jax.random.split(key, len(actions)), actions)
    )
    return jax.device_get(jax.jit(jax.vmap(episode, out_axes=(0, 1)))(KEYS)[1])


@pytest.mark.parametrize("delay", [None, 0, 6])
def test_a_command_arrives_after_the_episodes_delay_and_is_observed_at_once(delay):
    actions = np.float32([[0, 0, 1 + t] for t in range(8)])
    obs, states = play(actions, delay_steps=delay, lost_commands=0.0)
    delays = (states.robot.turn_rate != 0).argmax(0)
    assert set(delays) == ({1, 2, 3, 4} if delay is None else {delay}) and (delays == states.delay[0]).all()
    assert (obs[-1, :, -12:] == actions[:-5:-1].ravel()).all()


def test_losses_noise_and_physics_have_their_stated_sizes():
    _, states = play(np.float32([[0, 0, t / 10] for t in range(1, 41)]))
    lost_frames = (states.frame["robot"][1:] == states.frame["robot"][:-1]).all(-1)
    assert lost_frames.mean() == pytest.approx(0.05, abs=0.005)
    assert (states.obeyed[6:, :, 2] == states.obeyed[5:-1, :, 2]).mean() == pytest.approx(0.03, abs=0.005)
    errors = (states.frame["robot"][1:, :, [0, 3]] - np.stack([states.robot.pos.x, states.robot.vel.x], -1)[1:])[
        ~lost_frames
    ]
    np.testing.assert_allclose(errors.std(0), [0.0013, 0.03], rtol=0.05)
    np.testing.assert_allclose(np.percentile(states.physics.max_acceleration[0], [0, 100]), [2.4, 3.6], atol=0.02)
    with pytest.raises(ValueError, match="lost_frames must be from 0 to 1"):
        ssl_env.make("ShootReal")[1].replace(lost_frames=2)


@pytest.mark.parametrize(
    ("aim", "turning", "kick", "sent"),
    [(0.37, 0, 4, 6.5), (0.37, 0, 3, 0), (0, 0, 6, 0), (0.55, 0, 6, 0), (0.37, 4, 6, 0)],
)
def test_an_armed_kicker_fires_only_between_the_keeper_and_the_post(aim, turning, kick, sent):
    task, params = ssl_env.make("ShootReal")
    inputs = {"robot": [2.9, 0, math.atan2(aim, 1.5), 0, 0, 0], "keeper": [4.35, 0, 3, 0, 0, 0], "ball": [3, 0, 0, 0]}
    inputs = {name: np.float32(x) for name, x in (inputs | {"recent_commands": [[0, 0, turning, 0, 1]] * 4}).items()}
    assert task.to_send(np.float32([1, 0, 0, kick, 1]), inputs, params).tolist() == [1, 0, 0, sent, 1]


@pytest.mark.parametrize(("distance", "sent"), [(0.11, 0), (0.13, 1)])
def test_the_dribbler_stops_with_the_ball_on_the_target(distance, sent):
    task, params = ssl_env.make("BallPlacementReal")
    inputs = {"robot": [0.9, 0, 0, 0, 0, 0], "ball": [1, 0, 0, 0], "target": [1, distance]}
    inputs = {name: np.float32(x) for name, x in (inputs | {"recent_commands": np.zeros((4, 4))}).items()}
    assert task.to_send(np.float32([1, 0, 2, 1]), inputs, params).tolist() == [1, 0, 2, sent]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ShootReal", "BallPlacementReal"])
def test_the_plain_model_sends_what_the_task_sends_at_every_step(tmp_path, name):
    """The episodes are a scripted player's, who gets to aim and to arrive. The policy always asks for the tool."""
    script, env, leaves = make_run(tmp_path, "ppo_nnx", f"ssl/{name}")
    task, params = env.source
    bias = next(x for leaf, x in leaves.items() if "actor" in leaf and x.shape == (task.num_actions,))
    bias[3:] = 9
    np.savez(tmp_path / "policies/latest.npz", **leaves)
    controller = ssl_env.scripted(name.removesuffix("Real"))

    def step(carry, key):
        obs, state = carry
        return task.step_env(key, state, controller(state, params), params)[:2], (obs, ssl_env.raw_inputs(task, state))

    episode = lambda key: jax.lax.scan(step, task.reset_env(key, params), KEYS[:300])[1]
    obs, frames = jax.tree.map(np.concatenate, jax.device_get(jax.jit(jax.vmap(episode))(KEYS[:8])))
    asked = script.load_policy(tmp_path)(obs)
    sent = jax.jit(jax.vmap(lambda action, frame: task.to_send(action, frame, params)))(asked, frames)
    assert asked[:, 3].all() and 0 < np.mean(sent[:, 3] == 0) < 1
    np.testing.assert_allclose(exported(tmp_path, obs), sent, atol=1e-4)


def test_an_interlock_that_the_observation_cannot_show_needs_raw():
    class Careful(ssl_env.real.ShootReal):
        def to_send(self, action, inputs, params):
            return action * (inputs["robot"][0] < 0)

    with pytest.raises(ValueError, match="Export it with --raw"):
        export_ssl.sent(SimpleNamespace(id="mine", source=(Careful(), None)), np.zeros(30), np.zeros(5))
    wrapped = Wrapper(ssl_env.make("ShootReal")[0])
    with pytest.raises(ValueError, match="wraps a task with an interlock"):
        export_ssl.sent(SimpleNamespace(id="mine", source=(wrapped, None)), np.zeros(30), np.zeros(5))


def as_frame(inputs):
    return {
        name: dict(zip(tracking.FIELDS[name], x.tolist(), strict=True))
        for name, x in inputs.items()
        if name in tracking.FIELDS
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "name"),
    [
        *(("ppo_nnx", name) for name in ("ShootReal", "InterceptReal", "BallPlacementReal", "Shoot")),
        ("ppo_trxl_nnx", "GoToPoseReal"),
    ],
)
def test_an_episode_driven_by_the_raw_model_matches_the_policys(tmp_path, file, name):
    script, env, _ = make_run(tmp_path, file, f"ssl/{name}")
    export.main([str(tmp_path), "--raw"])
    skill, act, (task, params) = Skill(tmp_path / "policies/latest-raw.onnx"), script.load_policy(tmp_path), env.source
    step, frame = jax.jit(lambda *args: task.step_env(*args, params)), jax.jit(lambda x: ssl_env.raw_inputs(task, x))
    to_send = jax.jit(lambda *args: task.to_send(*args, params))
    obs, state = task.reset(KEYS[0], params)
    for t in range(params.max_steps_in_episode):
        command, action = skill.command(as_frame(frame(state)), 0.0), act(obs, t == 0)
        wanted = np.array(to_send(action, frame(state)))
        obs, state, *_ = step(KEYS[t % 512], state, action)
        wanted[:2] /= max(1, math.hypot(*wanted[:2]) / 3)
        wanted[3:4] *= (wanted[3:4] >= 1) | ("kick" not in task.controls)
        np.testing.assert_allclose([command[control] for control in task.controls], wanted, atol=5e-3)
        if "recent_commands" in skill.kept:  # an untrained network would amplify its own rounding through them
            np.testing.assert_allclose(skill.kept["recent_commands"][0], state.sent, atol=5e-3)
            skill.kept["recent_commands"] = np.array(state.sent[None])


def test_the_example_mirrors_and_stops_and_the_model_describes_itself(tmp_path):
    _, env, _ = make_run(tmp_path, "ppo_nnx", "ssl/GoToPoseReal")
    export.main([str(tmp_path), "--raw", "--output", "skill.onnx"])
    about = {entry.key: json.loads(entry.value) for entry in onnx.load("skill.onnx").metadata_props}
    assert about["control_period"] == 0.025 and about["command"]["kick"] == {"unit": "m/s", "limits": [0, 6.5]}
    body = dict(zip(about["inputs"]["robot"], [1, 2, 0.5, 0.3, -0.4, 0.7], strict=True))
    turned = dict(zip(body, [-1, -2, 0.5 - math.pi, -0.3, 0.4, 0.7], strict=True))
    frame = {"robot": body, "target": {"x": 2, "y": 1}, "target_heading": {"heading": 1}}
    mirrored = {"robot": turned, "target": {"x": -2, "y": -1}, "target_heading": {"heading": 1 + math.pi}}
    skill = Skill("skill.onnx")
    first = skill.command(frame, 0.02)
    assert first["forward"] and first == pytest.approx(Skill("skill.onnx", True).command(mirrored, 0.02), abs=1e-3)
    bad = [(frame, 0.2), (frame, math.nan), (frame | {"target": {"x": math.nan, "y": 0}}, 0), ({"robot": body}, 0)]
    for arguments in bad:
        assert skill.command(frame, 0) != first  # as it has a recent command
        assert set(skill.command(*arguments).values()) == {0} and skill.command(frame, 0) == first
    assert re.findall(r"(?m)^(?:import|from) (\w+)", (ROOT / "ssl_env/example.py").read_text()) == [
        "json",
        "numpy",
        "onnxruntime",
    ]


def test_raw_needs_an_ssl_task(tmp_path):
    make_run(tmp_path, "ppo_nnx", "CartPole-v1")
    with pytest.raises(ValueError, match="--raw is for the tasks of ssl_env"):
        export.main([str(tmp_path), "--raw"])


def test_the_new_task_in_the_docs_steps_with_a_real_robots_faults(one_script, tmp_path):
    (source,) = [x for x in re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/ssl.md").read_text()) if "class " in x]
    (tmp_path / "my_task.py").write_text(source)
    env = one_script.make_env("my_task:make")
    envs, outcome = jax.jit(lambda key: env.advance(key, env.start(key), env.no_action))(KEYS[0])
    assert envs.timestep.obs.shape == (4 + 4 * 3,) and np.isfinite(outcome.reward)

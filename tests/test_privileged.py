"""What only the critic sees: it reaches the value and never an action, and nobody has to supply it afterwards."""

import json
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
import toy_envs
from gymnax.environments import spaces
from helpers import failure, initial_state, jitter, kind, timestep, tiny, tiny_flags
from nnx_rl.commands import export
from test_export import make_run

KEY = jax.random.key(0)
SECRET = spaces.Box(-1, 1, (3,))
CLOCK = spaces.Box(0, 9, (2,))
ACTIONS = lambda self, params: spaces.Box(-9.0, 9.0, (2,))
spied = toy_envs.variant(
    observation_space=lambda self, params: spaces.Dict({"state": CLOCK, "privileged_state": SECRET}),
    get_obs=lambda self, state, params: {"state": jnp.full(2, state.label), "privileged_state": jnp.ones(3)},
    action_space=ACTIONS,
)
nested = toy_envs.variant(
    observation_space=lambda self, params: spaces.Dict(
        {"arm": spaces.Dict({"a": CLOCK, "b": CLOCK}), "privileged_state": spaces.Dict({"wind": SECRET})}
    ),
    get_obs=lambda self, state, params: {
        "arm": {"a": jnp.ones(2), "b": jnp.ones(2)},
        "privileged_state": {"wind": jnp.ones(3)},
    },
    action_space=ACTIONS,
)


class OnHost(gymnasium.Env):
    observation_space = gymnasium.spaces.Dict(
        {"state": gymnasium.spaces.Box(0, 9, (2,)), "privileged_state": gymnasium.spaces.MultiDiscrete([2, 3])}
    )
    action_space = gymnasium.spaces.Box(-9, 9, (2,))

    def reset(self, *, seed=None, options=None):
        return {"state": np.ones(2, "f"), "privileged_state": np.array([1, 2])}, {}

    def step(self, action):
        return self.reset()[0], 0.0, True, False, {}


def influence(script, flags):
    """Which values of the flat observation move an action, now or a step later, and which move a value."""
    args, env = tiny(script, flags)
    policy = initial_state(script, args, env).policy
    policy = policy._replace(agent=jitter(policy.agent))

    def decide(obs):
        now = timestep(script, env, np.ones((1, env.obs_size)), 0)._replace(stored=obs[None])
        first = policy.act(policy.begin(1, KEY), now, KEY, True)
        second = policy.act(first.memory, timestep(script, env, np.ones((1, env.obs_size)), 1), KEY, True)
        value = getattr(first, "value", 0.0) if kind(script) in ("trxl", "es") else policy.agent.value(obs)
        return jnp.hstack([first.action, second.action]).ravel(), jnp.ravel(value)

    obs = jnp.linspace(0.1, 0.9, env.obs_size)
    actions, values = jax.jit(jax.vmap(decide))(jnp.vstack([obs, obs + jnp.eye(env.obs_size)]))
    return [(x[1:] != x[0]).any(axis=1).tolist() for x in (actions, values)]


def test_privileged_values_cannot_change_an_action(script):
    on_actions, on_values = influence(script, "--env-id test_privileged:spied")
    assert on_actions == [False] * 3 + [True] * 2
    assert on_values == [kind(script) != "es"] * 5


@pytest.mark.slow
def test_keys_name_what_each_network_sees(script):
    critic = "" if kind(script) == "es" else "--value-obs-key arm/a"
    on_actions, on_values = influence(
        script, f"--env-id test_privileged:nested --policy-obs-key privileged_state {critic}"
    )
    assert on_actions == [False] * 4 + [True] * 3
    assert on_values == [kind(script) != "es"] * 2 + [False] * 2 + [kind(script) == "trxl"] * 3


@pytest.mark.slow
def test_the_tile_encoder_does_not_see_them_either(trxl):
    on_actions, _ = influence(trxl, "--env-id test_privileged:mapped --tile-dim 2")
    assert on_actions == [True] * 4 + [False] * 3 + [True] * 2


mapped = toy_envs.variant(
    observation_space=lambda self, params: spaces.Dict(
        {"map": spaces.Box(0, 1, (2, 2, 1)), "state": CLOCK, "privileged_state": SECRET}
    ),
    get_obs=lambda self, state, params: {
        "map": jnp.ones((2, 2, 1)),
        "state": jnp.ones(2),
        "privileged_state": jnp.ones(3),
    },
    action_space=ACTIONS,
)


def test_an_unknown_key_is_refused_by_name_before_anything_is_built(script, capsys, monkeypatch):
    monkeypatch.setattr("fused_step.accelerate", None)
    for option in ["--policy-obs-key", "--value-obs-key"][: 1 if kind(script) == "es" else 2]:
        message = failure(script, capsys, tiny_flags(script, f"--env-id test_privileged:spied {option} stat"), 2)
        assert f"{option} stat" in message and "privileged_state, state" in message


def test_a_stored_run_sees_what_it_saw(one_script):
    assert list(one_script.make_env("test_privileged:spied", revision=3).parts) == ["privileged_state", "state"]
    assert list(one_script.make_env("toy_robots:Sled", revision=3).entries) == ["state"]
    assert list(one_script.make_env("toy_robots:Sled").entries) == ["privileged_state", "state"]


@pytest.mark.parametrize(
    "name", ["ppo_nnx", *(pytest.param(x, marks=pytest.mark.slow) for x in ("ppo_trxl_nnx", "es_nnx"))]
)
def test_a_loaded_or_exported_policy_takes_the_actors_values_alone(name):
    script, _, _ = make_run(Path("run"), name, "test_privileged:spied", norm_obs=True)
    act = script.load_policy("run")
    state = np.float32([[0.3, 0.7], [2, 1]])
    expected = act({"state": state, "privileged_state": np.full((2, 3), 5.0)}, first=True)
    assert (expected[0] != expected[1]).all()
    assert (act(state, first=True) == expected).all() and (act({"state": state}, first=True) == expected).all()
    with pytest.raises(ValueError, match="a dict with state"):
        act({"privileged_state": np.ones(3)})

    export.main(["run", "--trust"])
    session = onnxruntime.InferenceSession("run/policies/latest.onnx")
    inputs = {x.name: np.zeros((2, x.shape[1]), "f") for x in session.get_inputs()} | {"obs": state}
    np.testing.assert_allclose(session.run(["action"], inputs)[0], expected, atol=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["observation"]) == {"state": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "key", "part", "whole"),
    [
        ("nested", "arm/b", [1, 2], {"arm": {"a": [3, 3], "b": [1, 2]}, "privileged_state": {"wind": [1, 1, 1]}}),
        ("OnHost", None, [1, 2], {"state": [1, 2], "privileged_state": [1, 2]}),
    ],
)
def test_so_it_does_in_an_environments_own_format(name, key, part, whole):
    script, _, _ = make_run(Path("run"), "ppo_nnx", f"test_privileged:{name}", policy_obs_key=key)
    act = script.load_policy("run")
    assert (act(part) == act(whole)).all() and (act(part) != act([2, 1])).all()
    np.testing.assert_allclose(act([part, part], first=True), [act(whole, first=True)] * 2, atol=1e-5)

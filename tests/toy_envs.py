"""Environments whose right answers are known, for `--env-id toy_envs:NAME`."""

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces

LOW, HIGH = jnp.array([1.0, -5.0]), jnp.array([3.0, -4.0])
NOTHING = jnp.zeros((0, 3))


@struct.dataclass
class Params(environment.EnvParams):
    max_steps_in_episode: int = 5
    die_at: int = -1
    nan_at: int = -1
    nan_above: float = -1.0  # only episodes whose label is above this give the NaN
    offset: float = 0.0


@struct.dataclass
class State:
    time: jax.Array
    label: jax.Array  # drawn from [0, 1) for each episode


class Clock(environment.Environment):
    """Shows (time, label) and pays 1 a step."""

    def reset_env(self, key, params):
        state = State(jnp.int32(0), jax.random.uniform(key))
        return self.get_obs(state, params), state

    def step_env(self, key, state, action, params):
        state = state.replace(time=state.time + 1)
        broken = (state.time == params.nan_at) & (state.label > params.nan_above)
        reward = jnp.where(broken, jnp.nan, self.reward(state, action))
        return self.get_obs(state, params), state, reward, state.time == params.die_at, {}

    def reward(self, state, action):
        return 1.0

    def get_obs(self, state, params):
        return jnp.array([state.time, state.label]) + params.offset

    def observation_space(self, params):
        return spaces.Box(-jnp.inf, jnp.inf, (2,))

    def action_space(self, params):
        return spaces.Discrete(2)


def variant(**methods):
    return lambda: (type("Variant", (Clock,), methods)(), Params())


clock = variant()
column_reward = variant(reward=lambda self, state, action: jnp.ones(1))
vector_reward = variant(reward=lambda self, state, action: jnp.ones(2))
wrong_shape = variant(observation_space=lambda self, params: spaces.Box(0, 1, (3,)))
untraceable = variant(reward=lambda self, state, action: 1.0 if action else 0.0)
no_params = Clock

# An empty array in the state, and one that is a constant.
hollow = variant(
    reset_env=lambda self, key, params: (jnp.zeros(2), State(jnp.int32(0), jnp.zeros((0, 3)))),
    step_env=lambda self, key, state, action, params: (
        jnp.ones(2),
        State(state.time + 1, state.label + NOTHING),
        1.0,
        False,
        {},
    ),
)

# Best at (2.5, -4.25), and a NaN for any action out of bounds.
bounded = variant(
    action_space=lambda self, params: spaces.Box(LOW, HIGH, (2,)),
    reward=lambda self, state, action: jnp.where(
        ((action >= LOW) & (action <= HIGH)).all(), -jnp.abs(action - jnp.array([2.5, -4.25])).sum(), jnp.nan
    ),
)

# Two branches of different sizes. The first should copy the dict's integer, and the second the lit pixel's channel.
mixed = variant(
    observation_space=lambda self, params: spaces.Dict(
        {"image": spaces.Box(0, 255, (4, 4, 3), jnp.uint8), "number": spaces.Discrete(2)}
    ),
    get_obs=lambda self, state, params: {
        "image": jnp.zeros((4, 4, 3), jnp.uint8).at[1, 2, jnp.int32(3 * state.label)].set(255),
        "number": jnp.int32(6 * state.label) % 2,
    },
    action_space=lambda self, params: spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)]),
    reward=lambda self, state, action: jnp.where(
        action[0] < 2,
        0.1 * (action[0] == jnp.int32(6 * state.label) % 2) + 0.1 * (action[1] == jnp.int32(3 * state.label)),
        jnp.nan,
    ),
)

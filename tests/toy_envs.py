"""Environments whose right answers are known, for `--env-id toy_envs:NAME`."""

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces
from gymnax.wrappers.purerl import GymnaxWrapper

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

pooled = variant(steps_per_world=100)
not_binary = variant(
    binary_observations=10,
    observation_space=lambda self, params: spaces.Box(0, 9, (10,)),
    get_obs=lambda self, state, params: jnp.full(10, state.time),
)
channels_first = variant(
    observation_space=lambda self, params: spaces.Box(0, 1, (4, 4, 3)),
    get_obs=lambda self, state, params: jnp.zeros((3, 4, 4)),
)
growing = variant(step_env=lambda self, key, state, action, params: (jnp.zeros(3), state, 0.0, False, {}))
endless = variant(is_truncated=lambda self, state, params: False)
huge_reward = variant(reward=lambda self, state, action: 1e18)
blinded = variant(get_obs=lambda self, state, params: jnp.array([jnp.where(state.time > 1, jnp.nan, 0), 0]))
unbounded = variant(
    action_space=lambda self, params: spaces.Box(-jnp.inf, jnp.inf, ()),
    reward=lambda self, state, action: -jnp.abs(action - 3),
)


def reporting(info):
    return variant(step_env=lambda self, *inputs: (*Clock.step_env(self, *inputs)[:4], info))


motor = reporting({"faults/motor": 1})
styled = reporting({"reward/goal": 2.0, "reward/style": -3.0, "other/figure": 100.0})
vector_info = reporting({"reward/joints": jnp.ones(2)})


def with_options(**options):
    return variant(options=options)()


class Shifted(GymnaxWrapper):
    """Adds 50 to each observation, and like most wrappers leaves the final one in `info` as it is."""

    def reset(self, key, params):
        obs, state = self._env.reset(key, params)
        return obs + 50, state

    def step(self, key, state, action, params):
        obs, *rest = self._env.step(key, state, action, params)
        return obs + 50, *rest


def shifted():
    return Shifted(Clock()), Params()


@struct.dataclass
class Trail:
    time: int = 0
    now: float = 0
    before: float = 0


def trail_step(self, key, state, action, params):
    state = Trail(state.time + 1, state.now + 0.25, state.now)
    return jnp.array([state.now, state.before]), state, 0.0, False, {}


trail = variant(reset_env=lambda self, key, params: (jnp.zeros(2), Trail()), step_env=trail_step)


class Old(Clock):
    """As for gymnax 0.x: the time limit is part of `is_terminal`, and the parameters inherit a limit of 1."""

    def reset_env(self, key, params):
        return jnp.zeros(2), State(jnp.int32(0), jnp.float32(0))

    def step_env(self, key, state, action, params):
        state = state.replace(time=state.time + 1)
        return jnp.ones(2), state, 1.0, self.is_terminal(state, params), {"discount": self.discount(state, params)}

    def is_terminal(self, state, params):
        return state.time >= 3


class FiveValues(GymnaxWrapper):
    def step(self, key, state, action, params):
        obs, state, reward, terminated, truncated, _ = self._env.step(key, state, action, params)
        return obs, state, reward, terminated | truncated, {}


def only_is_terminal():
    return Old(), environment.EnvParams()


def five_values():
    return FiveValues(Clock()), Params(max_steps_in_episode=3)


timeless = variant(
    reset_env=lambda self, key, params: (jnp.zeros(2), jnp.int32(0)),
    step_env=lambda self, key, count, action, params: (jnp.ones(2), count + 1, 1.0, count == 2, {}),
)


def legal(state, params):
    """Of a branch of two and a branch of three. One choice of each is forbidden, and after `die_at` all are."""
    turn = state.time + jnp.int32(6 * state.label)
    allowed = jnp.concatenate([jnp.arange(2) != turn % 2, jnp.arange(3) != turn % 3])
    return allowed & (state.time != params.nan_at)


class Masked(Clock):
    """Pays for the second branch's number, and gives NaN for an illegal action. At `nan_at` nothing is legal."""

    def get_obs(self, state, params):
        return {"action_mask": legal(state, params), "clock": jnp.array([state.time, state.label])}

    def step_env(self, key, state, action, params):
        allowed = legal(state, params)
        reward = jnp.where((allowed[action[0]] & allowed[2 + action[1]]) | ~allowed.any(), action[1], jnp.nan)
        state = state.replace(time=state.time + 1)
        return self.get_obs(state, params), state, reward, False, {}

    def observation_space(self, params):
        return spaces.Dict({"action_mask": spaces.Box(0, 1, (5,), bool), "clock": spaces.Box(0, 9, (2,))})

    def action_space(self, params):
        return spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)])


def masked():
    return Masked(), Params()


def short_mask():
    return type("ShortMask", (Masked,), {"action_space": Clock.action_space})(), Params()


def bandit():
    """Ten pulls of three arms. One arm pays, and only the reward shows which: at best 9 on average, and 3.3 blind."""
    env, _ = variant(
        get_obs=lambda self, state, params: jnp.zeros(2),
        action_space=lambda self, params: spaces.Discrete(3),
        reward=lambda self, state, action: 1.0 * (action == jnp.int32(3 * state.label)),
    )()
    return env, Params(max_steps_in_episode=10)


def cue():
    """One step. A cue of +-1 picks the first branch's action, and the second branch's best is always the last."""
    env, _ = variant(
        observation_space=lambda self, params: spaces.Box(-1, 1, (1,)),
        get_obs=lambda self, state, params: jnp.where(state.label < 0.5, -1.0, 1.0)[None],
        action_space=lambda self, params: spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)]),
        reward=lambda self, state, action: 1.0 * (action[0] == (state.label >= 0.5)) + (action[1] == 2),
    )()
    return env, Params(die_at=1)


def patience():
    """Two steps. The first action takes 1 at once, or leaves it and is paid 4 a step later."""

    def step_env(self, key, state, action, params):
        first = state.time == 0
        reward = jnp.where(first, 1.0 - action, 4 * state.label)
        state = State(state.time + 1, jnp.float32(action))
        return self.get_obs(state, params), state, reward, ~first, {}

    return variant(step_env=step_env)()


def garden():
    """One step on a map of 5 x 7 tiles. A fruit lies next to the agent, and the move towards it pays."""

    def get_obs(self, state, params):
        fruit, facing = jnp.divmod(jnp.int32(16 * state.label), 4)
        row, column = jnp.array([[2, 2], [2, 4], [1, 3], [3, 3]])[fruit]
        tiles = jax.nn.one_hot(jnp.zeros((5, 7), int).at[row, column].set(1), 2)
        return jnp.concatenate([tiles.ravel(), jnp.ones(1), jax.nn.one_hot(facing, 4)])

    env, _ = variant(
        tile_map=(5, 7, 2),
        facing=71,
        get_obs=get_obs,
        observation_space=lambda self, params: spaces.Box(0, 1, (75,)),
        action_space=lambda self, params: spaces.Discrete(6),
        reward=lambda self, state, action: 1.0 * (action == 1 + jnp.int32(4 * state.label)),
    )()
    return env, Params(die_at=1)


class Named(Masked):
    """Its actions are a Dict that is not in alphabetical order."""

    def step_env(self, key, state, action, params):
        return super().step_env(key, state, (action["turn"], action["fire"]), params)

    def action_space(self, params):
        return spaces.Dict({"turn": spaces.Discrete(2), "fire": spaces.Discrete(3)})


def require_a_cell(free):
    assert (free > 0).all(), "an ended episode has been stepped"
    return jnp.ones(free.shape)


def named():
    return Named(), Params()


stacked = variant(
    observation_space=lambda self, params: spaces.Box(0, 1, (3, 16, 16)),
    get_obs=lambda self, state, params: jnp.zeros((3, 16, 16)),
)
# It takes a cell at each step, and ends when none is left. A further step would look for one for ever.
filling = variant(
    reset_env=lambda self, key, params: (jnp.zeros(2), State(jnp.int32(0), jax.random.randint(key, (), 1, 5))),
    step_env=lambda self, key, state, action, params: (
        jnp.ones(2),
        State(state.time + 1, state.label - 1),
        jax.pure_callback(require_a_cell, jnp.float32(0), state.label, vmap_method="broadcast_all"),
        state.label == 1,
        {},
    ),
)
product = variant(reward=lambda self, state, action: jnp.ones(3) @ jnp.full(3, state.label))

"""Environments that break now and then, must not be stepped once they have ended, or are solved too soon."""

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces


@struct.dataclass
class Params(environment.EnvParams):
    max_steps_in_episode: int = 4
    share: float = 0.004  # of the episodes, which break
    at: int = 2  # 0 is the reset, and 4 the step that ends the episode


@struct.dataclass
class State:
    time: jax.Array
    cursed: jax.Array


class Flaky(environment.Environment):
    """Pays 1 a step. A cursed episode gives infinity in its observation, or else NaN in its reward and its info."""

    def __init__(self, in_obs):
        self.in_obs = in_obs

    def reset_env(self, key, params):
        state = State(jnp.int32(0), jax.random.uniform(key) < params.share)
        return self.get_obs(state, params), state

    def step_env(self, key, state, action, params):
        state = state.replace(time=state.time + 1)
        reward = jnp.where(state.cursed & (state.time == params.at) & (not self.in_obs), jnp.nan, 1.0)
        return self.get_obs(state, params), state, reward, False, {"info/reward": reward}

    def get_obs(self, state, params):
        return jnp.where(state.cursed & (state.time == params.at) & self.in_obs, jnp.inf, jnp.array([state.time, 1.0]))

    def observation_space(self, params):
        return spaces.Box(-jnp.inf, jnp.inf, (2,))

    def action_space(self, params):
        return spaces.Discrete(2)


def flaky(in_obs=False):
    return Flaky(in_obs), Params()


@struct.dataclass
class Board:
    time: jax.Array
    taken: jax.Array


class Filling(Flaky):
    """Each step draws cells until it finds a free one, and the game ends when none is left.

    Past the end it would draw for ever. So that a test fails instead, it gives up after 1,000 draws and counts that.
    """

    stuck = []

    def reset_env(self, key, params):
        return jnp.zeros(2), Board(jnp.int32(0), jnp.arange(6) < jax.random.randint(key, (), 0, 6))

    def step_env(self, key, state, action, params):
        cell = lambda draws: jax.random.randint(jax.random.fold_in(key, draws), (), 0, 6)
        draws = jax.lax.while_loop(lambda draws: state.taken[cell(draws)] & (draws < 1000), lambda n: n + 1, 0)
        jax.debug.callback(lambda draws: self.stuck.append(int(draws) == 1000), draws)
        state = Board(state.time + 1, state.taken.at[cell(draws)].set(True))
        return jnp.zeros(2), state, 1.0, state.taken.all(), {}


def filling():
    return Filling(False), Params(max_steps_in_episode=99)


class Cue(Flaky):
    """One step. The first branch must match a cue, which stands beside larger constants, and the second must be 3."""

    def reset_env(self, key, params):
        state = State(jnp.int32(0), jax.random.bernoulli(key))
        return self.get_obs(state, params), state

    def step_env(self, key, state, action, params):
        return self.get_obs(state, params), state, 1.0 * (action[0] == state.cursed) + (action[1] == 3), True, {}

    def get_obs(self, state, params):
        return {"cue": jnp.where(state.cursed, 1.0, -1.0)[None], "rest": jnp.full(7, 3.0)}

    def observation_space(self, params):
        return spaces.Dict({"cue": spaces.Box(-1, 1, (1,)), "rest": spaces.Box(0, 9, (7,))})

    def action_space(self, params):
        return spaces.Tuple([spaces.Discrete(2), spaces.Discrete(5)])


def cue():
    return Cue(False), Params()

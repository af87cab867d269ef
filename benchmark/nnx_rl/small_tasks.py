"""A family of one-step tasks that every script's defaults must learn. It is the suite `defaults` of reproduce.py."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces
from jax import Array

BEST = 3  # of the second branch's five choices


@struct.dataclass
class Params(environment.EnvParams):
    max_steps_in_episode: int = 2
    scale: float = 1.0  # of the cue
    offset: float = 0.0  # of the whole observation
    reward_scale: float = 1.0
    reward_offset: float = 0.0


@struct.dataclass
class State:
    time: Array
    side: Array  # 0 or 1


class Cue(environment.Environment):
    """A cue of -1 or 1 beside some zeros. The first branch must match it, and the second has one best choice."""

    def __init__(self, padding: int):
        self.padding = padding

    def reset_env(self, key: Array, params: Any) -> tuple:
        state = State(jnp.int32(0), jax.random.randint(key, (), 0, 2))
        return self.get_obs(state, params), state

    def step_env(self, key: Array, state: Any, action: Any, params: Any) -> tuple:
        right = jnp.array([action[0] == state.side, action[1] == BEST])
        reward = params.reward_scale * right.sum() + params.reward_offset
        return self.get_obs(state, params), state, reward, True, {"success": right.all()}

    def get_obs(self, state: Any, params: Any = None, key: Any = None) -> Array:
        return jnp.zeros(1 + self.padding).at[0].set(params.scale * (2 * state.side - 1)) + params.offset

    def observation_space(self, params: Any) -> spaces.Box:
        return spaces.Box(-jnp.inf, jnp.inf, (1 + self.padding,))

    def action_space(self, params: Any) -> spaces.Tuple:
        return spaces.Tuple([spaces.Discrete(2), spaces.Discrete(5)])


def cue(padding: int = 6) -> tuple[Cue, Params]:
    return Cue(padding), Params()

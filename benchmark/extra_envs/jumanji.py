"""jumanji/NAME. Where a task has several agents, one policy moves them all and is paid the sum of their rewards."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jumanji
import numpy as np
from gymnasium import spaces
from jax import Array

from extra_envs.adapter import NO_LIMIT, Adapter, limit, require_known


class State(NamedTuple):
    inner: Any
    time: Array
    truncated: Array


class Jumanji(Adapter):
    def __init__(self, inner: Any):
        self.inner = inner
        self.sizes = np.ravel(inner.action_spec.num_values).tolist()
        mask = getattr(inner.observation_spec, "action_mask", None)
        # A mask either has an axis for each part of the action, as in Sudoku, or a row for each agent.
        self.joint = mask is not None and list(mask.shape) == self.sizes

    def reset_env(self, key: Array, params: Any) -> tuple:
        inner, timestep = self.inner.reset(jax.random.key_data(key))
        return self.entries(timestep.observation), State(inner, jnp.int32(0), jnp.bool(False))

    def step_env(self, key: Array, state: Any, action: Any, params: Any) -> tuple:
        spec = self.inner.action_spec
        parts = jnp.unravel_index(action[0], self.sizes) if self.joint else action
        inner, timestep = self.inner.step(state.inner, jnp.array(parts, spec.dtype).reshape(spec.shape))
        obs = self.entries(timestep.observation)
        time = state.time + 1
        # jumanji reports most time limits as terminations, and lets a trapped agent play on.
        timed_out = (time >= params.max_steps_in_episode) | (timestep.last() & jnp.any(timestep.discount > 0))
        trapped = "action_mask" in obs and ~obs["action_mask"].reshape(len(action), -1).any(-1).all()
        terminated = (timestep.last() & ~timed_out) | trapped
        return obs, State(inner, time, timed_out), jnp.sum(timestep.reward), terminated, {}

    def is_truncated(self, state: Any, params: Any) -> Array:
        return state.truncated

    def entries(self, observation: Any) -> dict[str, Array]:
        leaves = jax.tree.leaves_with_path(observation)
        obs = {jax.tree_util.keystr(path, simple=True, separator="."): jnp.float32(x) for path, x in leaves}
        if "step_count" in obs:  # as a share of the limit, to be of the other entries' size
            obs["step_count"] /= getattr(self.inner, "time_limit", 1)
        return obs

    def action_space(self, params: Any) -> spaces.Tuple:
        return spaces.Tuple(map(spaces.Discrete, [math.prod(self.sizes)] if self.joint else self.sizes))


def make(name: str, **options: Any) -> tuple[Jumanji, Any]:
    require_known(name, jumanji.registered_environments())
    inner = jumanji.make(name, **options)
    if not hasattr(inner.action_spec, "num_values"):
        raise ValueError(f"{name} has no discrete actions, and only those of jumanji are adapted")
    return Jumanji(inner), limit(getattr(inner, "time_limit", NO_LIMIT))

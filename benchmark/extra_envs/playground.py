"""playground/NAME: MuJoCo Playground, on MJX."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from gymnasium import spaces
from jax import Array
from mujoco_playground import registry

from extra_envs.adapter import Adapter, limit, require_known


class State(NamedTuple):
    inner: Any
    time: Array


class Playground(Adapter):
    def __init__(self, inner: Any, action_repeat: int):
        self.inner = inner
        self.action_repeat = action_repeat

    def reset_env(self, key: Array, params: Any) -> tuple:
        state = State(self.inner.reset(key), jnp.int32(0))
        return self.get_obs(state), state

    def step_env(self, key: Array, state: Any, action: Any, params: Any) -> tuple:
        inner = jax.tree.map(lambda x: x, state.inner)  # a step edits its argument's dicts
        reward = jnp.float32(0)
        for _ in range(self.action_repeat):
            inner = self.inner.step(inner, action)
            reward += inner.reward
        state = State(inner, state.time + self.action_repeat)
        return self.get_obs(state), state, reward, inner.done > 0, {}

    def is_truncated(self, state: Any, params: Any) -> Array:
        return state.time >= params.max_steps_in_episode

    def get_obs(self, state: Any, params: Any = None, key: Any = None) -> Array:
        """Without `privileged_state`, which a real robot does not have."""
        obs = state.inner.obs
        return obs["state"] if isinstance(obs, dict) else obs

    def action_space(self, params: Any) -> spaces.Box:
        return spaces.Box(-1.0, 1.0, (self.inner.action_size,))


def make(name: str, **overrides: Any) -> tuple[Playground, Any]:
    require_known(name, registry.ALL_ENVS)
    config = registry.get_default_config(name)
    config.update_from_flattened_dict({"impl": "jax"} | overrides)
    return Playground(registry.load(name, config), config.action_repeat), limit(config.episode_length)

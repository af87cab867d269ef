"""xminigrid/NAME: XLand-MiniGrid. The tile and the colour of each cell in view are one-hot."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xminigrid
from gymnasium import spaces
from jax import Array
from xminigrid.core.constants import NUM_COLORS, NUM_TILES

from extra_envs.adapter import Adapter, limit, require_known


class XMiniGrid(Adapter):
    def __init__(self, inner: Any, settings: Any):
        self.inner = inner
        self.settings = settings

    def reset_env(self, key: Array, params: Any) -> tuple:
        state = self.inner.reset(self.settings, key)
        return self.get_obs(state), state

    def step_env(self, key: Array, state: Any, action: Any, params: Any) -> tuple:
        state = self.inner.step(self.settings, state, action)
        return self.get_obs(state), state, state.reward, state.discount == 0, {"success": state.reward > 0}

    def is_truncated(self, state: Any, params: Any) -> Array:
        return state.state.step_num >= params.max_steps_in_episode

    def get_obs(self, state: Any, params: Any = None, key: Any = None) -> Array:
        layers = [jax.nn.one_hot(state.observation[..., i], size) for i, size in enumerate((NUM_TILES, NUM_COLORS))]
        return jnp.concatenate(layers, axis=-1).ravel()

    def action_space(self, params: Any) -> spaces.Discrete:
        return spaces.Discrete(self.inner.num_actions(self.settings))

    def render(self, state: Any, params: Any) -> np.ndarray:
        return self.inner.render(self.settings, state)


def make(name: str, **options: Any) -> tuple[XMiniGrid, Any]:
    require_known(name, xminigrid.registered_environments())
    settings: Any
    inner, settings = xminigrid.make(name, **options)
    return XMiniGrid(inner, settings), limit(settings.max_steps)

"""navix/NAME: MiniGrid in JAX, seen in the first person. The tag, colour and state of each cell are one-hot."""

from typing import Any

import jax
import jax.numpy as jnp
import navix
from gymnasium import spaces
from jax import Array

from extra_envs.adapter import Adapter, limit, require_known

CODES = (11, 6, 4)  # how many tags, colours and states there are


class Navix(Adapter):
    def __init__(self, inner: Any):
        self.inner = inner

    def reset_env(self, key: Array, params: Any) -> tuple:
        state = self.inner.reset(jax.random.key_data(key))
        return self.get_obs(state), state

    def step_env(self, key: Array, state: Any, action: Any, params: Any) -> tuple:
        state = self.inner._step(state, action)  # `step` would also compute a reset
        terminated = state.is_termination()
        return self.get_obs(state), state, state.reward, terminated, {"success": terminated & (state.reward > 0)}

    def is_truncated(self, state: Any, params: Any) -> Array:
        return state.is_truncation()

    def get_obs(self, state: Any, params: Any = None, key: Any = None) -> Array:
        layers = [jax.nn.one_hot(state.observation[..., i], size) for i, size in enumerate(CODES)]
        return jnp.concatenate(layers, axis=-1).ravel()

    def action_space(self, params: Any) -> spaces.Discrete:
        return spaces.Discrete(len(self.inner.action_set))


def make(name: str, **options: Any) -> tuple[Navix, Any]:
    require_known(name, navix.registry())
    inner = navix.make(name, observation_fn=navix.observations.symbolic_first_person, **options)
    return Navix(inner), limit(inner.max_steps)

"""pgx/NAME: the games of pgx that have one player."""

from typing import Any

import jax.numpy as jnp
import pgx
from gymnasium import spaces
from jax import Array

from extra_envs.adapter import NO_LIMIT, Adapter, limit, require_known


class Pgx(Adapter):
    def __init__(self, inner: Any):
        self.inner = inner

    def reset_env(self, key: Array, params: Any) -> tuple:
        state = self.inner.init(key)
        return self.get_obs(state), state

    def step_env(self, key: Array, state: Any, action: Any, params: Any) -> tuple:
        state = self.inner.step(state, action, key)
        return self.get_obs(state), state, state.rewards[0], state.terminated, {}

    def is_truncated(self, state: Any, params: Any) -> Array:
        return state.truncated | (state._step_count >= params.max_steps_in_episode)

    def get_obs(self, state: Any, params: Any = None, key: Any = None) -> dict[str, Array]:
        return {"action_mask": jnp.float32(state.legal_action_mask), "board": jnp.float32(state.observation)}

    def action_space(self, params: Any) -> spaces.Discrete:
        return spaces.Discrete(self.inner.num_actions)


def make(name: str, max_steps_in_episode: int = NO_LIMIT) -> tuple[Pgx, Any]:
    require_known(name, pgx.available_envs())
    inner = pgx.make(name)  # type: ignore[arg-type]
    if inner.num_players != 1:
        raise ValueError(f"{name} has {inner.num_players} players, and only games for one can be trained")
    return Pgx(inner), limit(max_steps_in_episode)

"""Three tasks that need memory, and examples of bringing your own environment.

    python ppo_trxl_nnx.py --env-id nnx_rl.memory_tasks:proof_of_memory
    python ppo_trxl_nnx.py --env-id nnx_rl.memory_tasks:masked_cartpole
    python ppo_trxl_nnx.py --env-id nnx_rl.memory_tasks:minigrid_memory

A factory returns a gymnax `(env, params)`. These show one written from nothing, one that changes a gymnax
environment, and one from another library.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces
from gymnax.environments.classic_control import CartPole
from jax import Array


@struct.dataclass
class Corridor:
    time: Array
    cell: Array  # -5 to 5, in steps of 0.2
    good_end: Array  # -1 or 1


class ProofOfMemory(environment.Environment):
    """Walk to the end of a corridor that was labelled good while the agent could not yet move."""

    def reset_env(self, key: Array, params: Any) -> tuple:
        cell_key, end_key = jax.random.split(key)
        state = Corridor(jnp.int32(0), jax.random.randint(cell_key, (), -2, 3), jax.random.rademacher(end_key, ()))
        return self.get_obs(state), state

    def step_env(self, key: Array, state: Any, action: Any, params: Any) -> tuple:
        moves = state.time >= 2
        state = Corridor(state.time + 1, state.cell + moves * (2 * action - 1), state.good_end)
        terminated, success = jnp.abs(state.cell) == 5, state.cell == 5 * state.good_end
        reward = jnp.where(terminated, jnp.where(success, 1.6, -1.6), -0.1 * moves)
        return self.get_obs(state), state, reward, terminated, {"success": success}

    def get_obs(self, state: Any, params: Any = None, key: Any = None) -> Array:
        label = state.good_end * (state.time <= 2)
        return jnp.array([-label, 0.2 * state.cell, label])

    def observation_space(self, params: Any) -> spaces.Box:
        return spaces.Box(-1.0, 1.0, (3,))

    def action_space(self, params: Any) -> spaces.Discrete:
        return spaces.Discrete(2)


def proof_of_memory() -> tuple[Any, Any]:
    return ProofOfMemory(), environment.EnvParams(max_steps_in_episode=32)


class MaskedCartPole(CartPole):
    """CartPole with both velocities hidden."""

    def get_obs(self, state: Any, params: Any = None, key: Any = None) -> Array:
        return jnp.array([state.x, 0.0, state.theta, 0.0])


def masked_cartpole() -> tuple[Any, Any]:
    env = MaskedCartPole()
    return env, env.default_params.replace(max_steps_in_episode=200)


def minigrid_memory(size: int = 8) -> tuple[Any, Any]:
    """See an object, walk down a corridor, and turn to its twin. Sizes: 8, 16, 32, 64, 128."""
    from extra_envs.xminigrid import make

    return make(f"MiniGrid-MemoryS{size}")

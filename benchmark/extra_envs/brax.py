"""What brax needs before it works with this JAX, and what its robots gain: a distance, and hidden velocities."""

import contextlib
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import jax.numpy as jnp
from jax import Array

from extra_envs.imports import deferring
from extra_envs.options import UsageError

# Their observations end with the velocity of every joint, and hold no other.
CAN_HIDE_VELOCITIES = ("ant", "halfcheetah", "hopper", "inverted_pendulum", "swimmer", "walker2d")


def import_mjx_without_warp() -> None:
    """Its Warp back end, which cannot be trained on, is most of its import. MJX prints that it is missing."""
    if "warp" not in sys.modules:
        sys.modules["warp"] = None  # type: ignore[assignment]
        with contextlib.redirect_stdout(None), deferring("scipy.ndimage"):  # for trimesh's voxels
            import_module("mujoco.mjx")
        del sys.modules["warp"]


def mend_fluids() -> None:
    """brax.fluid passes `clip` a keyword that is gone."""
    clip = lambda x, **low: jnp.clip(x, *low.values())
    vars(import_module("brax.fluid"))["jp"] = SimpleNamespace(**vars(jnp) | {"clip": clip})


def make(
    name: str, factory: Callable, /, max_steps_in_episode: int = 1000, velocities: bool = True, **options: Any
) -> tuple[Any, Any]:
    """The robot of a script's factory. Without `velocities`, they are observed as zeros."""
    if not velocities and name not in CAN_HIDE_VELOCITIES:
        raise UsageError(f"--env-kwargs velocities False is only for {', '.join(CAN_HIDE_VELOCITIES)}")
    if name == "swimmer":
        options = {"backend": "generalized"} | options  # it has no other
    env, params = factory(max_steps_in_episode=max_steps_in_episode, **options)
    plain: Any = type(env)

    def shown(obs: Array) -> Array:
        return obs if velocities else obs.at[-env.brax.sys.qd_size() :].set(0)

    class Robot(plain):
        def reset_env(self, key: Array, params: Any) -> tuple:
            obs, state = super().reset_env(key, params)
            return shown(obs), state

        def step_env(self, key: Array, state: Any, action: Array, params: Any) -> tuple:
            obs, state, reward, terminated, info = super().step_env(key, state, action, params)
            metrics = state[0].metrics
            if "x_position" in metrics:
                info = info | {"charts/distance": metrics["x_position"]}
            return shown(obs), state, reward, terminated, info

    return Robot(), params


def mended(env_id: str, factory: Callable) -> Callable:
    mend_fluids()
    return partial(make, env_id.removeprefix("brax/"), factory)

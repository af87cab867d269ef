"""What brax needs before it works with this JAX."""

import contextlib
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import jax.numpy as jnp

from extra_envs.imports import deferring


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


def mended(env_id: str, factory: Callable) -> Callable:
    mend_fluids()
    return partial(factory, backend="generalized") if env_id == "brax/swimmer" else factory  # it has no other

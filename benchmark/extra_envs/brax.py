"""What brax needs before it works with this JAX."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import jax.numpy as jnp


def mend_fluids() -> None:
    """brax.fluid passes `clip` a keyword that is gone."""
    clip = lambda x, **low: jnp.clip(x, *low.values())
    vars(import_module("brax.fluid"))["jp"] = SimpleNamespace(**vars(jnp) | {"clip": clip})


def mended(env_id: str, factory: Callable) -> Callable:
    mend_fluids()
    return partial(factory, backend="generalized") if env_id == "brax/swimmer" else factory  # it has no other

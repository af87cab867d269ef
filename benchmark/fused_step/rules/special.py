"""Functions that JAX or XLA write with simpler ones. These take the same steps, and so round and overflow alike."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core.primitives import random_gamma_p

from fused_step.rules.registry import DECOMPOSITIONS

# Lanczos's series for the gamma function, with g = 7.
LANCZOS_SHIFT = 7.5
LANCZOS_TERMS = [676.520368121885, -1259.1392167224028, 771.3234287776531, -176.6150291621406, 12.507343278686905]
LANCZOS_TERMS += [-0.13857109526572012, 9.984369578019572e-6, 1.5056327351493116e-7]


def lgamma(given: jax.Array) -> jax.Array:
    """Below 1/2, by Euler's reflection."""
    x = given.astype(jnp.float32)
    reflected = x < 0.5
    z = jnp.where(reflected, -x, x - 1)
    series = jnp.ones_like(x)
    for number, term in enumerate(LANCZOS_TERMS, 1):
        series += term / (z + number)
    log_t = math.log(LANCZOS_SHIFT) + jnp.log1p(z / LANCZOS_SHIFT)
    direct = (z + 0.5 - (z + LANCZOS_SHIFT) / log_t) * log_t + math.log(2 * math.pi) / 2 + jnp.log(series)
    fraction = abs(x) - jnp.floor(abs(x))
    log_sine = jnp.log(jnp.sin(math.pi * jnp.where(fraction > 0.5, 1 - fraction, fraction)))
    reflection = jnp.where(jnp.isfinite(log_sine), math.log(math.pi) - log_sine - direct, -log_sine)
    return jnp.where(jnp.isinf(x), jnp.inf, jnp.where(reflected, reflection, direct)).astype(given.dtype)


def nextafter(x: jax.Array, towards: jax.Array) -> jax.Array:
    """Floats of one sign are in the order of their bits."""
    integer = jnp.dtype(f"int{8 * x.dtype.itemsize}")
    bits, goal = (lax.bitcast_convert_type(y, integer) for y in jnp.broadcast_arrays(x, towards))
    size, goal_size = bits & jnp.iinfo(integer).max, goal & jnp.iinfo(integer).max
    inwards = ((bits < 0) != (goal < 0)) | (size > goal_size)
    moved = jnp.where(size == 0, (goal ^ goal_size) | 1, jnp.where(inwards, bits - 1, bits + 1))
    result = lax.bitcast_convert_type(jnp.where(x == towards, goal, moved), x.dtype)
    return jnp.where(jnp.isnan(x) | jnp.isnan(towards), jnp.nan, result)


def exp2(x: jax.Array, **_: Any) -> jax.Array:
    return jnp.exp(math.log(2) * x)


def logistic(x: jax.Array, **_: Any) -> jax.Array:
    return 1 / (1 + jnp.exp(-x))


DECOMPOSITIONS |= {"lgamma": lgamma, "nextafter": nextafter, "exp2": exp2, "logistic": logistic}
DECOMPOSITIONS["random_gamma"] = random_gamma_p.impl

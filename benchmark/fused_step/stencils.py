"""A small convolution of each channel by itself, as a sum of shifted copies. Craftax makes its worlds with two.

XLA's CPU convolution is made for many channels, and takes over ten times as long on these.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

MAX_TAPS = 25


def is_a_stencil(equation: Any) -> bool:
    if equation.primitive.name != "conv_general_dilated":
        return False
    params = equation.params
    kernel = equation.invars[1].aval
    outputs, inputs, *window = (kernel.shape[axis] for axis in params["dimension_numbers"].rhs_spec)
    steps = {*params["window_strides"], *params["lhs_dilation"], *params["rhs_dilation"], params["batch_group_count"]}
    is_float32 = kernel.dtype == equation.outvars[0].aval.dtype == np.float32
    is_by_channel = inputs == 1 and outputs == params["feature_group_count"]
    is_empty = not equation.outvars[0].aval.size
    return is_float32 and is_by_channel and steps == {1} and 0 < math.prod(window) <= MAX_TAPS and not is_empty


def stencil(images: jax.Array, kernel: jax.Array, dimension_numbers: Any, padding: Any, **_: Any) -> jax.Array:
    images = jnp.transpose(images, dimension_numbers.lhs_spec)  # [batch, channels, ...]
    kernel = jnp.transpose(kernel, dimension_numbers.rhs_spec)  # [channels, 1, ...]
    borders = [(before, after, 0) for before, after in [(0, 0), (0, 0), *padding]]
    padded = jax.lax.pad(images, np.float32(0), borders)
    window = kernel.shape[2:]
    sizes = np.subtract(padded.shape[2:], window) + 1
    terms = []
    for tap in np.ndindex(window):
        weights = kernel[:, 0, *tap].reshape(-1, *[1] * len(window))
        terms.append(weights * padded[..., *map(slice, tap, tap + sizes)])
    return jnp.transpose(sum(terms[1:], terms[0]), np.argsort(dimension_numbers.out_spec).tolist())

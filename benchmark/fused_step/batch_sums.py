"""The sums over a minibatch that a layer's gradient is made of: inputs.T @ gradient, and the gradient's columns.

For the first, XLA transposes an operand. For both, it computes the gradient again, a column at a time.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fused_step.emitters import cuda
from fused_step.emitters.text import Source, header
from fused_step.launch import launch

MIN_ROWS = 128
WIDEST = 16  # lanes
TASK = 48  # rows of the result that a thread takes at a time
CALL = f"outer_products((int*)buffer2, (float*)buffer3, (float*)buffer4, (float*)buffer5, row * {TASK}, {TASK});"


def summed_axes(equation: Any) -> list[tuple[int, ...]]:
    """Of each operand, if this is a sum or a plain product."""
    if equation.primitive.name == "reduce_sum":
        return [equation.params["axes"]]
    if equation.primitive.name == "dot_general" and not any(equation.params["dimension_numbers"][1]):
        return [*equation.params["dimension_numbers"][0]]
    return []


def is_a_batch_sum(equation: Any) -> bool:
    """Whether it sums over leading axes, and the rest of an operand fills whole vectors."""
    axes = summed_axes(equation)
    if not axes or any(tuple(each) != tuple(range(len(each))) for each in axes):
        return False
    types = [var.aval for var in (*equation.invars, *equation.outvars)]
    if any(x.dtype != np.float32 or not x.size for x in types):
        return False
    rows = math.prod(types[0].shape[: len(axes[0])])
    return rows >= MIN_ROWS and any(x.size // rows % WIDEST == 0 for x in types[:-1])


def outer_products(left: jax.Array, right: jax.Array) -> jax.Array:
    """left.T @ right, whose columns fill whole vectors."""
    sizes = np.array([*left.shape, right.shape[1]], np.int32)
    text = cuda.kernel([CALL], 1, 6, on_gpu=False, declarations=[header("batch_sums.h")], work=100_000)
    result = jax.ShapeDtypeStruct((left.shape[1], right.shape[1]), "float32")
    tasks = jnp.ones(math.ceil(left.shape[1] / TASK), bool)
    return launch(Source(text), "rows", tasks, [sizes, left, right], [result], {})[0]


def batch_sum(equation: Any, operands: list) -> jax.Array:
    rows = math.prod(operands[0].shape[: len(summed_axes(equation)[0])])
    first, *others = (x.reshape(rows, -1) for x in operands)
    second = others[0] if others else jnp.ones((rows, 1), "float32")
    # JAX transposes a layer's gradient next, so that the two cancel.
    flat = outer_products(second, first).T if first.shape[1] % WIDEST == 0 else outer_products(first, second)
    return flat.reshape(equation.outvars[0].aval.shape)

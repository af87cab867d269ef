"""A layer's product with packed bits, and the gradient of its weights, as sums over the bits that are set."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fused_step.bits import View
from fused_step.emitters import cuda
from fused_step.emitters.text import Source, header
from fused_step.launch import launch

MIN_PLACES = 64
MAX_FLOATS = 1 / 8  # as a share of the places
# A gradient's threads take blocks of its columns, and shares of the rows. The sizes alone fix both, and so the sum.
MAX_BLOCK = 64
MAX_SHARES = 16
MAX_PARTIAL_SUMS = 2**20
MIN_SHARE = 256

FORWARD = """
float* result = (float*)buffer8 + row * LINES * COLUMNS;
for (int i = 0; i < LINES * COLUMNS; i++) result[i] = 0;
each_input(buffers, row, [&](float value, long line, long input) {
  add_scaled<COLUMNS>(result + line * COLUMNS, value, (const float*)buffer7 + input * COLUMNS);
});"""
BACKWARD = """
const long share = row / (COLUMNS / BLOCK), first = row % (COLUMNS / BLOCK) * BLOCK;
float* result = (float*)buffer8 + share * INPUTS * COLUMNS + first;
for (int input = 0; input < INPUTS; input++)
  for (int i = 0; i < BLOCK; i++) result[input * COLUMNS + i] = 0;
for (long sample = share * ROWS / SHARES; sample < (share + 1) * ROWS / SHARES; sample++) {
  const float* gradient = (const float*)buffer7 + sample * LINES * COLUMNS + first;
  each_input(buffers, sample, [&](float value, long line, long input) {
    add_scaled<BLOCK>(result + input * COLUMNS, value, gradient + line * COLUMNS);
  });
}"""


def run(body: str, view: View, inputs: int, other: jax.Array, tasks: int, shape: tuple, **sizes: int) -> jax.Array:
    """The view is a matrix [rows * lines, inputs]. The buffers are those that bits.h names, `other`, and the result."""
    floats = view.float_rows()
    uses = np.bincount(view.places, minlength=view.bits + floats.shape[1])
    is_used = np.packbits(uses[: view.bits] > 0)
    starts = np.int32(np.append(0, uses.cumsum()))
    cells = np.int32(np.stack(np.divmod(np.argsort(view.places, kind="stable"), inputs), axis=1))
    sizes |= {"BYTES": view.bits // 8, "FLOATS": floats.shape[1], "COLUMNS": other.shape[1]}
    sizes |= {"INPUTS": inputs, "LINES": len(view.places) // inputs}
    declarations = [*(f"static const long {name} = {size};" for name, size in sizes.items()), header("bits.h")]
    work = 1 + view.rows * len(view.places) * other.shape[1] // (64 * tasks)
    source = Source(cuda.kernel([body], 1, 9, on_gpu=False, declarations=declarations, work=work))
    buffers = [view.packed, floats if floats.size else jnp.zeros(1), is_used, starts, cells, other]
    return launch(source, "rows", jnp.ones(tasks, bool), buffers, [jax.ShapeDtypeStruct(shape, "float32")], {})[0]


def forward(view: View, weights: jax.Array) -> jax.Array:
    """X @ weights."""
    inputs, columns = weights.shape
    return run(FORWARD, view, inputs, weights, view.rows, (view.rows * len(view.places) // inputs, columns))


def backward(view: View, gradient: jax.Array) -> jax.Array:
    """X.T @ gradient."""
    lines, columns = gradient.shape
    inputs = view.rows * len(view.places) // lines
    block = next(size for size in range(MAX_BLOCK, 0, -1) if columns % size == 0)
    block = block if block % 16 == 0 else columns
    shares = max(min(MAX_SHARES, lines // MIN_SHARE, MAX_PARTIAL_SUMS // (inputs * columns)), 1)
    sizes = {"ROWS": view.rows, "SHARES": shares, "BLOCK": block}
    partial_sums = run(BACKWARD, view, inputs, gradient, shares * columns // block, (shares, inputs, columns), **sizes)
    return sum(partial_sums[1:], partial_sums[0])


def product(equation: Any, operands: list, views: list[View | None]) -> jax.Array | None:
    """The result of a `dot_general` that sums over a view's last axes or its first. None for any other."""
    contracted, batched = equation.params["dimension_numbers"]
    result = equation.outvars[0].aval
    side = 0 if views[0] else 1
    view = views[side]
    if view is None or any(batched) or any(x.dtype != np.float32 or not x.size for x in (*operands, result)):
        return None
    if len(view.places) < MIN_PLACES or np.mean(view.places >= view.bits) > MAX_FLOATS:
        return None
    shape = operands[side].shape
    other = operands[1 - side]
    own_axes = sorted(contracted[side])
    other_axes = [contracted[1 - side][i] for i in np.argsort(contracted[side])]
    summed = math.prod(shape[axis] for axis in own_axes)
    matrix = jnp.moveaxis(other, other_axes, range(len(other_axes))).reshape(summed, -1)
    if own_axes == [*range(len(shape) - len(own_axes), len(shape))] and len(view.places) % summed == 0:
        flat = forward(view, matrix)
    elif own_axes == [*range(len(own_axes))] and summed % view.rows == 0:
        flat = backward(view, matrix)
    else:
        return None
    return (flat.T if side else flat).reshape(result.shape)

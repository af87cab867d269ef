"""A radix sort for the keys that `jax.random.permutation` draws. Its order is exactly that of XLA's stable sort."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from fused_step.emitters import cuda
from fused_step.emitters.text import Source
from fused_step.kernel import over_rows
from fused_step.launch import launch

MIN_SIZE = 256
PASSES = """
unsigned* keys[] = {(unsigned*)buffer4 + row * SIZE, (unsigned*)buffer6 + row * SIZE};
unsigned* values[] = {(unsigned*)buffer5 + row * SIZE, (unsigned*)buffer7 + row * SIZE};
for (int byte = 0; byte < 4; byte++) {
  const int from = byte % 2, to = 1 - from;
  int places[257] = {};
  FOR_EACH(i, SIZE) places[(keys[from][i] >> 8 * byte & 255) + 1]++;
  FOR_EACH(digit, 256) places[digit + 1] += places[digit];
  FOR_EACH(i, SIZE) {
    const int place = places[keys[from][i] >> 8 * byte & 255]++;
    keys[to][place] = keys[from][i];
    values[to][place] = values[from][i];
  }
}"""


def is_a_shuffle(equation: Any) -> bool:
    types = [str(var.aval.dtype) for var in equation.invars]
    if equation.primitive.name != "sort" or types != ["uint32", "int32"] or equation.params["num_keys"] != 1:
        return False
    shape = equation.invars[0].aval.shape
    return len(shape) == 1 and shape[0] >= MIN_SIZE


def sort_rows(size: int, keys: jax.Array, values: jax.Array) -> Sequence[jax.Array]:
    """The buffers are the two arrays, the results in their memory, and as much again to work in."""
    source = Source(cuda.kernel([f"const int SIZE = {size};", PASSES], 1, 8, on_gpu=False))
    outputs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (keys, values)] * 2
    return launch(source, "rows", jnp.ones(len(keys), bool), [keys, values], outputs, {0: 0, 1: 1})[:2]


def radix_sort(keys: jax.Array, values: jax.Array) -> list[jax.Array]:
    return [x[0] for x in over_rows(partial(sort_rows, len(keys)))(keys[None], values[None])]

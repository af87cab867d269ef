"""Matrix products. A small one is written out, and so is a sparse one, without its zeros. The rest are loops."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from fused_step.arrays import WRITTEN_OUT, Array, following, in_memory, of_scalars, scalars_of
from fused_step.indices import Index, joined, points, ravel, unravel
from fused_step.memory import Cell, Loop, Memory, Routine, Write, loop_node
from fused_step.rules.axes import total
from fused_step.rules.elementwise import each, fit
from fused_step.rules.registry import Type, rule
from fused_step.scalars import (
    BOOL,
    FLOAT,
    GRAPH,
    Scalar,
    const,
    convert,
    counter,
    from_zero,
    held_as,
    is_zero,
    joint_poison,
    keeping_signs,
    parts_of,
    poison_of,
    require,
)

LOOP_FROM = 1500  # multiplications from which a product is a loop
MAX_LOOP_BODY = 1024
MAX_SPARSE = 16_000  # multiplications that are written out, and cells that are looked at for zeros
SPARSE_SHARE = 0.4  # of the result's cells, which a term may reach and still be written out
TILE = (4, 3)  # as in runtime.h


@rule("dot_general")
def dot_general(out: Type, x: Array, y: Array, dimension_numbers: Any, **_: Any) -> Array:
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    sizes = [x.shape[axis] for axis in x_summed]
    terms = math.prod(sizes)
    require(out.dtype != BOOL, "dot_general in bool")
    dtype = held_as(out.dtype)
    x_end = len(x.shape) - len(x_summed)

    def cell(index: Index) -> Scalar:
        batch = index[: len(x_batch)]

        def product(inner: Index) -> Scalar:
            left = x.at(joined([*x_summed, *x_batch], [*inner, *batch], index[len(batch) : x_end]))
            right = y.at(joined([*y_summed, *y_batch], [*inner, *batch], index[x_end:]))
            return convert(left, dtype) * convert(right, dtype)

        return fit(total("add", sizes, product, index, unrolled=terms <= 128), out.dtype) if terms else const(0, dtype)

    size = math.prod(out.shape)
    if terms <= 6 or size <= 6 or size * terms < LOOP_FROM:
        result = Array(out.shape, cell)
        result.unrolled |= size <= MAX_LOOP_BODY and not GRAPH.simd
        return result
    if not x_batch and out.dtype == x.dtype == y.dtype == FLOAT:
        left = as_matrix(x, x_summed, out.shape[:x_end])
        right = as_matrix(y, y_summed, out.shape[x_end:])
        with keeping_signs(False):  # as no term's sign shows in a sum
            found = sparse_product(left, right) or tiled_product(left, right)
        if found:
            place = lambda i: [ravel(i[:x_end], out.shape[:x_end]), ravel(i[x_end:], out.shape[x_end:])]
            result = following(found.view(out.shape, place), [found])
            return following(each(from_zero, out, result), [result]) if GRAPH.keeps_signs else result
    rows = math.prod(out.shape[:x_end])
    if rows < 4 or size // rows * terms > MAX_LOOP_BODY:
        return by_rows(out, cell, len(out.shape))
    return by_rows(out, cell, x_end)


def by_rows(out: Type, cell: Callable[[Index], Scalar], row_axes: int) -> Array:
    rows = math.prod(out.shape[:row_axes])
    trip = counter(rows)
    row = unravel(trip, out.shape[:row_axes])
    columns = points(out.shape[row_axes:])
    cells = [Cell(trip * len(columns) + number, cell([*row, *column])) for number, column in enumerate(columns)]
    memory = Memory(held_as(out.dtype), rows * len(columns))
    return in_memory(memory, out.shape, memory.dtype, loop_node(Loop([Write(memory, cells, trip)])))


# ---- Of two matrices of floats, each with a row for each term of the sum ----


def as_matrix(x: Array, summed: Sequence[int], kept: Sequence[int]) -> Array:
    sizes = [x.shape[axis] for axis in summed]
    place = lambda i: joined(summed, unravel(i[0], sizes), unravel(i[1], kept))
    return following(x.view([math.prod(sizes), math.prod(kept)], place), [x])


def tiled_product(x: Array, y: Array) -> Array | None:
    """By the routine that keeps a tile of the result in registers."""
    shape = x.shape[1], y.shape[1]
    if shape[0] < TILE[0] or shape[1] < TILE[1]:
        return None
    memory = Memory(FLOAT, x.size + y.size + math.prod(shape))
    writes = [*x.writes(memory, math.prod(shape)), *y.writes(memory, math.prod(shape) + x.size)]
    routine = Routine("matmul", memory, (*shape, x.shape[0]))
    return in_memory(memory, shape, FLOAT, loop_node(Loop(writes, routine=routine)))


def sparse_product(x: Array, y: Array) -> Array | None:
    """As with a robot's Jacobian, in which a joint's limit is one cell of a row, and a foot's contact a few."""
    if not all(each.size <= (MAX_SPARSE if each.unrolled else WRITTEN_OUT) for each in (x, y)):
        return None
    left, right = scalars_of(x), scalars_of(y)
    filled = np.vectorize(lambda cell: not is_zero(cell))
    products = filled(left).sum(1) * filled(right).sum(1)
    size = x.shape[1] * y.shape[1]
    dense = products > SPARSE_SHARE * size
    if products[dense].sum() < LOOP_FROM:
        dense[:] = False
    if dense.all() or products[~dense].sum() > MAX_SPARSE or size > MAX_SPARSE:
        return None
    if not dense.any():
        return of_scalars(without_zeros(left, right))
    rest = tiled_product(of_scalars(left[dense]), of_scalars(right[dense]))
    return rest and of_scalars(without_zeros(left[~dense], right[~dense]) + scalars_of(rest))


def is_finite(x: Scalar) -> bool:
    """Whether that is known."""
    return bool(x.span or (x.op == "const" and np.isfinite(x.data)))


class Column:
    """The terms that one side gives to a row or a column of the result."""

    def __init__(self, cells: Sequence[Scalar]):
        self.clean = {term: parts_of(cell)[0] for term, cell in enumerate(cells) if not is_zero(cell)}
        self.terms = frozenset(self.clean)
        self.poison = joint_poison([parts_of(cell)[1] for cell in cells])
        self.poison_beside = cache(self.find_poison)

    def find_poison(self, unmatched: frozenset[int]) -> Scalar:
        """All that it brings to a cell, if the other side has zeros at these terms."""
        values = [self.clean[term] for term in sorted(unmatched)]
        return joint_poison([self.poison, *(poison_of(x) for x in values if not is_finite(x))])


def without_zeros(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    rows = [Column(cells) for cells in left.T]
    columns = [Column(cells) for cells in right.T]
    result = np.empty((len(rows), len(columns)), object)
    for i, j in points(result.shape):
        a, b = rows[i], columns[j]
        value = joint_poison([a.poison_beside(a.terms - b.terms), b.poison_beside(b.terms - a.terms)])
        for term in sorted(a.terms & b.terms):
            value += a.clean[term] * b.clean[term]
        result[i, j] = value
    return result

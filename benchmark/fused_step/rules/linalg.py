"""Convolutions, and the factorisations of small matrices, which are written out."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fused_step.arrays import Array, computed_once, of_scalars, pick, scalars_of
from fused_step.indices import Index, equal, joined
from fused_step.rules.axes import total
from fused_step.rules.elementwise import absolute, fit, is_nan, reciprocal
from fused_step.rules.moves import pad
from fused_step.rules.registry import Type, rule
from fused_step.scalars import (
    BOOL,
    CLEAN_ZERO,
    FLOAT,
    Scalar,
    const,
    convert,
    from_zero,
    held_as,
    joint_poison,
    op,
    parts_of,
    require,
    select,
)

MAX_MATRIX = 64  # rows of one that is factorised
MAX_CONVOLUTION = 2**22  # multiplications


@rule("conv_general_dilated")
def convolution(
    out: Type,
    x: Array,
    kernel: Array,
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
    **_: Any,
) -> Array:
    """Each of its three specs lists an array's axes: the batch or the outputs, the features, and then the space."""
    x_axes, kernel_axes, out_axes = dimension_numbers
    sizes = [kernel.shape[axis] for axis in kernel_axes[1:]]
    products = math.prod(out.shape) * math.prod(sizes)
    require(products <= MAX_CONVOLUTION, f"a convolution of more than {MAX_CONVOLUTION:,} products")
    require(out.dtype != BOOL, "a convolution in bool")
    dtype = held_as(out.dtype)
    if not (products and x.size):
        return Array(out.shape, lambda i: const(0, dtype))
    margins = [(0, 0, 0)] * len(x.shape)
    for axis, (before, after), dilation in zip(x_axes[2:], padding, lhs_dilation, strict=True):
        margins[axis] = (before, after, dilation - 1)
    shape = [
        size + (size - 1) * gap + before + after for size, (before, after, gap) in zip(x.shape, margins, strict=True)
    ]
    padded = pad(Type(tuple(shape), x.dtype), x, Array((), lambda i: const(0, x.dtype)), margins).stored()
    features = out.shape[out_axes[1]]

    def cell(index: Index) -> Scalar:
        batch, feature, *place = (index[axis] for axis in out_axes)
        batch += feature // (features // batch_group_count) * out.shape[out_axes[0]]
        first_channel = feature // (features // feature_group_count) * sizes[0]

        def product(inner: Index) -> Scalar:
            steps = zip(place, window_strides, inner[1:], rhs_dilation, strict=True)
            where = [k * stride + offset * dilation for k, stride, offset, dilation in steps]
            value = padded.at(joined(x_axes, [batch, first_channel + inner[0], *where], []))
            return convert(value, dtype) * convert(kernel.at(joined(kernel_axes, [feature, *inner], [])), dtype)

        return fit(from_zero(total("add", sizes, product, index, unrolled=False)), out.dtype)

    return computed_once(out.shape, cell)


def matrices(x: Array, what: str) -> np.ndarray:
    """As nodes, [batch, rows, columns]."""
    require(max(x.shape[-2:]) <= MAX_MATRIX, f"{what} of a matrix with more than {MAX_MATRIX} rows")
    return scalars_of(x).reshape(math.prod(x.shape[:-2]), *x.shape[-2:])


@rule("cholesky")
def cholesky(out: Type, x: Array) -> Array:
    """From the lower triangle. As in JAX, a matrix that is not positive definite gives NaN there."""
    batch = matrices(x, "cholesky")
    for a in batch:
        lower = np.tril_indices(len(a))
        clean, poisons = zip(*map(parts_of, a[lower]), strict=True)
        a[lower] = clean
        failed = is_nan(joint_poison(poisons))  # as a NaN anywhere would reach the diagonal
        for j in range(len(a)):
            failed |= ~op("lt", const(0, FLOAT), a[j, j])
            a[j, j] = op("sqrt", a[j, j])
            a[j, j + 1 :] = const(0, FLOAT)
            a[j + 1 :, j] *= reciprocal(a[j, j])
            for i in range(j + 1, len(a)):
                a[i, j + 1 : i + 1] -= a[j + 1 : i + 1, j] * a[i, j]
        a[lower] += select(failed, const(np.nan, FLOAT), CLEAN_ZERO) * 0
    return of_scalars(batch.reshape(out.shape))


@rule("triangular_solve")
def triangular_solve(
    out: Type, x: Array, y: Array, left_side: bool, lower: bool, transpose_a: bool, unit_diagonal: bool, **_: Any
) -> Array:
    results = matrices(y, "triangular_solve")
    flipped = transpose_a == left_side
    for a, b in zip(matrices(x, "triangular_solve"), results, strict=True):
        a = a.T if flipped else a
        b = b if left_side else b.T
        order = list(range(len(a)))[:: 1 if lower != flipped else -1]
        for done, j in enumerate(order):
            if not unit_diagonal:
                b[j] *= reciprocal(a[j, j])
            for i in order[done + 1 :]:
                b[i] -= b[j] * a[i, j]
    return of_scalars(results.reshape(out.shape))


@rule("lu")
def lu(out: Type, x: Array) -> list[Array]:
    """With partial pivoting -> both factors in one matrix, the pivots, and the order of the rows."""
    require(max(x.shape[-2:]) <= MAX_MATRIX // 4, f"lu of a matrix with more than {MAX_MATRIX // 4} rows")
    batch = matrices(x, "lu")
    rows, columns = x.shape[-2:]
    pivots = np.empty((len(batch), min(rows, columns)), object)
    orders = np.array([[const(i) for i in range(rows)] for _ in batch], object)
    for a, pivot, order in zip(batch, pivots, orders, strict=True):
        for j in range(len(pivot)):
            pivot[j] = const(j)
            largest = absolute(a[j, j])
            for i in range(j + 1, rows):
                larger = op("lt", largest, absolute(a[i, j]))
                pivot[j] = select(larger, const(i), pivot[j])
                largest = select(larger, absolute(a[i, j]), largest)
            for line in (*a.T, order):
                exchange(line, j, pivot[j])
            a[j + 1 :, j] *= select(op("eq", a[j, j], 0), const(1, FLOAT), reciprocal(a[j, j]))
            a[j + 1 :, j + 1 :] -= a[j + 1 :, j, None] * a[None, j, j + 1 :]
    shapes = [out.shape, (*out.shape[:-2], pivots.shape[1]), out.shape[:-1]]
    return [of_scalars(y.reshape(shape)) for y, shape in zip((batch, pivots, orders), shapes, strict=True)]


def exchange(line: np.ndarray, first: int, other: Scalar) -> None:
    """Swap an entry with itself or a later one."""
    old = line[first]
    line[first] = pick(other - first, list(line[first:]))
    for i in range(first + 1, len(line)):
        line[i] = select(equal(other, i), old, line[i])

"""Operations that only move cells, and so cost nothing when the kernel runs."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fused_step.arrays import SMALL, Array, Interior, concatenate, stack, take
from fused_step.indices import Index, clamp, equal, every, ravel, unravel, within
from fused_step.rules.elementwise import cast
from fused_step.rules.registry import RULES, Type, rule
from fused_step.scalars import FALSE, Scalar, scalar, select


@rule("optimization_barrier")
def identity(out: Type, *operands: Array, **_: Any) -> list[Array]:
    return list(operands)


@rule("iota")
def iota(out: Type, dimension: int, **_: Any) -> Array:
    return Array(out.shape, lambda i: cast(scalar(i[dimension]), out.dtype), kind="memory")


@rule("broadcast_in_dim")
def broadcast_in_dim(out: Type, x: Array, broadcast_dimensions: Sequence[int], **_: Any) -> Array:
    axes = list(zip(broadcast_dimensions, x.shape, strict=True))
    return x.view(out.shape, lambda i: [i[axis] if size > 1 else 0 for axis, size in axes])


@rule("squeeze")
def squeeze(out: Type, x: Array, **_: Any) -> Array:
    kept = iter([axis for axis, size in enumerate(out.shape) if size != 1])
    sources = [next(kept) if size != 1 else None for size in x.shape]
    return x.view(out.shape, lambda i: [0 if axis is None else i[axis] for axis in sources])


@rule("reshape")
def reshape(out: Type, x: Array, dimensions: Sequence[int] | None, **_: Any) -> Array:
    if dimensions is not None:
        x = transpose(Type(tuple(x.shape[axis] for axis in dimensions), out.dtype), x, dimensions)
    if [size for size in x.shape if size != 1] == [size for size in out.shape if size != 1]:
        return squeeze(out, x)
    return x.view(out.shape, lambda i: unravel(ravel(i, out.shape), x.shape))


@rule("transpose")
def transpose(out: Type, x: Array, permutation: Sequence[int]) -> Array:
    sources = np.argsort(permutation).tolist()
    return x.view(out.shape, lambda i: [i[axis] for axis in sources])


@rule("rev")
def rev(out: Type, x: Array, dimensions: Sequence[int]) -> Array:
    return x.view(out.shape, lambda i: [x.shape[axis] - 1 - k if axis in dimensions else k for axis, k in enumerate(i)])


@rule("tile")
def tile(out: Type, x: Array, **_: Any) -> Array:
    return x.view(out.shape, lambda i: [k % size for k, size in zip(i, x.shape, strict=True)])


@rule("slice")
def slice_(out: Type, x: Array, start_indices: Sequence[int], strides: Sequence[int] | None, **_: Any) -> Array:
    axes = list(zip(map(int, start_indices), map(int, strides or [1] * len(x.shape)), strict=True))
    if x.interior and x.interior.array.shape == out.shape and axes == [(low, 1) for low in x.interior.start]:
        return x.interior.array
    return x.view(out.shape, lambda i: [k * stride + start for k, (start, stride) in zip(i, axes, strict=True)])


@rule("split")
def split(out: Type, x: Array, sizes: Sequence[int], axis: int) -> list[Array]:
    pieces = []
    for offset, size in zip(itertools.accumulate(sizes, initial=0), sizes, strict=False):
        start = [int(offset) if other == axis else 0 for other in range(len(x.shape))]
        pieces.append(x.window(start, [*x.shape[:axis], int(size), *x.shape[axis + 1 :]]))
    return pieces


RULES["concatenate"] = lambda out, *operands, dimension: concatenate(operands, dimension)
RULES["stack"] = lambda out, *operands, axis: stack(operands, axis)
RULES["unstack"] = lambda out, x, axis: [take(x, axis, position) for position in range(x.shape[axis])]


@rule("pad")
def pad(out: Type, x: Array, fill: Array, padding_config: Sequence[tuple[int, int, int]]) -> Array:
    padding = np.array(padding_config, int).tolist()

    def cell(index: Index) -> Scalar:
        inside = []
        source = []
        for k, size, (before, _, gap) in zip(index, x.shape, padding, strict=True):
            last = (size - 1) * (gap + 1)
            offset = clamp(k - before, 0, last)
            inside += [within(k - before, 0, last), equal(offset % (gap + 1), 0)]
            source.append(offset // (gap + 1))
        return fill.at() if every(inside) is FALSE else select(every(inside), x.at(source), fill.at())

    padded = Array(out.shape, cell if x.size else lambda i: fill.at())
    if x.origin and x.size > SMALL and all(min(before, after) >= 0 == gap for before, after, gap in padding):
        padded.interior = Interior(x, [before for before, _, _ in padding])
    return padded

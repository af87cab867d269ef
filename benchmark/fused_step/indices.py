"""Positions in arrays. One that is known is a Python integer, which keeps a robot's graph quick to build."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from fused_step.scalars import GRAPH, TRUE, Scalar, combine, counter, counters_in, op, scalar

Position = Any  # an int or a Scalar
Index = Sequence[Position]


def known(k: Position) -> Position:
    return k.data if isinstance(k, Scalar) and k.op == "const" else k


def scope_of(index: Index) -> int:
    scope = 0
    for k in index:
        scope |= k.scope if isinstance(k, Scalar) else 0
    return scope


def clamp(k: Position, low: int, high: int) -> Position:
    return known(op("min", op("max", k, low), high)) if isinstance(k, Scalar) else min(max(k, low), high)


def within(k: Position, low: int, high: int) -> Scalar:
    return op("le", scalar(low), scalar(k)) & op("le", scalar(k), high)


def equal(a: Position, b: Position) -> Scalar:
    return op("eq", scalar(a), scalar(b))


def every(conditions: Iterable[Scalar]) -> Scalar:
    return combine("and", [TRUE, *conditions])


def points(shape: Sequence[int]) -> list[Index]:
    return list(itertools.product(*map(range, shape)))


def without_ones(index: Index, shape: Sequence[int]) -> tuple:
    return tuple((k, size) for k, size in zip(index, shape, strict=True) if size > 1)


def ravel(index: Index, shape: Sequence[int]) -> Position:
    axes = without_ones(index, shape)
    if axes in GRAPH.flat_indices:
        return GRAPH.flat_indices[axes]
    flat = 0
    for k, size in axes:
        flat = flat * size + k
    return known(flat)


def unravel(flat: Position, shape: Sequence[int]) -> Index:
    if math.prod(shape) == 1:
        return (0,) * len(shape)
    index = tuple(known(flat // math.prod(shape[axis + 1 :]) % size) for axis, size in enumerate(shape))
    if any(isinstance(k, Scalar) for k in index) and flat.bounds[0] >= 0 and flat.bounds[1] < math.prod(shape):
        GRAPH.flat_indices[without_ones(index, shape)] = flat
    return index


def inner_counter(trips: int, index: Index) -> Scalar:
    """The counter of a loop inside those that this index changes with."""
    depths = [each.data[1] for each in counters_in(scope_of(index))]
    return counter(trips, max(depths, default=-1) + 1)


def joined(axes: Sequence[int], inner: Index, outer: Index) -> Index:
    """The index with `inner` at these axes, and `outer` at the others."""
    given = dict(zip(axes, inner, strict=True))
    rest = iter(outer)
    return [given[axis] if axis in given else next(rest) for axis in range(len(inner) + len(outer))]

"""An array is a function from an index to a scalar, so only the cells that are read are ever computed.

Every index that is asked for is in bounds.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fused_step.scalars import (
    FALSE,
    INT,
    ZERO,
    Index,
    Scalar,
    Unsupported,
    clamp,
    const,
    convert,
    counter,
    every,
    node,
    op,
    ravel,
    select,
    unravel,
    within,
)

SMALL = 8  # an array of up to this many cells is held as scalars
MAX_TABLE = 2**16


class Origin(NamedTuple):
    """The input that an array is a view of, so that only the cells that changed need to be written back."""

    input: int
    place: Callable[[Index], Index]  # where each cell is in the input
    changed: tuple[Index, ...] = ()  # the places at which the two may differ


class Array:
    def __init__(self, shape: Sequence[int], cell: Callable[[Index], Scalar], origin: Origin | None = None):
        self.shape = tuple(shape)
        self.size = math.prod(shape)
        self.cell = cell
        self.origin = origin
        self.pieces: list[Array] = []  # if it is these, end to end
        self.cells: dict[tuple, Scalar] = {}
        self.scalars = [cell(index) for index in points(shape)] if self.size <= SMALL else None

    def at(self, index: Index = ()) -> Scalar:
        index = tuple(index)
        if index not in self.cells:
            self.cells[index] = pick(ravel(index, self.shape), self.scalars) if self.scalars else self.cell(index)
        return self.cells[index]

    def view(self, shape: Sequence[int], move: Callable[[Index], Index]) -> Array:
        """The array whose cell i is this one's cell move(i)."""
        origin = self.origin
        moved = origin._replace(place=lambda i: origin.place(move(i))) if origin else None
        return Array(shape, lambda i: self.at(move(i)), moved)

    def window(self, start: Index, shape: Sequence[int]) -> Array:
        return self.view(shape, lambda i: [op("add", first, k) for first, k in zip(start, i, strict=True)])

    def any_index(self) -> Index:
        """The index of a loop over all cells."""
        return unravel(counter(self.size), self.shape)

    def indices(self) -> list[Index]:
        """All cells, one by one or as a loop."""
        return points(self.shape) if self.size <= 2 * SMALL else [self.any_index()]


def points(shape: Sequence[int]) -> list[Index]:
    return [tuple(map(const, index)) for index in np.ndindex(*shape)]


def pick(which: Scalar, cases: Sequence[Scalar]) -> Scalar:
    """cases[which], or the nearest if there is none."""
    result = cases[-1]
    for number in reversed(range(len(cases) - 1)):
        result = select(op("le", which, number), cases[number], result)
    return result


def aligned(a: Array, b: Array) -> bool:
    """Whether two arrays of one shape are the same view of the same input."""
    if not (a.origin and b.origin and a.origin.input == b.origin.input and a.size):
        return False
    return tuple(a.origin.place(a.any_index())) == tuple(b.origin.place(a.any_index()))


def with_changes(origin: Origin, changed: Iterable[Index]) -> Origin:
    return origin._replace(changed=tuple(dict.fromkeys(map(tuple, [*origin.changed, *changed]))))


def argument(number: int, shape: Sequence[int], dtype: np.dtype) -> Array:
    return Array(shape, lambda i: node("load", dtype, [ravel(i, shape)], number), Origin(number, lambda i: i))


def table(values: np.ndarray) -> Array:
    """A constant."""
    data = values.tobytes()
    uniform = data == data[: values.itemsize] * values.size
    whole = values.size and np.isfinite(values).all() and (values == np.trunc(values.astype(float))).all()
    span = (int(values.min()), int(values.max())) if whole else None

    def cell(index: Index) -> Scalar:
        flat = ZERO if uniform else ravel(index, values.shape)
        if flat.op == "const":
            return const(values.flat[flat.value], values.dtype)
        if values.size > MAX_TABLE:
            raise Unsupported(f"a constant of more than {MAX_TABLE:,} values")
        return node("table", values.dtype, [flat], data, span)

    return Array(values.shape, cell)


def buffered(x: Array, how: str = "buffer") -> Array:
    """An array computed once, by all lanes, into memory. With "cumsum" it is then summed there."""
    each = x.at(x.any_index())
    buffer = node(how, each.dtype, [each], x.size, closes=counter(x.size))
    span = each.span if how == "buffer" else None
    return Array(x.shape, lambda i: node("fetch", each.dtype, [buffer, ravel(i, x.shape)], span=span))


def as_index(x: Scalar) -> Scalar:
    return convert(op("min", x, 2**31 - 1) if x.bounds[1] >= 2**31 else x, INT)


def choose(which: Array, cases: Sequence[Array]) -> Array:
    def cell(index: Index) -> Scalar:
        choice = which.at(index if which.shape else ())
        if choice.op == "const":
            return cases[min(max(int(choice.value), 0), len(cases) - 1)].at(index)
        scalars = [case.at(index) for case in cases]
        return select(choice, scalars[-1], scalars[0]) if choice.dtype == bool else pick(choice, scalars)

    first = cases[0]
    if first.origin and all(aligned(first, case) for case in cases):
        changed = [place for case in cases if case.origin for place in case.origin.changed]
        return Array(first.shape, cell, with_changes(first.origin, changed))
    return Array(first.shape, cell)


def concatenate(arrays: Sequence[Array], axis: int) -> Array:
    ends = list(itertools.accumulate(x.shape[axis] for x in arrays))

    def cell(index: Index) -> Scalar:
        result: Any = None
        low, high = index[axis].bounds
        for x, end in zip(arrays[::-1], ends[::-1], strict=True):
            start = end - x.shape[axis]
            if max(low, start) <= min(high, end - 1):
                local = clamp(op("sub", index[axis], start), 0, x.shape[axis] - 1)
                here = x.at([*index[:axis], local, *index[axis + 1 :]])
                result = select(op("lt", index[axis], end), here, result) if result else here
        return result

    joined = Array([*arrays[0].shape[:axis], ends[-1], *arrays[0].shape[axis + 1 :]], cell)
    joined.pieces = list(arrays) if axis == 0 else []
    return joined


def stack(arrays: Sequence[Array], axis: int) -> Array:
    shape = [*arrays[0].shape[:axis], 1, *arrays[0].shape[axis:]]
    return concatenate([x.view(shape, lambda i: [*i[:axis], *i[axis + 1 :]]) for x in arrays], axis)


def take(x: Array, axis: int, position: int) -> Array:
    return x.view(x.shape[:axis] + x.shape[axis + 1 :], lambda i: [*i[:axis], const(position), *i[axis:]])


def overwrite(x: Array, enabled: Scalar, start: Index, update: Array, merge: str | None = None) -> Array:
    """x with a window of the same rank replaced, or merged with by this operation. The window is in bounds."""
    thin = [axis for axis, size in enumerate(update.shape) if size == 1]

    def cell(index: Index) -> Scalar:
        # What does not change in a loop is folded into a target, which leaves one comparison inside it.
        moving = [axis for axis in thin if index[axis].scope]
        hit = every([enabled, *(op("eq", index[axis], start[axis]) for axis in thin if axis not in moving)])
        if moving:
            sizes = [x.shape[axis] for axis in moving]
            target = select(hit, ravel([start[axis] for axis in moving], sizes), const(-1))
            hit = op("eq", ravel([index[axis] for axis in moving], sizes), target)
        local = []
        for k, first, size, whole in zip(index, start, update.shape, x.shape, strict=True):
            offset = op("sub", k, first)
            hit = op("and", hit, within(offset, 0, size - 1)) if 1 < size < whole else hit
            local.append(k if size == whole else clamp(offset, 0, size - 1))
        if hit is FALSE:
            return x.at(index)
        new = update.at(local)
        return select(hit, op(merge, x.at(index), new) if merge else new, x.at(index))

    if not update.size:
        return x
    window = x.window(start, update.shape)
    if not (x.origin and window.origin):
        return Array(x.shape, cell)
    if update.origin and not merge and aligned(window, update):
        return Array(x.shape, cell, with_changes(x.origin, update.origin.changed))
    return Array(x.shape, cell, with_changes(x.origin, map(window.origin.place, window.indices())))

"""Reading and writing at computed indices. XLA moves a window that is out of range back in, or by its mode drops it."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fused_step.arrays import FEW, WRITTEN_OUT, Array, in_memory, overwrite
from fused_step.indices import Index, Position, clamp, every, joined, known, points, ravel, unravel, within
from fused_step.memory import Loop, Memory, Write, cells_for, loop_node
from fused_step.rules.elementwise import each, fit
from fused_step.rules.registry import RULES, Type, rule
from fused_step.scalars import INT, KEY, TRUE, Scalar, const, convert, counter, op, require, select

LARGE = 2048  # cells of an array that is not worth copying for a few updates
MANY_UPDATES = 128


def as_position(x: Position) -> Position:
    if not isinstance(x, Scalar):
        return x
    return known(convert(op("min", x, 2**31 - 1) if x.bounds[1] >= 2**31 else x, INT))


def placed(start: Index, window: Sequence[int], shape: Sequence[int]) -> tuple[Index, Scalar]:
    """The nearest start at which a window fits, and whether it did fit."""
    axes = [(as_position(k), size - int(width)) for k, width, size in zip(start, window, shape, strict=True)]
    doubtful = [within(k, 0, last) for k, last in axes if isinstance(k, Scalar) or not 0 <= k <= last]
    return [clamp(k, 0, last) for k, last in axes], every(doubtful)


@rule("dynamic_slice")
def dynamic_slice(out: Type, x: Array, *start: Array, **_: Any) -> Array:
    first, _fits = placed([k.at() for k in start], out.shape, x.shape)
    window = x.window(first, out.shape)
    if x.size > LARGE // 2 and window.size < x.size // 8:  # a small view of a large map may be worth a buffer
        window.kind = "computed"
    return window


@rule("dynamic_update_slice")
def dynamic_update_slice(out: Type, x: Array, update: Array, *start: Array) -> Array:
    first, _ = placed([k.at() for k in start], update.shape, x.shape)
    return overwrite(x, TRUE, first, update)


def window_start(rank: int, indices: Array, batch: Index, indexed: Sequence[int], paired: dict[int, int]) -> Index:
    """Where a gather or a scatter begins in its operand. `paired` maps the operand's batch axes to the indices'."""
    start: dict[int, Position] = {axis: indices.at([*batch, number]) for number, axis in enumerate(indexed)}
    start |= {axis: batch[other] for axis, other in paired.items()}
    return [start.get(axis, 0) for axis in range(rank)]


@rule("gather")
def gather(
    out: Type,
    x: Array,
    indices: Array,
    dimension_numbers: Any,
    slice_sizes: Sequence[int],
    mode: Any,
    fill_value: Any,
    **_: Any,
) -> Array:
    axes = dimension_numbers
    paired = dict(zip(axes.operand_batching_dims, axes.start_indices_batching_dims, strict=True))
    kept = [axis for axis in range(len(x.shape)) if axis not in (*axes.collapsed_slice_dims, *paired)]
    require(mode.name != "ONE_HOT", "gather in the mode one_hot")

    def cell(index: Index) -> Scalar:
        batch = [k for axis, k in enumerate(index) if axis not in axes.offset_dims]
        offset = {axis: index[other] for axis, other in zip(kept, axes.offset_dims, strict=True)}
        wanted = window_start(len(x.shape), indices, batch, axes.start_index_map, paired)
        start, fits = placed(wanted, slice_sizes, x.shape)
        found = x.at([k + offset.get(axis, 0) for axis, k in enumerate(start)])
        if mode.name != "FILL_OR_DROP" or fits is TRUE:
            return found
        require(out.dtype != KEY, "gather of random keys that may be out of range")
        return select(fits, found, const(fill_value, out.dtype))

    return Array(out.shape, cell)


class Scatter:
    """Windows of updates, each at a start of its own."""

    def __init__(self, x: Array, indices: Array, updates: Array, axes: Any, clips: bool):
        self.x = x
        self.indices = indices
        self.updates = updates
        self.axes = axes
        self.clips = clips
        self.batches = indices.shape[:-1]
        self.paired = dict(zip(axes.operand_batching_dims, axes.scatter_indices_batching_dims, strict=True))
        self.kept = [axis for axis in range(len(x.shape)) if axis not in (*axes.inserted_window_dims, *self.paired)]
        sizes = {axis: updates.shape[other] for axis, other in zip(self.kept, axes.update_window_dims, strict=True)}
        self.window = [sizes.get(axis, 1) for axis in range(len(x.shape))]

    def start(self, batch: Index) -> tuple[Index, Scalar]:
        """Of one window, and whether it is written."""
        indexed = self.axes.scatter_dims_to_operand_dims
        wanted = window_start(len(self.x.shape), self.indices, batch, indexed, self.paired)
        start, fits = placed(wanted, self.window, self.x.shape)
        return start, TRUE if self.clips else fits

    def source(self, batch: Index, inside: Index) -> Index:
        return joined(self.axes.update_window_dims, [inside[axis] for axis in self.kept], batch)

    def one_by_one(self, merge: Callable | None) -> Array:
        x = self.x
        for batch in points(self.batches):
            start, enabled = self.start(batch)
            x = overwrite(x, enabled, start, self.updates.view(self.window, partial(self.source, batch)), merge)
        return x

    def at_known_places(self, merge: Callable | None) -> Array:
        sources = defaultdict(list)
        for batch in points(self.batches):
            start, enabled = self.start(batch)
            for inside in points(self.window) if enabled is TRUE else []:
                place = tuple(first + k for first, k in zip(start, inside, strict=True))
                sources[place].append(self.source(batch, inside))

        def cell(index: Index) -> Scalar:
            written = sources.get(tuple(index), [])
            if written and not merge:
                return self.updates.at(written[-1])
            result = self.x.at(index)
            for source in written:
                result = merge(result, self.updates.at(source))  # type: ignore[misc]
            return result

        result = Array(self.x.shape, cell)
        result.unrolled = True
        return result

    def in_memory(self, merge: str | None) -> Array:
        """A copy, and a loop over the updates."""
        count = math.prod(self.batches)
        if math.prod(self.window) <= FEW:
            trip = counter(count)
            places = [(unravel(trip, self.batches), inside) for inside in points(self.window)]
        else:
            trip = counter(count * math.prod(self.window))
            index = unravel(trip, [*self.batches, *self.window])
            places = [(index[: len(self.batches)], index[len(self.batches) :])]
        cells = []
        for batch, inside in places:
            start, enabled = self.start(batch)
            address = ravel([first + k for first, k in zip(start, inside, strict=True)], self.x.shape)
            cells += cells_for(address, self.updates.at(self.source(batch, inside)), enabled)
        memory = Memory.holding(self.x.dtype, self.x.size)
        writes = [*self.x.writes(memory), Write(memory, cells, trip, ordered=True, merge=merge)]
        return in_memory(memory, self.x.shape, self.x.dtype, loop_node(Loop(writes)))


def is_worth_unrolling(x: Array, updates: Array) -> bool:
    """Whatever reads the result would be unrolled too, so a map that a loop computes had better stay a loop."""
    if max(x.size, updates.size) > LARGE:
        return False
    return x.size <= WRITTEN_OUT or x.unrolled or updates.unrolled or not x.at(x.any_index()).varies


def scatter(
    how: str | None, out: Type, x: Array, indices: Array, updates: Array, dimension_numbers: Any, mode: Any, **_: Any
) -> Array:
    if not (x.size and updates.size):
        return x
    if out.dtype == bool and how:
        how = {"add": "or", "max": "or", "mul": "and", "min": "and", "sub": "xor"}[how]
    merge = (lambda old, new: fit(op(how, old, new), out.dtype)) if how else None
    job = Scatter(x, indices, updates, dimension_numbers, clips=mode.name == "CLIP")
    count = math.prod(job.batches)
    if count <= (MANY_UPDATES if x.size > LARGE else 4):
        return job.one_by_one(merge)
    if is_worth_unrolling(x, updates) and all(indices.at(index).op == "const" for index in points(indices.shape)):
        return job.at_known_places(merge)
    if count <= FEW:
        return job.one_by_one(merge)
    result = job.in_memory(how)
    return each(lambda value: value, out, result) if out.dtype.itemsize < 4 else result  # which wraps them


RULES["scatter"] = partial(scatter, None)
RULES |= {f"scatter-{name}": partial(scatter, name) for name in ("add", "sub", "mul", "min", "max")}

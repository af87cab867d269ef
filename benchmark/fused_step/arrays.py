"""An array is a function from an index to a scalar, so only the cells that are read are ever computed.

A map is read in loops, by an index that is itself a scalar. A robot's arrays have another expression in each cell, and
are `unrolled`: they are read one cell at a time. Every index that is asked for is in bounds.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fused_step.indices import Index, Position, clamp, equal, every, known, points, ravel, scope_of, unravel, within
from fused_step.memory import Cell, Loop, Memory, Write, cells_for, fetch, is_cell, loop_node
from fused_step.scalars import (
    FALSE,
    GRAPH,
    KEY,
    Scalar,
    const,
    counter,
    counters_in,
    held_as,
    node,
    op,
    require,
    scalar,
    select,
    trips_of,
    with_these_signs,
)

SMALL = 8  # an array of up to this many cells is always unrolled
FEW = 16  # up to this many cells are written one by one, or chosen among without memory
WRITTEN_OUT = 256  # and this many, where a loop would only be slower
MAX_REPEATED = 4000  # operations that writing them out may take
MAX_SPENT = 16_000  # and that reading cells at computed places may take, before a loop computes them all
REUSE = 8  # an array that is asked for this many times its cells is computed once, into memory
PATCHED_FROM = 64  # cells
MAX_TABLE = 2**24


class Origin(NamedTuple):
    """The memory that an array is a view of, so that only the cells that changed need to be written back."""

    memory: Memory
    place: Callable[[Index], Index]  # where each cell is in that memory's array
    changed: tuple[Index, ...] = ()  # the places at which the two may differ


class Patched(NamedTuple):
    """An array that is another with a few cells written at computed places."""

    base: Array
    cells: list[Callable[[], Cell]]


class Interior(NamedTuple):
    """What is inside the border of a padded array. It keeps its origin, so cropping it again copies nothing."""

    array: Array
    start: Sequence[int]


class Array:
    def __init__(
        self,
        shape: Sequence[int],
        cell: Callable[[Index], Scalar],
        origin: Origin | None = None,
        kind: str = "computed",
    ):
        self.shape = tuple(shape)
        self.size = math.prod(shape)
        self.cell = with_these_signs(cell) if kind == "computed" else cell
        self.origin = origin
        self.kind = kind  # computed; or a view or memory, whose cells cost nothing
        self.unrolled = self.size <= SMALL
        self.costly = False  # each cell is a loop or a long sum, which is not worth repeating in the text
        self.pieces: list[Array] = []  # if it is these, end to end
        self.cells: dict[tuple, Scalar] = {}
        self.patched: Patched | None = None
        self.interior: Interior | None = None
        self.asked = 0  # cells, at indices that are not known
        self.spent = 0  # operations on those. Layers that each read two cells of the last would double them
        self.copy: Array | None = None  # in memory
        if self.size <= SMALL:  # at once, so that the recursion through a long chain of them stays shallow
            self.cells = {tuple(index): cell(index) for index in points(shape)}

    def at(self, index: Index = ()) -> Scalar:
        index = tuple(index)
        found = self.cells.get(index)
        if found is None:
            found = self.somewhere(index) if self.patched or Scalar in map(type, index) else self.cell(index)
            self.cells[index] = found
        return found

    def somewhere(self, index: Index) -> Scalar:
        """The cell at an index that holds scalars."""
        if any(isinstance(k, Scalar) and k.op == "const" for k in index):
            return self.at([known(k) for k in index])
        if self.kind != "computed" and self.size > SMALL:
            return self.cell(index)
        if self.copy and GRAPH.simd:
            return self.copy.at(index)
        counters = counters_in(scope_of(index))
        self.asked += math.prod(trips_of(each) for each in counters)
        if self.patched:  # each read goes through every patch, while a copy needs only one write for each
            return self.stored().at(index) if self.asked > FEW + len(self.patched.cells) else self.cell(index)
        unknown = [axis for axis, k in enumerate(index) if isinstance(k, Scalar)]
        if self.unrolled and math.prod(self.shape[axis] for axis in unknown) <= (SMALL if counters else FEW):
            axis = unknown[0]
            return pick(index[axis], [self.at([*index[:axis], k, *index[axis + 1 :]]) for k in range(self.shape[axis])])
        repeated = self.spent > MAX_SPENT and len(self.cells) > FEW and not self.origin
        if self.unrolled or self.asked > REUSE * self.size or repeated:
            return self.stored().at(index)
        before = len(GRAPH.nodes)
        found = self.cell(index)
        self.spent += len(GRAPH.nodes) - before
        return found

    def stored(self) -> Array:
        """The same array, computed once into memory."""
        if self.copy is None:
            values = [self.at(index) for index in points(self.shape)] if self.unrolled and not self.patched else []
            if values and all(x.op == "const" for x in values):
                self.copy = table(np.array([x.data for x in values], values[0].dtype).reshape(self.shape))
            else:
                memory = Memory.holding(self.dtype, self.size)
                base, patches = self.patched or (self, [])
                writes = base.writes(memory) + [Write(memory, [patch()]) for patch in patches]
                spans: list[Any] = [cell.value.span for write in writes for cell in write.cells]
                memory.span = (min(min(spans)), max(map(max, spans))) if all(spans) else None
                self.copy = in_memory(memory, self.shape, self.dtype, loop_node(Loop(writes)))
        return self.copy

    @property
    def dtype(self) -> np.dtype:
        """Of its nodes."""
        if not self.cells:
            index = self.indices()[0]
            self.cells[tuple(index)] = self.cell(index)
        return next(iter(self.cells.values())).dtype

    def view(self, shape: Sequence[int], move: Callable[[Index], Index]) -> Array:
        """The array whose cell i is this one's cell move(i)."""
        origin = self.origin
        moved = origin._replace(place=lambda i: origin.place(move(i))) if origin else None
        return Array(shape, lambda i: self.at(move(i)), moved, kind="view")

    def window(self, start: Index, shape: Sequence[int]) -> Array:
        return self.view(shape, lambda i: [first + k for first, k in zip(start, i, strict=True)])

    def any_index(self) -> Index:
        """The index of a loop over all cells."""
        return unravel(counter(self.size), self.shape)

    def indices(self) -> list[Index]:
        """All cells, one by one or as a loop."""
        few = FEW if self.kind == "memory" or self.costly or GRAPH.shares_loops else WRITTEN_OUT
        return points(self.shape) if self.unrolled or self.size <= few else [self.any_index()]

    def write(self, memory: Memory, index: Index, offset: Position = 0) -> Write:
        value = self.cells.get(tuple(index)) or self.cell(index)
        if not scope_of(index):
            self.cells[tuple(index)] = value
        return write_at(memory, index, self.shape, value, offset)

    def repeats_too_much(self) -> bool:
        """Whether its cells would be written out one by one, though each takes many operations of its own."""
        indices = self.indices()
        if self.unrolled or len(indices) <= FEW:
            return False
        added = []
        for index in (indices[0], indices[len(indices) // 2], indices[-1]):
            before = len(GRAPH.nodes)
            self.at(index)
            added.append(len(GRAPH.nodes) - before)
        return min(added) * self.size > MAX_REPEATED

    def writes(self, memory: Memory, offset: Position = 0) -> list[Write]:
        """Those that put all of it into memory."""
        if self.patched:
            return self.stored().writes(memory, offset)
        if not self.pieces or self.unrolled:
            self.costly |= self.repeats_too_much()
            return [self.write(memory, index, offset) for index in self.indices()]
        writes = []
        for piece in self.pieces:  # a loop to each piece saves asking at each cell which piece it is in
            writes += piece.writes(memory, offset)
            offset += piece.size
        return writes

    def changes(self, before: Array) -> list[Write]:
        """The writes that turn an array in memory into this one."""
        assert before.origin
        memory = before.origin.memory
        if self.origin and not self.unrolled and aligned(before, self):
            writes = [write_at(memory, index, self.shape, self.at(index)) for index in self.origin.changed]
            return [write for write in writes if not is_there(write)]
        writes = [write for write in self.writes(memory) if not is_there(write)]
        memory.rewritten = sum(write.count for write in writes) == memory.size
        return writes


def write_at(memory: Memory, index: Index, shape: Sequence[int], value: Scalar, offset: Position = 0) -> Write:
    """Of one cell, or in a loop if the index has a counter."""
    counters = counters_in(scope_of(index))
    return Write(memory, cells_for(ravel(index, shape) + offset, value), counters[0] if counters else None)


def is_there(write: Write) -> bool:
    return all(is_cell(cell.value, write.memory, cell.address) for cell in write.cells)


def pick(which: Position, cases: Sequence[Scalar]) -> Scalar:
    """cases[which], or the nearest if there is none."""
    if not isinstance(which, Scalar):
        return cases[clamp(which, 0, len(cases) - 1)]
    result = cases[-1]
    for number in reversed(range(len(cases) - 1)):
        result = select(op("le", which, number), cases[number], result)
    return result


def aligned(a: Array, b: Array) -> bool:
    """Whether two arrays of one shape are the same view of the same memory."""
    if not (a.origin and b.origin and a.origin.memory is b.origin.memory and a.size):
        return False
    places = [tuple(map(known, origin.place(a.any_index()))) for origin in (a.origin, b.origin)]
    return places[0] == places[1]


def with_changes(origin: Origin, changed: Iterable[Index]) -> Origin:
    return origin._replace(changed=tuple(dict.fromkeys(map(tuple, [*origin.changed, *changed]))))


def in_memory(memory: Memory, shape: Sequence[int], dtype: np.dtype, source: Scalar | None = None) -> Array:
    may_change = source is None or source.op == "variable"
    origin = Origin(memory, lambda i: i) if may_change else None
    return Array(shape, lambda i: fetch(memory, ravel(i, shape), dtype, source), origin, kind="memory")


def computed_once(shape: Sequence[int], cell: Callable[[Index], Scalar]) -> Array:
    """For cells that take many operations each."""
    result = Array(shape, cell)
    result.costly = True
    return result.stored() if result.size > SMALL else result


def of_scalars(values: np.ndarray) -> Array:
    """From a NumPy array of nodes."""
    result = Array(values.shape, lambda i: values[tuple(i)])
    result.unrolled = True
    return result


def scalars_of(x: Array) -> np.ndarray:
    return np.array([x.at(index) for index in points(x.shape)], object).reshape(x.shape)


def table(values: np.ndarray) -> Array:
    """A constant."""
    held = values.astype(held_as(values.dtype))
    data = held.tobytes()
    uniform = data == data[: held.itemsize] * held.size
    whole = held.size and np.isfinite(held).all() and (held == np.trunc(held.astype(float))).all()
    span = (int(held.min()), int(held.max())) if whole else None

    def cell(index: Index) -> Scalar:
        flat = 0 if uniform else ravel(index, held.shape)
        if not isinstance(flat, Scalar):
            return const(held.flat[flat], held.dtype)
        require(held.size <= MAX_TABLE, f"a constant of more than {MAX_TABLE:,} values")
        return node("table", held.dtype, [flat], data, span)

    return Array(held.shape, cell, kind="memory")


def choose(which: Array, cases: Sequence[Array]) -> Array:
    """`which` is one value, or has the cases' leading axes."""

    def cell(index: Index) -> Scalar:
        choice = which.at(index[: len(which.shape)])
        if choice.op == "const":
            return cases[clamp(choice.data, 0, len(cases) - 1)].at(index)
        scalars = [case.at(index) for case in cases]
        return select(choice, scalars[-1], scalars[0]) if choice.dtype == bool else pick(choice, scalars)

    first = cases[0]
    if all(case is first for case in cases):
        return first
    if first.origin and first.size > SMALL and all(aligned(first, case) for case in cases):
        changed = [place for case in cases if case.origin for place in case.origin.changed]
        return following(Array(first.shape, cell, with_changes(first.origin, changed)), cases)
    return following(Array(first.shape, cell), cases)


def following(result: Array, operands: Iterable[Array]) -> Array:
    """What is mostly made of unrolled arrays is unrolled too."""
    if result.kind != "memory" and 2 * sum(x.size for x in operands if x.unrolled) >= result.size:
        result.unrolled = True
    return result


def concatenate(arrays: Sequence[Array], axis: int) -> Array:
    ends = list(itertools.accumulate(x.shape[axis] for x in arrays))

    def cell(index: Index) -> Scalar:
        result: Any = None
        position = index[axis]
        low, high = position.bounds if isinstance(position, Scalar) else (position, position)
        for x, end in zip(arrays[::-1], ends[::-1], strict=True):
            start = end - x.shape[axis]
            if max(low, start) <= min(high, end - 1):
                here = x.at([*index[:axis], clamp(position - start, 0, x.shape[axis] - 1), *index[axis + 1 :]])
                result = select(op("lt", position, end), here, result) if result else here
        return result

    joined = Array([*arrays[0].shape[:axis], ends[-1], *arrays[0].shape[axis + 1 :]], cell)
    joined.pieces = list(arrays) if axis == 0 else []
    return following(joined, arrays)


def stack(arrays: Sequence[Array], axis: int) -> Array:
    shape = [*arrays[0].shape[:axis], 1, *arrays[0].shape[axis:]]
    return concatenate([following(x.view(shape, lambda i: [*i[:axis], *i[axis + 1 :]]), [x]) for x in arrays], axis)


def take(x: Array, axis: int, position: Position) -> Array:
    return following(x.view(x.shape[:axis] + x.shape[axis + 1 :], lambda i: [*i[:axis], position, *i[axis:]]), [x])


def interior_after(before: Interior, whole: Array, start: Index, update: Array) -> Interior:
    """A write to the border counts as a change of the nearest cell inside, which is harmless."""
    inner, corner = before
    assert inner.origin
    changed = []
    for index in points(update.shape) if update.size <= FEW else [update.any_index()]:
        axes = zip(start, index, corner, inner.shape, strict=True)
        changed.append(inner.origin.place([clamp(first + k - low, 0, size - 1) for first, k, low, size in axes]))
    cell = whole.window(corner, inner.shape).at
    return Interior(Array(inner.shape, cell, with_changes(inner.origin, changed), kind="view"), corner)


def overwrite(x: Array, enabled: Scalar, start: Index, update: Array, merge: Callable | None = None) -> Array:
    """x with a window of the same rank replaced, or merged with by this function. The window is in bounds."""
    thin = [axis for axis, size in enumerate(update.shape) if size == 1]

    def written(index: Index, local: Index) -> Scalar:
        return merge(x.at(index), update.at(local)) if merge else update.at(local)

    def cell(index: Index) -> Scalar:
        for k, first, size in zip(index, start, update.shape, strict=True):
            if type(k) is type(first) is int and not first <= k < first + size:
                return x.at(index)
        # What does not change in a loop is folded into a target, which leaves one comparison inside it.
        moving = [axis for axis in thin if scope_of([index[axis]]) & GRAPH.counters]
        hit = every([enabled, *(equal(index[axis], start[axis]) for axis in thin if axis not in moving)])
        if moving:
            sizes = [x.shape[axis] for axis in moving]
            target = select(hit, scalar(ravel([start[axis] for axis in moving], sizes)), const(-1))
            hit = equal(ravel([index[axis] for axis in moving], sizes), target)
        local = []
        for k, first, size, whole in zip(index, start, update.shape, x.shape, strict=True):
            if 1 < size < whole:
                hit &= within(k - first, 0, size - 1)
            local.append(k if size == whole else clamp(k - first, 0, size - 1))
        if hit is FALSE:
            return x.at(index)
        return written(index, local) if hit.op == "const" else select(hit, written(index, local), x.at(index))

    if not update.size:
        return x
    if not x.origin or x.size <= SMALL:
        result = following(Array(x.shape, cell), [x, update])
        if update.size == 1 and x.size > PATCHED_FROM and x.dtype != KEY:
            base, cells = x.patched or (x, [])
            if cells or any(isinstance(k, Scalar) for k in start):
                value = with_these_signs(lambda index: written(index, [0] * len(index)))
                patch = lambda: Cell(scalar(ravel(start, x.shape)), value(start), enabled)
                result.patched = Patched(base, [*cells, patch])
        if x.interior:
            result.interior = interior_after(x.interior, result, start, update)
        return result
    window = x.window(start, update.shape)
    assert window.origin
    if update.origin and not merge and aligned(window, update):
        changed: Iterable[Index] = update.origin.changed
    else:
        changed = map(window.origin.place, points(window.shape) if window.size <= FEW else [window.any_index()])
    return following(Array(x.shape, cell, with_changes(x.origin, changed)), [x])

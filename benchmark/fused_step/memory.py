"""The part of the graph that has an order: memory, writes to it, and the loop node.

A loop fills its memories, and then rewrites them on each trip. A trip reads what the trip before it left. A buffer is a
loop without trips, and the kernel itself is one trip over its arguments.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fused_step.indices import Position
from fused_step.scalars import (
    GRAPH,
    INT,
    KEY,
    TRUE,
    UINT,
    Scalar,
    Span,
    held_as,
    limits,
    node,
    scalar,
    trips_of,
)


@dataclass(eq=False)
class Memory:
    """An array of one row. Keys take two words each."""

    dtype: np.dtype
    size: int
    buffer: int | None = None  # its number among the kernel's arguments, if it is one
    span: Span | None = None
    rewritten: bool = False  # in full, by each trip

    @staticmethod
    def holding(dtype: np.dtype, cells: int) -> "Memory":
        return Memory(UINT, 2 * cells) if dtype == KEY else Memory(dtype, cells)


class Cell(NamedTuple):
    address: Scalar
    value: Scalar
    when: Scalar = TRUE


@dataclass(eq=False)
class Write:
    """Cells of one memory. With a counter, they are written for each of its values."""

    memory: Memory
    cells: list[Cell]
    counter: Scalar | None = None
    ordered: bool = False  # its addresses may repeat, so its trips cannot run side by side
    merge: str | None = None  # the operation that joins a value with what is there

    @property
    def scalars(self) -> list[Scalar]:
        return [x for cell in self.cells for x in cell]

    @property
    def count(self) -> int:
        return len(self.cells) * (trips_of(self.counter) if self.counter else 1)


class Routine(NamedTuple):
    """A function of the headers, which writes one memory and may read any cell of it."""

    name: str
    memory: Memory
    sizes: tuple[int, ...]
    reads: tuple[Scalar, ...] = ()  # of every cell of some other memories


@dataclass(eq=False)
class Loop:
    initial: list[Write]
    variable: Scalar | None = None
    goes_on: Scalar = TRUE
    trip: list[Write] = field(default_factory=list)
    routine: Routine | None = None  # which then works on the buffer


def cells_for(address: Position, value: Scalar, when: Scalar = TRUE) -> list[Cell]:
    if value.dtype == KEY:
        return [Cell(scalar(2 * address + number), word, when) for number, word in enumerate(value.args)]
    return [Cell(scalar(address), value, when)]


def loop_node(loop: Loop) -> Scalar:
    args = [x for write in (*loop.initial, *loop.trip) for x in write.scalars]
    args += loop.routine.reads if loop.routine else []
    closes = GRAPH.counters | (loop.variable.scope if loop.variable else 0)
    return node("loop", INT, dict.fromkeys([loop.goes_on, *args]), loop, closes=closes)


def fetch(memory: Memory, address: Position, dtype: np.dtype, source: Scalar | None = None) -> Scalar:
    """`source` is the loop that left this memory, or inside that loop its variable. The arguments have none."""
    if dtype == KEY:
        return node("key", KEY, [fetch(memory, 2 * address + number, UINT, source) for number in (0, 1)])
    narrow = memory.dtype.kind in "iu" and memory.dtype.itemsize < 4
    span = limits(memory.dtype) if narrow else memory.span
    return node("fetch", held_as(dtype), [scalar(address), *([source] if source else [])], memory, span)


def is_cell(x: Scalar, memory: Memory, address: Scalar) -> bool:
    """Whether it is what this cell holds."""
    return x.op == "fetch" and x.data is memory and x.args[0] is address


def reads_in_loop(write: Write) -> set[Scalar]:
    """The fetches that happen while a write with a counter is under way."""
    seen: set[Scalar] = set()
    waiting = write.scalars
    while waiting:
        x = waiting.pop()
        if x.scope & GRAPH.counters and x not in seen:
            seen.add(x)
            waiting += x.args
    return {x for x in seen if x.op == "fetch"}


def without_hazards(writes: Sequence[Write]) -> list[Write]:
    """A trip's writes, of which none reads in its loop what is being written. Those that would go through a buffer."""
    changing = {write.memory for write in writes}
    safe = []
    for write in writes:
        reads = [x for x in reads_in_loop(write) if x.data in changing] if write.counter else []
        alone = len(write.cells) == 1 and sum(other.memory is write.memory for other in writes if reads) == 1
        in_place = alone and all(is_cell(x, write.memory, write.cells[0].address) for x in reads)
        safe.append(staged(write) if reads and not in_place else write)
    return safe


def staged(write: Write) -> Write:
    assert write.counter
    dtype = write.cells[0].value.dtype
    buffer = Memory(dtype, write.count)
    places = [write.counter * len(write.cells) + number for number in range(len(write.cells))]
    pairs = list(zip(places, write.cells, strict=True))
    source = loop_node(Loop([Write(buffer, [Cell(place, cell.value) for place, cell in pairs], write.counter)]))
    cells = [cell._replace(value=fetch(buffer, place, dtype, source)) for place, cell in pairs]
    return Write(write.memory, cells, write.counter)

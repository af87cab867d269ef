"""For a CPU: cut the statements into short functions, and give a slot to whatever outlives one.

A C++ compiler's time grows much faster than a function's length. Slots are used again, so that they stay in the cache.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fused_step.memory import Memory
from fused_step.scalars import KEY, Scalar
from fused_step.schedule import Break, Call, Put, Repeat, Statement, flattened, memories_read, operands

PART_SIZE = 800  # statements


@dataclass(eq=False)
class Part:
    """A function."""

    body: list[Statement]


def cut(statements: Sequence[Statement]) -> list:
    """The same statements, as parts. A `break` stays in the function that has its loop."""
    pieces: list = []
    size = PART_SIZE
    for statement in statements:
        length = sum(1 for _ in flattened([statement]))
        if isinstance(statement, Repeat) and statement.carried and length > PART_SIZE:
            statement.body = cut(statement.body)
            length = 1
        if isinstance(statement, Break):
            pieces.append(statement)
            size = PART_SIZE
            continue
        if size + length > PART_SIZE:
            pieces.append(Part([]))
            size = 0
        pieces[-1].body.append(statement)
        size += length
    return pieces


def used_after_overwriting(statements: Sequence[Statement]) -> set[Scalar]:
    """The fetches that need a copy of their own, as their cell may change before their last use."""
    intact: dict[Memory, list[Scalar]] = defaultdict(list)
    overwritten: set[Scalar] = set()
    found: set[Scalar] = set()
    for statement in flattened(statements):
        found |= overwritten.intersection(operands(statement))
        if isinstance(statement, Repeat) and statement.total:
            found.add(statement.total.args[0])
        if isinstance(statement, Scalar) and statement.op == "fetch":
            intact[statement.data].append(statement)
        for put in flattened([statement]):  # a loop's writes count from its start, for the sake of its later trips
            if isinstance(put, Put):
                overwritten.update(intact.pop(put.memory, []))
    return found


class Layout:
    """Where each memory is, and each value that another part uses."""

    def __init__(self, pieces: Sequence, resident: Iterable[Memory], in_place: Iterable[Scalar], alignment: int):
        """Resident memories last for the whole kernel. Values `in_place` are read from their memory at each use."""
        self.in_place = set(in_place)
        self.time = 0
        self.home: dict[Scalar, Part | None] = {}
        self.first: dict[Scalar | Memory, int] = {}
        self.last: dict[Scalar | Memory, int] = {}
        self.open_loops: list[tuple[int, list]] = []  # when each began, and what must last until it ends
        self.resident = dict.fromkeys(resident)
        for memory in self.resident:
            self.use(memory)
        self.visit(pieces, None)
        for memory in self.resident:
            self.use(memory)
        self.slots: dict[Scalar | Memory, int] = {}
        self.size = 1
        self.allocate(alignment)

    def use(self, thing: Scalar | Memory) -> None:
        if isinstance(thing, Memory) and thing.buffer is not None and thing not in self.resident:
            return
        born = self.first.setdefault(thing, self.time)
        self.last[thing] = self.time
        for began, lasting in self.open_loops:
            if born <= began:
                lasting.append(thing)
                break

    def read(self, x: Scalar, part: Part | None) -> None:
        if x in self.in_place:
            self.use(x.data)
        elif x.op != "const" and self.home[x] is not part:
            self.use(x)

    def define(self, x: Scalar, part: Part | None) -> None:
        self.home[x] = part
        self.first[x] = self.time

    def visit(self, statements: Sequence, part: Part | None) -> None:
        for statement in statements:
            self.time += 1
            if isinstance(statement, Part):
                self.visit(statement.body, statement)
                continue
            for x in operands(statement):
                self.read(x, part)
            if isinstance(statement, Put | Call):
                for memory in (*memories_read(statement), statement.memory):
                    self.use(memory)
            elif isinstance(statement, Repeat):
                self.visit_loop(statement, part)
            elif isinstance(statement, Scalar):
                self.define(statement, part)
                if statement.op == "fetch":
                    self.use(statement.data)

    def visit_loop(self, repeat: Repeat, part: Part | None) -> None:
        for memory in repeat.carried or [x.memory for x in repeat.body if isinstance(x, Put)]:
            self.use(memory)
        self.open_loops.append((self.time, []))
        self.time += 1
        self.define(repeat.variable, part)
        self.visit(repeat.body, part)
        if repeat.total:
            self.read(repeat.total.args[0], part)
        self.time += 1
        for thing in self.open_loops.pop()[1]:
            self.last[thing] = self.time
        self.time += 1
        if repeat.total:
            self.define(repeat.total, part)

    def allocate(self, alignment: int) -> None:
        free: dict[int, list[int]] = defaultdict(list)  # by size
        events = [(self.first[thing], False, thing) for thing in self.last]
        events += [(time, True, thing) for thing, time in self.last.items()]
        for _, ends, thing in sorted(events, key=lambda event: event[:2]):
            size = thing.size if isinstance(thing, Memory) else 2 if thing.dtype == KEY else 1
            if ends:
                free[size].append(self.slots[thing])
            elif free[size]:
                self.slots[thing] = free[size].pop()
            else:
                self.size += -self.size % alignment if size >= alignment else 0
                self.slots[thing] = self.size
                self.size += size

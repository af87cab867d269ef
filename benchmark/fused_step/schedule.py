"""From the graph to statements in order, for any target.

Only what the results need is kept, each node goes into the outermost loop that can compute it, and a long loop whose
result matters only under some condition is put behind that condition.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from fused_step.memory import Cell, Loop, Memory, Routine, Write
from fused_step.poisons import is_joint, rejoin_poisons
from fused_step.scalars import BOOL, TRUE, Scalar, combine, op, trips_of
from fused_step.scalars import variable as new_variable

GUARDED_FROM = 64  # trips

Item = Scalar | Write


@dataclass(eq=False)
class Put:
    memory: Memory
    cell: Cell
    merge: str | None = None


@dataclass(eq=False)
class Break:
    goes_on: Scalar


@dataclass(eq=False)
class Call:
    routine: Routine
    guard: Scalar = TRUE

    @property
    def memory(self) -> Memory:
        return self.routine.memory


@dataclass(eq=False)
class Repeat:
    variable: Scalar
    body: list[Any]
    parallel: bool  # its trips may run side by side
    guard: Scalar = TRUE  # where this is false, nothing uses what it computes
    total: Scalar | None = None  # the reduction that it adds up
    carried: list[Memory] = field(default_factory=list)


Statement = Scalar | Put | Break | Call | Repeat  # a scalar stands for its definition


def operands(statement: Statement) -> Sequence[Scalar]:
    """The values that a statement uses, apart from those in its body."""
    match statement:
        case Scalar():
            return statement.args[:1] if statement.op == "fetch" else statement.args
        case Put():
            return statement.cell
        case Break():
            return [statement.goes_on]
    return [statement.guard]


def flattened(statements: Iterable[Statement]) -> Iterator[Statement]:
    for statement in statements:
        yield statement
        if isinstance(statement, Repeat):
            yield from flattened(statement.body)


def fetches_in(statements: Iterable[Statement]) -> Iterator[Scalar]:
    for x in flattened(statements):
        if isinstance(x, Call):
            yield from x.routine.reads
        elif isinstance(x, Scalar) and x.op == "fetch":
            yield x


def memories_read(statement: Statement) -> set[Memory]:
    return {x.data for x in fetches_in([statement])}


def live_items(results: Sequence[Write]) -> set[Item]:
    """What the results come from. A write is among them if something reads its cells, directly or on a later trip."""
    live: set[Item] = set()
    waiting: list[Item] = list(results)
    unread: dict[tuple[Memory, bool], dict[Any, list[Write]]] = defaultdict(lambda: defaultdict(list))

    def wake(memory: Memory, initial: bool, address: Scalar) -> None:
        writes = unread[memory, initial]
        for place in (address, None) if address.op == "const" else list(writes):
            waiting.extend(writes.pop(place, []))

    def register(loop: Loop) -> None:
        for initial, writes in ((True, loop.initial), (False, loop.trip)):
            for write in writes:
                address = write.cells[0].address
                single = len(write.cells) == 1 and address.op == "const"
                unread[write.memory, initial][address if single else None].append(write)
        waiting.append(loop.goes_on)
        if loop.routine:
            waiting.extend([*loop.initial, *loop.routine.reads])

    while waiting:
        item = waiting.pop()
        if item in live:
            continue
        live.add(item)
        if isinstance(item, Write):
            waiting += item.scalars
        elif item.op == "fetch":
            address, *source = item.args
            waiting.append(address)
            after_loop = source and source[0].op == "loop"
            if after_loop and source[0] not in live:
                live.add(source[0])
                register(source[0].data)
            wake(item.data, False, address)
            if not (after_loop and item.data.rewritten):
                wake(item.data, True, address)
        else:
            waiting += item.args
    return live


def used_by(item: Item) -> Sequence[Scalar]:
    if isinstance(item, Write):
        return item.scalars
    return () if item.op == "loop" or is_joint(item) else item.args


def conjuncts(condition: Scalar) -> set[Scalar]:
    found: set[Scalar] = set()
    waiting = [condition]
    while waiting and len(found) < 16:
        x = waiting.pop()
        if x.op == "and":
            waiting += x.args
        else:
            found.add(x)
    return found


def is_long(item: Item) -> bool:
    """Whether it is a loop that is worth skipping, and leaves nothing whose range others rely on."""
    if isinstance(item, Write):
        return item.counter is not None and item.count >= GUARDED_FROM and item.memory.span is None
    if item.op == "reduce":
        return trips_of(item.args[1]) >= GUARDED_FROM
    return item.op == "loop" and bool(item.data.variable or item.data.routine)


class Scheduler:
    def __init__(self, results: Sequence[Write]):
        self.live = live_items(results)
        rejoin_poisons(x for item in self.live for x in used_by(item))
        self.known_needs: dict[Item, Sequence[Item]] = {}

    def alive(self, writes: Iterable[Write]) -> list[Write]:
        return [write for write in writes if write in self.live]

    def needs(self, item: Item) -> Sequence[Item]:
        """What must come before it. For a loop, that is whatever it uses that does not change in it."""
        if isinstance(item, Scalar) and item.op not in ("loop", "reduce"):
            return item.args
        if item not in self.known_needs:
            if isinstance(item, Write):
                found = self.walk(item.scalars, item.counter)[1] if item.counter else item.scalars
            elif item.op == "reduce":
                found = self.walk(item.args[:1], item.args[1])[1]
            else:
                loop = item.data
                found = self.walk([loop.goes_on, *self.alive(loop.trip)], loop.variable)[1] if loop.variable else []
                found = [*found, *self.alive(loop.initial)]
                found += [source for x in loop.routine.reads for source in x.args[1:]] if loop.routine else []
            self.known_needs[item] = found
        return self.known_needs[item]

    def walk(
        self, roots: Iterable[Item], variable: Scalar | None, guards: dict[Item, Scalar] | None = None
    ) -> tuple[list[Item], list[Any]]:
        """The items in the loop over this variable, each after its needs; and those outside that they use."""
        inside: list[Item] = []
        outside: list[Scalar] = []
        seen: set[Item] = set()
        stack: list[tuple[Any, Iterator[Item]]] = [(None, iter(roots))]
        while stack:
            for item in stack[-1][1]:
                if item in seen or item is variable:
                    continue
                seen.add(item)
                if isinstance(item, Scalar) and item.op == "const":
                    continue
                if isinstance(item, Scalar) and variable and not item.scope & variable.scope:
                    outside.append(item)
                    continue
                first = [guards[item]] if guards and item in guards else []
                stack.append((item, iter([*first, *self.needs(item)])))
                break
            else:
                inside.append(stack.pop()[0])
        return inside[:-1], outside

    def guards(self, roots: Sequence[Item], items: list[Item]) -> dict[Item, Scalar]:
        """For long loops, a condition that holds wherever their result is used."""
        level: dict[Item, int] = defaultdict(int)  # the last long loop that it comes from, counting from 1
        for number, item in enumerate(items, 1):
            level[item] = number if is_long(item) else max((level[x] for x in self.needs(item)), default=0)
        holds: dict[Item, set[Scalar]] = {root: set() for root in roots}
        guards = {}
        for item in reversed(items):
            if not level[item]:
                continue
            if is_long(item) and (earlier := [x for x in holds[item] if level[x] < level[item]]):
                guards[item] = combine("and", sorted(earlier, key=lambda x: x.number))
            for need, condition in self.uses(item, level):
                if level[need]:
                    here = holds[item] | conjuncts(condition) if condition else holds[item]
                    holds[need] = holds[need] & here if need in holds else here
                if condition and condition.op == "not":
                    level[condition] = level[condition.args[0]]
        return guards

    def uses(self, item: Item, level: dict[Item, int]) -> list[tuple[Item, Scalar | None]]:
        """Its needs, each with the condition under which it matters."""
        if isinstance(item, Scalar) and item.op == "select":
            condition, a, b = item.args
            return [(condition, None), (a, condition), (b, ~condition)]
        if isinstance(item, Scalar) and item.op == "and" and item.dtype == BOOL:
            early, late = sorted(item.args, key=lambda x: level[x])
            return [(early, None), (late, early)]
        return [(need, None) for need in self.needs(item)]

    def statements(self, item: Item, guard: Scalar) -> list[Statement]:
        if isinstance(item, Write):
            puts = [Put(item.memory, cell, item.merge) for cell in item.cells]
            if not item.counter:
                return [*puts]
            body = self.block(item.scalars, item.counter)
            return [Repeat(item.counter, body + puts, not item.ordered, guard)]
        if item.op == "reduce":
            term, counter = item.args
            return [Repeat(counter, self.block([term], counter), True, guard, total=item)]
        if item.op != "loop":
            return [item]
        loop = item.data
        if not loop.variable:
            return [Call(loop.routine, guard)] if loop.routine else []
        trip = self.alive(loop.trip)
        body = self.trip(trip, loop.variable, loop.goes_on)
        return [Repeat(loop.variable, body, False, guard, carried=list(dict.fromkeys(x.memory for x in trip)))]

    def block(self, roots: Sequence[Item], variable: Scalar) -> list[Statement]:
        return [statement for item in self.walk(roots, variable)[0] for statement in self.statements(item, TRUE)]

    def only_at_end(self, writes: Sequence[Write], variable: Scalar | None) -> list[Write]:
        """The writes of a counted loop that no later trip reads, and each writes again."""
        if not (variable and trips_of(variable)):
            return []
        items = self.walk(writes, variable)[0]
        fetches = fetches_in(x for item in items for x in self.statements(item, TRUE))
        read = {(x.data, x.args[0] if x.args[0].op == "const" else None) for x in fetches}
        memories = {memory for memory, _ in read}

        def unread(write: Write) -> bool:
            if write.counter:
                return write.memory not in memories
            return not any((write.memory, address) in read for address in (None, *(x.address for x in write.cells)))

        return [write for write in writes if write.memory.rewritten and unread(write)]

    def trip(self, writes: Sequence[Write], variable: Scalar | None, goes_on: Scalar = TRUE) -> list[Statement]:
        """A write waits until the last statement that reads its memory is done."""
        final = dict.fromkeys(self.only_at_end(writes, variable))
        recurring = dict.fromkeys(write for write in writes if write not in final)
        roots: list[Item] = [goes_on, *recurring, *final]
        guards = self.guards(roots, self.walk(roots, variable)[0])
        items = self.walk(roots, variable, guards)[0]
        parts = [self.statements(item, guards.get(item, TRUE)) for item in items]
        if variable and final:
            first = max((number + 1 for number, item in enumerate(items) if item in recurring), default=0)
            is_last = op("eq", variable, trips_of(variable) - 1)
            before = set(items[:first])
            test = dict.fromkeys(x for x in self.block([is_last], variable) if x not in before)
            body = [x for part in parts[first:] for x in part if x not in test]
            once = Repeat(new_variable(1, object()), body, False, is_last, carried=[x.memory for x in final])
            parts[first:] = [[*test, once]]
        last_read = {memory: n for n, part in enumerate(parts) for x in part for memory in memories_read(x)}
        order: list[tuple[float, Statement]] = []
        if goes_on is not TRUE:
            order.append((items.index(goes_on) + 0.25 if goes_on in items else -1, Break(goes_on)))
        for number, (item, part) in enumerate(zip(items, parts, strict=False)):
            waits = isinstance(item, Write) and item in recurring
            turn = max(number, last_read.get(item.memory, 0) + 0.5) if waits else number  # type: ignore[union-attr]
            order += [(turn, statement) for statement in part]
        return [statement for _, statement in sorted(order, key=lambda pair: pair[0])]


def schedule(results: Sequence[Write]) -> list[Statement]:
    return Scheduler(results).trip(results, None)

"""Scheduled statements as text for a reader. A value is `%` and its number, which the verifier's errors give too."""

from collections.abc import Iterator, Sequence

from fused_step.memory import Memory
from fused_step.scalars import TRUE, Scalar, trips_of
from fused_step.schedule import Break, Call, Put, Repeat, Statement


def name(x: Scalar) -> str:
    return str(x.data) if x.op == "const" else f"%{x.number}"


def condition(x: Scalar) -> str:
    return "" if x is TRUE else f" if {name(x)}"


class Listing:
    def __init__(self) -> None:
        self.memories: dict[Memory, str] = {}

    def memory(self, memory: Memory) -> str:
        if memory.buffer is not None:
            return f"buffer{memory.buffer}"
        return self.memories.setdefault(memory, f"memory{len(self.memories)}")

    def expression(self, x: Scalar) -> str:
        if x.op == "fetch":
            return f"{self.memory(x.data)}[{name(x.args[0])}]"
        return f"{x.data if x.op == 'word' else x.op}({', '.join(map(name, x.args))})"

    def line(self, statement: Statement) -> str:
        match statement:
            case Scalar():
                span = f" in {list(statement.span)}" if statement.span else ""
                return f"{name(statement)}: {statement.dtype}{span} = {self.expression(statement)}"
            case Put(memory, (address, value, when), merge):
                return f"{self.memory(memory)}[{name(address)}] {merge or ''}= {name(value)}{condition(when)}"
            case Break():
                return f"break unless {name(statement.goes_on)}"
            case Call((routine, memory, sizes, reads), guard):
                memories = map(self.memory, [memory, *(x.data for x in reads)])
                return f"{routine}({', '.join([*memories, *map(str, sizes)])}){condition(guard)}"
        trips = trips_of(statement.variable)
        head = f"for {name(statement.variable)} < {trips}" if trips else "repeat"
        if total := statement.total:
            head = f"{name(total)}: {total.dtype} = {total.data} of {name(total.args[0])} {head}"
        return f"{head}{condition(statement.guard)}:"

    def lines(self, statements: Sequence[Statement], depth: int) -> Iterator[str]:
        for statement in statements:
            yield "  " * depth + self.line(statement) + "\n"
            if isinstance(statement, Repeat):
                yield from self.lines(statement.body, depth + 1)


def listing(statements: Sequence[Statement]) -> str:
    return "".join(Listing().lines(statements, 0))

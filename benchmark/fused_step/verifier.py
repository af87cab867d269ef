"""What must hold of scheduled statements. It is checked on every build, so that a faulty pass is an error.

- A value is defined once, before its use, in the same loop or one around it. A loop's variable is its own.
- An operation has the number and types of operands that it takes.
- Working memory is written before it is read. A cell has its memory's type, and a known address is inside it.
"""

from collections.abc import Sequence

from fused_step.memory import Memory
from fused_step.scalars import BOOL, COMPARISONS, FLOAT, INT, KEY, UINT, Scalar, held_as
from fused_step.schedule import Break, Call, Put, Repeat, Statement, operands

ON_ANY_NUMBER = {"add", "sub", "mul", "div", "max", "min"}
ON_INTEGERS = {"rem", "shl", "shr"}
ON_BITS = {"and", "or", "xor"}
TWO_FLOATS = {"atan2", "pow", "fmod"}


class Invalid(AssertionError):
    pass


def expect(condition: object, what: str) -> None:
    if not condition:
        raise Invalid(what)


def is_well_typed(x: Scalar) -> bool:
    given = [arg.dtype for arg in operands(x)]
    is_number = x.dtype in (INT, UINT, FLOAT)
    match x.op:
        case "fetch":
            return given == [INT] and x.dtype == held_as(x.data.dtype)
        case "table":
            return given == [INT]
        case "select":
            return given == [BOOL, x.dtype, x.dtype] and x.dtype != KEY
        case "convert" | "bitcast":
            return is_number and len(given) == 1 and given[0] in (INT, UINT, FLOAT)
        case "threefry":
            return given == [UINT] * 3 and x.dtype == KEY
        case "word":
            return given == [KEY] and x.dtype == UINT
        case "neg":
            return is_number and given == [x.dtype]
        case "not":
            return x.dtype in (BOOL, INT, UINT) and given == [x.dtype]
    if x.op in COMPARISONS:
        return x.dtype == BOOL and given in ([INT] * 2, [UINT] * 2, [FLOAT] * 2)
    if x.op in ON_ANY_NUMBER:
        return is_number and given == [x.dtype] * 2
    if x.op in ON_INTEGERS or x.op in ON_BITS:
        return (x.dtype in (INT, UINT) or x.dtype == BOOL and x.op in ON_BITS) and given == [x.dtype] * 2
    return x.dtype == FLOAT and given == [FLOAT] * (2 if x.op in TWO_FLOATS else 1)


class Verifier:
    def __init__(self) -> None:
        self.visible: set[Scalar] = set()
        self.written: set[Memory] = set()

    def use(self, x: Scalar) -> None:
        if x.op != "const" and x not in self.visible:
            raise Invalid(f"{x.op} {x.number} is used where it is not defined")

    def define(self, x: Scalar, defined: list[Scalar]) -> None:
        if x in self.visible:
            raise Invalid(f"{x.op} {x.number} is defined twice")
        self.visible.add(x)
        defined.append(x)

    def access(self, memory: Memory, address: Scalar) -> None:
        expect(address.dtype == INT, "an address is not an int32")
        expect(address.op != "const" or 0 <= address.data < memory.size, "an address is outside its memory")

    def scalar(self, x: Scalar) -> None:
        if not is_well_typed(x):
            raise Invalid(f"{x.op} {x.number} makes {x.dtype} of {', '.join(str(arg.dtype) for arg in x.args)}")
        if x.op == "fetch":
            self.access(x.data, x.args[0])
            expect(x.data.buffer is not None or x.data in self.written, "memory is read before it is written")

    def put(self, put: Put) -> None:
        self.access(put.memory, put.cell.address)
        expect(put.cell.value.dtype == held_as(put.memory.dtype), "a value is written to memory of another type")
        expect(put.cell.when.dtype == BOOL, "a write's condition is not a bool")
        self.written.add(put.memory)

    def block(self, statements: Sequence[Statement], loop: Repeat | None) -> None:
        defined: list[Scalar] = []
        if loop:
            self.define(loop.variable, defined)
        for statement in statements:
            for x in operands(statement):
                self.use(x)
            match statement:
                case Scalar():
                    self.scalar(statement)
                    self.define(statement, defined)
                case Put():
                    self.put(statement)
                case Break():
                    expect(loop and statement.goes_on.dtype == BOOL, "a break has no loop, or no bool")
                case Call():
                    for memory in [x.data for x in statement.routine.reads] or [statement.memory]:
                        expect(memory.buffer or memory in self.written, "a routine reads memory that is not written")
                    self.written.add(statement.memory)
                case Repeat():
                    expect(statement.guard.dtype == BOOL, "a loop's guard is not a bool")
                    self.block(statement.body, statement)
                    if statement.total:
                        self.define(statement.total, defined)
        if loop and loop.total:
            self.use(loop.total.args[0])
            expect(loop.total.dtype == loop.total.args[0].dtype, "a total has not the type of its terms")
        self.visible.difference_update(defined)


def verify(statements: Sequence[Statement]) -> None:
    Verifier().block(statements, None)

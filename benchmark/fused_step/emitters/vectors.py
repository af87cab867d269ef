"""For a CPU, with a row in each lane of its vectors. What is the same in all rows stays a plain scalar."""

from collections.abc import Sequence

import numpy as np

from fused_step.emitters.rows import Rows
from fused_step.emitters.text import C_TYPES, header
from fused_step.memory import Memory
from fused_step.scalars import BOOL, FLOAT, INT, KEY, TRUE, UINT, Scalar, held_as, trips_of
from fused_step.schedule import Put, Repeat, Statement, operands

VECTOR_TYPES = {BOOL: "I", INT: "I", UINT: "U", FLOAT: "F", KEY: "Pair<U>"}  # a bool is a mask: 0 or -1
MAX_COPIED = 2048  # cells of an argument that is transposed into slots. A larger one is read and written where it is
WIDEST = 16  # lanes
ONE_LANE_FROM = 512  # trips


class Vectors(Rows):
    preamble = [*map(header, ["vectors.h", "maths.h", "group.h", "transpose.h", "one_lane.h"])]
    slot_type = "F"

    def __init__(self, statements: Sequence[Statement]):
        super().__init__(statements)
        self.by_trip: set[Scalar] = set()  # in a loop for one lane's row: the values that have a trip in each lane

    def varies(self, x: Scalar) -> bool:
        return x.varies or x in self.by_trip

    def name(self, x: Scalar) -> str:
        if self.by_trip and x.varies and x not in self.by_trip:
            return f"({super().name(x)}[only] - {self.type(x)}{{}})"
        return super().name(x)

    def is_copied(self, memory: Memory) -> bool:
        return memory.buffer is not None and (memory.size <= MAX_COPIED or memory.rewritten)

    def type(self, x: Scalar) -> str:
        return VECTOR_TYPES[x.dtype] if self.varies(x) else C_TYPES[x.dtype]

    def wide(self, x: Scalar) -> str:
        """As a vector."""
        return self.name(x) if self.varies(x) else spread(self.name(x), x.dtype)

    def any(self, condition: Scalar) -> str:
        return f"any({self.name(condition)})" if condition.varies else self.name(condition)

    def pointer(self, memory: Memory) -> str:
        return f"(({VECTOR_TYPES[held_as(memory.dtype)]}*)(s + {self.layout.slots[memory]}))"

    def cell(self, memory: Memory, address: Scalar) -> str:
        """At an address that all rows share."""
        if address.op == "const" and memory.dtype == FLOAT:
            return f"s[{self.layout.slots[memory] + address.data}]"
        return f"{self.pointer(memory)}[{self.name(address)}]"

    def in_rows(self, memory: Memory) -> str:
        return f"({C_TYPES[memory.dtype]}*)group.buffers[{memory.buffer}], {memory.size}, group"

    def addresses(self, address: Scalar) -> str:
        return f"only, {self.wide(address)}" if self.by_trip else self.wide(address)

    def load(self, memory: Memory, address: Scalar) -> str:
        if memory not in self.layout.slots:
            return f"gather<{VECTOR_TYPES[held_as(memory.dtype)]}>({self.in_rows(memory)}, {self.addresses(address)})"
        if self.varies(address):
            return f"gather({self.pointer(memory)}, {self.addresses(address)})"
        return self.cell(memory, address)

    def on_vectors(self, name: str, dtype: np.dtype, args: list[str]) -> str:
        return self.operation(name, UINT if dtype in (BOOL, INT) else dtype, args)  # masks and wrapping as for unsigned

    def expression(self, x: Scalar) -> str:
        if not self.varies(x):
            return super().expression(x)
        match x.op:
            case "fetch":
                return self.load(x.data, x.args[0])
            case "table":
                words = f"lookup({self.table(x)}, {self.name(x.args[0])})"
                return f"-(I){words}" if x.dtype == BOOL else f"({self.type(x)}){words}"
            case "select":
                return f"{self.name(x.args[0])} ? {self.wide(x.args[1])} : {self.wide(x.args[2])}"
            case "convert":
                return f"__builtin_convertvector({self.name(x.args[0])}, {self.type(x)})"
            case "bitcast":
                return f"({self.type(x)}){self.name(x.args[0])}"
            case "word":
                return super().expression(x)
        if x.op in ("add", "sub", "mul", "div", "shl", "shr") and self.varies(x.args[0]):  # they take a scalar too
            return self.on_vectors(x.op, x.dtype, [self.name(arg) for arg in x.args])
        return self.on_vectors(x.op, x.dtype, [self.wide(arg) for arg in x.args])

    def put(self, put: Put) -> list[str]:
        memory = put.memory
        address, value, when = put.cell
        text = self.wide(value)
        if put.merge:
            text = self.on_vectors(put.merge, value.dtype, [self.load(memory, address), text])
        if when is not TRUE:
            text = f"{self.name(when)} ? ({text}) : {self.load(memory, address)}"
        if memory not in self.layout.slots:
            return [f"scatter({self.in_rows(memory)}, {self.wide(address)}, {text});"]
        if self.varies(address):
            return [f"scatter({self.pointer(memory)}, {self.addresses(address)}, {text});"]
        return [f"{self.cell(memory, address)} = {text};"]

    def neutral(self, total: Scalar) -> str:
        return spread(super().neutral(total), total.dtype) if total.varies else super().neutral(total)

    def accumulate(self, total: Scalar, term: str) -> str:
        if not total.varies:
            return super().accumulate(total, term)
        return f"{self.name(total)} = {self.on_vectors(total.data, total.dtype, [self.name(total), term])};"

    def suits_one_lane(self, repeat: Repeat) -> bool:
        """Whether it is a long loop over a large argument that only some rows need, as where a monster may appear.

        Even if all rows need it, it then takes at most about twice as long.
        """
        trips = trips_of(repeat.variable) or 0
        if not (repeat.parallel and repeat.guard.varies and trips >= ONE_LANE_FROM and trips % WIDEST == 0):
            return False
        body: list = repeat.body
        if not all(isinstance(x, Scalar | Put) and KEY not in [y.dtype for y in operands(x)] for x in body):
            return False
        if repeat.total and (repeat.total.dtype == FLOAT or not repeat.total.varies):  # the order of floats shows
            return False
        puts = [x for x in body if isinstance(x, Put)]
        fetches = [x for x in body if isinstance(x, Scalar) and x.op == "fetch"]
        inside = {repeat.variable, *body}
        if any(put.merge or put.memory not in self.layout.slots for put in puts):
            return False
        if not inside.issuperset([*(put.cell.address for put in puts), *(x.args[0] for x in fetches)]):
            return False
        from_rows = sum(x.data not in self.layout.slots for x in fetches)
        in_slots = len(puts) + len(fetches) - from_rows
        return from_rows > 0 and in_slots <= from_rows + len(body) / WIDEST

    def repeat(self, repeat: Repeat) -> list[str]:
        """Where it suits, a loop runs once for each lane that needs it, and its trips share the vectors."""
        if not self.suits_one_lane(repeat):
            return super().repeat(repeat)
        total = repeat.total
        before = [f"{self.type(total)} {self.name(total)} = {self.neutral(total)};"] if total else []
        lines = [f"for (int only = 0; only < WIDTH; only++) if ({self.name(repeat.guard)}[only]) {{"]
        lines += [f"{self.type(total)} parts = {self.neutral(total)};"] if total else []
        lines.append(f"for (int first = 0; first < {trips_of(repeat.variable)}; first += WIDTH) {{")
        self.by_trip = {repeat.variable, *(x for x in repeat.body if isinstance(x, Scalar))}
        lines += [f"const I {self.name(repeat.variable)} = first + LANE_NUMBERS;", *self.block(repeat.body)]
        if total:
            lines.append(f"parts = {self.on_vectors(total.data, total.dtype, ['parts', self.wide(total.args[0])])};")
        self.by_trip = set()
        lines.append("}")
        if total:
            part = f"(parts[l] - {self.type(total)}{{}})"
            joined = self.on_vectors(total.data, total.dtype, [self.name(total), part])
            lines.append(f"EACH_LANE(l) {self.name(total)}[only] = ({joined})[only];")
        return [*before, *lines, "}", *self.keep(total)]

    def main(self) -> list[str]:
        arguments = lambda memory: f"({self.in_rows(memory)}, {self.pointer(memory)});"
        entering = [memory for memory in self.resident if memory in self.read or not memory.rewritten]
        leaving = [memory for memory in self.resident if memory in self.written]
        lines = ["copy_in" + arguments(memory) for memory in entering] + super().main()
        return lines + ["copy_out" + arguments(memory) for memory in leaving]


def spread(text: str, dtype: np.dtype) -> str:
    return f"(I{{}} - (int){text})" if dtype == BOOL else f"({text} - {VECTOR_TYPES[dtype]}{{}})"

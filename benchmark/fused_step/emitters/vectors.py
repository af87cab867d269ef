"""For a CPU, with a row in each lane of its vectors. What is the same in all rows stays a plain scalar."""

import numpy as np

from fused_step.emitters.rows import Rows
from fused_step.emitters.text import C_TYPES, header
from fused_step.memory import Memory
from fused_step.scalars import BOOL, FLOAT, INT, KEY, TRUE, UINT, Scalar, held_as
from fused_step.schedule import Put

VECTOR_TYPES = {BOOL: "I", INT: "I", UINT: "U", FLOAT: "F", KEY: "Pair<U>"}  # a bool is a mask: 0 or -1
MAX_COPIED = 2048  # cells of an argument that is transposed into slots. A larger one is read and written where it is


class Vectors(Rows):
    preamble = [header("vectors.h"), header("maths.h"), header("group.h"), header("transpose.h")]
    slot_type = "F"

    def is_copied(self, memory: Memory) -> bool:
        return memory.buffer is not None and (memory.size <= MAX_COPIED or memory.rewritten)

    def type(self, x: Scalar) -> str:
        return VECTOR_TYPES[x.dtype] if x.varies else C_TYPES[x.dtype]

    def wide(self, x: Scalar) -> str:
        """As a vector."""
        return self.name(x) if x.varies else spread(self.name(x), x.dtype)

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

    def load(self, memory: Memory, address: Scalar) -> str:
        if memory not in self.layout.slots:
            return f"gather<{VECTOR_TYPES[held_as(memory.dtype)]}>({self.in_rows(memory)}, {self.wide(address)})"
        return f"gather({self.pointer(memory)}, {self.name(address)})" if address.varies else self.cell(memory, address)

    def on_vectors(self, name: str, dtype: np.dtype, args: list[str]) -> str:
        return self.operation(name, UINT if dtype in (BOOL, INT) else dtype, args)  # masks and wrapping as for unsigned

    def expression(self, x: Scalar) -> str:
        if not x.varies:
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
        if x.op in ("add", "sub", "mul", "div", "shl", "shr") and x.args[0].varies:  # these take a plain scalar too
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
        if address.varies:
            return [f"scatter({self.pointer(memory)}, {self.name(address)}, {text});"]
        return [f"{self.cell(memory, address)} = {text};"]

    def neutral(self, total: Scalar) -> str:
        return spread(super().neutral(total), total.dtype) if total.varies else super().neutral(total)

    def accumulate(self, total: Scalar, term: str) -> str:
        if not total.varies:
            return super().accumulate(total, term)
        return f"{self.name(total)} = {self.on_vectors(total.data, total.dtype, [self.name(total), term])};"

    def main(self) -> list[str]:
        arguments = lambda memory: f"({self.in_rows(memory)}, {self.pointer(memory)});"
        entering = [memory for memory in self.resident if memory in self.read or not memory.rewritten]
        leaving = [memory for memory in self.resident if memory in self.written]
        lines = ["copy_in" + arguments(memory) for memory in entering] + super().main()
        return lines + ["copy_out" + arguments(memory) for memory in leaving]


def spread(text: str, dtype: np.dtype) -> str:
    return f"(I{{}} - (int){text})" if dtype == BOOL else f"({text} - {VECTOR_TYPES[dtype]}{{}})"

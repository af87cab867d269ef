"""For a CPU, one large row at a time. The C++ compiler is told which loops it may put into vectors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fused_step.emitters.layout import Part
from fused_step.emitters.rows import Rows
from fused_step.emitters.text import header
from fused_step.memory import Memory
from fused_step.scalars import FLOAT, Scalar, trips_of
from fused_step.schedule import Repeat, Statement

MIN_TRIPS = 8
INLINED = ("tanh", "exp", "log", "log1p")


def row_length(repeat: Repeat) -> int | None:
    """Of the arrays whose cells it counts, if it works out their rows and columns."""
    divisions = [x for x in repeat.body if isinstance(x, Scalar) and x.op in ("div", "rem")]
    lengths = [x.args[1].data for x in divisions if x.args[0] is repeat.variable and x.args[1].op == "const"]
    return min((n for n in lengths if n >= MIN_TRIPS and trips_of(repeat.variable) % n == 0), default=None)


class Simd(Rows):
    preamble = [*Rows.preamble, header("simd.h")]
    alignment = 16

    def __init__(self, statements: Sequence[Statement]):
        super().__init__(statements)
        self.in_vectors: Repeat | None = None
        self.length: int | None = None
        self.arguments: dict[str, str] = {}  # that this part uses

    def pointer(self, memory: Memory) -> str:
        if memory.buffer is None:
            return super().pointer(memory)
        self.arguments[f"argument{memory.buffer}"] = super().pointer(memory)
        return f"argument{memory.buffer}"

    def block(self, statements: Any) -> list[str]:
        """A part finds its arguments first. In a loop, the compiler could not tell that they stay where they are."""
        if not (isinstance(self.part, Part) and statements is self.part.body):
            return super().block(statements)
        outer = self.arguments
        self.arguments = {}
        lines = super().block(statements)
        head = [f"auto* const {name} = {place};" for name, place in self.arguments.items()]
        self.arguments = outer
        return head + lines

    def operation(self, name: str, dtype: np.dtype, args: list[str], may_wrap: bool = True) -> str:
        if name in INLINED and (self.in_vectors or name == "tanh"):
            return f"inline_{name}({args[0]})"
        return super().operation(name, dtype, args, may_wrap)

    def expression(self, x: Scalar) -> str:
        if not self.in_vectors:
            return super().expression(x)
        variable = self.in_vectors.variable
        if x.op == "select" and x.dtype == FLOAT and not x.args[0].scope & variable.scope:
            return f"blend({', '.join(map(self.name, x.args))})"
        divides = x.op in ("div", "rem") and x.args[0] is variable
        if divides and x.args[1].op == "const" and x.args[1].data == self.length:
            return "row" if x.op == "div" else "column"
        return super().expression(x)

    def loop_head(self, repeat: Repeat) -> str:
        if repeat is not self.in_vectors:
            return super().loop_head(repeat)
        clause = f" reduction(+ : {self.name(repeat.total)})" if repeat.total else ""
        pragma = f'_Pragma("omp simd{clause}")'
        if not self.length:
            return f"{pragma} {super().loop_head(repeat)}"
        rows = f"for (int row = 0; row < {trips_of(repeat.variable) // self.length}; row++)"
        return f"{rows} {pragma} for (int column = 0; column < {self.length}; column++)"

    def body(self, repeat: Repeat) -> list[str]:
        if repeat is not self.in_vectors or not self.length:
            return super().body(repeat)
        return [f"const int {self.name(repeat.variable)} = row * {self.length} + column;", *super().body(repeat)]

    def repeat(self, repeat: Repeat) -> list[str]:
        is_innermost = not any(isinstance(x, Repeat) for x in repeat.body)
        is_plain = repeat.total is None or repeat.total.data == "add"
        if repeat.parallel and is_innermost and is_plain and trips_of(repeat.variable) >= MIN_TRIPS:
            self.in_vectors = repeat
            self.length = row_length(repeat)
        lines = super().repeat(repeat)
        self.in_vectors = None
        return lines

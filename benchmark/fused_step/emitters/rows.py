"""For a CPU, one row at a time."""

from collections.abc import Sequence
from typing import Any

from fused_step.emitters.interleave import interleaved
from fused_step.emitters.layout import Layout, Part, cut, used_after_overwriting
from fused_step.emitters.text import C_TYPES, Emitter, Source, header
from fused_step.memory import Memory
from fused_step.scalars import BOOL, Scalar, require, trips_of
from fused_step.schedule import Put, Repeat, Statement, flattened

MAX_SLOTS = 2**22


def executed(statements: Sequence[Statement]) -> int:
    """Roughly, how many statements run."""
    loops = [x for x in statements if isinstance(x, Repeat)]
    return len(statements) + sum((trips_of(loop.variable) or 4) * executed(loop.body) for loop in loops)


class Rows(Emitter):
    """`s` points at the slots, and `group` says which rows these are."""

    preamble = ["#define WIDTH 1", header("group.h")]
    slot_type = "float"
    alignment = 1  # of a memory that has at least this many slots

    def __init__(self, statements: Sequence[Statement]):
        super().__init__()
        self.work = executed(statements)
        statements = interleaved(statements)
        everything = list(flattened(statements))
        fetches = [x for x in everything if isinstance(x, Scalar) and x.op == "fetch"]
        self.read = dict.fromkeys(x.data for x in fetches)
        self.written = dict.fromkeys(x.memory for x in everything if isinstance(x, Put))
        self.resident = [memory for memory in self.read | self.written if self.is_copied(memory)]
        in_place = set(filter(self.is_slot, fetches)) - used_after_overwriting(statements)
        self.pieces = cut(statements)
        self.layout = Layout(self.pieces, self.resident, in_place, self.alignment)
        require(self.layout.size <= MAX_SLOTS, f"more than {MAX_SLOTS:,} values of one row in memory at a time")
        self.functions: list[str] = []
        self.part: Part | None = None

    def is_copied(self, memory: Memory) -> bool:
        """Whether this is an argument that the kernel keeps in slots."""
        return False

    def is_slot(self, fetch: Scalar) -> bool:
        in_slots = fetch.data.buffer is None or self.is_copied(fetch.data)
        return in_slots and fetch.args[0].op == "const" and fetch.dtype != BOOL

    def slot(self, x: Scalar) -> str:
        number = self.layout.slots[x]
        return f"s[{number}]" if self.type(x) == self.slot_type else f"(*({self.type(x)}*)(s + {number}))"

    def name(self, x: Scalar) -> str:
        if x in self.layout.in_place:
            return self.expression(x)
        if x in self.layout.slots and self.layout.home[x] is not self.part:
            return self.slot(x)
        return super().name(x)

    def pointer(self, memory: Memory) -> str:
        c_type = C_TYPES[memory.dtype]
        if memory.buffer is not None:
            return f"(({c_type}*)group.buffers[{memory.buffer}] + group.rows[0] * {memory.size})"
        return f"(({'int' if memory.dtype == BOOL else c_type}*)(s + {self.layout.slots[memory]}))"

    def keep(self, x: Scalar | None) -> list[str]:
        return [f"{self.slot(x)} = {self.name(x)};"] if x and x in self.layout.slots else []

    def define(self, x: Scalar) -> list[str]:
        return [] if x in self.layout.in_place else super().define(x) + self.keep(x)

    def body(self, repeat: Repeat) -> list[str]:
        return self.keep(repeat.variable) + super().body(repeat)

    def repeat(self, repeat: Repeat) -> list[str]:
        return super().repeat(repeat) + self.keep(repeat.total)

    def statement(self, statement: Any) -> list[str]:
        if not isinstance(statement, Part):
            return super().statement(statement)
        outer = self.part
        self.part = statement
        lines = self.block(statement.body)
        self.part = outer
        name = f"part{len(self.functions)}"
        signature = f"OUTLINE void {name}({self.slot_type}* __restrict s, const Group& group) {{"
        self.functions.append("\n".join([signature, *lines, "}"]))
        return [f"{name}(s, group);"]

    def main(self) -> list[str]:
        return self.block(self.pieces)

    def source(self, buffers: int) -> Source:
        lines = self.main()
        parts = ["#define LANES 1", f"#define BUFFERS {buffers}", f"#define SLOTS {self.layout.size}"]
        parts += [f"#define WORK {self.work}", header("runtime.h"), header("exponential.h")]
        parts += [*self.preamble, "static const int lane = 0;"]
        parts += [*self.declarations(), *self.functions]
        parts += ["static void run_group(float* slots, const Group& group) {"]
        parts += [f"{self.slot_type}* s = ({self.slot_type}*)slots;", *lines, "}", header("handler.h")]
        return Source("\n".join(parts))

"""What the targets share: statements on plain scalars, as text that is both C++ and CUDA."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fused_step.memory import Memory
from fused_step.scalars import BOOL, FLOAT, INT, KEY, TRUE, UINT, Scalar, trips_of
from fused_step.schedule import Break, Call, Put, Repeat, Statement

C_TYPES = {
    BOOL: "bool",
    np.dtype("int8"): "signed char",
    np.dtype("int16"): "short",
    INT: "int",
    np.dtype("uint8"): "unsigned char",
    np.dtype("uint16"): "unsigned short",
    UINT: "unsigned",
    FLOAT: "float",
    KEY: "Pair<unsigned>",
}
OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "shl": "<<", "shr": ">>"}
OPERATORS |= {"eq": "==", "lt": "<", "le": "<=", "and": "&", "or": "|", "xor": "^"}
MAX_LISTED = 2**16  # values of a table


class Source(NamedTuple):
    text: str
    lanes: int = 1  # threads that share a row
    scratch_words: int = 1  # for each row, which the caller provides


def header(name: str) -> str:
    return Path(__file__).with_name(name).read_text()


def literal(value: float, dtype: np.dtype) -> str:
    if dtype == BOOL:
        return "true" if value else "false"
    if dtype != FLOAT:
        return f"{value}u" if dtype == UINT else f"((int){value}LL)" if value < 0 else str(value)
    if np.isfinite(value):
        return f"({float(value).hex()}f)"
    return f"bits<float>({np.float32(value).view(UINT)}u)"


def declared(name: str, values: np.ndarray) -> str:
    """Tables are words, so that infinity and NaN need no expression. A compiler reads a long one faster as a string."""
    words = values.astype(UINT)
    if len(words) <= MAX_LISTED:
        return f"TABLE unsigned {name}[] = {{{', '.join(f'{x}u' for x in words)}}};"
    text = words.tobytes().decode("latin-1").translate([f"\\{byte:o}" for byte in range(256)])
    return f'alignas(4) TABLE char {name}_bytes[] = "{text}";\n#define {name} ((const unsigned*){name}_bytes)'


class Emitter:
    def __init__(self) -> None:
        self.names: dict[Scalar, str] = {}
        self.tables: dict[tuple[bytes, bool], str] = {}

    def name(self, x: Scalar) -> str:
        if x.op == "const":
            return literal(x.data, x.dtype)
        return self.names.get(x) or self.names.setdefault(x, f"v{len(self.names)}")

    def type(self, x: Scalar) -> str:
        return C_TYPES[x.dtype]

    def pointer(self, memory: Memory) -> str:
        raise NotImplementedError

    def any(self, condition: Scalar) -> str:
        """Whether it holds in any of the rows that run together."""
        return self.name(condition)

    def table(self, x: Scalar) -> str:
        return self.tables.setdefault((x.data, x.dtype == BOOL), f"table{len(self.tables)}")

    def declarations(self) -> list[str]:
        tables = self.tables.items()
        return [declared(name, np.frombuffer(data, BOOL if bools else UINT)) for (data, bools), name in tables]

    def operation(self, name: str, dtype: np.dtype, args: list[str], may_wrap: bool = True) -> str:
        if name in ("add", "sub", "mul", "neg", "shl") and dtype == INT and may_wrap:  # which only unsigned may
            args = [f"(unsigned){arg}" for arg in args]
        if name in OPERATORS:
            return f"{args[0]} {OPERATORS[name]} {args[1]}"
        if name == "not" or (name == "neg" and dtype != FLOAT):
            return f"{'-' if name == 'neg' else '!' if dtype == BOOL else '~'}{args[0]}"
        if name in ("max", "min", "neg", "exp", "log", "log1p"):
            return f"{name}_({', '.join(args)})"
        return f"{name}({', '.join(args)})" if name == "threefry" else f"{name}f({', '.join(args)})"

    def expression(self, x: Scalar) -> str:
        if x.op == "fetch":
            return f"{self.pointer(x.data)}[{self.name(x.args[0])}]"
        args = [self.name(arg) for arg in x.args]
        match x.op:
            case "table":
                word = f"{self.table(x)}[{args[0]}]"
                return f"bits<float>({word})" if x.dtype == FLOAT else word
            case "select":
                return f"{args[0]} ? {args[1]} : {args[2]}"
            case "convert":
                return f"({self.type(x)}){args[0]}"
            case "bitcast":
                return f"bits<{self.type(x)}>({args[0]})"
            case "word":
                return f"{args[0]}.{x.data}"
            case "div" | "rem" if x.dtype == INT and x.span:  # of an index, which is quicker without a sign
                args = [f"(unsigned){arg}" for arg in args]
        return self.operation(x.op, x.dtype, args, may_wrap=not x.span)

    def define(self, x: Scalar) -> list[str]:
        return [f"const {self.type(x)} {self.name(x)} = {self.expression(x)};"]

    def put(self, put: Put) -> list[str]:
        address, value, when = put.cell
        place = f"{self.pointer(put.memory)}[{self.name(address)}]"
        text = self.name(value)
        if put.merge:
            text = self.operation(put.merge, value.dtype, [place, text])
        return [f"{place} = {text};" if when is TRUE else f"if ({self.name(when)}) {place} = {text};"]

    def neutral(self, total: Scalar) -> str:
        low, high = (-np.inf, np.inf) if total.dtype == FLOAT else total.bounds
        value = {"mul": 1, "and": -1, "max": low, "min": high}.get(total.data, 0)
        return literal(np.array(value).astype(total.dtype).item(), total.dtype)

    def accumulate(self, total: Scalar, term: str) -> str:
        name = self.name(total)
        return f"{name} = {self.operation(total.data, total.dtype, [name, term])};"

    def loop_head(self, repeat: Repeat) -> str:
        name = self.name(repeat.variable)
        trips = trips_of(repeat.variable)
        return f"for (int {name} = 0; {name} < {trips}; {name}++)" if trips else "while (true)"

    def guarded(self, guard: Scalar, line: str) -> str:
        return line if guard is TRUE else f"if ({self.any(guard)}) {line}"

    def body(self, repeat: Repeat) -> list[str]:
        lines = self.block(repeat.body)
        if repeat.total:
            lines.append(self.accumulate(repeat.total, self.name(repeat.total.args[0])))
        return lines

    def repeat(self, repeat: Repeat) -> list[str]:
        total = repeat.total
        lines = [f"{self.type(total)} {self.name(total)} = {self.neutral(total)};"] if total else []
        return [*lines, self.guarded(repeat.guard, self.loop_head(repeat) + " {"), *self.body(repeat), "}"]

    def call(self, call: Call) -> list[str]:
        name, memory, sizes, reads = call.routine
        pointers = map(self.pointer, [memory, *(x.data for x in reads)])
        return [self.guarded(call.guard, f"{name}({', '.join([*pointers, *map(str, sizes)])}, lane);")]

    def statement(self, statement: Statement) -> list[str]:
        match statement:
            case Scalar():
                return self.define(statement)
            case Put():
                return self.put(statement)
            case Break():
                return [f"if (!{self.any(statement.goes_on)}) break;"]
            case Call():
                return self.call(statement)
        return self.repeat(statement)

    def block(self, statements: Iterable[Statement]) -> list[str]:
        return [line for statement in statements for line in self.statement(statement)]

"""From the graph to source text, which is both CUDA and C++. The functions that it calls are in runtime.h."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fused_step.scalars import BOOL, HALF, UINT, Scalar, Unsupported

C_TYPES = {
    np.dtype(name): c_type
    for name, c_type in {
        "bool": "bool",
        "int8": "signed char",
        "int16": "short",
        "int32": "int",
        "uint8": "unsigned char",
        "uint16": "unsigned short",
        "uint32": "unsigned",
        "uint64": "Key",
        "float16": "float",  # rounded after each operation
        "float32": "float",
    }.items()
}
FROM_LIBM = (
    "acos asin atan atan2 cbrt ceil cos cosh erf exp exp2 expm1 floor log log1p pow rint round sin sinh sqrt tan tanh"
)
EXPRESSIONS = {  # the elementwise operations, by the name of JAX's primitive
    **{name: f"{name}f({{all}})" for name in FROM_LIBM.split()},
    **{name: f"{name}_({{all}})" for name in ("abs", "sign", "max", "min", "div", "rem", "erf_inv", "is_finite")},
    **{name: f"{name}({{all}})" for name in ("shift_left", "shift_right_logical", "shift_right_arithmetic")},
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "neg": "-{0}",
    "eq": "{0} == {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
}
INTERNAL = {
    "select": "{0} ? {1} : {2}",
    "convert": "({type}){0}",
    "bitcast": "bits<{type}>({0})",
    "load": "in{data}[{0}]",
    "fetch": "{0}[{1}]",
    "carried": "{0}_{data}",
    "threefry": "threefry({0}, {1})",
    "key": "(Key){1} << 32 | {0}",
    "first_word": "(unsigned){0}",
    "second_word": "{0} >> 32",
}
MAX_STAGED = 2**16


class Store(NamedTuple):
    output: int
    address: Scalar
    value: Scalar


def literal(value: Any) -> str:
    if value.dtype.kind != "f":
        return f"({C_TYPES[value.dtype]}){int(value)}"
    return f"({float(value).hex()}f)" if np.isfinite(value) else f"bits<float>({np.float32(value).view(UINT)}u)"


def in_order(roots: Iterable[Scalar], only_in_loop: bool = False) -> list[Scalar]:
    """What the roots are computed from, each node after its arguments."""
    done: dict[Scalar, None] = {}
    stack = list(roots)[::-1]
    while stack:
        x = stack[-1]
        if x in done or (only_in_loop and not x.scope):
            stack.pop()
        elif waiting := [arg for arg in x.args if arg not in done and (arg.scope or not only_in_loop)]:
            stack += waiting[::-1]
        else:
            done[stack.pop()] = None
    return [x for x in done if x.op not in ("const", "variable")]


class Writer:
    """Every lane computes all scalars, and the lanes share the long loops."""

    def __init__(self) -> None:
        self.names: dict[Scalar, str] = {}
        self.tables: dict[tuple[np.dtype, bytes], str] = {}
        self.scratch_words = 1
        self.loop_steps = 0

    def name(self, x: Scalar) -> str:
        if x.op == "const":
            return literal(x.value)
        if x.op == "variable" and x.span:
            return "i"
        return self.names.setdefault(x, f"v{len(self.names)}")

    def expression(self, x: Scalar) -> str:
        args = [self.name(arg) for arg in x.args]
        whole = x.dtype.kind in "iu"
        if x.op == "table":
            return f"{self.tables.setdefault((x.dtype, x.data), f'table{len(self.tables)}')}[{args[0]}]"
        if x.op == "result":
            return f"{self.name(x.args[0].args[0])}_{x.data}"
        if x.op == "not" and x.dtype == BOOL:
            return f"!{args[0]}"
        if x.op == "convert" and whole and x.args[0].dtype.kind == "f":
            return f"saturate<{C_TYPES[x.dtype]}>({args[0]}, {np.iinfo(x.dtype).min}LL, {np.iinfo(x.dtype).max}LL)"
        if x.op in ("div", "rem") and whole and x.span:
            return f"(unsigned){args[0]} {'/' if x.op == 'div' else '%'} (unsigned){args[1]}"
        return self.apply(x.op, x.dtype, args, may_wrap=not x.span, data=x.data)

    def apply(self, op: str, dtype: np.dtype, args: list[str], may_wrap: bool = True, data: Any = None) -> str:
        if op in ("add", "sub", "mul", "neg") and dtype.kind in "iu" and may_wrap:  # which only unsigned may
            args = [f"(unsigned){arg}" for arg in args]
        text = (EXPRESSIONS.get(op) or INTERNAL[op]).format(*args, all=", ".join(args), type=C_TYPES[dtype], data=data)
        return f"to_half({text})" if dtype == HALF else text

    def define(self, x: Scalar) -> str:
        return f"const {C_TYPES[x.dtype]} {self.name(x)} = {self.expression(x)};"

    def body(self, roots: Sequence[Scalar]) -> str:
        return "\n".join(map(self.define, in_order(roots, only_in_loop=True)))

    def loop(self, size: int, roots: Sequence[Scalar], statement: str) -> str:
        self.loop_steps += size
        return f"FOR_EACH(i, {size}) {{\n{self.body(roots)}\n{statement}\n}}"

    def reduce(self, x: Scalar) -> str:
        how, size = x.data
        total = self.name(x)
        if x.dtype == HALF and how in ("add", "mul"):
            raise Unsupported("a long sum or product in float16")
        low, high = (-np.inf, np.inf) if x.dtype.kind == "f" else x.bounds
        neutral = np.array({"mul": 1, "and": -1, "max": low, "min": high}.get(how, 0)).astype(x.dtype)
        add = lambda term: f"{total} = {self.apply(how, x.dtype, [total, term])};"
        return (
            f"{C_TYPES[x.dtype]} {total} = {literal(neutral)};\n"
            f"{self.loop(size, x.args, add(self.name(x.args[0])))}\n"
            f"for (int gap = LANES / 2; gap; gap /= 2) {{\n"
            f"const auto other = from_lane({total}, lane ^ gap);\n{add('other')}\n}}"
        )

    def buffer(self, x: Scalar) -> str:
        c_type = C_TYPES[x.dtype]
        lines = [f"{c_type}* {self.name(x)} = ({c_type}*)(scratch + {self.scratch_words});"]
        lines += [self.loop(x.data, x.args, f"{self.name(x)}[i] = {self.name(x.args[0])};"), "SYNC;"]
        self.scratch_words += x.data
        if x.op == "cumsum":
            lines.append(f"cumsum({self.name(x)}, {x.data}, lane);")
            self.scratch_words += x.data // 15 + 8  # for the totals of its blocks
        return "\n".join(lines)

    def while_(self, x: Scalar) -> str:
        variable, goes_on, *rest = x.args
        initial = rest[: len(rest) // 2]
        following = rest[len(rest) // 2 :]
        slots = [f"{self.name(variable)}_{number}" for number in range(len(initial))]
        lines = [f"{C_TYPES[x.dtype]} {slot} = {self.name(x)};" for slot, x in zip(slots, initial, strict=True)]
        lines += ["while (true) {", self.body([goes_on, *following]), f"if (!{self.name(goes_on)}) break;"]
        lines += [f"{slot} = {self.name(x)};" for slot, x in zip(slots, following, strict=True)]
        return "\n".join([*lines, "}"])

    def step(self, stores: list[Store], in_place: dict[int, int]) -> str:
        """All the statements. `in_place` maps an output to the input whose memory it takes over."""
        blocks = {"reduce": self.reduce, "buffer": self.buffer, "cumsum": self.buffer, "while": self.while_}
        roots = [x for store in stores for x in (store.address, store.value)]
        lines = [blocks.get(x.op, self.define)(x) for x in in_order(roots) if not x.scope]
        lines.append("SYNC;")
        # From here on only loops read. What they read is not written until all of them have.
        still_read = {x.data for x in in_order(roots, only_in_loop=True) if x.op == "load"}
        last = []
        for number, (output, address, value) in enumerate(stores):
            target = f"out{output}[{self.name(address)}]"
            if not address.scope:
                last.append(f"if (lane == 0) {target} = {self.name(value)};")
            elif in_place.get(output) not in still_read:
                lines.append(self.loop(address.scope.data, [address, value], f"{target} = {self.name(value)};"))
            elif (size := address.scope.data) <= MAX_STAGED:
                staged = f"staged{number}[i / LANES]"
                lines.append(f"{C_TYPES[value.dtype]} staged{number}[{size - 1} / LANES + 1];")
                lines.append(self.loop(size, [value], f"{staged} = {self.name(value)};"))
                last.append(self.loop(size, [address], f"{target} = {staged};"))
            else:
                raise Unsupported(f"a state array that has more than {MAX_STAGED:,} of its values rewritten")
        return "\n".join([*lines, "SYNC;", *last])

    def declarations(self) -> str:
        values = lambda dtype, data: ", ".join(map(literal, np.frombuffer(data, dtype)))
        return "\n".join(f"TABLE {C_TYPES[key[0]]} {name}[] = {{{values(*key)}}};" for key, name in self.tables.items())


def row_pointer(name: str, like: Any, buffer: int) -> str:
    """The declaration of a pointer to this row of the kernel's argument number `buffer`."""
    c_type = C_TYPES[like.dtype]
    return f"{c_type}* {name} = ({c_type}*)buffer{buffer} + row * {math.prod(like.shape)};"

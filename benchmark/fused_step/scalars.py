"""One graph of scalar expressions. Equal ones are one node, and constants and ranges are folded as it grows."""

from __future__ import annotations

import contextlib
import math
import operator
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

import numpy as np

BOOL, INT, UINT, FLOAT, HALF = map(np.dtype, ["bool", "int32", "uint32", "float32", "float16"])
KEY = np.dtype("uint64")  # both words of a random key
MAX_NODES = 400_000
Span = tuple[int, int]


class Unsupported(NotImplementedError):
    """The step does something that the kernel could not do exactly as JAX does."""


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Scalar:
    op: str
    dtype: np.dtype
    args: tuple[Scalar, ...]
    data: Any
    scope: Scalar | None  # the variable of the one loop in which it changes
    span: Span | None  # if set, it is a whole number in this range

    @property
    def bounds(self) -> Span:
        return self.span or limits(self.dtype)

    @property
    def value(self) -> Any:
        """Of a constant."""
        return np.frombuffer(self.data, self.dtype)[0]


Index = Sequence[Scalar]
NODES: dict[tuple, Scalar] = {}
FLAT_INDICES: dict[tuple, Scalar] = {}  # what each index was unravelled from
LOCK = threading.RLock()


@contextlib.contextmanager
def new_graph() -> Iterator[None]:
    with LOCK:
        depth = sys.getrecursionlimit()
        sys.setrecursionlimit(max(depth, 50_000))  # reading a cell goes back through every operation on its array
        try:
            yield
        finally:
            sys.setrecursionlimit(depth)
            NODES.clear()
            FLAT_INDICES.clear()


@cache
def limits(dtype: np.dtype) -> Span:
    """The whole numbers that a type holds exactly."""
    if dtype.kind in "iu":
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return (0, 1) if dtype == BOOL else (-2048, 2048)


def fitting(span: Span | None, dtype: np.dtype) -> Span | None:
    low, high = limits(dtype)
    return span if span and low <= span[0] and span[1] <= high else None


def node(
    op: str,
    dtype: np.dtype,
    args: Iterable[Scalar] = (),
    data: Any = None,
    span: Span | None = None,
    closes: Scalar | None = None,
) -> Scalar:
    """`closes` is the variable of the loop that this node runs."""
    args = tuple(args)
    key = (op, dtype, args, data)
    if key not in NODES:
        scopes = {arg.scope for arg in args} - {None, closes}
        if len(scopes) > (closes is None):
            raise Unsupported("a loop, a long sum or a large slice that depends on a while loop around it")
        if len(NODES) > MAX_NODES:
            raise Unsupported(f"more than {MAX_NODES:,} scalar operations")
        NODES[key] = Scalar(op, dtype, args, data, next(iter(scopes), None), fitting(span, dtype))
        if op == "variable":
            object.__setattr__(NODES[key], "scope", NODES[key])
    return NODES[key]


@cache
def interned(data: bytes, dtype: np.dtype) -> Scalar:
    value = np.frombuffer(data, dtype)[0]
    whole = np.isfinite(value) and value == int(value)
    return Scalar("const", dtype, (), data, None, fitting((int(value), int(value)), dtype) if whole else None)


def const(value: Any, dtype: np.dtype = INT) -> Scalar:
    with np.errstate(all="ignore"):
        return interned(np.asarray(value).astype(dtype).tobytes(), dtype)


TRUE = const(True, BOOL)
FALSE = const(False, BOOL)
ZERO = const(0)
ONE = const(1)


def counter(size: int) -> Scalar:
    """The variable of a loop over 0 to size - 1, which the lanes share between them."""
    return node("variable", INT, data=size, span=(0, size - 1))


COMPARISONS: dict[str, Any] = {"eq": operator.eq, "lt": operator.lt, "le": operator.le}
ARITHMETIC: dict[str, Any] = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "max": max, "min": min}
BITWISE = {"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert}


def op(name: str, first: Scalar, *others: Scalar | int) -> Scalar:
    """An elementwise operation on scalars of one type."""
    args = (first, *(x if isinstance(x, Scalar) else const(x, first.dtype) for x in others))
    dtype = BOOL if name in COMPARISONS or name == "is_finite" else first.dtype
    exact: dict[str, Any] = COMPARISONS | BITWISE | ARITHMETIC
    floating = first.dtype.kind == "f"
    if name in exact and all(x.op == "const" for x in args) and not (floating and name in ("max", "min")):
        with np.errstate(all="ignore"):
            return const(exact[name](*(x.value for x in args)), dtype)
    known = len(args) == 2 and (not floating or (first.span and args[1].span))
    if known and name in COMPARISONS:
        return compare(name, *args)
    if dtype == BOOL and name in ("and", "or", "not"):
        return logic(name, *args)
    if known and not floating and (simpler := simplify(name, *args)):
        return simpler
    return node(name, dtype, args, span=span_of(name, *args) if known else None)


def compare(name: str, a: Scalar, b: Scalar) -> Scalar:
    (a_low, a_high), (b_low, b_high) = a.bounds, b.bounds
    if a is b:
        return const(name != "lt", BOOL)
    if a_high < b_low or a_low > b_high:
        return const(a_high < b_low and name != "eq", BOOL)
    if name == "lt" and a_low == b_high:
        return FALSE
    if name == "le" and a_high == b_low:
        return TRUE
    if name == "eq" and a.bounds == (0, 1) and b.bounds == (1, 1):  # so that (a == 0) | (a == 1) is seen to hold
        return op("not", op("eq", a, 0))
    return node(name, BOOL, (a, b))


def logic(name: str, a: Scalar, b: Scalar = TRUE) -> Scalar:
    if name == "not":
        return a.args[0] if a.op == "not" else node("not", BOOL, [a])
    neutral, absorbing = (TRUE, FALSE) if name == "and" else (FALSE, TRUE)
    if absorbing in (a, b) or (b.op == "not" and b.args[0] is a):
        return absorbing
    if b is neutral or b is a:
        return a
    return b if a is neutral else node(name, BOOL, (a, b))


def simplify(name: str, a: Scalar, b: Scalar) -> Scalar | None:
    """An integer operation whose result is already there."""
    (a_low, a_high), (b_low, b_high) = a.bounds, b.bounds
    if (name in ("add", "sub") and b.span == (0, 0)) or (name in ("mul", "div") and b.span == (1, 1)):
        return a
    if name == "add" and a.span == (0, 0):
        return b
    if name in ("max", "min") and (a_low >= b_high or b_low >= a_high):
        return a if (a_low >= b_high) == (name == "max") else b
    if name == "rem" and a_low >= 0 and a_high < b_low:
        return a
    span = (0, 0) if name == "sub" and a is b else fitting(span_of(name, a, b), a.dtype)
    if name == "rem" and 0 <= a_low == a_high and 0 < b_low == b_high:
        span = (a_low % b_low, a_low % b_low)
    return const(span[0], a.dtype) if span and span[0] == span[1] else None


def span_of(name: str, a: Scalar, b: Scalar) -> Span | None:
    if name in ARITHMETIC:
        ends = [ARITHMETIC[name](x, y) for x in a.bounds for y in b.bounds]
        return min(ends), max(ends)
    if name in ("div", "rem") and a.dtype.kind != "f" and a.bounds[0] >= 0 and b.bounds[0] > 0:
        return (0, b.bounds[1] - 1) if name == "rem" else (a.bounds[0] // b.bounds[1], a.bounds[1] // b.bounds[0])
    return None


def select(condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
    if condition.op == "const":
        return a if condition.value else b
    if a.op == "select" and a.args[0] is condition:
        a = a.args[1]
    if b.op == "select" and b.args[0] is condition:
        b = b.args[2]
    span = (min(a.span[0], b.span[0]), max(a.span[1], b.span[1])) if a.span and b.span else None
    return a if a is b else node("select", a.dtype, (condition, a, b), span=span)


def convert(x: Scalar, dtype: np.dtype) -> Scalar:
    if x.dtype == dtype:
        return x
    if x.op == "const" and (x.dtype.kind != "f" or dtype.kind in "fb"):
        return const(x.value, dtype)
    return node("convert", dtype, [x], span=x.span if x.dtype.kind == "f" else x.bounds)


def clamp(x: Scalar, low: Scalar | int, high: Scalar | int) -> Scalar:
    return op("min", op("max", x, low), high)


def within(x: Scalar, low: int, high: int) -> Scalar:
    return op("and", op("le", const(low), x), op("le", x, high))


def combine(name: str, xs: Iterable[Scalar]) -> Scalar:
    return reduce(lambda a, b: op(name, a, b), xs)


def every(conditions: Iterable[Scalar]) -> Scalar:
    return combine("and", [TRUE, *conditions])


def without_ones(index: Index, shape: Sequence[int]) -> tuple:
    return tuple((i, size) for i, size in zip(index, shape, strict=True) if size > 1)


def ravel(index: Index, shape: Sequence[int]) -> Scalar:
    axes = without_ones(index, shape)
    if axes in FLAT_INDICES:
        return FLAT_INDICES[axes]
    return reduce(lambda flat, axis: op("add", op("mul", flat, axis[1]), axis[0]), axes, ZERO)


def unravel(flat: Scalar, shape: Sequence[int]) -> Index:
    index = tuple(op("rem", op("div", flat, math.prod(shape[d + 1 :])), size) for d, size in enumerate(shape))
    if flat.bounds[0] >= 0 and flat.bounds[1] < math.prod(shape) and any(i.op != "const" for i in index):
        FLAT_INDICES[without_ones(index, shape)] = flat
    return index

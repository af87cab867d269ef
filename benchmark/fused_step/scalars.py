"""One graph of scalar expressions. Equal ones are one node, and constants and ranges are folded as it grows.

A node is a bool, an int32, a uint32 or a float32. Narrower types are these with a range, and a key is two words.
"""

from __future__ import annotations

import contextlib
import gc
import operator
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, reduce
from typing import Any

import numpy as np

BOOL, INT, UINT, FLOAT, HALF = map(np.dtype, ["bool", "int32", "uint32", "float32", "float16"])
KEY = np.dtype("uint64")  # both words of a random key
MAX_NODES = 1_000_000
Span = tuple[int, int]


class Unsupported(NotImplementedError):
    """The step does something that the kernel could not do exactly as JAX does."""


class InternalError(RuntimeError):
    """The compiler has failed on a step that it should have taken or refused."""

    def __str__(self) -> str:
        return f"a fault in nnx-rl's kernel compiler, not in the environment; please report it ({self.args[0]})"


def require(condition: Any, what: str) -> None:
    if not condition:
        raise Unsupported(what)


@dataclass(eq=False, repr=False, slots=True)
class Scalar:
    op: str
    dtype: np.dtype
    args: tuple[Scalar, ...]
    data: Any
    span: Span | None  # if set, it is a whole number in this range
    number: int = sys.maxsize  # in the order of making; constants come last
    scope: int = 0  # a bit for each loop variable that it changes with
    varies: bool = False  # between rows

    @property
    def bounds(self) -> Span:
        return self.span or limits(self.dtype)

    def __add__(self, other: Scalar | float) -> Scalar:
        return op("add", self, other)

    def __sub__(self, other: Scalar | float) -> Scalar:
        return op("sub", self, other)

    def __rsub__(self, other: float) -> Scalar:
        return op("sub", const(other, self.dtype), self)

    def __mul__(self, other: Scalar | float) -> Scalar:
        return op("mul", self, other)

    def __neg__(self) -> Scalar:
        return op("neg", self)

    def __floordiv__(self, other: int) -> Scalar:
        """Of an index, which is never negative."""
        return op("div", self, other)

    def __mod__(self, other: int) -> Scalar:
        return op("rem", self, other)

    def __and__(self, other: Scalar | int) -> Scalar:
        return op("and", self, other)

    def __or__(self, other: Scalar | int) -> Scalar:
        return op("or", self, other)

    def __invert__(self) -> Scalar:
        return op("not", self)

    __radd__ = __add__
    __rmul__ = __mul__


@dataclass
class Graph:
    platform: str = "cpu"  # for which `platform_dependent` chooses
    shares_loops: bool = False  # between the lanes of a warp or a vector
    simd: bool = False  # a row is a whole batch, with its networks
    keeps_signs: bool = False  # of zeros, in the operations that are made now
    nodes: dict[tuple, Scalar] = field(default_factory=dict)
    variables: list[Scalar] = field(default_factory=list)  # by their bit in a scope
    counters: int = 0  # the bits of those that count through an array's cells
    flat_indices: dict[tuple, Scalar] = field(default_factory=dict)  # what each index was unravelled from
    tainted: dict[Any, tuple[Scalar, Scalar]] = field(default_factory=dict)  # each as a clean value plus a poison
    sources: dict[Scalar, int] = field(default_factory=dict)  # of each poison, a bit for each
    spoilers: dict[Scalar, int] = field(default_factory=dict)  # the sources that must be finite for a value to be
    source_count: int = 0
    poisons: dict[int, Scalar] = field(default_factory=dict)  # by their sources


GRAPH = Graph()
LOCK = threading.RLock()


@contextlib.contextmanager
def new_graph(target: str) -> Iterator[None]:
    with LOCK, np.errstate(all="ignore"):
        depth = sys.getrecursionlimit()
        sys.setrecursionlimit(max(depth, 100_000))  # reading a cell goes back through every operation on its array
        collects = gc.isenabled()
        gc.disable()  # no node is garbage before the end, and looking for it takes much of the time
        GRAPH.platform = "cuda" if target == "cuda" else "cpu"
        GRAPH.shares_loops = target in ("cuda", "warp", "simd")
        GRAPH.simd = target == "simd"
        try:
            yield
        finally:
            sys.setrecursionlimit(depth)
            if collects:
                gc.enable()
            vars(GRAPH).update(vars(Graph()))


@contextlib.contextmanager
def keeping_signs(wanted: bool) -> Iterator[None]:
    before = GRAPH.keeps_signs
    GRAPH.keeps_signs = wanted
    try:
        yield
    finally:
        GRAPH.keeps_signs = before


def with_these_signs(function: Callable[[Any], Scalar]) -> Callable[[Any], Scalar]:
    """A function that is called later, and then keeps the signs of zeros if they are kept now."""
    wanted = GRAPH.keeps_signs

    def later(index: Any) -> Scalar:
        if GRAPH.keeps_signs == wanted:
            return function(index)
        with keeping_signs(wanted):
            return function(index)

    return later


@cache
def limits(dtype: np.dtype) -> Span:
    """The whole numbers that a type holds exactly."""
    if dtype.kind in "iu":
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return (0, 1) if dtype == BOOL else (-2048, 2048)


@cache
def held_as(dtype: np.dtype) -> np.dtype:
    """The type of the nodes that hold values of this type."""
    if dtype in (BOOL, UINT, KEY):
        return dtype
    return FLOAT if dtype.kind == "f" else INT


def fitting(span: Span | None, dtype: np.dtype) -> Span | None:
    if span is None:
        return None
    low, high = limits(dtype)
    return span if low <= span[0] and span[1] <= high else None


def node(
    name: str, dtype: np.dtype, args: Iterable[Scalar] = (), data: Any = None, span: Span | None = None, closes: int = 0
) -> Scalar:
    """`closes` is the scope of the loops that this node runs."""
    args = tuple(args)
    key = (name, dtype, args, data)
    found = GRAPH.nodes.get(key)
    if found is None:
        if len(GRAPH.nodes) > MAX_NODES:
            raise Unsupported(f"more than {MAX_NODES:,} scalar operations")
        scope = 0
        varies = name == "fetch"
        for arg in args:
            scope |= arg.scope
            varies |= arg.varies
        found = Scalar(name, dtype, args, data, fitting(span, dtype), len(GRAPH.nodes), scope & ~closes, varies)
        GRAPH.nodes[key] = found
    return found


@cache
def interned(value: int | bytes, dtype: np.dtype) -> Scalar:
    if isinstance(value, int):
        return Scalar("const", dtype, (), value, (value, value))
    number = np.frombuffer(value, FLOAT)[0]
    span = (int(number), int(number)) if number.is_integer() else None
    return Scalar("const", FLOAT, (), number, fitting(span, FLOAT))


def const(value: Any, dtype: np.dtype = INT) -> Scalar:
    """Its `data` is a Python integer, or a float32."""
    if dtype.kind == "f":
        return interned(np.float32(dtype.type(value)).tobytes(), FLOAT)
    if dtype.kind == "b":
        return interned(int(bool(value)), BOOL)
    low, high = limits(dtype)
    return interned((int(value) - low) % (high - low + 1) + low, held_as(dtype))


TRUE = const(True, BOOL)
FALSE = const(False, BOOL)
ZERO = const(0)


def scalar(x: Scalar | int) -> Scalar:
    return x if isinstance(x, Scalar) else const(x)


# ---- Loop variables ----


def variable(trips: int | None, name: Any) -> Scalar:
    """It counts from 0 to trips - 1, or until its loop ends."""
    made = node("variable", INT, data=(trips, name), span=(0, trips - 1) if trips else None)
    if not made.scope:
        made.scope = 1 << len(GRAPH.variables)
        GRAPH.variables.append(made)
    return made


def counter(trips: int, depth: int = 0) -> Scalar:
    """The variable of a loop over cells, inside `depth` others. Such loops share it, and so their expressions."""
    made = variable(trips, depth)
    GRAPH.counters |= made.scope
    return made


def counters_in(scope: int) -> list[Scalar]:
    scope &= GRAPH.counters
    return [each for each in GRAPH.variables if each.scope & scope] if scope else []


def trips_of(loop_variable: Scalar) -> int:
    """Or 0, if only the loop's condition ends it."""
    return loop_variable.data[0] or 0


# ---- Operations ----

COMPARISONS: dict[str, Any] = {"eq": operator.eq, "lt": operator.lt, "le": operator.le}
ARITHMETIC: dict[str, Any] = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "max": max, "min": min}
ON_INTEGERS: dict[str, Any] = COMPARISONS | ARITHMETIC
ON_INTEGERS |= {"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert}
ON_INTEGERS |= {"neg": operator.neg, "shl": operator.lshift, "shr": operator.rshift}
ON_INTEGERS |= {"div": lambda a, b: int(a / b), "rem": lambda a, b: a - b * int(a / b)}
ON_FLOATS: dict[str, Any] = COMPARISONS | {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
ON_FLOATS |= {"div": operator.truediv, "neg": operator.neg, "fabs": abs, "sqrt": np.sqrt, "sin": np.sin, "cos": np.cos}
ON_FLOATS |= {"exp": lambda x: np.exp(np.float64(x)), "log": lambda x: np.log(np.float64(x))}
COMMUTATIVE = {"add", "mul", "max", "min", "eq", "and", "or", "xor"}
KEEPS_NAN = {"add", "sub", "mul", "div", "neg", "sqrt", "sin", "cos", "max", "min"}


def op(name: str, a: Scalar, b: Scalar | float | None = None) -> Scalar:
    """An operation on scalars of one type. The caller keeps divisors and shifts to what C defines."""
    dtype = BOOL if name in COMPARISONS else a.dtype
    floating = a.dtype.kind == "f"
    exact = ON_FLOATS if floating else ON_INTEGERS
    if floating and name in KEEPS_NAN and not GRAPH.keeps_signs:
        tainted = [x for x in ((a,) if name == "div" else (a, b)) if x in GRAPH.tainted]  # a divisor keeps its sign
        if tainted:
            return on_tainted(name, a, b, tainted)
    if b is None:
        if name == "not" and a.op == "const" and dtype == BOOL:
            return const(not a.data, BOOL)
        if name in exact and a.op == "const":
            return const(exact[name](a.data), dtype)
        if name in ("neg", "not") and a.op == name:
            return a.args[0]
        return node(name, dtype, [a])

    if not isinstance(b, Scalar):
        b = const(b, a.dtype)
    if name in exact and a.op == b.op == "const":
        return const(exact[name](a.data, b.data), dtype)
    if name in COMMUTATIVE and a.number > b.number:
        a, b = b, a
    if a.dtype.kind == "b":
        return logic(name, a, b)
    known = not floating or (a.span and b.span)
    if known and name in COMPARISONS:
        return compare(name, a, b)
    if simpler := simplify_float(name, a, b) if floating else simplify_integer(name, a, b):
        return simpler
    return node(name, dtype, (a, b), span=span_of(name, a, b) if known else None)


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
    choice, known = (a, b) if b.op == "const" else (b, a)
    if known.op == "const" and choice.op == "select" and choice.args[1].op == choice.args[2].op == "const":
        condition, *arms = choice.args  # as when a bool became a number, and is now asked what it was
        return select(condition, *(op(name, arm, b) if choice is a else op(name, a, arm) for arm in arms))
    if name == "eq" and a.bounds == (0, 1) and b.bounds == (1, 1):  # so that (a == 0) | (a == 1) is seen to hold
        return ~op("eq", a, 0)
    return node(name, BOOL, (a, b))


def logic(name: str, a: Scalar, b: Scalar) -> Scalar:
    if name in COMPARISONS:
        return op(name, convert(a, INT), convert(b, INT))
    if name in ("xor", "sub"):
        return select(a, ~b, b)
    name = {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(name, name)
    neutral, absorbing = (TRUE, FALSE) if name == "and" else (FALSE, TRUE)
    if b is absorbing or (b.op == "not" and b.args[0] is a):
        return absorbing
    if name == "or" and (wider := near_zero(a, b) or near_zero(b, a)):
        return wider
    return a if b is neutral or b is a else node(name, BOOL, (a, b))


def near_zero(exact: Scalar, near: Scalar) -> Scalar | None:
    """`near`, if these are x == 0 and |x| <= a tolerance, as `isclose` makes them."""
    if exact.op != "eq" or near.op != "le" or exact.args[1].span != (0, 0):
        return None
    size, tolerance = near.args
    is_size = size.op == "fabs" and size.args[0] is exact.args[0]
    return near if is_size and tolerance.op == "const" and tolerance.data >= 0 else None


def fold_zero(name: str, a: Scalar, b: Scalar) -> Scalar | None:
    """These keep NaN and infinity, but a zero may change its sign."""
    if name == "sub" and a.span == (0, 0):
        return -b
    if b.op == "const" and b.data == 0 and name in ("add", "sub"):
        return a
    if b.op == "const" and b.data == 0 and name == "mul":
        return b if a.span else poison_of(a)
    return None


def simplify_float(name: str, a: Scalar, b: Scalar) -> Scalar | None:
    if not GRAPH.keeps_signs and (folded := fold_zero(name, a, b)):
        return folded
    if b.op == "const":
        if name in ("mul", "div") and b.data == 1:
            return a
        if name in ("add", "sub") and b.data == 0 and np.signbit(b.data) == (name == "add"):
            return a
        if name == "mul" and b.data < 0 and (b.data == -1 or not a.span):
            return -(a * -b)
    if name == "mul" and a.op == "neg":  # signs move outwards, so that more products are the same node
        return -(a.args[0] * b)
    if name == "mul" and b.op == "neg":
        return -(a * b.args[0])
    if name in ("add", "sub") and b.op == "neg":
        return op("sub" if name == "add" else "add", a, b.args[0])
    if name == "add" and a.op == "neg":
        return b - a.args[0]
    return None


def simplify_integer(name: str, a: Scalar, b: Scalar) -> Scalar | None:
    """An operation whose result is already there."""
    (a_low, a_high), (b_low, b_high) = a.bounds, b.bounds
    if name in ("add", "sub", "or", "xor", "shl", "shr") and b.span == (0, 0):
        return a
    if name in ("mul", "div") and b.span == (1, 1):
        return a
    if name in ("max", "min") and (a_low >= b_high or b_low >= a_high):
        return a if (a_low >= b_high) == (name == "max") else b
    if name == "rem" and a_low >= 0 and a_high < b_low:
        return a
    span = (0, 0) if name == "sub" and a is b else fitting(span_of(name, a, b), a.dtype)
    return const(span[0], a.dtype) if span and span[0] == span[1] else None


def span_of(name: str, a: Scalar, b: Scalar) -> Span | None:
    (a_low, a_high), (b_low, b_high) = a.bounds, b.bounds
    if name in ARITHMETIC or (name in ("shl", "shr") and 0 <= b_low <= b_high < 32):
        ends = [ON_INTEGERS[name](x, y) for x in a.bounds for y in b.bounds]
        return min(ends), max(ends)
    if name == "and" and b_low >= 0:
        return 0, b_high
    if name in ("div", "rem") and a.dtype.kind != "f" and a_low >= 0 and b_low > 0:
        return (0, b_high - 1) if name == "rem" else (a_low // b_high, a_high // b_low)
    return None


def select(condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
    if condition.op == "const":
        return a if condition.data else b
    if condition.op == "not":
        return select(condition.args[0], b, a)
    if a.op == "select" and a.args[0] is condition:
        a = a.args[1]
    if b.op == "select" and b.args[0] is condition:
        b = b.args[2]
    if a is b:
        return a
    if a.dtype == KEY:
        return node("key", KEY, [select(condition, x, y) for x, y in zip(a.args, b.args, strict=True)])
    if a.dtype == BOOL and a.op == "const":
        return condition | b if a.data else ~condition & b
    if a.dtype == BOOL and b.op == "const":
        return ~condition | a if b.data else condition & a
    if not GRAPH.keeps_signs and is_zero(a) and is_zero(b) and not a.op == b.op == "const":
        return poison_of(node("select", FLOAT, (condition, a, b)))
    span = (min(a.span[0], b.span[0]), max(a.span[1], b.span[1])) if a.span and b.span else None
    return node("select", a.dtype, (condition, a, b), span=span)


def convert(x: Scalar, dtype: np.dtype) -> Scalar:
    """To another type of node. A float that becomes an integer must be within its range."""
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        return ~op("eq", x, 0)
    if x.dtype == BOOL:
        return select(x, const(1, dtype), const(0, dtype))
    if x.op == "const":
        return const(x.data if dtype == FLOAT or np.isfinite(x.data) else 0, dtype)
    if x.op == "select" and x.args[1].op == x.args[2].op == "const":
        return select(x.args[0], convert(x.args[1], dtype), convert(x.args[2], dtype))
    return node("convert", dtype, [x], span=x.span if x.dtype == FLOAT else x.bounds)


def bitcast(x: Scalar, dtype: np.dtype) -> Scalar:
    if x.op == "const":
        return const(np.array(x.data, x.dtype).view(dtype), dtype)
    return node("bitcast", dtype, [x]) if FLOAT in (x.dtype, dtype) and x.dtype != dtype else convert(x, dtype)


def combine(name: str, xs: Iterable[Scalar]) -> Scalar:
    total, *rest = xs
    for x in rest:
        total = op(name, total, x)
    return total


def from_zero(total: Scalar) -> Scalar:
    """A sum as XLA has it, which starts from 0.0 and so is never -0.0."""
    return total + 0 if total.dtype == FLOAT else total


# ---- Products with zero ----
# A third of a robot's arithmetic is on the zeros of its axes and rotations. 0 * x cannot just become 0, as it is NaN
# where x is not finite. So it becomes a poison, which is 0 or NaN. Arithmetic goes on with the clean values and
# collects their poisons, and the two are added only for an operation that would not pass a NaN on.

CLEAN_ZERO = const(0, FLOAT)
KEEPS_INFINITY = {"add", "sub", "mul", "neg", "fabs", "sqrt", "sin", "cos"}  # or makes a NaN of it


def new_poison(x: Scalar, sources: int) -> Scalar:
    GRAPH.sources[x] = sources
    GRAPH.poisons[sources] = x
    GRAPH.tainted[x] = (CLEAN_ZERO, x)
    return x


def spoilers_of(x: Scalar) -> int:
    found = GRAPH.sources.get(x) or GRAPH.spoilers.get(x)
    if found is None:
        found = 0
        for arg in x.args if x.op in KEEPS_INFINITY else x.args[:1] if x.op == "div" else ():
            found |= spoilers_of(arg)
        GRAPH.spoilers[x] = found
    return found


def poison_of(x: Scalar) -> Scalar:
    """It stands for the poisons of what x is made from too, so along a chain of joints only the last is needed."""
    x = x.args[0] if x.op == "neg" else x
    poison = node("mul", FLOAT, [x, CLEAN_ZERO])
    if poison not in GRAPH.sources:
        GRAPH.spoilers[x] = spoilers_of(x) | 1 << GRAPH.source_count
        GRAPH.source_count += 1
        new_poison(poison, GRAPH.spoilers[x])
    return poison


def parts_of(x: Scalar) -> tuple[Scalar, Scalar | None]:
    """Its clean value, and its poison if it has one."""
    return GRAPH.tainted.get(x, (x, None))


def is_zero(x: Scalar) -> bool:
    """Or NaN."""
    return (x.op == "const" and x.dtype == FLOAT and x.data == 0) or x in GRAPH.sources


def either_poison(a: Scalar, b: Scalar) -> Scalar:
    sources = GRAPH.sources[a] | GRAPH.sources[b]
    return GRAPH.poisons.get(sources) or new_poison(node("add", FLOAT, [a, b]), sources)


def joint_poison(cells: Iterable[Scalar | None]) -> Scalar:
    poisons = [cell for cell in cells if cell and cell is not CLEAN_ZERO]
    return reduce(either_poison, poisons) if poisons else CLEAN_ZERO


def on_tainted(name: str, a: Scalar, b: Any, tainted: list[Any]) -> Scalar:
    poisons = [GRAPH.tainted[x][1] for x in tainted]
    first = GRAPH.tainted[a][0] if a in tainted else a
    clean = op(name, first, GRAPH.tainted[b][0] if b in tainted and name != "div" else b)
    if clean in GRAPH.tainted:
        clean, more = GRAPH.tainted[clean]
        poisons.append(more)
    poison = reduce(either_poison, poisons)
    if clean.span == (0, 0):
        return poison
    result = node("add", FLOAT, [clean, poison])
    GRAPH.tainted[result] = (clean, poison)
    return result

"""The rewrites of XLA's algebraic simplifier that change a float's value, by overflow, a NaN or a last digit.

An environment's author tested what XLA compiled, so `mask * x` must be 0 where x is NaN, and `log(exp(x))` must be x.
As in XLA, a pattern is matched on whole arrays: not through a slice or into a loop, nor through a broadcast unless
all operands have it. Under `vmap`, whatever the rows share is broadcast too.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fused_step.arrays import Array
from fused_step.operations import Operation, Value, evaluate
from fused_step.rules import Type
from fused_step.scalars import BOOL, const

MOVES = ("broadcast_in_dim", "reshape", "squeeze")


@cache
def rewrites_exponentials() -> bool:
    """Some releases of XLA do, and later ones leave `exp` alone."""
    compiled = jax.jit(lambda x: jnp.log(jnp.exp(x))).lower(jax.ShapeDtypeStruct((2,), "float32")).compile()
    return " exponential(" not in str(compiled.as_text())


def number(value: float, dtype: np.dtype) -> Value:
    return Value((), dtype, constant=True, array=Array((), lambda i: const(value, dtype)))


def made_by(name: str, value: Value) -> list[Value]:
    """The operands that it was made from, or none if another operation made it."""
    return value.pattern.operands if value.pattern and value.pattern.name == name else []


def exponent_of(value: Value) -> Value | None:
    operands = made_by("exp", value)
    return operands[0] if operands and rewrites_exponentials() else None


def mask_of(value: Value) -> Value | None:
    operands = made_by("convert_element_type", value)
    return operands[0] if operands and operands[0].dtype == BOOL else None


def with_number(name: str, value: Value) -> tuple[Value, Value] | None:
    """x and c, if it is x + c or x * c for a number c."""
    operands = made_by(name, value)
    for x, c in (operands, operands[::-1]) if operands else ():
        if c.number is not None:
            return x, number(c.number, c.dtype)
    return None


def is_broadcast(value: Value, other: Value) -> bool:
    """Whether an operation on the two has to broadcast the first."""
    return value.size < other.size or (other.varies and not value.varies)


def is_non_negative(value: Value) -> bool:
    if value.pattern is None:
        return value.number is not None and value.number >= 0
    operands = value.pattern.operands
    match value.pattern.name:
        case "exp" | "abs":
            return True
        case "mul":
            return operands[0] is operands[1]
        case "broadcast_in_dim" | "pow":
            return is_non_negative(operands[0])
        case "max":
            return any(map(is_non_negative, operands))
        case "min" | "select_n":
            return all(map(is_non_negative, operands[-2:]))
    return False


class Rewriter:
    """Collects the operations of a block, each as XLA would have it."""

    def __init__(self, around: "Rewriter | None" = None):
        """A loop's body has a block around it."""
        self.operations: list[Operation] = []
        self.around = around
        self.outside: dict[Value, Value] = {}  # what each value that no trip changes is in that block

    def branch(self) -> "Rewriter":
        """For a side of a `cond`, which under `vmap` is no edge."""
        inner = Rewriter(self.around)
        inner.outside = self.outside
        return inner

    def invariant(self, value: Value) -> Value:
        """A value from around this loop, as its body sees it. XLA moves constants in, and nothing else."""
        if value.constant:
            return value
        assert self.around
        (inside,) = self.around.apply("optimization_barrier", [Type(value.shape, value.dtype)], [value], {})
        self.outside[inside] = value
        return inside

    def is_invariant(self, operands: list[Value]) -> bool:
        variables = [value for value in operands if not value.constant]
        return bool(variables) and all(value in self.outside for value in variables)

    def apply(self, name: str, types: Sequence[Type], operands: list[Value], params: dict[str, Any]) -> list[Value]:
        if name in EXPANSIONS:
            return [EXPANSIONS[name](self, *operands, **params)]
        if name in (*MOVES, "convert_element_type") and is_idle(operands[0], types[0], params):
            return operands[:1]
        constant = bool(operands) and all(value.constant for value in operands) and name != "optimization_barrier"
        if not constant and types[0].dtype.kind == "f" and (found := self.rewritten(name, types[0], operands, params)):
            return [self.broadcast(found, types[0].shape)]
        if name != "optimization_barrier" and self.is_invariant(operands):
            return self.moved_out(name, types, operands, params)
        varies = any(value.varies for value in operands)
        results = [Value(*like, varies, constant) for like in types]
        operation = Operation(name, operands, params, results, signed=constant)
        if constant:
            evaluate(operation)
            return results
        for value in results:
            value.maker = value.pattern = operation
        self.operations.append(operation)
        return results

    def moved_out(self, name: str, types: Sequence[Type], operands: list[Value], params: dict[str, Any]) -> list[Value]:
        """What no trip changes leaves its loop, and is rewritten again with what it meets there."""
        assert self.around
        outer = [self.outside.get(value, value) for value in operands]
        results = [self.invariant(value) for value in self.around.apply(name, types, outer, params)]
        for value in results:
            value.pattern = None if value.constant else Operation(name, operands, params, results)
        return results

    def make(self, name: str, *operands: Value) -> Value:
        """An operation on each cell."""
        shape = np.broadcast_shapes(*(value.shape for value in operands))
        if name == "select_n":
            operands = tuple(self.broadcast(value, shape) for value in operands)
        return self.apply(name, [Type(shape, BOOL if name == "eq" else operands[-1].dtype)], list(operands), {})[0]

    def converted(self, value: Value, dtype: np.dtype) -> Value:
        return self.apply("convert_element_type", [Type(value.shape, dtype)], [value], {})[0]

    def broadcast(self, value: Value, shape: tuple[int, ...]) -> Value:
        params = {"broadcast_dimensions": tuple(range(len(value.shape)))}
        return self.apply("broadcast_in_dim", [Type(shape, value.dtype)], [value], params)[0]

    def rewritten(self, name: str, out: Type, operands: list[Value], params: dict[str, Any]) -> Value | None:
        if name == "dot_general":
            return self.masked_product(out, *operands)
        if name == "reduce_sum" and operands[0].size == np.prod(out.shape):
            return self.apply("reshape", [out], operands, {"dimensions": None})[0]
        if name not in REWRITES:
            return None
        operands = [value if value.number is None else number(value.number, value.dtype) for value in operands]
        return self.before_move(name, operands) or REWRITES[name](self, *operands)

    def before_move(self, name: str, operands: list[Value]) -> Value | None:
        """An operation on arrays that were all broadcast or reshaped alike comes before that."""
        moves: list[Any] = [value.pattern for value in operands if value.number is None]
        if not all(move and move.name in MOVES and not move.params.get("dimensions") for move in moves):
            return None
        forms = {(move.operands[0].shape, move.results[0].shape, *axes_of(move)) for move in moves}
        if len(forms) != 1:
            return None
        inner = [value.pattern.operands[0] if value.pattern else value for value in operands]
        found = self.before_move(name, inner) or REWRITES[name](self, *inner)
        if found is None:
            return None
        move = moves[0]
        found = self.broadcast(found, move.operands[0].shape)
        return self.apply(move.name, [Type(move.results[0].shape, found.dtype)], [found], move.params)[0]

    def masked_product(self, out: Type, x: Value, y: Value) -> Value | None:
        """That of two vectors is a sum of their cells' products, and so a mask selects."""
        if not (x.shape == y.shape and len(x.shape) == 1 and not out.shape and x.varies and y.varies):
            return None
        x, y = (self.converted(value, out.dtype) for value in (x, y))
        if not (mask_of(x) or mask_of(y)):
            return None
        return self.apply("reduce_sum", [out], [self.make("mul", x, y)], {"axes": (0,)})[0]


def is_idle(operand: Value, out: Type, params: dict[str, Any]) -> bool:
    return (operand.shape, operand.dtype) == out and not params.get("dimensions")


def axes_of(move: Operation) -> list[int]:
    """Where a move puts the axes that are longer than 1. A reshape keeps their order."""
    axes = zip(move.params.get("broadcast_dimensions", ()), move.operands[0].shape, strict=False)
    return [axis for axis, size in axes if size > 1]


def add(into: Rewriter, a: Value, b: Value) -> Value | None:
    if a.number is not None:
        a, b = b, a
    if b.number is None:
        return None
    if b.number == 0:
        return a
    if inner := with_number("add", a):
        return into.make("add", inner[0], into.make("add", inner[1], b))
    if (terms := made_by("sub", a)) and terms[0].number is not None:
        return into.make("sub", into.make("add", terms[0], b), terms[1])
    return None


def subtract(into: Rewriter, a: Value, b: Value) -> Value | None:
    return None if b.number is None else into.make("add", a, into.make("neg", b))


def multiply(into: Rewriter, a: Value, b: Value) -> Value | None:
    for x, other in ((a, b), (b, a)):
        if other.number == 1:
            return x
        if is_broadcast(x, other):
            continue
        if mask := mask_of(x):
            return into.make("select_n", mask, number(0, x.dtype), other)
        if (inner := with_number("mul", x)) and (other.number is not None or is_broadcast(other, x)):
            return into.make("mul", inner[0], into.make("mul", other, inner[1]))
    if is_broadcast(a, b) or is_broadcast(b, a):
        return None
    if made_by("exp", b) and (first := exponent_of(a)):
        return into.make("exp", into.make("add", first, *made_by("exp", b)))
    if a is b and (inner_root := made_by("sqrt", a) or made_by("rsqrt", a)) and is_non_negative(inner_root[0]):
        return inner_root[0] if made_by("sqrt", a) else into.make("div", number(1, a.dtype), inner_root[0])
    return None


def divide(into: Rewriter, a: Value, b: Value) -> Value | None:
    one = number(1, a.dtype)
    if b.constant or is_broadcast(b, a) or is_wider(b) and a.number is None:
        return into.make("mul", a, reciprocal(into, b))
    whole = not is_broadcast(a, b)
    if below := exponent_of(b):
        if whole and (above := exponent_of(a)):
            return into.make("exp", into.make("sub", above, below))
        return into.make("mul", a, into.make("exp", into.make("neg", below)))
    if terms := made_by("pow", b):
        return into.make("mul", a, into.make("pow", terms[0], into.make("neg", terms[1])))
    if terms := made_by("rsqrt", b):
        return into.make("mul", a, into.make("sqrt", *terms))
    upper = fraction(a) if whole else []
    lower = fraction(b)
    if made_by("sqrt", b) or not (upper or lower):
        return None
    p, q = upper or (a, one)
    r, s = lower or (b, one)
    return into.make("div", into.make("mul", p, s), into.make("mul", q, r))


def is_wider(value: Value) -> bool:
    """Whether it is a broadcast of fewer cells."""
    return any(inner.size < value.size for inner in made_by("broadcast_in_dim", value))


def reciprocal(into: Rewriter, value: Value) -> Value:
    if value.pattern and is_wider(value):
        inverse = reciprocal(into, value.pattern.operands[0])
        return into.apply("broadcast_in_dim", [Type(value.shape, value.dtype)], [inverse], value.pattern.params)[0]
    return into.make("div", number(1, value.dtype), value)


def fraction(value: Value) -> list[Value]:
    """Its numerator and denominator. To XLA, a quotient by a square root is a product."""
    terms = made_by("div", value)
    return [] if terms and made_by("sqrt", terms[1]) else terms


def logarithm(into: Rewriter, x: Value) -> Value | None:
    if exponent := exponent_of(x):
        return exponent
    if terms := made_by("pow", x):
        base, exponent = terms
        zero = number(0, x.dtype)
        product = into.make("mul", into.make("log", into.make("abs", base)), exponent)
        return into.make("select_n", into.make("eq", exponent, zero), product, zero)
    for name, factor in (("sqrt", 0.5), ("rsqrt", -0.5)):
        if terms := made_by(name, x):
            return into.make("mul", into.make("log", *terms), number(factor, x.dtype))
    return None


def power(into: Rewriter, base: Value, exponent: Value) -> Value | None:
    if exponent.dtype != base.dtype:
        return into.make("pow", base, into.converted(exponent, base.dtype))
    if exponent.number in (0, 1):
        return integer_power(into, base, int(exponent.number))
    if not is_broadcast(base, exponent) and (inner := exponent_of(base)):
        return into.make("exp", into.make("mul", inner, exponent))
    if exponent.number in (2, 3, -1):
        return integer_power(into, base, int(exponent.number))
    return into.make("sqrt", base) if exponent.number == 0.5 and is_non_negative(base) else None


def square_root(into: Rewriter, x: Value) -> Value | None:
    factors = made_by("mul", x)
    return into.make("abs", factors[0]) if factors and factors[0] is factors[1] else None


def reciprocal_root(into: Rewriter, x: Value) -> Value | None:
    if (terms := made_by("pow", x)) and terms[1].number == -2 and is_non_negative(terms[0]):
        return terms[0]
    if (terms := made_by("div", x)) and terms[0].number == 1 and is_non_negative(terms[1]):
        return into.make("sqrt", terms[1])
    return None


def integer_power(into: Rewriter, x: Value, y: int) -> Value:
    """By repeated squaring, as JAX writes it out."""
    y = int(y)
    if y == 0:
        return into.broadcast(number(1, x.dtype), x.shape)
    if y < 0:
        return into.make("div", number(1, x.dtype), integer_power(into, x, -y))
    squares = [x]
    while len(squares) < y.bit_length():
        squares.append(into.make("mul", squares[-1], squares[-1]))
    return reduce(partial(into.make, "mul"), [square for bit, square in enumerate(squares) if y >> bit & 1])


REWRITES: dict[str, Callable[..., Value | None]] = {
    "add": add,
    "sub": subtract,
    "mul": multiply,
    "div": divide,
    "log": logarithm,
    "pow": power,
    "sqrt": square_root,
    "rsqrt": reciprocal_root,
}
# The primitives that XLA never sees, as JAX writes them with others.
EXPANSIONS: dict[str, Callable[..., Value]] = {
    "add_any": lambda into, a, b: into.make("add", a, b),
    "square": lambda into, x: into.make("mul", x, x),
    "integer_pow": integer_power,
}

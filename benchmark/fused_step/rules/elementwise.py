"""Operations on each cell. Where C leaves a result open, these give XLA's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fused_step.arrays import Array, choose
from fused_step.indices import Index
from fused_step.rules.registry import RULES, Type, rule
from fused_step.scalars import (
    FLOAT,
    HALF,
    INT,
    UINT,
    Scalar,
    bitcast,
    combine,
    const,
    convert,
    fitting,
    held_as,
    limits,
    op,
    require,
    select,
)

FROM_LIBM = ["sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"]
FROM_LIBM += ["exp", "expm1", "log", "log1p", "sqrt", "cbrt", "erf", "erfc", "floor", "ceil"]
# The polynomials of Giles, "Approximating the erfinv function" (2011), which XLA uses too.
ERF_INV_CENTRE = [2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087]
ERF_INV_CENTRE += [-0.00125372503, -0.00417768164, 0.246640727, 1.50140941]
ERF_INV_TAIL = [-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773]
ERF_INV_TAIL += [-0.0076224613, 0.00943887047, 1.00167406, 2.83297682]


def fit(x: Scalar, dtype: np.dtype) -> Scalar:
    """Wrapped or rounded, as a type narrower than its node holds it."""
    if dtype.itemsize >= 4 or dtype.kind == "b" or fitting(x.span, dtype):
        return x
    if dtype == HALF:
        return to_half(x)
    low, high = limits(dtype)
    return ((x - low) & (high - low)) + low


def to_half(x: Scalar) -> Scalar:
    spacing = maximum(bitcast(bitcast(x, INT) & 0x7F800000, FLOAT), const(2**-14, FLOAT)) * 2**-10
    return select(op("lt", absolute(x), 65520), op("rint", op("div", x, spacing)) * spacing, x * np.inf)


def half_bits(x: Scalar) -> Scalar:
    """Of a float16. The smallest ones count steps of 2 ** -24."""
    size = absolute(x)
    normal = op("shr", bitcast(size, INT), 13) - ((127 - 15) << 10)
    finite = select(op("lt", size, 2**-14), bitcast(size + 0.5, INT) & 0x7FF, normal)
    special = select(is_nan(x), const(0x7E00), const(0x7C00))
    return select(op("lt", size, np.inf), finite, special) | (op("shr", bitcast(x, INT), 16) & 0x8000)


def half_of_bits(bits: Scalar) -> Scalar:
    size = bits & 0x7FFF
    bias = select(op("lt", size, 0x7C00), const((127 - 15) << 23), const((255 - 31) << 23))
    small = bitcast(convert(size, FLOAT) * 2**-24, INT)
    word = select(op("lt", size, 0x400), small, op("shl", size, 13) + bias)
    return bitcast(word | op("shl", bits & 0x8000, 16), FLOAT)


def each(function: Callable[..., Scalar], out: Type, *operands: Array, **_: Any) -> Array:
    def cell(index: Index) -> Scalar:
        args = []
        for x in operands:
            same = x.shape == out.shape
            args.append(
                x.at(index if same else [k if size > 1 else 0 for k, size in zip(index, x.shape, strict=False)])
            )
        return fit(function(*args), out.dtype)

    return Array(out.shape, cell)


def is_nan(x: Scalar) -> Scalar:
    return ~op("eq", x, x)


def reciprocal(x: Scalar) -> Scalar:
    return op("div", const(1, x.dtype), x)


def absolute(x: Scalar) -> Scalar:
    return op("fabs", x) if x.dtype == FLOAT else op("max", x, -x)


def sign(x: Scalar) -> Scalar:
    zero, one, minus_one = (const(value, x.dtype) for value in (0, 1, -1))
    return select(op("lt", zero, x), one, select(op("lt", x, zero), minus_one, x))


def extreme(name: str, a: Scalar, b: Scalar) -> Scalar:
    """NaN wins, and -0 is below 0. Against a constant, one comparison does that."""
    a, b = (b, a) if a.op == "const" else (a, b)
    if a.dtype != FLOAT or b.op != "const" or np.isnan(b.data) or (b.data == 0 and np.signbit(b.data)):
        return op(name, a, b)
    if name == "min":
        return select(op("lt", b, a), b, a)
    return select(op("le" if b.data == 0 else "lt", a, b), b, a)


maximum = partial(extreme, "max")
minimum = partial(extreme, "min")


def total_order(x: Scalar) -> Scalar:
    """An integer that orders as IEEE 754's totalOrder does."""
    if x.dtype != FLOAT:
        return x
    bits = bitcast(x, INT)
    return select(op("lt", bits, 0), op("xor", bits, 2**31 - 1), bits)


def erf_inv(x: Scalar) -> Scalar:
    w = -op("log1p", -x * x)
    central = op("lt", w, 5)
    t = select(central, w - 2.5, op("sqrt", w) - 3)
    total = const(0, FLOAT)
    for number, pair in enumerate(zip(ERF_INV_CENTRE, ERF_INV_TAIL, strict=True)):
        term = select(central, const(pair[0], FLOAT), const(pair[1], FLOAT))
        total = total * t + term if number else term
    return x * select(op("eq", absolute(x), 1), const(np.inf, FLOAT), total)


def power(base: Scalar, exponent: Scalar) -> Scalar:
    if exponent.op == "const" and exponent.data in (0, 1, 2):
        return combine("mul", [const(1, FLOAT), *[base] * int(exponent.data)])
    if base.op == exponent.op == "const":
        return const(np.power(base.data, np.float32(exponent.data)), FLOAT)
    return op("pow", base, convert(exponent, FLOAT))


def quotient(name: str, a: Scalar, b: Scalar) -> Scalar:
    """Division or remainder. On integers, a divisor of 0 or -1 could stop the process."""
    if (
        name == "div"
        and a.dtype == FLOAT
        and b.op == "const"
        and abs(np.frexp(b.data)[0]) == 0.5
        and abs(b.data) < 2**126
    ):
        return a * reciprocal(b)  # which is exact, for a power of two
    if a.dtype == FLOAT:
        return op("fmod" if name == "rem" else name, a, b)
    by_zero = op("eq", b, 0)
    by_minus_one = op("eq", b, -1) if b.dtype == INT else by_zero
    result = op(name, a, select(by_zero | by_minus_one, const(1, b.dtype), b))
    if name == "rem":
        return select(by_zero, a, result)
    return select(by_zero, const(-1, a.dtype), select(by_minus_one, -a, result))


ELEMENTWISE: dict[str, Callable[..., Scalar]] = {
    **{name: partial(op, name) for name in FROM_LIBM},
    **{name: partial(op, name) for name in ("add", "sub", "mul", "neg", "eq", "lt", "le", "and", "or", "xor", "not")},
    "ne": lambda a, b: ~op("eq", a, b),
    "gt": lambda a, b: op("lt", b, a),
    "ge": lambda a, b: op("le", b, a),
    "lt_to": lambda a, b: op("lt", total_order(a), total_order(b)),
    "le_to": lambda a, b: op("le", total_order(a), total_order(b)),
    "max": maximum,
    "min": minimum,
    "clamp": lambda low, x, high: minimum(maximum(x, low), high),
    "abs": absolute,
    "sign": sign,
    "div": partial(quotient, "div"),
    "rem": partial(quotient, "rem"),
    "is_finite": lambda x: op("lt", absolute(x), np.inf),
    "rsqrt": lambda x: reciprocal(op("sqrt", x)),
    "erf_inv": erf_inv,
    "pow": power,
}
RULES |= {name: partial(each, function) for name, function in ELEMENTWISE.items()}
RULES["select_n"] = lambda out, which, *cases: choose(which, cases)


@rule("round")
def round_(out: Type, x: Array, rounding_method: Any) -> Array:
    return each(partial(op, "rint" if rounding_method.name == "TO_NEAREST_EVEN" else "round"), out, x)


def shift(how: str, out: Type, x: Array, distance: Array) -> Array:
    bits = 8 * out.dtype.itemsize

    def function(a: Scalar, b: Scalar) -> Scalar:
        dtype = np.dtype(f"{'int' if how == 'arithmetic' else 'uint'}{bits}")
        a = fit(convert(a, held_as(dtype)), dtype)
        near = op("lt", convert(b, UINT), bits)
        steps = convert(op("min", convert(b, UINT), bits - 1), a.dtype)
        moved = op("shl" if how == "left" else "shr", a, steps)
        return convert(moved if how == "arithmetic" else select(near, moved, const(0, a.dtype)), held_as(out.dtype))

    return each(function, out, x, distance)


RULES["shift_left"] = partial(shift, "left")
RULES["shift_right_logical"] = partial(shift, "logical")
RULES["shift_right_arithmetic"] = partial(shift, "arithmetic")


def saturate(x: Scalar, dtype: np.dtype) -> Scalar:
    """A float as the nearest integer of this type towards 0. NaN is 0."""
    low, high = limits(dtype)
    if fitting(x.span, dtype):
        return convert(x, held_as(dtype))
    result = select(op("le", const(high, FLOAT), x), const(high, dtype), convert(x, held_as(dtype)))
    result = select(op("le", x, low), const(low, dtype), result)
    return select(is_nan(x), const(0, dtype), result)


def cast(x: Scalar, dtype: np.dtype) -> Scalar:
    return saturate(x, dtype) if x.dtype == FLOAT and dtype.kind in "iu" else fit(convert(x, held_as(dtype)), dtype)


@rule("convert_element_type")
def convert_element_type(out: Type, x: Array, **_: Any) -> Array:
    unchanged = x.origin and x.origin.memory.dtype == out.dtype and out.dtype.itemsize == 4
    return x if unchanged and x.size and x.dtype == out.dtype else each(partial(cast, dtype=out.dtype), out, x)


@rule("bitcast_convert_type")
def bitcast_convert_type(out: Type, x: Array, **_: Any) -> Array:
    def function(a: Scalar) -> Scalar:
        if out.dtype.itemsize == 2 and a.dtype != held_as(out.dtype):
            return half_of_bits(a) if out.dtype == HALF else half_bits(a)
        return bitcast(a, held_as(out.dtype))

    require(x.shape == out.shape, "bitcast_convert_type to another width")
    return each(function, out, x)

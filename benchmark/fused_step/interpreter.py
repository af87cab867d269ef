"""Run a jaxpr on lazy arrays. Calls are inlined, both sides of a `cond` are computed, and a `scan` is unrolled."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from fused_step.arrays import Array, choose, pick, points, stack, table, take
from fused_step.rules import RULES, Type, require, rule
from fused_step.scalars import INT, KEY, NODES, Scalar, Unsupported, node, ravel
from fused_step.source import C_TYPES

MAX_SCAN = 64
MAX_CARRY = 64


def is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def type_of(aval: Any) -> Type:
    if is_key(aval.dtype):
        require(str(aval.dtype) == "key<fry>", f"random keys of the type {aval.dtype}")
        return Type(aval.shape, KEY)
    require(aval.dtype in C_TYPES and aval.dtype != KEY, f"values of the type {aval.dtype}")
    return Type(aval.shape, aval.dtype)


def constant(value: Any, aval: Any) -> Array:
    require(not isinstance(value, jax.core.Tracer), "a traced value that is not one of its arguments")
    if type_of(aval).dtype == KEY:
        return RULES["random_wrap"](type_of(aval), table(np.asarray(jax.random.key_data(value))))  # type: ignore[return-value]
    return table(np.asarray(value, aval.dtype))


def run(closed: Any, inputs: Sequence[Array]) -> list[Array]:
    jaxpr = closed.jaxpr
    values = {var: constant(x, var.aval) for var, x in zip(jaxpr.constvars, closed.consts, strict=True)}
    values.update(zip(jaxpr.invars, inputs, strict=True))

    def read(var: Any) -> Array:
        return constant(var.val, var.aval) if isinstance(var, Literal) else values[var]

    for equation in jaxpr.eqns:
        name = equation.primitive.name
        require(name in RULES, f"the operation {name}")
        types: list = [type_of(var.aval) for var in equation.outvars] or [None]
        result = RULES[name](types[0], *map(read, equation.invars), **equation.params)
        values.update(zip(equation.outvars, result if isinstance(result, list) else [result], strict=True))
    return [read(var) for var in jaxpr.outvars]


@rule("jit", "closed_call", "custom_jvp_call", "custom_vjp_call")
def call(out: Type, *operands: Array, **params: Any) -> list[Array]:
    return run(params.get("jaxpr") or params["call_jaxpr"], operands)


@rule("cond")
def cond(out: Type, which: Array, *operands: Array, branches: Any, **params: Any) -> list[Array]:
    require(not params.get("branches_platforms"), "platform_dependent")
    results = [run(branch, operands) for branch in branches]
    return [choose(which, cases) for cases in zip(*results, strict=True)]


@rule("scan")
def scan(out: Type, *operands: Array, jaxpr: Any, length: int, reverse: bool, **params: Any) -> list[Array]:
    require(0 < length <= MAX_SCAN, f"scan over none or more than {MAX_SCAN} steps")
    if "ft_in" in params:  # from jax 0.11
        num_consts, num_carry = (len(part) for part in params["ft_in"].unpack()[:2])
    else:
        num_consts, num_carry = params["num_consts"], params["num_carry"]
    consts = operands[:num_consts]
    carry = list(operands[num_consts : num_consts + num_carry])
    outputs: list[Any] = [None] * length
    for step in sorted(range(length), reverse=reverse):
        results = run(jaxpr, [*consts, *carry, *(take(x, 0, step) for x in operands[num_consts + num_carry :])])
        carry = results[:num_carry]
        outputs[step] = results[num_carry:]
    return carry + [stack(column, 0) for column in zip(*outputs, strict=True)]


def scalars_of(arrays: Sequence[Array]) -> list[Scalar]:
    return [x.at(index) for x in arrays for index in points(x.shape)]


def arrays_of(scalars: list[Scalar], like: Sequence[Array]) -> list[Array]:
    def array(shape: tuple[int, ...], cells: list[Scalar]) -> Array:
        return Array(shape, lambda i: pick(ravel(i, shape), cells))

    rest = iter(scalars)
    return [array(x.shape, [next(rest) for _ in range(x.size)]) for x in like]


@rule("while")
def while_(
    out: Type, *operands: Array, cond_jaxpr: Any, cond_nconsts: int, body_jaxpr: Any, body_nconsts: int
) -> list[Array]:
    """A real loop, which every lane runs on scalars of its own."""
    first = operands[cond_nconsts + body_nconsts :]
    if sum(x.size for x in first) > MAX_CARRY:
        raise Unsupported(f"while that carries more than {MAX_CARRY} values")
    loop = node("variable", INT, data=("while", len(NODES)))
    initial = scalars_of(first)
    carried = [node("carried", x.dtype, [loop], number) for number, x in enumerate(initial)]
    carry = arrays_of(carried, first)
    (goes_on,) = run(cond_jaxpr, [*operands[:cond_nconsts], *carry])
    require(not goes_on.shape, "while with a batch of conditions")
    following = scalars_of(run(body_jaxpr, [*operands[cond_nconsts : cond_nconsts + body_nconsts], *carry]))
    ended = node("while", INT, [loop, goes_on.at(), *initial, *following], closes=loop)
    return arrays_of([node("result", x.dtype, [ended], number) for number, x in enumerate(initial)], first)

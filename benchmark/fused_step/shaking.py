"""A step in which every operation rounds a little differently.

A nudge to the inputs shows most of what rounding can do. It cannot move a random draw, a constant or a whole number,
and those are all that a reset has.
"""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from fused_step.inlining import CALLS, called, inner_jaxprs, scan_sizes

SHAKES = 61  # that a row is given. The operations take them in turn
FEW = 200  # operations that are moved where compiling them all would take minutes
ARITHMETIC = "add add_any sub mul div dot_general conv_general_dilated reduce_sum reduce_prod cumsum cumprod square"
POWERS = "integer_pow pow sqrt rsqrt cbrt exp exp2 expm1 log log1p logistic erf erfc erf_inv lgamma digamma"
ANGLES = "sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh"
ROUNDING = {*f"{ARITHMETIC} {POWERS} {ANGLES} cholesky lu triangular_solve".split()}


def roundings(jaxpr: Any) -> int:
    """How many operations of its text round."""
    inner = [each for equation in jaxpr.eqns for each in inner_jaxprs(equation)]
    return sum(equation.primitive.name in ROUNDING for equation in jaxpr.eqns) + sum(map(roundings, inner))


def shaken(closed: Any, stride: int, shakes: jax.Array, *inputs: jax.Array) -> list[jax.Array]:
    """Run a jaxpr, and move one rounded result in `stride` by one of `shakes` units in its last place.

    Whole numbers stay.
    """
    turns = itertools.cycle(list(shakes))
    count = itertools.count()

    def shake(x: jax.Array) -> jax.Array:
        if not jnp.issubdtype(x.dtype, jnp.floating) or next(count) % stride:
            return x
        factor = 1 + next(turns).astype(x.dtype) * jnp.finfo(x.dtype).eps
        return jnp.where(x == jnp.floor(x), x, x * factor)

    def run(closed: Any, *inputs: Any) -> list[Any]:
        jaxpr = getattr(closed, "jaxpr", closed)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(closed, "consts", []), *inputs], strict=True))
        read = lambda var: var.val if isinstance(var, Literal) else values[var]
        for equation in jaxpr.eqns:
            values.update(zip(equation.outvars, apply(equation, [*map(read, equation.invars)]), strict=True))
        return [*map(read, jaxpr.outvars)]

    def apply(equation: Any, operands: list[Any]) -> Sequence[Any]:
        name = equation.primitive.name
        params = equation.params
        if name in CALLS:
            return run(called(params), *operands)
        if name == "cond" and not params.get("branches_platforms"):
            return jax.lax.switch(operands[0], [partial(run, each) for each in params["branches"]], *operands[1:])
        if name == "scan":
            return scan(params, operands)
        if name == "while" and not params["cond_jaxpr"].out_avals[0].shape:
            return while_loop(params, operands)
        results = equation.primitive.bind(*operands, **params)
        results = results if equation.primitive.multiple_results else [results]
        return [*map(shake, results)] if name in ROUNDING else results

    def scan(params: dict[str, Any], operands: list[Any]) -> list[Any]:
        num_consts, num_carry = scan_sizes(params)

        def trip(carry: list[Any], steps: list[Any]) -> tuple[list[Any], list[Any]]:
            results = run(params["jaxpr"], *operands[:num_consts], *carry, *steps)
            return results[:num_carry], results[num_carry:]

        first = operands[num_consts : num_consts + num_carry]
        sequences = operands[num_consts + num_carry :]
        carry, collected = jax.lax.scan(trip, first, sequences, params["length"], params["reverse"])
        return [*carry, *collected]

    def while_loop(params: dict[str, Any], operands: list[Any]) -> list[Any]:
        body_start = params["cond_nconsts"]
        carry_start = body_start + params["body_nconsts"]
        goes_on = lambda carry: run(params["cond_jaxpr"], *operands[:body_start], *carry)[0]
        trip = lambda carry: run(params["body_jaxpr"], *operands[body_start:carry_start], *carry)
        return jax.lax.while_loop(goes_on, trip, operands[carry_start:])

    return run(closed, *inputs)

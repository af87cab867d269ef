"""The fallback: a step with its short loops unrolled, so that a GPU does not wait between their kernels."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

MAX_UNROLLED = 10_000  # operations of one loop once unrolled. A physics engine's substeps are more, and stay a loop


def is_jaxpr(x: Any) -> bool:
    return isinstance(x, ClosedJaxpr)


def operations(closed: ClosedJaxpr) -> int:
    count = 0
    for equation in closed.jaxpr.eqns:
        inner = sum(map(operations, filter(is_jaxpr, jax.tree.leaves(list(equation.params.values())))))
        count += 1 + inner * equation.params.get("unroll", 1)
    return count


def unrolled(closed: ClosedJaxpr) -> ClosedJaxpr:
    equations = []
    for equation in closed.jaxpr.eqns:
        params = dict(equation.params)
        if equation.primitive.name in ("jit", "scan"):
            params["jaxpr"] = unrolled(params["jaxpr"])
        if equation.primitive.name == "cond":
            params["branches"] = tuple(map(unrolled, params["branches"]))
        if equation.primitive.name == "scan" and 0 < params["length"] * operations(params["jaxpr"]) <= MAX_UNROLLED:
            params["unroll"] = params["length"]
        equations.append(equation.replace(params=params))
    return ClosedJaxpr(closed.jaxpr.replace(eqns=equations), closed.consts)


def unroll(step: Callable) -> Callable:
    """`step` with the same signature and results."""

    def without_loops(*args: Any) -> Any:
        closed, result = jax.make_jaxpr(step, return_shape=True)(*args)
        return jax.tree.unflatten(jax.tree.structure(result), jaxpr_as_fun(unrolled(closed))(*jax.tree.leaves(args)))

    return without_loops

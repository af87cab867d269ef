"""`jax.debug.print` in a step. A kernel cannot call Python, so it returns the values, and they are printed after it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from fused_step.inlining import CALLS, called, inner_jaxprs, scan_sizes
from fused_step.scalars import require

PRINTS = ("debug_print", "debug_callback")


@jax.tree_util.register_static
class Printer:
    def __init__(self, equation: Any):
        self.show: Callable = partial(equation.primitive.impl, **equation.params)


class Line(NamedTuple):
    """Inside a `scan`, its arrays have a leading axis of trips."""

    printer: Printer
    reached: jax.Array
    values: list[jax.Array]


def has_prints(equation: Any) -> bool:
    if not equation.effects:
        return False
    inner = [each for jaxpr in inner_jaxprs(equation) for each in jaxpr.eqns]
    return equation.primitive.name in PRINTS or any(map(has_prints, inner))


def without_prints(closed: Any, *inputs: Any) -> tuple[list[Any], list[Line]]:
    """Run a jaxpr -> its results, and what it would have printed."""
    jaxpr = getattr(closed, "jaxpr", closed)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(closed, "consts", []), *inputs], strict=True))
    read = lambda var: var.val if isinstance(var, Literal) else values[var]
    lines: list[Line] = []
    for equation in jaxpr.eqns:
        operands = [read(var) for var in equation.invars]
        if has_prints(equation):
            results, more = collecting(equation, operands)
            lines += more
        else:
            results = bind(equation, operands)
        values.update(zip(equation.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars], lines


def bind(equation: Any, operands: list[Any]) -> list[Any]:
    if equation.primitive.name in CALLS:
        return without_prints(called(equation.params), *operands)[0]
    results = equation.primitive.bind(*operands, **equation.params)
    return results if equation.primitive.multiple_results else [results]


def collecting(equation: Any, operands: list[Any]) -> tuple[list[Any], list[Line]]:
    name = equation.primitive.name
    params = equation.params
    if name in PRINTS:
        return [], [Line(Printer(equation), jnp.array(True), [jnp.asarray(x) for x in operands])]
    if name in CALLS:
        return without_prints(called(params), *operands)
    if name == "cond":
        return in_branches(params["branches"], *operands)
    require(name == "scan", f"jax.debug.print inside {name}, which gives no number of lines")
    num_consts, num_carry = scan_sizes(params)

    def trip(carry: list[Any], steps: list[Any]) -> tuple[list[Any], Any]:
        results, lines = without_prints(params["jaxpr"], *operands[:num_consts], *carry, *steps)
        return results[:num_carry], (results[num_carry:], lines)

    first = operands[num_consts : num_consts + num_carry]
    sequences = operands[num_consts + num_carry :]
    carry, (collected, lines) = jax.lax.scan(trip, first, sequences, params["length"], params["reverse"])
    return [*carry, *collected], lines


def in_branches(branches: Sequence[Any], which: Any, *operands: Any) -> tuple[list[Any], list[Line]]:
    cases = []
    lines = []
    for number, branch in enumerate(branches):
        results, more = without_prints(branch, *operands)
        cases.append(results)
        lines += [line._replace(reached=line.reached & (which == number)) for line in more]
    return [jax.lax.select_n(which, *results) for results in zip(*cases, strict=True)], lines


def show(lines: Sequence[Line]) -> None:
    def on_host(printer: Printer, reached: Any, *values: Any) -> None:
        for index in np.argwhere(np.asarray(reached)):
            printer.show(*(np.asarray(x)[tuple(index)] for x in values))

    for line in lines:
        jax.debug.callback(partial(on_host, line.printer), line.reached, *line.values)

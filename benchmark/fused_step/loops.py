"""An update with kernels in it: for a rollout of a few environments, for shuffling, and for layers that read bits.

XLA calls a kernel for each operation of a loop, and on small arrays the calls cost more than the arithmetic.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
from jax.extend.core import Literal, jaxpr_as_fun

from fused_step.batch_sums import batch_sum, is_a_batch_sum
from fused_step.bit_products import product
from fused_step.bits import Tracker, is_unpacking
from fused_step.comparison import Judge
from fused_step.environments import Kernel, reason, types_of
from fused_step.estimate import work_of
from fused_step.guard import Guard, Watch
from fused_step.inlining import inner_jaxprs, scan_sizes
from fused_step.scalars import Unsupported
from fused_step.sorting import is_a_shuffle, radix_sort
from fused_step.stencils import is_a_stencil, stencil

MIN_TRIPS = 16
MAX_TRIPS = 16  # in one call of a kernel. The guard could not judge many more steps of a chaotic system
# Of one trip. XLA is as fast beyond these, as it is on a minibatch's loss and gradient.
OPERATIONS = range(100, 1200)
MAX_VALUES = 16_000
MAX_PRODUCTS = 100_000
KERNELS = ("ffi_call", "custom_vmap_call")


def equations_in(equation: Any) -> Iterator[Any]:
    """Itself, and all that it calls."""
    yield equation
    for jaxpr in inner_jaxprs(equation):
        for inner in jaxpr.eqns:
            yield from equations_in(inner)


def is_rewritten(equation: Any) -> bool:
    return any(test(equation) for test in (is_a_shuffle, is_a_stencil, is_a_batch_sum, is_unpacking))


def is_small_rollout(equation: Any) -> bool:
    if equation.primitive.name != "scan" or equation.params["reverse"] or equation.params["length"] < MIN_TRIPS:
        return False
    if equation.effects or any(inner.primitive.name in KERNELS for inner in equations_in(equation)):
        return False
    work = work_of(equation.params["jaxpr"].jaxpr)
    return work.operations in OPERATIONS and work.values <= MAX_VALUES and 0 < work.products <= MAX_PRODUCTS


def scan(body: Callable, params: dict[str, Any], carry: list, sequences: list, length: int) -> tuple[list, tuple]:
    """With a body as in a jaxpr, whose arguments and results are each one flat list."""

    def trip(carry: list, steps: list) -> tuple[list, tuple]:
        results = body(*carry, *steps)
        return results[: len(carry)], tuple(results[len(carry) :])

    return jax.lax.scan(trip, carry, sequences, length, params["reverse"], params["unroll"])


def parts_of(params: dict[str, Any], operands: list) -> tuple[list, list, list]:
    """A scan's constants, carry and sequences."""
    consts, carry = scan_sizes(params)
    return operands[:consts], operands[consts : consts + carry], operands[consts + carry :]


class Rewriter:
    def __init__(self, update: Any, guard: Guard):
        self.outermost = update.jaxpr.eqns  # an environment's own loops are further in
        self.guard = guard
        self.tracker = Tracker()

    def kernel(self, function: Callable, types: tuple) -> Callable | None:
        logging.getLogger("start-up").info("Compiling the rollout to a kernel")
        try:
            kernel, tap = Kernel(function, Judge(function, types), "simd").tapped("rollouts")
        except Unsupported:
            return None
        self.guard.watches.append(Watch("rollout", tap))
        return kernel

    def in_calls(self, params: dict[str, Any], operands: list) -> list | None:
        """A scan, as a shorter one whose every trip calls a kernel."""
        consts, carry, sequences = parts_of(params, operands)
        trips = next(trips for trips in range(MAX_TRIPS, 0, -1) if params["length"] % trips == 0)
        calls = params["length"] // trips
        sequences = [x.reshape(calls, trips, *x.shape[1:]) for x in sequences]

        def some_trips(carry: list, steps: list, consts: list) -> tuple[list, tuple]:
            return scan(partial(jaxpr_as_fun(params["jaxpr"]), *consts), params, carry, steps, trips)

        types = types_of(jax.tree.map(jax.typeof, (carry, [x[0] for x in sequences], consts)))
        with ThreadPoolExecutor() as outside_the_trace:
            kernel = outside_the_trace.submit(self.kernel, some_trips, types).result()
        if kernel is None:
            return None
        carry, collected = jax.lax.scan(lambda carry, steps: kernel(carry, steps, consts), carry, sequences, calls)
        return [*carry, *(jax.lax.collapse(x, 0, 2) for x in collected)]

    def apply(self, equation: Any, operands: list) -> Sequence[Any]:
        name = equation.primitive.name
        params = equation.params
        if is_a_shuffle(equation):
            return radix_sort(*operands)
        if is_a_stencil(equation):
            return [stencil(*operands, **params)]
        if equation in self.outermost and is_small_rollout(equation) and (results := self.in_calls(params, operands)):
            return results
        views = [*map(self.tracker.view, operands)]
        if name == "dot_general" and (result := product(equation, operands, views)) is not None:
            return [result]
        if is_a_batch_sum(equation):
            return [batch_sum(equation, operands)]
        changes = any(views) or any(map(is_rewritten, equations_in(equation)))
        if changes and name == "jit":
            return self.run(params["jaxpr"], *operands)
        if changes and name == "cond":
            branches = [partial(self.run, each, *operands[1:]) for each in params["branches"]]
            if platforms := params.get("branches_platforms"):
                return next(
                    run for run, names in zip(branches, platforms, strict=True) if "cpu" in (names or ["cpu"])
                )()
            return jax.lax.switch(operands[0], branches)
        if changes and name == "scan":
            consts, carry, sequences = parts_of(params, operands)
            body = partial(self.run, params["jaxpr"], *consts)
            carry, collected = scan(body, params, carry, sequences, params["length"])
            return [*carry, *collected]
        with equation.ctx.manager:
            result = equation.primitive.bind(*operands, **equation.primitive.get_bind_params(params))
        return self.tracker.note(equation, operands, result if equation.primitive.multiple_results else [result])

    def run(self, closed: Any, *inputs: Any) -> list:
        jaxpr = closed.jaxpr
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *inputs], strict=True))
        read = lambda var: var.val if isinstance(var, Literal) else values[var]
        for equation in jaxpr.eqns:
            values.update(zip(equation.outvars, self.apply(equation, [*map(read, equation.invars)]), strict=True))
        return [*map(read, jaxpr.outvars)]


def with_kernels(update: Callable, guard: Guard, say: Callable[[str], None]) -> Callable:
    """`update` with the same signature, for one CPU device. It stays as it is if a kernel cannot be built."""

    def faster(*args: Any) -> Any:
        closed, result = jax.make_jaxpr(update, return_shape=True)(*args)
        leaves = jax.tree.leaves(args)
        try:
            results = Rewriter(closed, guard).run(closed, *leaves)
        except Exception as error:  # whatever is wrong with a kernel, XLA's update still works
            say(f"The update's loops are left to XLA: {reason(error)}.")
            results = jaxpr_as_fun(closed)(*leaves)
        return jax.tree.unflatten(jax.tree.structure(result), results)

    return faster

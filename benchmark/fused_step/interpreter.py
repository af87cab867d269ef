"""Run a jaxpr on lazy arrays. Calls are inlined, both sides of a `cond` are computed, and loops become loop nodes."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from fused_step.arrays import Array, choose, following, in_memory, stack, table, take
from fused_step.indices import points
from fused_step.memory import Loop, Memory, Write, is_cell, loop_node, without_hazards
from fused_step.rules import DECOMPOSITIONS, RULES, Type, rule
from fused_step.rules.random import random_wrap
from fused_step.scalars import FLOAT, GRAPH, KEY, TRUE, Scalar, combine, const, held_as, require, variable

TYPES = [*map(np.dtype, ["bool", "int8", "int16", "int32", "uint8", "uint16", "uint32", "float16", "float32"])]
MAX_UNROLLED_STEPS = 64
UNROLLED_WORK = 500  # operations that unrolling a scan may add, beyond those that copying its carry would take
UNROLLED_CARRY = 64  # cells of a carried array of floats, up to which it is taken for a robot's


def is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def type_of(aval: Any) -> Type:
    if is_key(aval.dtype):
        require(str(aval.dtype) == "key<fry>", f"random keys of the type {aval.dtype}")
        return Type(aval.shape, KEY)
    require(aval.dtype in TYPES, f"values of the type {aval.dtype}")
    return Type(aval.shape, aval.dtype)


def constant(value: Any, aval: Any) -> Array:
    require(not isinstance(value, jax.core.Tracer), "a traced value that is not one of its arguments")
    if type_of(aval).dtype == KEY:
        return random_wrap(type_of(aval), table(np.asarray(jax.random.key_data(value))))
    if not aval.shape:
        return Array((), lambda i: const(np.asarray(value, aval.dtype), aval.dtype))
    return table(np.asarray(value, aval.dtype))


def inner_jaxprs(equation: Any) -> list[Any]:
    values = jax.tree.leaves(list(equation.params.values()))
    return [getattr(x, "jaxpr", x) for x in values if hasattr(x, "eqns")]


def needed(jaxpr: Any) -> list[Any]:
    """The equations that the results come from, and those with effects."""
    live = {id(var) for var in jaxpr.outvars}
    equations = []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or any(id(var) in live for var in equation.outvars):
            live.update(map(id, equation.invars))
            equations.append(equation)
    return equations[::-1]


def check(jaxpr: Any) -> None:
    """Refuse an operation that has no rule, before any work is done."""
    for equation in needed(jaxpr):
        name = equation.primitive.name
        require(name in RULES or name in DECOMPOSITIONS, f"the operation {name}")
        if name == "scatter" and equation.params["update_jaxpr"] is not None:
            update = equation.params["update_jaxpr"]
            require(update.outvars[0] is update.invars[1], "scatter that applies a function")
        for inner in inner_jaxprs(equation):
            check(inner)


def run(closed: Any, inputs: Sequence[Array]) -> list[Array]:
    jaxpr = getattr(closed, "jaxpr", closed)
    consts = getattr(closed, "consts", [])
    values = {var: constant(x, var.aval) for var, x in zip(jaxpr.constvars, consts, strict=True)}
    values.update(zip(jaxpr.invars, inputs, strict=True))

    def read(var: Any) -> Array:
        return constant(var.val, var.aval) if isinstance(var, Literal) else values[var]

    for equation in needed(jaxpr):
        values.update(zip(equation.outvars, apply(equation, [read(var) for var in equation.invars]), strict=True))
    return [read(var) for var in jaxpr.outvars]


def apply(equation: Any, operands: list[Array]) -> list[Array]:
    name = equation.primitive.name
    types: list = [type_of(var.aval) for var in equation.outvars] or [None]
    if name in DECOMPOSITIONS:
        shapes = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in equation.invars]
        return run(jax.make_jaxpr(partial(DECOMPOSITIONS[name], **equation.params))(*shapes), operands)
    result = RULES[name](types[0], *operands, **equation.params)
    results = result if isinstance(result, list) else [result]
    if name in CONTROL:
        return results
    return [x if x.origin or x in operands else following(x, operands) for x in results]


# ---- Calls and choices ----

CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
CONTROL = {*CALLS, "custom_linear_solve", "cond", "scan", "while"}


@rule(*CALLS)
def call(out: Type, *operands: Array, **params: Any) -> list[Array]:
    return run(params.get("jaxpr") or params["call_jaxpr"], operands)


@rule("custom_linear_solve")
def linear_solve(out: Type, *operands: Array, const_lengths: Any, jaxprs: Any) -> list[Array]:
    first = const_lengths.matvec + const_lengths.vecmat
    return run(jaxprs.solve, [*operands[first : first + const_lengths.solve], *operands[sum(const_lengths) :]])


@rule("platform_index")
def platform_index(out: Type, platforms: Sequence[Any]) -> Array:
    matching = [number for number, names in enumerate(platforms) if names is None or GRAPH.platform in names]
    require(matching, f"platform_dependent without a branch for {GRAPH.platform}")
    return Array((), lambda i: const(matching[0]))


@rule("cond")
def cond(out: Type, which: Array, *operands: Array, branches: Any, **_: Any) -> list[Array]:
    if which.at().op == "const":
        return run(branches[min(max(which.at().data, 0), len(branches) - 1)], operands)
    results = [run(branch, operands) for branch in branches]
    return [choose(which, cases) for cases in zip(*results, strict=True)]


# ---- Loops ----


class Carry:
    """The arrays that a loop carries from trip to trip, each in a memory of its own."""

    def __init__(self, first: Sequence[Array], variables: Sequence[Any], trips: int | None):
        self.variable = variable(trips, object())
        self.dtypes = [held_as(type_of(var.aval).dtype) for var in variables]
        self.memories = [Memory.holding(dtype, x.size) for dtype, x in zip(self.dtypes, first, strict=True)]
        self.shapes = [x.shape for x in first]
        self.initial = [write for x, memory in zip(first, self.memories, strict=True) for write in x.writes(memory)]
        self.arrays = self.read(self.variable)
        for x, dtype in zip(self.arrays, self.dtypes, strict=True):
            x.unrolled |= dtype == FLOAT and x.size <= UNROLLED_CARRY

    def read(self, source: Scalar) -> list[Array]:
        return list(map(in_memory, self.memories, self.shapes, self.dtypes, itertools.repeat(source)))

    def changes(self, following: Sequence[Array]) -> list[Write]:
        return [write for x, before in zip(following, self.arrays, strict=True) for write in x.changes(before)]


def work(jaxpr: Any) -> int:
    """Roughly, the statements that it comes to."""
    count = 0
    for equation in jaxpr.eqns:
        is_product = equation.primitive.name == "dot_general"
        count += equation.outvars[0].aval.size if is_product else 1
        count += sum(map(work, inner_jaxprs(equation)))
    return count


@rule("scan")
def scan(out: Type, *operands: Array, jaxpr: Any, length: int, reverse: bool, **params: Any) -> list[Array]:
    if "ft_in" in params:  # from jax 0.11
        num_consts, num_carry = (len(part) for part in params["ft_in"].unpack()[:2])
    else:
        num_consts, num_carry = params["num_consts"], params["num_carry"]
    consts = operands[:num_consts]
    first = operands[num_consts : num_consts + num_carry]
    sequences = operands[num_consts + num_carry :]
    collected = [type_of(var.aval) for var in jaxpr.jaxpr.outvars[num_carry:]]

    def body(carry: Sequence[Array], step: Any) -> list[Array]:
        return run(jaxpr, [*consts, *carry, *(take(x, 0, step) for x in sequences)])

    if not length:
        return [*first, *(Array((0, *y.shape), lambda i: const(0)) for y in collected)]
    largest = max((x.size for x in first), default=0)
    if length <= MAX_UNROLLED_STEPS and (length - 1) * work(jaxpr.jaxpr) <= UNROLLED_WORK + largest:
        return unrolled_scan(body, first, sorted(range(length), reverse=reverse))

    carry = Carry(first, jaxpr.jaxpr.outvars[:num_carry], length)
    step = length - 1 - carry.variable if reverse else carry.variable
    results = body(carry.arrays, step)
    trip = carry.changes(results[:num_carry])
    memories = [Memory.holding(held_as(y.dtype), length * int(np.prod(y.shape))) for y in collected]
    for y, memory in zip(results[num_carry:], memories, strict=True):
        trip += y.writes(memory, step * y.size)
    goes_on = running_flag(trip)
    for memory in carry.memories:
        memory.rewritten &= goes_on is TRUE  # otherwise there may be no trip at all
    ended = loop_node(Loop(carry.initial, carry.variable, goes_on, without_hazards(trip)))
    pairs = zip(memories, collected, strict=True)
    return carry.read(ended) + [in_memory(memory, (length, *y.shape), held_as(y.dtype), ended) for memory, y in pairs]


def running_flag(trip: Sequence[Write]) -> Scalar:
    """A carried flag without which a trip changes nothing, or TRUE. MJX writes its `while` loops as such scans."""
    cells = [(write.memory, cell) for write in trip for cell in write.cells]
    choices = [cell.value.args[0] for _, cell in cells if cell.value.op == "select"]
    if not choices or choices[0].op != "fetch" or choices[0].args[0].op != "const":
        return TRUE
    flag = choices[0]

    def is_idle(memory: Memory, address: Scalar, value: Scalar) -> bool:
        if value.op == "and":
            return flag in value.args and is_cell(flag, memory, address)
        return value.op == "select" and value.args[0] is flag and is_cell(value.args[2], memory, address)

    return flag if all(is_idle(memory, cell.address, cell.value) for memory, cell in cells) else TRUE


def unrolled_scan(body: Callable, carry: Sequence[Array], steps: list[int]) -> list[Array]:
    outputs: list[Any] = [None] * len(steps)
    for step in steps:
        results = body(carry, step)
        carry = results[: len(carry)]
        outputs[step] = results[len(carry) :]
    return [*carry, *(stack(column, 0) for column in zip(*outputs, strict=True))]


@rule("while")
def while_(
    out: Type, *operands: Array, cond_jaxpr: Any, cond_nconsts: int, body_jaxpr: Any, body_nconsts: int
) -> list[Array]:
    """It runs until the last of the rows that share it is done. The others keep what they have."""
    carry = Carry(operands[cond_nconsts + body_nconsts :], body_jaxpr.jaxpr.outvars, None)
    (conditions,) = run(cond_jaxpr, [*operands[:cond_nconsts], *carry.arrays])
    goes_on = combine("or", [conditions.at(index) for index in points(conditions.shape)])
    results = run(body_jaxpr, [*operands[cond_nconsts : cond_nconsts + body_nconsts], *carry.arrays])
    if conditions.shape:  # under a `vmap` of the step's own
        results = [choose(conditions, pair) for pair in zip(carry.arrays, results, strict=True)]
    trip = without_hazards(carry.changes(results))
    for write in trip:
        write.cells = [cell._replace(when=goes_on) for cell in write.cells]
        write.memory.rewritten = False  # there may be no trip at all
    return carry.read(loop_node(Loop(carry.initial, carry.variable, goes_on, trip)))

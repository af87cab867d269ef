"""From a jaxpr to blocks of operations: calls are inlined, and each operation is rewritten as XLA would."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from fused_step.arrays import Array, table
from fused_step.interpreter import UNROLLED_WORK
from fused_step.operations import Block, Operation, Value, prune
from fused_step.rewrites import EXPANSIONS, Rewriter
from fused_step.rules import DECOMPOSITIONS, RULES, Type
from fused_step.rules.random import random_wrap
from fused_step.scalars import GRAPH, KEY, const, require

TYPES = [*map(np.dtype, ["bool", "int8", "int16", "int32", "uint8", "uint16", "uint32", "float16", "float32"])]
CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "checkpoint", "remat2")
COPIES = ("copy", "stop_gradient", "random_clone", "device_put", "name")


def is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def type_of(aval: Any) -> Type:
    if is_key(aval.dtype):
        require(str(aval.dtype) == "key<fry>", f"random keys of the type {aval.dtype}")
        return Type(aval.shape, KEY)
    require(aval.dtype in TYPES, f"values of the type {aval.dtype}")
    return Type(aval.shape, aval.dtype)


def constant(value: Any, aval: Any) -> Value:
    require(not isinstance(value, jax.core.Tracer), "a traced value that is not one of its arguments")
    like = type_of(aval)
    if like.dtype == KEY:
        array = random_wrap(like, table(np.asarray(jax.random.key_data(value))))
    elif like.shape:
        array = table(np.asarray(value, like.dtype))
    else:
        array = Array((), lambda i: const(np.asarray(value, like.dtype), like.dtype))
    return Value(*like, constant=True, array=array)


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
        require(any(name in names for names in (RULES, INLINED, EXPANSIONS, DECOMPOSITIONS)), f"the operation {name}")
        if name == "scatter" and equation.params["update_jaxpr"] is not None:
            update = equation.params["update_jaxpr"]
            require(update.outvars[0] is update.invars[1], "scatter that applies a function")
        for inner in inner_jaxprs(equation):
            check(inner)


def inline(into: Rewriter, closed: Any, inputs: Sequence[Value]) -> list[Value]:
    jaxpr = getattr(closed, "jaxpr", closed)
    consts = getattr(closed, "consts", [])
    values = {var: constant(x, var.aval) for var, x in zip(jaxpr.constvars, consts, strict=True)}
    values.update(zip(jaxpr.invars, inputs, strict=True))

    def read(var: Any) -> Value:
        return constant(var.val, var.aval) if isinstance(var, Literal) else values[var]

    for equation in needed(jaxpr):
        results = translate(into, equation, [read(var) for var in equation.invars])
        values.update(zip(equation.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]


def translate(into: Rewriter, equation: Any, operands: list[Value]) -> list[Value]:
    name = equation.primitive.name
    types = [type_of(var.aval) for var in equation.outvars]
    if name in INLINED:
        return INLINED[name](into, *operands, **equation.params)
    if name in DECOMPOSITIONS:
        shapes = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in equation.invars]
        return inline(into, jax.make_jaxpr(partial(DECOMPOSITIONS[name], **equation.params))(*shapes), operands)
    return into.apply(name, types, operands, equation.params)


def program_of(closed: Any) -> Block:
    """The whole step, whose inputs differ from row to row."""
    into = Rewriter()
    inputs = [Value(*type_of(aval), varies=True) for aval in closed.in_avals]
    block = Block(inputs, into.operations, inline(into, closed, inputs))
    prune(block, set())
    return block


# ---- Calls and choices ----


def called(params: dict[str, Any]) -> Any:
    return params.get("jaxpr") or params.get("call_jaxpr") or params["call"]


def call(into: Rewriter, *operands: Value, **params: Any) -> list[Value]:
    return inline(into, called(params), operands)


def linear_solve(into: Rewriter, *operands: Value, const_lengths: Any, jaxprs: Any) -> list[Value]:
    first = const_lengths.matvec + const_lengths.vecmat
    return inline(into, jaxprs.solve, [*operands[first : first + const_lengths.solve], *operands[sum(const_lengths) :]])


def platform_index(into: Rewriter, platforms: Sequence[Any]) -> list[Value]:
    matching = [number for number, names in enumerate(platforms) if names is None or GRAPH.platform in names]
    require(matching, f"platform_dependent without a branch for {GRAPH.platform}")
    return [constant(matching[0], jax.ShapeDtypeStruct((), "int32"))]


def cond(into: Rewriter, which: Value, *operands: Value, branches: Any, **_: Any) -> list[Value]:
    if which.number is not None:
        return inline(into, branches[min(max(int(which.number), 0), len(branches) - 1)], operands)
    blocks = []
    for branch in branches:
        inner = into.branch()
        blocks.append(Block([], inner.operations, inline(inner, branch, operands)))
    results = []
    for cases in zip(*(block.outputs for block in blocks), strict=True):
        varies = which.varies or any(case.varies for case in cases)
        results.append(Value(cases[0].shape, cases[0].dtype, varies, sources=list(cases)))
    into.operations.append(Operation("cond", [which], {}, results, blocks))
    return results


# ---- Loops ----


def work(jaxpr: Any) -> int:
    """Roughly, the statements that it comes to."""
    count = 0
    for equation in jaxpr.eqns:
        is_product = equation.primitive.name == "dot_general"
        count += equation.outvars[0].aval.size if is_product else 1
        count += sum(map(work, inner_jaxprs(equation)))
    return count


def varying_outputs(closed: Any, inputs: Sequence[Value]) -> list[bool]:
    varying = {id(var) for var, value in zip(closed.jaxpr.invars, inputs, strict=True) if value.varies}
    for equation in closed.jaxpr.eqns:
        if any(id(var) in varying for var in equation.invars):
            varying.update(map(id, equation.outvars))
    return [id(var) in varying for var in closed.jaxpr.outvars]


def spread_variation(body: Any, inputs: Sequence[Value], carry: Sequence[Value]) -> None:
    """A carried value differs between rows if any trip can make it differ."""
    while True:
        pairs = zip(carry, varying_outputs(body, inputs), strict=False)
        newly = [value for value, varies in pairs if varies and not value.varies]
        if not newly:
            return
        for value in newly:
            value.varies = True


def handed_over(value: Value, shape: tuple[int, ...] | None = None) -> Value:
    """No rewrite sees through the edge of a loop."""
    return Value(value.shape if shape is None else shape, value.dtype, value.varies, sources=[value])


def body_of(into: Rewriter, closed: Any, invariants: Sequence[Value], inputs: Sequence[Value]) -> Block:
    inner = Rewriter(around=into)
    return Block(list(inputs), inner.operations, inline(inner, closed, [*map(inner.invariant, invariants), *inputs]))


def final_carry(carry: Sequence[Value], body: Block) -> list[Value]:
    for value, following in zip(carry, body.outputs, strict=False):
        value.sources.append(following)
    return [handed_over(value) for value in carry]


def scan_sizes(params: dict[str, Any]) -> tuple[int, int]:
    """How many of its operands are constants, and how many are carried."""
    if "ft_in" in params:  # from jax 0.11
        consts, carry = params["ft_in"].unpack()[:2]
        return len(consts), len(carry)
    return params["num_consts"], params["num_carry"]


def written_out(into: Rewriter, body: Any, consts: Sequence[Value], carry: Sequence[Value], length: int) -> list[Value]:
    """A scan over nothing that gives only its carry."""
    for _ in range(length):
        carry = inline(into, body, [*consts, *carry])
    return list(carry)


def scan(into: Rewriter, *operands: Value, jaxpr: Any, length: int, reverse: bool, **params: Any) -> list[Value]:
    num_consts, num_carry = scan_sizes(params)
    consts, given = operands[:num_consts], operands[num_consts:]
    size = work(jaxpr.jaxpr)
    is_no_loop = length == 1 or not 0 < params["unroll"] < length  # to XLA, which then rewrites across its trips
    if is_no_loop and len(given) == len(jaxpr.out_avals) == num_carry and (length - 1) * size <= UNROLLED_WORK:
        return written_out(into, jaxpr, consts, given, length)
    carry = [handed_over(value) for value in given[:num_carry]]
    inputs = [*carry, *(handed_over(value, value.shape[1:]) for value in given[num_carry:])]
    spread_variation(jaxpr, [*consts, *inputs], carry)
    body = body_of(into, jaxpr, consts, inputs)
    results = final_carry(carry, body) + [handed_over(y, (length, *y.shape)) for y in body.outputs[num_carry:]]
    settings = {"num_carry": num_carry, "length": length, "reverse": bool(reverse), "work": size}
    into.operations.append(Operation("scan", list(given), settings, results, [body]))
    return results


def while_(
    into: Rewriter, *operands: Value, cond_jaxpr: Any, cond_nconsts: int, body_jaxpr: Any, body_nconsts: int
) -> list[Value]:
    test_consts = operands[:cond_nconsts]
    body_consts = operands[cond_nconsts : cond_nconsts + body_nconsts]
    first = operands[cond_nconsts + body_nconsts :]
    carry = [handed_over(value) for value in first]
    spread_variation(body_jaxpr, [*body_consts, *carry], carry)
    if any(varying_outputs(cond_jaxpr, [*test_consts, *carry])):
        for value in carry:
            value.varies = True
    blocks = [body_of(into, cond_jaxpr, test_consts, carry), body_of(into, body_jaxpr, body_consts, carry)]
    results = final_carry(carry, blocks[1])
    into.operations.append(Operation("while", list(first), {}, results, blocks))
    return results


INLINED: dict[str, Callable[..., list[Value]]] = {
    **dict.fromkeys(CALLS, call),
    **dict.fromkeys(COPIES, lambda into, *operands, **_: list(operands)),
    "custom_linear_solve": linear_solve,
    "platform_index": platform_index,
    "cond": cond,
    "scan": scan,
    "while": while_,
}

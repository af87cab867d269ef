"""Operations along axes: reductions, running totals and sorting."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp

from fused_step.arrays import FEW, WRITTEN_OUT, Array, computed_once, in_memory, pick, stack, take
from fused_step.indices import Index, equal, inner_counter, joined, points, ravel, unravel
from fused_step.memory import Loop, Memory, Routine, Write, cells_for, loop_node
from fused_step.rules.elementwise import each, fit, is_nan, total_order
from fused_step.rules.registry import DECOMPOSITIONS, RULES, Type, rule
from fused_step.scalars import (
    BOOL,
    FALSE,
    FLOAT,
    GRAPH,
    INT,
    ZERO,
    Scalar,
    combine,
    const,
    convert,
    counter,
    from_zero,
    keeping_signs,
    node,
    op,
    require,
    scalar,
    select,
)

MAX_TERMS = 32  # of a sum that is written out, unless its array is unrolled anyway
CHAINS = 4  # partial sums of a longer one, which need not wait for each other
MAX_SORTED = 1024
REDUCTIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "and": "and", "or": "or", "xor": "xor"}
ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and"}


def total(how: str, sizes: Sequence[int], term: Callable[[Index], Scalar], index: Index, unrolled: bool) -> Scalar:
    """The reduction of `term` over all indices of this shape, for the result's cell at `index`."""
    count = math.prod(sizes)
    if how == "add" and count > 1 and GRAPH.keeps_signs:
        with keeping_signs(False):  # as no term's sign shows in a sum
            unsigned = total(how, sizes, term, index, unrolled)
        return from_zero(unsigned)
    if unrolled or count <= MAX_TERMS:
        terms = [term(inner) for inner in points(sizes)]
        chains = 1 if count <= MAX_TERMS else CHAINS
        return combine(how, [combine(how, terms[first::chains]) for first in range(chains)])
    trip = inner_counter(count, index)
    x = term(unravel(trip, sizes))
    if not x.scope & trip.scope and how in ("and", "or", "max", "min"):
        return x
    how = ON_BOOLS.get(how, how) if x.dtype == BOOL else how
    return node("reduce", x.dtype, [x, trip], how, closes=trip.scope)


def reduction(how: str, out: Type, x: Array, axes: Sequence[int], **_: Any) -> Array:
    sizes = [x.shape[axis] for axis in axes]
    if not math.prod(sizes):
        require(how not in ("max", "min"), "the extreme of an empty array")
        return Array(out.shape, lambda i: const({"mul": 1, "and": -1}.get(how, 0), out.dtype))

    unrolled = x.unrolled or (x.size <= WRITTEN_OUT and not GRAPH.shares_loops)

    def cell(index: Index) -> Scalar:
        return fit(total(how, sizes, lambda inner: x.at(joined(axes, inner, index)), index, unrolled), out.dtype)

    has_loops = math.prod(sizes) > MAX_TERMS and not unrolled
    return computed_once(out.shape, cell) if has_loops else Array(out.shape, cell)


RULES |= {f"reduce_{name}": partial(reduction, how) for name, how in REDUCTIONS.items()}


def position(how: str, out: Type, x: Array, axes: Sequence[int], **_: Any) -> Array:
    """Of the first extreme, or the first NaN."""
    length = x.shape[axes[0]]
    best = reduction(how, Type(out.shape, x.dtype if x.size else INT), x, axes)

    def cell(index: Index) -> Scalar:
        def candidate(inner: Index) -> Scalar:
            value = x.at(joined(axes, inner, index))
            return select(op("eq", value, best.at(index)) | is_nan(value), scalar(inner[0]), const(length - 1))

        first = total("min", [length], candidate, index, x.unrolled)
        return convert(op("min", op("max", first, 0), length - 1), out.dtype)

    require(out.dtype.itemsize == 4, f"argmax or argmin as {out.dtype}")
    return computed_once(out.shape, cell) if best.kind == "memory" else Array(out.shape, cell)


RULES |= {"argmax": partial(position, "max"), "argmin": partial(position, "min")}


def running_sums(x: Array, axis: int) -> Array:
    """Each line along this axis is summed in a memory of its own."""
    length = x.shape[axis]
    if length < x.size:
        across = next(other for other, size in enumerate(x.shape) if other != axis and size > 1)
        lines = [running_sums(take(x, across, k), axis - (across < axis)) for k in range(x.shape[across])]
        return stack(lines, across)
    memory = Memory(x.dtype, length + length // 15 + 8)  # the rest is for the totals of its blocks
    summed = Loop(x.writes(memory), routine=Routine("cumsum", memory, (length,)))
    return in_memory(memory, x.shape, x.dtype, loop_node(summed))


def cumulative(how: str, out: Type, x: Array, axis: int, reverse: bool) -> Array:
    length = x.shape[axis]
    finish = from_zero if how == "add" and length > 1 else lambda value: value
    in_blocks = length == x.size or length > MAX_SORTED and x.size <= MAX_TERMS * length
    if length > FEW and how == "add" and not reverse and in_blocks:
        sums = running_sums(x, axis)
        is_final = out.dtype.itemsize == 4 and not GRAPH.keeps_signs
        return sums if is_final else each(finish, out, sums)  # which wraps narrow values

    def cell(index: Index) -> Scalar:
        at = lambda k: x.at([*index[:axis], k, *index[axis + 1 :]])
        if length <= FEW:
            line = [at(k) for k in range(length)]
            parts = [line[k:][::-1] if reverse else line[: k + 1] for k in range(length)]
            join = lambda so_far, value: fit(op(how, so_far, value), out.dtype)
            return finish(pick(index[axis], [reduce(join, part) for part in parts]))

        def term(inner: Index) -> Scalar:
            ends = (index[axis], inner[0]) if reverse else (inner[0], index[axis])
            neutral = at(index[axis]) if how in ("max", "min") else const(how == "mul", out.dtype)
            return select(op("le", scalar(ends[0]), scalar(ends[1])), at(inner[0]), neutral)

        return fit(total(how, [length], term, index, unrolled=False), out.dtype)

    require(
        length <= MAX_SORTED, f"a running total of over {MAX_SORTED} values, other than a forward cumsum of few lines"
    )
    return computed_once(out.shape, cell) if length > FEW else Array(out.shape, cell)


RULES |= {f"cum{name}": partial(cumulative, REDUCTIONS[name]) for name in ("sum", "prod", "max", "min")}


def sort_key(x: Scalar) -> Scalar:
    """The two zeros are equal, and NaN is last."""
    if x.dtype != FLOAT:
        return x
    return select(is_nan(x), const(2**31 - 1), select(op("eq", x, 0), ZERO, total_order(x)))


@rule("sort")
def sort(out: Type, *operands: Array, dimension: int, num_keys: int, **_: Any) -> list[Array]:
    """Stable: a value's place is the number of values that go before it."""
    length = out.shape[dimension]
    require(length <= MAX_SORTED, f"sort of more than {MAX_SORTED} values")
    if not math.prod(out.shape):
        return list(operands)
    keys = [each(sort_key, Type(out.shape, INT), x) for x in operands[:num_keys]]
    keys = [key.stored() for key in keys] if length > MAX_TERMS else keys
    along = lambda index, k: [*index[:dimension], k, *index[dimension + 1 :]]

    def place(index: Index) -> Scalar:
        def goes_before(inner: Index) -> Scalar:
            before = op("lt", scalar(inner[0]), scalar(index[dimension]))
            for key in reversed(keys):
                theirs = key.at(along(index, inner[0]))
                before = select(op("eq", theirs, key.at(index)), before, op("lt", theirs, key.at(index)))
            return convert(before, INT)

        return op("min", op("max", total("add", [length], goes_before, index, unrolled=False), 0), length - 1)

    places = Array(out.shape, place)
    places.costly = length > MAX_TERMS
    places.unrolled = length <= MAX_TERMS and places.size <= MAX_SORTED

    def chosen(x: Array, index: Index) -> Scalar:
        result = x.at(along(index, 0))
        for k in range(1, length):
            hit = equal(places.at(along(index, k)), index[dimension])
            result = result if hit is FALSE else select(hit, x.at(along(index, k)), result)
        return result

    def moved(x: Array) -> Array:
        trip = counter(x.size)
        index = unravel(trip, x.shape)
        memory = Memory.holding(x.dtype, x.size)
        cells = cells_for(ravel(along(index, places.stored().at(index)), x.shape), x.at(index))
        return in_memory(memory, x.shape, x.dtype, loop_node(Loop([Write(memory, cells, trip)])))

    if length > MAX_TERMS:
        return [moved(x) for x in operands]
    return [Array(out.shape, lambda i, x=x: chosen(x, i)) for x in operands]  # type: ignore[misc]


def top_k(x: jax.Array, k: int, axis: int = -1, **_: Any) -> list[jax.Array]:
    """In the total order of floats, and the first of equal values first."""
    key = x
    if jnp.issubdtype(x.dtype, jnp.floating):
        bits = jax.lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32)
        key = jnp.where(bits < 0, bits ^ (2**31 - 1), bits)
    axis %= x.ndim
    results = jax.lax.sort([~key, x, jax.lax.broadcasted_iota(jnp.int32, x.shape, axis)], axis)[1:]
    return [jax.lax.slice_in_dim(result, 0, k, axis=axis) for result in results]


DECOMPOSITIONS["top_k"] = top_k

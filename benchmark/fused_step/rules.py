"""The table of primitives. A rule takes the result's type, then the primitive's operands and parameters."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from fused_step.arrays import (
    SMALL,
    Array,
    as_index,
    buffered,
    choose,
    concatenate,
    overwrite,
    pick,
    points,
    stack,
    take,
)
from fused_step.scalars import (
    BOOL,
    FALSE,
    FLOAT,
    INT,
    KEY,
    TRUE,
    UINT,
    ZERO,
    Index,
    Scalar,
    Unsupported,
    clamp,
    combine,
    const,
    convert,
    counter,
    every,
    node,
    op,
    ravel,
    select,
    unravel,
    within,
)
from fused_step.source import EXPRESSIONS

MAX_UNROLLED = 128  # terms of a sum, or updates of a scatter, that are written out one by one
MAX_SORTED = 32


class Type(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


RULES: dict[str, Callable[..., Array | list[Array]]] = {}


def rule(*names: str) -> Callable:
    def register(function: Callable) -> Callable:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def require(condition: Any, what: str) -> None:
    if not condition:
        raise Unsupported(what)


# ---- Elementwise ----


def each(function: Callable[..., Scalar], out: Type, *operands: Array, **_: Any) -> Array:
    def cell(index: Index) -> Scalar:
        broadcast = [[k if size > 1 else ZERO for k, size in zip(index, x.shape, strict=False)] for x in operands]
        return function(*[x.at(i) for x, i in zip(operands, broadcast, strict=True)])

    return Array(out.shape, cell)


def total_order(x: Scalar) -> Scalar:
    """An integer that orders as IEEE 754's totalOrder does."""
    if x.dtype.kind != "f":
        return x
    bits = node("bitcast", INT, [convert(x, FLOAT)])
    return select(op("lt", bits, 0), op("xor", bits, 2**31 - 1), bits)


def is_nan(x: Scalar) -> Scalar:
    return op("not", op("eq", x, x))


def reciprocal(x: Scalar) -> Scalar:
    return op("div", const(1, x.dtype), x)


ELEMENTWISE: dict[str, Callable[..., Scalar]] = {name: partial(op, name) for name in EXPRESSIONS} | {
    "ne": lambda a, b: op("not", op("eq", a, b)),
    "gt": lambda a, b: op("lt", b, a),
    "ge": lambda a, b: op("le", b, a),
    "lt_to": lambda a, b: op("lt", total_order(a), total_order(b)),
    "le_to": lambda a, b: op("le", total_order(a), total_order(b)),
    "clamp": lambda low, x, high: clamp(x, low, high),
    "square": lambda x: op("mul", x, x),
    "rsqrt": lambda x: reciprocal(op("sqrt", x)),
    "logistic": lambda x: reciprocal(op("add", op("exp", op("neg", x)), 1)),
    "pow": lambda x, y: op("pow", x, convert(y, x.dtype)),
}
RULES |= {name: partial(each, function) for name, function in ELEMENTWISE.items()}


@rule("div")
def divide(out: Type, x: Array, y: Array) -> Array:
    def quotient(a: Scalar, b: Scalar) -> Scalar:
        shared = out.dtype.kind == "f" and (b.op == "const" or y.size < x.size)
        return op("mul", a, reciprocal(b)) if shared else op("div", a, b)  # as XLA rounds it

    return each(quotient, out, x, y)


@rule("round")
def round_(out: Type, x: Array, rounding_method: Any) -> Array:
    return each(partial(op, "rint" if rounding_method.name == "TO_NEAREST_EVEN" else "round"), out, x)


@rule("integer_pow")
def integer_pow(out: Type, x: Array, y: int) -> Array:
    def power(base: Scalar, exponent: int) -> Scalar:
        if exponent <= 0:
            return reciprocal(power(base, -exponent)) if exponent else const(1, out.dtype)
        rest = [power(op("mul", base, base), exponent // 2)] if exponent > 1 else []
        return combine("mul", [base] * (exponent % 2) + rest)

    return each(partial(power, exponent=y), out, x)


@rule("convert_element_type")
def convert_element_type(out: Type, x: Array, **_: Any) -> Array:
    unchanged = x.origin and x.size and x.at(x.any_index()).dtype == out.dtype
    return x if unchanged else each(partial(convert, dtype=out.dtype), out, x)


@rule("bitcast_convert_type")
def bitcast(out: Type, x: Array, **_: Any) -> Array:
    def cast(a: Scalar) -> Scalar:
        require(np.float16 not in (a.dtype, out.dtype), "bitcast_convert_type of float16")
        return node("bitcast", out.dtype, [a])

    require(x.shape == out.shape, "bitcast_convert_type to another width")
    return each(cast, out, x)


@rule("select_n")
def select_n(out: Type, which: Array, *cases: Array) -> Array:
    return choose(which, cases)


# ---- Moving cells ----


@rule("copy", "stop_gradient", "optimization_barrier", "random_clone")
def identity(out: Type, *operands: Array, **_: Any) -> list[Array]:
    return list(operands)


@rule("iota")
def iota(out: Type, dimension: int, **_: Any) -> Array:
    return Array(out.shape, lambda i: convert(i[dimension], out.dtype))


@rule("broadcast_in_dim")
def broadcast_in_dim(out: Type, x: Array, broadcast_dimensions: Sequence[int], **_: Any) -> Array:
    axes = list(zip(broadcast_dimensions, x.shape, strict=True))
    return x.view(out.shape, lambda i: [i[axis] if size > 1 else ZERO for axis, size in axes])


@rule("squeeze")
def squeeze(out: Type, x: Array, **_: Any) -> Array:
    def move(index: Index) -> Index:
        kept = iter([k for k, size in zip(index, out.shape, strict=True) if size > 1])
        return [next(kept) if size > 1 else ZERO for size in x.shape]

    return x.view(out.shape, move)


@rule("reshape")
def reshape(out: Type, x: Array, dimensions: Sequence[int] | None, **_: Any) -> Array:
    if dimensions is not None:
        x = transpose(Type(tuple(x.shape[axis] for axis in dimensions), out.dtype), x, dimensions)
    if [size for size in x.shape if size > 1] == [size for size in out.shape if size > 1]:
        return squeeze(out, x)
    return x.view(out.shape, lambda i: unravel(ravel(i, out.shape), x.shape))


@rule("transpose")
def transpose(out: Type, x: Array, permutation: Sequence[int]) -> Array:
    return x.view(out.shape, lambda i: [i[axis] for axis in np.argsort(permutation)])


@rule("rev")
def rev(out: Type, x: Array, dimensions: Sequence[int]) -> Array:
    def move(index: Index) -> Index:
        return [op("sub", const(x.shape[d] - 1), k) if d in dimensions else k for d, k in enumerate(index)]

    return x.view(out.shape, move)


@rule("tile")
def tile(out: Type, x: Array, **_: Any) -> Array:
    return x.view(out.shape, lambda i: [op("rem", k, size) for k, size in zip(i, x.shape, strict=True)])


@rule("slice")
def slice_(out: Type, x: Array, start_indices: Sequence[int], strides: Sequence[int] | None, **_: Any) -> Array:
    axes = list(zip(start_indices, strides or [1] * len(x.shape), strict=True))

    def move(index: Index) -> Index:
        return [op("add", op("mul", k, stride), start) for k, (start, stride) in zip(index, axes, strict=True)]

    return x.view(out.shape, move)


@rule("split")
def split(out: Type, x: Array, sizes: Sequence[int], axis: int) -> list[Array]:
    pieces = []
    for offset, size in zip(itertools.accumulate(sizes, initial=0), sizes, strict=False):
        start = [const(offset) if d == axis else ZERO for d in range(len(x.shape))]
        pieces.append(x.window(start, [*x.shape[:axis], int(size), *x.shape[axis + 1 :]]))
    return pieces


RULES["concatenate"] = lambda out, *operands, dimension: concatenate(operands, dimension)
RULES["stack"] = lambda out, *operands, axis: stack(operands, axis)
RULES["unstack"] = lambda out, x, axis: [take(x, axis, position) for position in range(x.shape[axis])]


@rule("pad")
def pad(out: Type, x: Array, fill: Array, padding_config: Sequence[tuple[int, int, int]]) -> Array:
    def cell(index: Index) -> Scalar:
        inside = []
        source = []
        for k, size, (before, _, gap) in zip(index, x.shape, padding_config, strict=True):
            last = (size - 1) * (gap + 1)
            offset = op("sub", k, before)
            inside += [within(offset, 0, last), op("eq", op("rem", clamp(offset, 0, last), gap + 1), 0)]
            source.append(op("div", clamp(offset, 0, last), gap + 1))
        return select(every(inside), x.at(source), fill.at())

    return Array(out.shape, cell if x.size else lambda i: fill.at())


# ---- Indexing by computed values ----
# XLA moves a window that is out of range back in, unless the mode says to drop it.


def placed(start: Index, window: Sequence[int], shape: Sequence[int]) -> tuple[Index, Scalar]:
    """The nearest start at which a window fits, and whether it did fit."""
    axes = [(as_index(k), size - width) for k, width, size in zip(start, window, shape, strict=True)]
    return [clamp(k, 0, last) for k, last in axes], every(within(k, 0, last) for k, last in axes)


@rule("dynamic_slice")
def dynamic_slice(out: Type, x: Array, *start: Array, **_: Any) -> Array:
    first, _fits = placed([k.at() for k in start], out.shape, x.shape)
    window = x.window(first, out.shape)
    # A small view of a large map is read many times, so it is worth computing once.
    return buffered(window) if 32 < window.size <= 256 and x.size > 1000 else window


@rule("dynamic_update_slice")
def dynamic_update_slice(out: Type, x: Array, update: Array, *start: Array) -> Array:
    first, _ = placed([k.at() for k in start], update.shape, x.shape)
    return overwrite(x, TRUE, first, update)


def window_start(rank: int, indices: Array, batch: Index, indexed: Sequence[int], paired: dict[int, int]) -> Index:
    """Where a gather or a scatter begins in its operand. `paired` maps the operand's batch axes to the indices'."""
    start = {axis: indices.at([*batch, const(number)]) for number, axis in enumerate(indexed)}
    start |= {axis: batch[other] for axis, other in paired.items()}
    return [start.get(axis, ZERO) for axis in range(rank)]


@rule("gather")
def gather(
    out: Type,
    x: Array,
    indices: Array,
    dimension_numbers: Any,
    slice_sizes: Sequence[int],
    mode: Any,
    fill_value: Any,
    **_: Any,
) -> Array:
    axes = dimension_numbers
    paired = dict(zip(axes.operand_batching_dims, axes.start_indices_batching_dims, strict=True))
    kept = [axis for axis in range(len(x.shape)) if axis not in (*axes.collapsed_slice_dims, *paired)]
    require(mode.name != "ONE_HOT", "gather in the mode one_hot")

    def cell(index: Index) -> Scalar:
        batch = [k for axis, k in enumerate(index) if axis not in axes.offset_dims]
        offset = {axis: index[other] for axis, other in zip(kept, axes.offset_dims, strict=True)}
        wanted = window_start(len(x.shape), indices, batch, axes.start_index_map, paired)
        start, fits = placed(wanted, slice_sizes, x.shape)
        found = x.at([op("add", k, offset.get(axis, ZERO)) for axis, k in enumerate(start)])
        if mode.name != "FILL_OR_DROP" or fits is TRUE:
            return found
        require(out.dtype != KEY, "gather of random keys that may be out of range")
        return select(fits, found, const(fill_value, out.dtype))

    return Array(out.shape, cell)


def scatter(
    merge: str | None, out: Type, x: Array, indices: Array, updates: Array, dimension_numbers: Any, mode: Any, **_: Any
) -> Array:
    axes = dimension_numbers
    paired = dict(zip(axes.operand_batching_dims, axes.scatter_indices_batching_dims, strict=True))
    kept = [axis for axis in range(len(x.shape)) if axis not in (*axes.inserted_window_dims, *paired)]
    sources = dict(zip(kept, axes.update_window_dims, strict=True))
    window = [updates.shape[sources[axis]] if axis in kept else 1 for axis in range(len(x.shape))]
    require(math.prod(indices.shape[:-1]) <= MAX_UNROLLED, f"scatter of more than {MAX_UNROLLED} updates")
    if out.dtype == BOOL:
        merge = {"add": "or", "mul": "and"}.get(merge or "", merge)

    def move(batch: Index, index: Index) -> Index:
        inside = {other: index[axis] for axis, other in sources.items()}
        outside = iter(batch)
        return [inside.get(axis) or next(outside) for axis in range(len(updates.shape))]

    for batch in points(indices.shape[:-1]):
        wanted = window_start(len(x.shape), indices, batch, axes.scatter_dims_to_operand_dims, paired)
        start, fits = placed(wanted, window, x.shape)
        x = overwrite(
            x, TRUE if mode.name == "CLIP" else fits, start, updates.view(window, partial(move, batch)), merge
        )
    return x


@rule("scatter")
def scatter_set(out: Type, *operands: Array, update_jaxpr: Any, **params: Any) -> Array:
    require(update_jaxpr is None or not update_jaxpr.eqns, "scatter that applies a function")
    return scatter(None, out, *operands, **params)


RULES |= {f"scatter-{name}": partial(scatter, name) for name in ("add", "sub", "mul", "min", "max")}


# ---- Along axes ----


def joined(axes: Sequence[int], inner: Index, outer: Index) -> Index:
    """The index with `inner` at these axes, and `outer` at the others."""
    given = dict(zip(axes, inner, strict=True))
    rest = iter(outer)
    return [given.get(axis) or next(rest) for axis in range(len(inner) + len(outer))]


def reduction(how: str, out: Type, x: Array, axes: Sequence[int], **_: Any) -> Array:
    sizes = [x.shape[axis] for axis in axes]
    count = math.prod(sizes)
    require(count, "a reduction of an empty array")
    require(count <= MAX_UNROLLED or math.prod(out.shape) <= SMALL, f"many reductions of over {MAX_UNROLLED} values")

    def cell(index: Index) -> Scalar:
        if count <= (2 * SMALL if math.prod(out.shape) == 1 and count >= 64 else MAX_UNROLLED):
            return combine(how, [x.at(joined(axes, inner, index)) for inner in points(sizes)])
        term = x.at(joined(axes, unravel(counter(count), sizes), index))
        if term.op == "const" and how in ("and", "or", "max", "min"):
            return term
        return node("reduce", out.dtype, [term], (how, count), closes=counter(count))

    return Array(out.shape, cell)


REDUCTIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "and": "and", "or": "or", "xor": "xor"}
RULES |= {f"reduce_{name}": partial(reduction, how) for name, how in REDUCTIONS.items()}


def position(largest: bool, out: Type, x: Array, axes: Sequence[int], **_: Any) -> Array:
    """The first extreme, or the first NaN."""
    require(x.shape[axes[0]] <= MAX_UNROLLED, f"argmax or argmin of more than {MAX_UNROLLED} values")

    def cell(index: Index) -> Scalar:
        best, *others = [x.at(joined(axes, inner, index)) for inner in points([x.shape[axes[0]]])]
        found = const(0, out.dtype)
        for number, value in enumerate(others, 1):
            no_better = op("le", value, best) if largest else op("le", best, value)
            stays = op("or", no_better, is_nan(best))
            best = select(stays, best, value)
            found = select(stays, found, const(number, out.dtype))
        return found

    return Array(out.shape, cell)


RULES |= {"argmax": partial(position, True), "argmin": partial(position, False)}


def cumulative(how: str, out: Type, x: Array, axis: int, reverse: bool) -> Array:
    length = x.shape[axis]
    if length > 16 and how == "add" and length == x.size and not reverse and out.dtype != np.float16:
        return buffered(x, "cumsum")
    require(length <= 16, "a cumulative operation on more than 16 values, other than a forward cumsum of a vector")

    def cell(index: Index) -> Scalar:
        line = [x.at([*index[:axis], k, *index[axis + 1 :]]) for (k,) in points([length])]
        return pick(index[axis], [combine(how, line[k:] if reverse else line[: k + 1]) for k in range(length)])

    return Array(out.shape, cell)


RULES |= {f"cum{name}": partial(cumulative, REDUCTIONS[name]) for name in ("sum", "prod", "max", "min")}


@rule("sort")
def sort(out: Type, *operands: Array, dimension: int, num_keys: int, **_: Any) -> list[Array]:
    """Stable: a value's place is the number of values that go before it."""
    length = out.shape[dimension]
    require(length <= MAX_SORTED, f"sort of more than {MAX_SORTED} values")

    def sort_key(x: Scalar) -> Scalar:  # the two zeros are equal, and NaN is last
        if x.dtype.kind != "f":
            return x
        return select(is_nan(x), const(2**31 - 1), select(op("eq", x, 0), ZERO, total_order(x)))

    def goes_first(earlier: Index, later: Index) -> Scalar:
        first = TRUE
        for x in reversed(operands[:num_keys]):
            a, b = sort_key(x.at(earlier)), sort_key(x.at(later))
            first = select(op("eq", a, b), first, op("lt", a, b))
        return first

    def cell(x: Array, index: Index) -> Scalar:
        line = [[*index[:dimension], k, *index[dimension + 1 :]] for (k,) in points([length])]
        result = x.at(line[0])
        for number, here in enumerate(line[1:], 1):
            before = [goes_first(other, here) for other in line[:number]]
            before += [op("not", goes_first(here, other)) for other in line[number + 1 :]]
            place = combine("add", [convert(goes, INT) for goes in [FALSE, *before]])
            result = select(op("eq", place, index[dimension]), x.at(here), result)
        return result

    return [Array(out.shape, partial(cell, x)) for x in operands]


@rule("dot_general")
def dot_general(out: Type, x: Array, y: Array, dimension_numbers: Any, **_: Any) -> Array:
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    sizes = [x.shape[axis] for axis in x_summed]
    require(0 < math.prod(sizes) <= MAX_UNROLLED, f"dot_general over none or more than {MAX_UNROLLED} values")
    require(out.dtype not in (BOOL, np.float16), f"dot_general in {out.dtype}")
    x_end = len(x.shape) - len(x_summed)

    def cell(index: Index) -> Scalar:
        batch = index[: len(x_batch)]
        terms = []
        for inner in points(sizes):
            left = x.at(joined([*x_summed, *x_batch], [*inner, *batch], index[len(batch) : x_end]))
            right = y.at(joined([*y_summed, *y_batch], [*inner, *batch], index[x_end:]))
            terms.append(op("mul", convert(left, out.dtype), convert(right, out.dtype)))
        return combine("add", terms)

    return Array(out.shape, cell)


# ---- Random numbers: JAX's own stream. A key is one scalar ----


def threefry(key: Scalar, count: Scalar) -> Scalar:
    require(jax.config.values["jax_threefry_partitionable"], "random numbers with jax_threefry_partitionable off")
    return node("threefry", KEY, [key, convert(count, UINT)])


def words(key: Scalar) -> list[Scalar]:
    return list(key.args) if key.op == "key" else [node(name, UINT, [key]) for name in ("first_word", "second_word")]


@rule("random_wrap")
def random_wrap(out: Type, data: Array, **_: Any) -> Array:
    return Array(out.shape, lambda i: node("key", KEY, [data.at([*i, const(word)]) for word in (0, 1)]))


@rule("random_unwrap")
def random_unwrap(out: Type, keys: Array) -> Array:
    return Array(out.shape, lambda i: pick(i[-1], words(keys.at(i[:-1]))))


@rule("random_seed")
def random_seed(out: Type, seeds: Array, **_: Any) -> Array:
    return each(lambda seed: node("key", KEY, [const(0, UINT), convert(seed, UINT)]), out, seeds)


RULES["random_fold_in"] = partial(each, threefry)


@rule("random_split")
def random_split(out: Type, keys: Array, shape: Sequence[int]) -> Array:
    rank = len(keys.shape)
    return Array(out.shape, lambda i: threefry(keys.at(i[:rank]), ravel(i[rank:], shape)))


@rule("random_bits")
def random_bits(out: Type, keys: Array, shape: Sequence[int], **_: Any) -> Array:
    return each(lambda key: convert(op("xor", *words(key)), out.dtype), out, random_split(out, keys, shape))

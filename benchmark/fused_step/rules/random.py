"""Random numbers: JAX's own stream."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax

from fused_step.arrays import Array, pick
from fused_step.indices import Position, ravel
from fused_step.rules.elementwise import cast, each
from fused_step.rules.registry import RULES, Type, rule
from fused_step.scalars import KEY, UINT, Scalar, const, convert, node, op, require, scalar


def threefry(key: Scalar, count: Position) -> Scalar:
    require(jax.config.values["jax_threefry_partitionable"], "random numbers with jax_threefry_partitionable off")
    pair = node("threefry", KEY, [*key.args, convert(scalar(count), UINT)])
    return node("key", KEY, [node("word", UINT, [pair], name) for name in ("first", "second")])


@rule("random_wrap")
def random_wrap(out: Type, data: Array, **_: Any) -> Array:
    return Array(out.shape, lambda i: node("key", KEY, [data.at([*i, word]) for word in (0, 1)]))


@rule("random_unwrap")
def random_unwrap(out: Type, keys: Array) -> Array:
    return Array(out.shape, lambda i: pick(i[-1], keys.at(i[:-1]).args))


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
    return each(lambda key: cast(op("xor", *key.args), out.dtype), out, random_split(out, keys, shape))

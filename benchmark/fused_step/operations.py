"""A step as blocks of operations on whole arrays. It has no calls, and what is constant is known."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from fused_step.arrays import WRITTEN_OUT, Array, following
from fused_step.indices import points
from fused_step.rules import RULES, Type, simd
from fused_step.scalars import GRAPH, keeping_signs


@dataclass(eq=False, repr=False)
class Value:
    shape: tuple[int, ...]
    dtype: np.dtype
    varies: bool = False  # between rows, so that `vmap` gives it an axis
    constant: bool = False  # XLA computes it while it compiles
    maker: Operation | None = None
    pattern: Operation | None = None  # what a rewrite takes for its maker, even once that has left a loop
    array: Any = None  # a constant has it from the start, and any other value once its block has run
    sources: list[Value] = field(default_factory=list)  # what a loop or a `cond` may hand over as this value
    signed: bool = False  # the sign of a zero in it can show

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def number(self) -> float | None:
        """What every cell holds, if it is such a constant."""
        if not (self.constant and self.size):
            return None
        indices = points(self.shape) if self.size <= WRITTEN_OUT else self.array.indices()
        first = self.array.at(indices[0])
        uniform = first.op == "const" and all(self.array.at(index) is first for index in indices)
        return first.data if uniform else None


@dataclass(eq=False, repr=False)
class Operation:
    name: str  # of JAX's primitive
    operands: list[Value]
    params: dict[str, Any]
    results: list[Value]
    blocks: list[Block] = field(default_factory=list)  # of a loop or a `cond`, whose rule is given them
    signed: bool = False  # it keeps the signs of zeros


@dataclass(eq=False, repr=False)
class Block:
    """Besides its inputs, it may read any value of the blocks around it that comes before it."""

    inputs: list[Value]
    operations: list[Operation]
    outputs: list[Value]


def evaluate(operation: Operation) -> None:
    """Give its results their arrays."""
    operands: list[Array] = [value.array for value in operation.operands]
    out = Type(operation.results[0].shape, operation.results[0].dtype)
    if operation.blocks:
        arrays = RULES[operation.name](out, *operands, blocks=operation.blocks, **operation.params)
    else:
        with keeping_signs(operation.signed):
            apply = partial(simd.apply, operation.name) if GRAPH.simd else RULES[operation.name]
            arrays = apply(out, *operands, **operation.params)
    for value, x in zip(operation.results, arrays if isinstance(arrays, list) else [arrays], strict=True):
        value.array = x if operation.blocks or x.origin or x in operands else following(x, operands)


def prune(block: Block, live: set[Value]) -> None:
    """Drop the operations that no output comes from. `live` gains the values that the rest read."""
    live.update(block.outputs)
    kept = []
    for operation in reversed(block.operations):
        if not live.isdisjoint(operation.results):
            kept.append(operation)
            live.update(operation.operands)
            for inner in operation.blocks:
                prune(inner, live)
    block.operations = kept[::-1]


def all_operations(block: Block) -> Iterator[Operation]:
    for operation in block.operations:
        for inner in operation.blocks:
            yield from all_operations(inner)
        yield operation

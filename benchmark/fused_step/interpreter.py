"""Run blocks of operations on lazy arrays. Both sides of a `cond` are computed, and loops become loop nodes."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from fused_step.arrays import Array, choose, in_memory, stack, take
from fused_step.indices import points
from fused_step.memory import Loop, Memory, Write, is_cell, loop_node, without_hazards
from fused_step.operations import Block, Value, evaluate
from fused_step.rules import Type, rule
from fused_step.scalars import FLOAT, GRAPH, TRUE, Scalar, combine, const, held_as, variable

MAX_UNROLLED_STEPS = 64
UNROLLED_WORK = 500  # operations that unrolling a scan may add, beyond those that copying its carry would take
UNROLLED_CARRY = 256  # cells of a carried array of floats, up to which it is taken for a robot's


def run(block: Block, inputs: Sequence[Array]) -> list[Array]:
    for value, x in zip(block.inputs, inputs, strict=True):
        value.array = x
    for operation in block.operations:
        evaluate(operation)
    return [value.array for value in block.outputs]


@rule("cond")
def cond(out: Type, which: Array, blocks: Sequence[Block]) -> list[Array]:
    if which.at().op == "const":
        return run(blocks[min(max(which.at().data, 0), len(blocks) - 1)], [])
    results = [run(block, []) for block in blocks]
    return [choose(which, cases) for cases in zip(*results, strict=True)]


# ---- Loops ----


class Carry:
    """The arrays that a loop carries from trip to trip, each in a memory of its own."""

    def __init__(self, first: Sequence[Array], values: Sequence[Value], trips: int | None):
        self.variable = variable(trips, object())
        self.dtypes = [held_as(value.dtype) for value in values]
        self.memories = [Memory.holding(dtype, x.size) for dtype, x in zip(self.dtypes, first, strict=True)]
        self.shapes = [x.shape for x in first]
        self.initial = [write for x, memory in zip(first, self.memories, strict=True) for write in x.writes(memory)]
        self.arrays = self.read(self.variable)
        for x, dtype in zip(self.arrays, self.dtypes, strict=True):
            x.unrolled |= dtype == FLOAT and x.size <= UNROLLED_CARRY and not GRAPH.simd

    def read(self, source: Scalar) -> list[Array]:
        return list(map(in_memory, self.memories, self.shapes, self.dtypes, itertools.repeat(source)))

    def changes(self, following: Sequence[Array]) -> list[Write]:
        return [write for x, before in zip(following, self.arrays, strict=True) for write in x.changes(before)]


@rule("scan")
def scan(
    out: Type,
    *operands: Array,
    blocks: Sequence[Block],
    num_carry: int,
    length: int,
    reverse: bool,
    work: int,
) -> list[Array]:
    (block,) = blocks
    first = operands[:num_carry]
    sequences = operands[num_carry:]
    collected = block.outputs[num_carry:]

    def body(carry: Sequence[Array], step: Any) -> list[Array]:
        return run(block, [*carry, *(take(x, 0, step) for x in sequences)])

    if not length:
        return [*first, *(Array((0, *y.shape), lambda i: const(0)) for y in collected)]
    largest = max((x.size for x in first), default=0)
    if length <= MAX_UNROLLED_STEPS and (length - 1) * work <= UNROLLED_WORK + largest:
        return unrolled_scan(body, first, sorted(range(length), reverse=reverse))

    carry = Carry(first, block.outputs[:num_carry], length)
    step = length - 1 - carry.variable if reverse else carry.variable
    results = body(carry.arrays, step)
    trip = carry.changes(results[:num_carry])
    memories = [Memory.holding(held_as(y.dtype), length * y.size) for y in collected]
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
def while_(out: Type, *operands: Array, blocks: Sequence[Block]) -> list[Array]:
    """It runs until the last of the rows that share it is done. The others keep what they have."""
    test, body = blocks
    carry = Carry(operands, body.outputs, None)
    (conditions,) = run(test, carry.arrays)
    goes_on = combine("or", [conditions.at(index) for index in points(conditions.shape)])
    results = run(body, carry.arrays)
    if conditions.shape:  # under a `vmap` of the step's own
        results = [choose(conditions, pair) for pair in zip(carry.arrays, results, strict=True)]
    trip = without_hazards(carry.changes(results))
    for write in trip:
        write.cells = [cell._replace(when=goes_on) for cell in write.cells]
        write.memory.rewritten = False  # there may be no trip at all
    return carry.read(loop_node(Loop(carry.initial, carry.variable, goes_on, trip)))

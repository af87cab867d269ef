"""Whether a kernel is worth having, from the step's program and the batch alone. No clock has a say."""

import math
from typing import Any, NamedTuple

from fused_step.inlining import inner_jaxprs

WHILE_TRIPS = 4  # a guess
LANES = 8  # whatever this CPU has, so that unlike machines choose alike
MIN_OPERATIONS = 250  # a smaller step is little of an update. CartPole's has 150, and Breakout's 333
MIN_GAIN = 1.25
# Rough nanoseconds, from the speeds in docs/benchmarks.md. The kernel's are for each lane, used or not.
PLAIN_OPERATION = 10.0
PLAIN_VALUE = 0.1
PLAIN_PRODUCT = 0.025
KERNEL_VALUE = 0.03
KERNEL_PRODUCT = 0.04


class Work(NamedTuple):
    """Of one row's step, with each loop counted for all its trips."""

    operations: int
    values: int  # that those compute
    products: int  # of two numbers, inside matrix products and convolutions


def terms(equation: Any) -> int:
    """How many products are added up for each value of the result."""
    if equation.primitive.name == "dot_general":
        (contracted, _), _ = equation.params["dimension_numbers"]
        return math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
    if equation.primitive.name == "conv_general_dilated":
        shape = equation.invars[1].aval.shape
        return math.prod(shape[axis] for axis in equation.params["dimension_numbers"].rhs_spec[1:])
    return 0


def work_of(jaxpr: Any) -> Work:
    parts = [Work(0, 0, 0)]
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if not name.startswith("scatter") and (inner := inner_jaxprs(equation)):
            trips = WHILE_TRIPS if name == "while" else equation.params.get("length", 1)
            parts += [Work(*(trips * count for count in work_of(each))) for each in inner]
        else:
            values = sum(var.aval.size for var in equation.outvars)
            parts.append(Work(1, values, values * terms(equation)))
    return Work(*map(sum, zip(*parts, strict=True)))


def objection(work: Work, rows: int) -> str | None:
    """Why a CPU is better off with the plain step for this many rows, if it is."""
    if work.operations < MIN_OPERATIONS:
        return "this step is too small to gain from it"
    plain = PLAIN_OPERATION * work.operations + rows * (PLAIN_VALUE * work.values + PLAIN_PRODUCT * work.products)
    kernel = LANES * math.ceil(rows / LANES) * (KERNEL_VALUE * work.values + KERNEL_PRODUCT * work.products)
    if plain >= MIN_GAIN * kernel:
        return None
    if KERNEL_PRODUCT * work.products > KERNEL_VALUE * work.values:
        return "this step is mostly matrix products, which XLA does well"
    return f"a batch of {rows} would leave most of its lanes empty"

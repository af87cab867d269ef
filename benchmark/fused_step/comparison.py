"""Whether rounding explains how a kernel's results differ from the plain step's.

Physics is chaotic, so no fixed tolerance can judge it. The yardstick is how much the plain step itself changes when
its floats move in their last place. Each step is judged alone, and one that is not explained is a fault.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from fused_step.estimate import work_of
from fused_step.kernel import unwrapped, wrapped
from fused_step.prints import has_prints, without_prints
from fused_step.shaking import FEW, SHAKES, roundings, shaken

TOLERANCE = 1e-5
MISMATCH = 1e30  # the error of another integer, or of a NaN on one side only
LARGER_ERRORS = 10  # the kernel's may be this many times as large as those of a nudge
ROWS = 32  # of the plain step's batch
SHARED_NUDGES = 8  # batches that the steps in doubt share, before each gets batches of its own
ULPS = (1, 1, 1, 1, 2, 2, 2, 2, 4, 4, 4, 4, 8, 8, 8, 8)  # the largest nudge in each of those

# For a CPU. They take a fifth of the time to compile and change only rounding, and the step runs 2 to 3 times as long.
QUICK_OPTIONS: dict[str, Any] = {"xla_backend_optimization_level": 0}
if jax.__version__.startswith("0.10."):  # later ones lack the older code generator
    QUICK_OPTIONS["xla_cpu_use_fusion_emitters"] = False

Arrays = Sequence[np.ndarray]  # the leaves of a tree, with a leading axis of rows, and keys as their words


class Samples(NamedTuple):
    inputs: Arrays
    outputs: Arrays  # the kernel's


class Fault(NamedTuple):
    """One step. The arrays are by name, and have no axis of rows."""

    fields: list[str]  # that rounding does not explain
    inputs: dict[str, np.ndarray]
    kernel: dict[str, np.ndarray]
    plain: dict[str, np.ndarray]


def names_of(tree: Any) -> list[str]:
    return [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in jax.tree.leaves_with_path(tree)]


def arrays_of(tree: Any) -> list[np.ndarray]:
    return [np.asarray(unwrapped(x)) for x in jax.tree.leaves(tree)]


def rows_of(arrays: Arrays, rows: Any) -> list[np.ndarray]:
    return [x[rows] for x in arrays]


def error_of(expected: Any, actual: Any, xp: Any = np) -> Any:
    """For each value, relative to 1 + the expected size. NaN equals NaN."""
    same = (expected == actual) | ((expected != expected) & (actual != actual))
    if not jnp.issubdtype(expected.dtype, jnp.floating):
        return xp.where(same, np.float32(0), np.float32(MISMATCH))
    expected = expected.astype(np.float32)
    with np.errstate(all="ignore"):
        relative = xp.minimum(abs(expected - actual) / (1 + abs(expected)), 1e3)
    return xp.where(same, 0, xp.where(xp.isfinite(expected) & xp.isfinite(actual), relative, MISMATCH))


def errors(expected: Arrays, actual: Arrays) -> np.ndarray:
    """The largest error [rows, fields]."""
    found = np.zeros((len(expected[0]), len(expected)))
    for field, (a, b) in enumerate(zip(expected, actual, strict=True)):
        if not np.array_equal(a, b):
            found[:, field] = error_of(a, b).reshape(len(a), -1).max(axis=1)
    return found


def differences(expected: Any, actual: Any) -> dict[str, jax.Array]:
    """For each array of two batches, the rows that differ. Floats may differ by rounding, and NaN equals NaN."""
    pairs = zip(jax.tree.leaves(expected), jax.tree.leaves(actual), strict=True)
    wrong = [error_of(unwrapped(a), unwrapped(b), jnp) > TOLERANCE for a, b in pairs]
    return {name: x.any(range(1, x.ndim)) for name, x in zip(names_of(expected), wrong, strict=True)}


def nudged(arrays: Arrays, ulps: int, random: np.random.Generator) -> list[np.ndarray]:
    """Each float moves by up to this many units in its last place. Whole numbers are counts, and stay."""

    def nudge(x: np.ndarray) -> np.ndarray:
        if x.dtype.kind != "f":
            return x
        with np.errstate(all="ignore"):
            moved = x + np.spacing(x) * random.integers(-ulps, ulps + 1, x.shape, np.int8)
            return np.where(np.isfinite(moved) & (x != np.floor(x)), moved, x)

    return [nudge(x) for x in arrays]


def unexplained(error: np.ndarray, spread: np.ndarray) -> np.ndarray:
    return error > np.maximum(TOLERANCE, LARGER_ERRORS * spread)


class Judge:
    """Of one step, for arguments like these shapes of one row. It compiles the plain step when it first needs it.

    That is `quick` to compile at first, for a few samples. It takes the step as a run compiles it to find a fault.
    """

    def __init__(self, step: Callable, args: tuple, rows: int = ROWS, quick: bool = True):
        self.args = args
        self.rows = rows
        self.quick_options = QUICK_OPTIONS if jax.default_backend() == "cpu" else None
        self.options = self.quick_options if quick else None
        leaves, structure = jax.tree.flatten(args)

        def on_arrays(*inputs: jax.Array) -> Any:
            return jax.tree.map(unwrapped, step(*jax.tree.unflatten(structure, map(wrapped, leaves, inputs))))

        self.input_types = [jax.eval_shape(unwrapped, x) for x in leaves]
        self.jaxpr, result = jax.make_jaxpr(on_arrays, return_shape=True)(*self.input_types)
        if any(map(has_prints, self.jaxpr.eqns)):
            self.jaxpr = jax.make_jaxpr(lambda *inputs: without_prints(self.jaxpr, *inputs)[0])(*self.input_types)
        self.output_types = jax.tree.leaves(result)
        self.fields = names_of(result)
        self.work = work_of(self.jaxpr.jaxpr)
        self.steps = 0
        self.inexact_steps = 0  # in which anything is off by more than TOLERANCE
        self.shaken_steps = 0  # which it took shaken operations to explain
        self.shaken: dict[int, Callable] = {}  # by their stride

    @cached_property
    def plain(self) -> Callable:
        return jax.jit(jax.vmap(jaxpr_as_fun(self.jaxpr)), compiler_options=self.options)

    @cached_property
    def strides(self) -> list[int]:
        """A few operations are shaken first, as that compiles as soon as the plain step does."""
        return sorted({1, 1 + roundings(self.jaxpr.jaxpr) // FEW}, reverse=True)

    def filled(self, rows: np.ndarray) -> np.ndarray:
        """Up to whole batches, with the same rows again: any other state might be an ended episode's."""
        return np.resize(rows, math.ceil(len(rows) / self.rows) * self.rows)

    def run(self, inputs: Arrays) -> list[np.ndarray]:
        count = len(inputs[0])
        batches = self.filled(np.arange(count)).reshape(-1, self.rows)
        results = [self.plain(*rows_of(inputs, rows)) for rows in batches]
        return [np.concatenate(parts)[:count] for parts in zip(*results, strict=True)]

    def fault_in(self, samples: Samples) -> Fault | None:
        """The first step that rounding does not explain."""
        if not len(samples.inputs[0]):
            return None
        expected = self.run(samples.inputs)
        error = errors(expected, samples.outputs)
        self.steps += len(error)
        self.inexact_steps += int((error > TOLERANCE).any(axis=1).sum())

        random = np.random.default_rng(0)
        spread = np.zeros_like(error)
        in_doubt = lambda: np.flatnonzero(unexplained(error, spread).any(axis=1))
        for _ in range(SHARED_NUDGES):
            if len(rows := self.filled(in_doubt())):
                changes = self.nudge_inputs(rows_of(samples.inputs, rows), rows_of(expected, rows), 1, random)
                np.maximum.at(spread, rows, changes)
        unmoved = np.flatnonzero((unexplained(error, spread) & (spread == 0)).any(axis=1))  # as resets are
        if len(unmoved) > SHARED_NUDGES:
            for rows in self.filled(unmoved).reshape(-1, self.rows):
                np.maximum.at(spread, rows, self.shake_together(rows_of(samples.inputs, rows), error[rows], random))

        for row in in_doubt():
            copies = np.full(self.rows, row)
            left = self.look_again(rows_of(samples.inputs, copies), rows_of(expected, copies), error[row], spread[row])
            if left.any() and self.options:
                self.options = None
                del self.plain
                return self.fault_in(samples)
            if left.any():
                return Fault(
                    fields=[self.fields[field] for field in np.flatnonzero(left)],
                    inputs=dict(zip(names_of(self.args), rows_of(samples.inputs, row), strict=True)),
                    kernel=dict(zip(self.fields, rows_of(samples.outputs, row), strict=True)),
                    plain=dict(zip(self.fields, rows_of(expected, row), strict=True)),
                )
        return None

    def fault_of(self, args: tuple, result: Any) -> Fault | None:
        """For a batch of a kernel's arguments and results, as trees."""
        return self.fault_in(Samples(arrays_of(args), arrays_of(result)))

    def look_again(self, inputs: Arrays, expected: Arrays, error: np.ndarray, spread: np.ndarray) -> np.ndarray:
        """Many more nudges, for a batch of copies of one step -> which fields are still not explained."""
        compiled = [partial(self.shake_operations, stride) for stride in self.strides if stride in self.shaken]
        others = [partial(self.shake_operations, stride) for stride in self.strides if stride not in self.shaken]
        ways: list[Callable] = [*compiled, self.nudge_inputs, *others]
        for way in ways:
            random = np.random.default_rng(1)
            for ulps in ULPS:
                spread = np.maximum(spread, way(inputs, expected, ulps, random).max(axis=0))
                if not unexplained(error, spread).any():
                    self.shaken_steps += way != self.nudge_inputs
                    return unexplained(error, spread)
        return unexplained(error, spread)

    def nudge_inputs(self, inputs: Arrays, expected: Arrays, ulps: int, random: np.random.Generator) -> np.ndarray:
        return errors(expected, self.run(nudged(inputs, ulps, random)))

    def run_shaken(self, stride: int, shakes: np.ndarray, inputs: Arrays) -> list[np.ndarray]:
        if stride not in self.shaken:
            step = jax.vmap(partial(shaken, self.jaxpr, stride))
            self.shaken[stride] = jax.jit(step, compiler_options=self.quick_options)
        return arrays_of(self.shaken[stride](shakes.astype(np.float32), *inputs))

    def shake_together(self, inputs: Arrays, error: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """A batch of different steps -> the spread of each."""
        still = self.run_shaken(self.strides[0], np.zeros((self.rows, SHAKES)), inputs)
        spread = np.zeros_like(error)
        for ulps in ULPS[::2]:
            shakes = random.integers(-ulps, ulps + 1, (self.rows, SHAKES))
            spread = np.maximum(spread, errors(still, self.run_shaken(self.strides[0], shakes, inputs)))
            if not unexplained(error, spread).any():
                break
        return spread

    def shake_operations(
        self, stride: int, inputs: Arrays, expected: Arrays, ulps: int, random: np.random.Generator
    ) -> np.ndarray:
        """Beside its own unshaken row: XLA cannot rewrite log(exp(x)) here, and that is no matter of rounding."""
        shakes = random.integers(-ulps, ulps + 1, (self.rows, SHAKES))
        shakes[0] = 0
        after = self.run_shaken(stride, shakes, inputs)
        return errors(rows_of(after, np.zeros(self.rows, int)), after)

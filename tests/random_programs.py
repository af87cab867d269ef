"""Seeded random programs, for the kernel compiler to run beside XLA.

    PYTHONPATH=benchmark python tests/random_programs.py --programs 5000

A program rewrites a small state of floats and integers, and reads what it wrote, inside loops and branches. Its floats
are zeros of both signs, infinities, NaN and whole numbers, and it keeps them whole. So no rounding can excuse a
difference, and the results must be XLA's bit for bit.
"""

import argparse
import gc
import sys
from functools import partial
from typing import NamedTuple

import fused_step
import jax
import jax.numpy as jnp
import numpy as np
from fused_step import build
from jax import lax

ROWS = 21  # which fills no vector
TOGETHER = 20  # programs in one kernel
TARGETS = ["vectors", "rows", "vectors", "warp"]
LENGTHS = [3, 3, 3, 5, 5, 5, 9, 9, 9, 12, 12, 20, 20, 40, 70, 300]  # around the compiler's thresholds
FLOATS = np.float32([0, -0.0, 0, -0.0, 1, -1, 2, -2, 3, -5, 8, np.inf, -np.inf, np.nan])
KINDS_BY_DEPTH = [[0.1, 0.1, 0.1, 0.7], [0.05, 0.05, 0.05, 0.85], [0, 0, 0, 1]]
GROWING = {"add", "mul", "sub", "dot_general", "reduce_sum", "cumsum", "scatter-add", "conv_general_dilated"}
QUICK_FLAGS = build.CXX_FLAGS.replace("-O2", "-O0")


class State(NamedTuple):
    x: jax.Array  # two vectors of floats
    y: jax.Array
    n: jax.Array  # as many integers
    grid: jax.Array  # three times as many floats
    s: jax.Array  # one float
    k: jax.Array  # three indices, which may be out of range


def whole(x):
    """Small again, so that sums and products stay exact. Zeros and what is not finite stay as they are."""
    return jnp.where(jnp.isfinite(x) & (abs(x) > 16), jnp.sign(x) * 7, x)


def swapped(a, i, j):
    return a.at[i].set(a[j]).at[j].set(a[i])


def pattern(size, *values):
    return np.resize(np.float32(values), size)


def signs(x):
    """1 for 0.0, and -1 for -0.0. The sign of a NaN is anyone's."""
    return jnp.where(jnp.isnan(x), 0.0, jnp.copysign(1.0, x))


# Each takes the state and two of its indices, and gives new values for a field.
VECTORS = [
    lambda t, i, j: t.x + t.y,
    lambda t, i, j: t.x - t.y,
    lambda t, i, j: t.x * t.y,
    lambda t, i, j: 0.0 - t.x,
    lambda t, i, j: -t.y,
    lambda t, i, j: 0 * t.x,
    lambda t, i, j: t.y + 0.0,
    lambda t, i, j: t.x * -2 * 3,
    lambda t, i, j: t.y - 1 + 1,
    lambda t, i, j: t.x * t.s,
    lambda t, i, j: t.x * pattern(t.x.size, 0, 1, -1, 0, -0.0) + t.y * pattern(t.x.size, 1, 0, 0),
    lambda t, i, j: t.y + pattern(t.x.size, 0, -0.0, 2),
    lambda t, i, j: pattern(t.x.size, 0, -0.0, 1, 0) - t.x,
    lambda t, i, j: t.n * pattern(t.x.size, 0, -1),
    lambda t, i, j: (t.n > 0) * t.x,
    lambda t, i, j: t.y + (t.x < 0) * jnp.inf,
    lambda t, i, j: (t.s > 0) * t.y,
    lambda t, i, j: jnp.maximum(t.x, t.y),
    lambda t, i, j: jnp.minimum(t.x, 0.0),
    lambda t, i, j: jnp.clip(t.y, -1, 1),
    lambda t, i, j: jnp.sqrt(t.x * t.x),
    lambda t, i, j: jnp.floor(t.y / 2),
    lambda t, i, j: jnp.ceil(t.x / 4),
    lambda t, i, j: jnp.round(t.x / 2),
    lambda t, i, j: lax.rem(t.x, t.y),
    lambda t, i, j: jnp.sign(1 / t.x),
    lambda t, i, j: jnp.sign(t.y / (0.0 - t.x)),
    lambda t, i, j: jnp.round(jnp.arctan2(t.x, t.y)),
    lambda t, i, j: signs(t.y) * t.x,
    lambda t, i, j: jnp.where(t.n % 2 == 0, t.x, t.y),
    lambda t, i, j: jnp.where(jnp.isfinite(t.x), t.x, t.n),
    lambda t, i, j: jnp.where(jnp.isnan(t.y), -0.0, t.y),
    lambda t, i, j: swapped(t.x, i, j),
    lambda t, i, j: swapped(t.y, j, 1),
    lambda t, i, j: t.x.at[i].set(t.s),
    lambda t, i, j: t.y.at[i].add(t.y[j]),
    lambda t, i, j: t.x.at[j].multiply(0),
    lambda t, i, j: t.y.at[t.k].max(t.x[:3]),
    lambda t, i, j: t.x.at[t.n].add(t.y),
    lambda t, i, j: lax.dynamic_update_slice(t.x, lax.dynamic_slice(t.x, (i,), (2,)), (j,)),
    lambda t, i, j: t.x[t.n],
    lambda t, i, j: jnp.roll(t.y, i),
    lambda t, i, j: t.x[::-1],
    lambda t, i, j: jnp.concatenate([t.y[1:], t.s[None]]),
    lambda t, i, j: jnp.cumsum(t.x),
    lambda t, i, j: jnp.sort(t.y),
    lambda t, i, j: jnp.convolve(t.x, np.float32([1, -1, 2]), "same"),
    lambda t, i, j: t.grid[i],
    lambda t, i, j: t.grid.sum(0),
    lambda t, i, j: abs(np.float32([0, -1, 0]) @ t.grid),  # whose zeros XLA signs by their place in the batch
]
INTEGERS = [
    lambda t, i, j: swapped(t.n, i, j),
    lambda t, i, j: t.n.at[i].add(t.n[j] + 1),
    lambda t, i, j: t.n.at[t.n[i]].set(j),
    lambda t, i, j: t.n.at[t.k].add(1),
    lambda t, i, j: jnp.int32(t.x) % 11,
    lambda t, i, j: t.n // i - t.n[::-1],
    lambda t, i, j: jnp.cumsum(t.n) % 7,
    lambda t, i, j: jnp.argsort(t.n),
    lambda t, i, j: jnp.where(t.x < t.y, t.n, j),
    lambda t, i, j: jnp.int32(signs(t.x)),
]
GRIDS = [
    lambda t, i, j: t.grid.at[i].set(t.x),
    lambda t, i, j: t.grid.at[i, j].set(t.grid[j, i]),
    lambda t, i, j: t.grid.at[:, j].add(t.y[:3]),
    lambda t, i, j: swapped(t.grid, i, j),
    lambda t, i, j: t.grid.at[i].set(swapped(t.grid[i], 0, j)),
    lambda t, i, j: t.grid * t.y,
    lambda t, i, j: jnp.where(i > j, t.grid.at[1, i].set(t.s), t.grid),
    lambda t, i, j: jnp.stack([t.y, t.grid[0], t.x]),
    lambda t, i, j: t.grid.reshape(-1, 3).T,
]
SCALARS = [
    lambda t, i, j: t.x.sum(),
    lambda t, i, j: t.y[i],
    lambda t, i, j: t.x[0] * t.y[j],
    lambda t, i, j: t.x @ t.y,
    lambda t, i, j: t.y[:9].max(),
    lambda t, i, j: jnp.nanmin(t.grid),  # XLA's own `min` passes a NaN on only if the whole batch is small
    lambda t, i, j: t.grid[i, j] - t.s,
    lambda t, i, j: (i > 0) * t.s,
    lambda t, i, j: jnp.sign(1 / t.s),
]
INDICES = [
    lambda t, i, j: t.k.at[0].set(jnp.argmax(t.x)),
    lambda t, i, j: t.k.at[1].set(jnp.argmin(t.y + (t.n < 0) * jnp.inf)),
    lambda t, i, j: t.k.at[2].set(t.n.sum() % 13),
    lambda t, i, j: t.k.at[i].set(t.n[j]),
    lambda t, i, j: jnp.roll(t.k, 1) + 1,
]
FIELDS = {"x": VECTORS, "y": VECTORS, "n": INTEGERS, "grid": GRIDS, "s": SCALARS, "k": INDICES}


@partial(jax.jit, static_argnums=0)  # so that each formula is traced once for a size
def evaluated(formula, *args):
    value = formula(*args)
    return whole(value) if GROWING & float_operations(jax.make_jaxpr(formula)(*args)) else value


def random_assignment(random):
    field = random.choice([*FIELDS, "x", "y"])
    formula = FIELDS[field][random.integers(len(FIELDS[field]))]
    first, second = random.permutation(3)[:2]
    return lambda t: t._replace(**{field: evaluated(formula, t, t.k[first], t.k[second])})


def float_operations(closed):
    names = set()
    for equation in closed.eqns:
        if equation.outvars[0].aval.dtype == "float32":
            names.add(equation.primitive.name)
        if equation.primitive.name == "jit":
            names |= float_operations(equation.params["jaxpr"])
    return names


def random_statement(random, depth):
    kind = random.choice(["while", "scan", "cond", "assignment"], p=KINDS_BY_DEPTH[depth])
    if kind == "assignment":
        return random_assignment(random)
    body = random_block(random, depth + 1, random.integers(1, 4))
    index = random.integers(3)
    if kind == "cond":
        other = random_block(random, depth + 1, random.integers(2))
        return lambda t: lax.cond(t.k[index] % 2 == 0, body, other, t)
    if kind == "while":
        reads_state = random.random() < 0.5
        goes_on = lambda c: (c[0] > 0) & (c[1].n.sum() != 0 if reads_state else True)
        return lambda t: lax.while_loop(goes_on, lambda c: (c[0] - 1, body(c[1])), (t.k[index] % 4, t))[1]
    length = random.choice([2, 2, 3, 66 if depth == 0 else 4])

    def trip(t, number):
        t = body(t._replace(k=t.k.at[index].set(number)))
        return t, t.x[0]

    def scan(t):
        t, firsts = lax.scan(trip, t, jnp.arange(length), reverse=index == 0)
        return t._replace(s=firsts[t.k[0]])

    return scan


def random_block(random, depth, length):
    statements = [random_statement(random, depth) for _ in range(length)]

    def block(t):
        for statement in statements:
            t = statement(t)
        return t

    return block


def random_case(seed):
    """A program, and a batch of states for it."""
    random = np.random.default_rng(seed)
    size = random.choice(LENGTHS)
    tame = random.random(ROWS) < 0.5  # these rows start finite, so that sums are not all NaN

    def floats(*shape):
        some, finite = (random.choice(values, (*shape, ROWS)) for values in (FLOATS, FLOATS[:-3]))
        return np.moveaxis(np.where(tame, finite, some), -1, 0)

    integers = lambda count: random.integers(-2, min(size, 12) + 2, (ROWS, count), "int32")
    state = State(floats(size), floats(size), integers(size), floats(3, size), floats(), integers(3))
    return random_block(random, 0, random.integers(2, 5)), state


def is_equal(expected, actual, signed):
    same = (expected == actual) & (not signed or np.signbit(expected) == np.signbit(actual))
    return bool((same | (np.isnan(expected) & np.isnan(actual))).all())


def failures(seeds, target, as_step):
    """The seeds whose programs give something other than XLA's result, in either of two calls.

    A step's state need keep the sign of a zero only where the next call shows it. Any other function keeps them all.
    """
    programs, states = zip(*map(random_case, seeds), strict=True)

    def function(key, states):
        states = [program(state) for program, state in zip(programs, states, strict=True)]
        return (states, [state.x.sum() for state in states]) if as_step else states

    traced = jax.jit(function)
    plain = jax.jit(jax.vmap(traced))
    fused = jax.jit(jax.vmap(fused_step.fuse(traced, target)))
    keys = np.zeros((ROWS, 2), "uint32")
    expected = actual = list(states)
    failed = set()
    for _ in range(2):
        results = jax.device_get([plain(keys, expected), fused(keys, actual)])
        expected, actual = (result[0] if as_step else result for result in results)
        by_seed = [zip(*result, strict=True) if as_step else result for result in results]
        for seed, *pair in zip(seeds, *by_seed, strict=True):
            if not all(is_equal(*leaves, not as_step) for leaves in zip(*map(jax.tree.leaves, pair), strict=True)):
                failed.add(seed)
    return sorted(failed)


def failures_of_group(number):
    """Groups take turns at the targets, and at being a step."""
    seeds = range(number * TOGETHER, (number + 1) * TOGETHER)
    return failures(seeds, TARGETS[number // 2 % len(TARGETS)], as_step=number % 2 == 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--programs", type=int, default=5000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--optimised", type=int, default=49, help="one group in this many is compiled as a user's is")
    options = parser.parse_args()
    gc.set_threshold(100_000)  # tracing makes many objects, and the default collects too often
    usual_flags = build.CXX_FLAGS
    failed = 0
    for number in range(options.first // TOGETHER, -(-(options.first + options.programs) // TOGETHER)):
        is_quick = number % options.optimised > 0  # XLA's algebraic rewrites are on either way
        build.CXX_FLAGS = QUICK_FLAGS if is_quick else usual_flags
        jax.config.update("jax_disable_most_optimizations", is_quick)
        try:
            found = failures_of_group(number)
        except (RuntimeError, fused_step.Unsupported) as error:
            found = [repr(error)]
        failed += len(found)
        print(f"seeds from {number * TOGETHER}: {found or 'equal'}", flush=True)
        if number % 50 == 49:
            jax.clear_caches()
    sys.exit(f"{failed} failed" if failed else 0)


if __name__ == "__main__":
    main()

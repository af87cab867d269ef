"""A fused step beside the plain one: where they differ, and which is faster."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fused_step.kernel import unwrapped

TOLERANCE = 1e-5
ROWS = 256
STEPS = 32


class Comparison(NamedTuple):
    steps: int
    differing_steps: int
    differing_fields: list[str]
    plain_seconds: float
    fused_seconds: float


def differences(expected: Any, actual: Any) -> dict[str, jax.Array]:
    """For each array of two batches, the rows that differ. Floats may differ by rounding, and NaN equals NaN."""
    found = {}
    for (path, a), b in zip(jax.tree.leaves_with_path(expected), jax.tree.leaves(actual), strict=True):
        a, b = unwrapped(a), unwrapped(b)
        floating = jnp.issubdtype(a.dtype, jnp.floating)
        same = jnp.isclose(a, b, TOLERANCE, TOLERANCE, equal_nan=True) if floating else a == b
        found[jax.tree_util.keystr(path, simple=True, separator=".")] = ~same.all(range(1, same.ndim))
    return found


def compare(plain: Callable, fused: Callable, start: Callable, random_action: Callable) -> Comparison:
    """Play at random, and give both steps the same state each time. They are `(key, state, action) -> state, ...`."""
    steps = [jax.jit(jax.vmap(step), donate_argnums=1) for step in (plain, fused)]
    draw = jax.jit(jax.vmap(random_action))
    copy = jax.jit(lambda tree: jax.tree.map(jnp.copy, tree))
    differ = jax.jit(differences)
    keys = jax.random.split(jax.random.key(0), (STEPS + 1, 2, ROWS))
    state = jax.jit(jax.vmap(start))(keys[STEPS, 0])
    seconds = np.zeros((STEPS, 2))
    differing_steps = 0
    fields: set[str] = set()
    for number in range(STEPS):
        results = []
        for column, step in enumerate(steps):
            args = jax.block_until_ready((keys[number, 0], copy(state), draw(keys[number, 1])))
            started = time.perf_counter()
            results.append(jax.block_until_ready(step(*args)))
            seconds[number, column] = time.perf_counter() - started
        found = jax.device_get(differ(*results))
        differing_steps += int(np.any(list(found.values()), axis=0).sum())
        fields |= {name for name, rows in found.items() if rows.any()}
        state = results[0][0]
    return Comparison(STEPS * ROWS, differing_steps, sorted(fields), *np.median(seconds, axis=0).tolist())

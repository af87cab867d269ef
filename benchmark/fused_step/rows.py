"""Copy fresh states over the rows whose episodes ended, in one kernel."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fused_step.emitters import cuda
from fused_step.emitters.text import Source
from fused_step.kernel import unwrapped, wrapped
from fused_step.launch import Target, default_target, launch


def copy_kernel(arrays: Sequence[jax.Array], target: Target) -> Source:
    """The buffers are the sources, then the old arrays, the fresh ones, and the results in the old ones' memory."""
    lines = ["const long long source = ((int*)buffer2)[row];"]
    for number, x in enumerate(arrays):
        size = math.prod(x.shape[1:]) * x.dtype.itemsize
        unit = math.gcd(size, 8)
        c_type = {1: "char", 2: "short", 4: "int", 8: "long long"}[unit]
        fresh = f"(({c_type}*)buffer{3 + len(arrays) + number})[source * {size // unit} + i]"
        result = f"(({c_type}*)buffer{3 + 2 * len(arrays) + number})[row * {size // unit} + i]"
        lines.append(f"FOR_EACH(i, {size // unit}) {result} = {fresh};")
    lanes = {"cuda": 1024, "warp": cuda.WARP}.get(target, 1)
    return Source(cuda.kernel(lines, lanes, 3 + 3 * len(arrays), on_gpu=target == "cuda"), lanes)


def replace_rows(tree: Any, fresh: Any, source: jax.Array, target: Target | None = None) -> Any:
    """Row i becomes row source[i] of `fresh`, unless that is negative. One past the end takes the last."""
    leaves, structure = jax.tree.flatten(tree)
    new = jax.tree.leaves(jax.tree.map(lambda _, x: x, tree, fresh))
    if [(x.shape[1:], x.dtype) for x in leaves] != [(x.shape[1:], x.dtype) for x in new]:
        raise ValueError("the fresh rows must have the shapes and types of the old")

    @jax.custom_batching.custom_vmap
    def copy(source: jax.Array, old: list[jax.Array], new: list[jax.Array]) -> list[jax.Array]:
        results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in old]
        in_place = {number: 1 + number for number in range(len(old))}
        chosen = target or default_target()
        return list(launch(copy_kernel(old, chosen), chosen, source >= 0, [source, *old, *new], results, in_place))

    @copy.def_vmap
    def copy_batches(size: int, batched: list, *args: Any) -> tuple[list[jax.Array], list[bool]]:
        spread = lambda x, has: x if has else jnp.broadcast_to(x, (size, *x.shape))
        source, old, new = jax.tree.map(spread, list(args), list(batched))
        source = jnp.where(source < 0, -1, source + new[0].shape[1] * jnp.arange(size)[:, None])
        results = copy(*jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), (source, old, new)))
        return [x.reshape(like.shape) for x, like in zip(results, old, strict=True)], [True] * len(old)

    source = jnp.minimum(jnp.int32(source), len(new[0]) - 1)
    results = copy(source, [*map(unwrapped, leaves)], [*map(unwrapped, new)])
    return jax.tree.unflatten(structure, map(wrapped, leaves, results))

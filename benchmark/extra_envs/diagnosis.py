"""Faults of a user's own environment, named before anything compiles."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from extra_envs.nesting import by_path, mask_offsets, name_of, nested

MAX_SETTLING_STEPS = 32  # an integer 0 from a reset may take some steps to become a float


def traced(function: Callable, *inputs: Any) -> Any:
    """The types of a result. With the scripts' precision, so that they find what is jitted already traced."""
    with jax.default_matmul_precision("highest"):
        return jax.eval_shape(function, jax.random.key(0), *inputs)


def first_state(env: Any, params: Any) -> Any:
    return traced(lambda key: env.reset(key, params))[1]


def action_types(env: Any, params: Any) -> Any:
    def type_of(space: Any) -> jax.ShapeDtypeStruct:
        whole = hasattr(space, "n") or not jnp.issubdtype(space.dtype, jnp.floating)
        return jax.ShapeDtypeStruct(space.shape, jnp.int32 if whole else jnp.float32)

    return jax.tree.map(type_of, nested(env.action_space(params)))


def check_spaces(env: Any, params: Any) -> None:
    actions = nested(env.action_space(params))
    branches = jax.tree.leaves(actions)
    discrete = all(hasattr(branch, "n") and not branch.shape for branch in branches)
    if not branches or not (discrete or all(hasattr(branch, "low") for branch in branches)):
        raise TypeError("its actions must be all Discrete or all Box, alone or in a Tuple or a Dict")
    entries = by_path(nested(env.observation_space(params)))
    mask_offsets({name_of(path): space for path, space in entries.items()}, actions)  # refuses one of another size


def shapes(state: Any) -> dict[str, tuple]:
    return {jax.tree_util.keystr(path): jnp.shape(x) for path, x in jax.tree.leaves_with_path(state)}


def alike(a: Any, b: Any) -> bool:
    """In fields and shapes. Trees themselves cannot be compared, as a node may have an `==` of its own."""
    structures: Any = jax.tree.structure(a), jax.tree.structure(b)
    return structures[0] == structures[1] and shapes(a) == shapes(b)


def check_step(env: Any, params: Any) -> None:
    def step(key: Any, state: Any, action: Any) -> tuple:
        _, state, reward, terminated, info = env.step_env(key, state, action, params)
        numbers = {"reward": reward, "ending": terminated}
        if hasattr(env, "is_truncated"):  # which Craftax gets from the scripts
            numbers["time limit"] = env.is_truncated(state, params)
        numbers |= {name: x for name, x in info.items() if "/" in name or name == "success"}
        for name, x in numbers.items():
            if jnp.size(x) != 1:
                raise TypeError(f"its {name} must be one number, but has shape {jnp.shape(x)}")
        return state

    firmly = lambda state: jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), state)
    before = firmly(first_state(env, params))
    for _ in range(MAX_SETTLING_STEPS):
        after = firmly(traced(step, before, action_types(env, params)))
        if not alike(before, after):
            different = sorted({name for name, _ in shapes(before).items() ^ shapes(after).items()})
            where = f", but differs in state{', state'.join(different)}" if different else ""
            raise TypeError(f"its state must have the same fields and shapes after a reset and after a step{where}")
        if jax.tree.leaves(before) == jax.tree.leaves(after):
            return
        before = after
    raise TypeError("the types of its state change at every step")

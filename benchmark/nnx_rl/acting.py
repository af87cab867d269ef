"""What `load_policy` and an exported model are given: the actor's entries alone, in the environment's own format."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

Path = tuple[str, ...]


def is_within(name: str, key: str) -> bool:
    return f"{name}/".startswith(f"{key}/")


def actors_parts(args: Any, env: Any) -> dict[str, Any]:
    """The entries of the flat observation that an action depends on, in their order there."""
    if (key := getattr(args, "policy_obs_key", None)) is None:
        return env.parts
    entries = getattr(env, "entries", env.parts)  # a stored script.py may have only `parts`
    return {name: part for name, part in entries.items() if is_within(name, key) or is_within(name, "action_mask")}


def own_observation(env: Any) -> Any:
    """One, or its shapes, before the adapters have flattened it."""
    source, params = env.source
    if hasattr(source, "own_spaces"):
        return source.own_spaces[0].sample()
    if hasattr(source, "flat_obs"):
        return jax.eval_shape(source.wrapped.reset, jax.random.key(0), params)[0]
    return env.obs_types


def items(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The values in nested dicts."""
    if not isinstance(tree, Mapping):
        yield path, tree
        return
    for key, inner in tree.items():
        yield from items(inner, (*path, key))


def nested(values: dict[Path, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for path, x in values.items():
        inner = tree
        for key in path[:-1]:
            inner = inner.setdefault(key, {})
        inner[path[-1]] = x
    return tree


def batch_shape(obs: Any, like: Any) -> tuple[int, ...]:
    """The leading axis that `obs` has and `like` lacks, if there is one."""
    first = jax.tree.leaves(obs, is_leaf=lambda x: isinstance(x, list))[0]
    return np.shape(first)[:1] if np.ndim(first) > np.ndim(jax.tree.leaves(like)[0]) else ()


def completing(read: list[str], usual: dict[Path, Any]) -> Callable:
    """Makes a whole observation out of the entries that are `read`. If there is only one, it may come bare."""
    name_of = lambda path: "/".join(map(str, path))
    needed = [path for path in usual if any(is_within(x, name_of(path)) or is_within(name_of(path), x) for x in read)]

    def complete(obs: Any) -> Any:
        given = dict(items(obs)) if isinstance(obs, Mapping) or len(needed) > 1 else {needed[0]: obs}
        if missing := [name_of(path) for path in needed if path not in given]:
            raise ValueError(f"the policy needs an observation that is a dict with {', '.join(missing)}")
        batch = batch_shape(given[needed[0]], usual[needed[0]])
        zeros = lambda x: np.zeros((*batch, *x.shape), x.dtype)
        return nested({path: given[path] if path in needed else jax.tree.map(zeros, x) for path, x in usual.items()})

    return complete


def with_checks(act: Callable, env: Any) -> Callable:
    """Each row has a memory, so the rows of one call must be those of the last."""
    known_rows = None

    def checked(obs: Any, first: Any = False, reward: Any = None) -> Any:
        nonlocal known_rows
        rows = math.prod(batch_shape(obs, env.obs_types))
        if not {np.size(first), np.size(reward)} <= {1, rows}:
            raise ValueError(f"`first` and `reward` need {rows} values, or one")
        if known_rows not in (None, rows) and not np.all(first):
            raise ValueError(f"the batch had {known_rows} rows, so {rows} need first=True")
        known_rows = rows
        return act(obs, first, reward)

    return checked


def adapted(act: Callable, args: Any, env: Any) -> Callable:
    """A script's `act`, which takes flat and whole observations, for a user's program."""
    act = getattr(env.source[0], "in_own_formats", lambda act: act)(with_checks(act, env))
    read = list(actors_parts(args, env))
    if len(read) == len(env.entries) > 1 or not isinstance(usual := own_observation(env), Mapping):
        return act
    complete = completing(read, dict(items(usual)))
    return lambda obs, first=False, reward=None: act(complete(obs), first, reward)

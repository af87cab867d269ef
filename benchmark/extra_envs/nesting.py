"""Nested spaces as the scripts take them: observations as a flat dict with names "a/b", and actions as one Tuple."""

import math
from collections.abc import Callable, Mapping
from functools import reduce
from operator import getitem
from typing import Any

import jax
from gymnax.environments import spaces

from extra_envs.layers import Wrapper


def nested(space: Any) -> Any:
    """A Dict or a Tuple space as a dict or a tuple of plain spaces."""
    inner = getattr(space, "spaces", None)
    if isinstance(inner, Mapping):
        return {name: nested(each) for name, each in inner.items()}
    return space if inner is None else tuple(map(nested, inner))


def by_path(tree: Any, path: tuple = ()) -> dict[tuple, Any]:
    """The plain spaces in a nested one, in its own order."""
    if not isinstance(tree, dict | tuple):
        return {path: tree}
    keys = tree if isinstance(tree, dict) else range(len(tree))
    return {inner: space for key in keys for inner, space in by_path(tree[key], (*path, key)).items()}


def name_of(path: tuple) -> str:
    return "/".join(map(str, path))


def size_of(space: Any) -> int:
    """In a flat observation, where an integer is one-hot."""
    return math.prod(space.shape) * int(getattr(space, "n", 1))


def mask_offsets(observations: dict[str, Any], actions: Any) -> tuple[int, ...]:
    """Where each branch is in the action_mask. A nested mask matches by name, and a flat one in the space's order."""
    masks = {name: space for name, space in sorted(observations.items()) if name.split("/")[0] == "action_mask"}
    branches = by_path(actions)
    if not masks or not all(hasattr(space, "n") for space in branches.values()):
        return ()
    used = {}  # how far each entry has been given to branches
    ends: dict[str, int] = {}
    for name, space in masks.items():
        used[name] = max(ends.values(), default=0)
        ends[name] = used[name] + size_of(space)
    offsets = {}
    for path, space in branches.items():
        entry = next((name for name in masks if f"action_mask/{name_of(path)}/".startswith(f"{name}/")), min(masks))
        offsets[path] = used[entry]
        used[entry] += int(space.n)
    if used != ends:
        size = sum(int(space.n) for space in branches.values())
        raise TypeError(f"its action_mask must have {size} values, flat or nested as its actions are")
    return tuple(offsets[path] for path in sorted(offsets))  # as JAX orders a tree's leaves


class Flat(Wrapper):
    """Its state is the wrapped environment's."""

    def __init__(self, wrapped: Any, observations: Any, actions: Any):
        super().__init__(wrapped)
        self.own_actions = actions
        self.paths = {name_of(path): path for path in by_path(observations)}
        self.entries = {name_of(path): space for path, space in by_path(observations).items()}
        if len(self.entries) < len(by_path(observations)):
            raise ValueError('two entries of its observation have one name, once their keys are joined by "/"')
        self.branches, self.structure = jax.tree.flatten(actions)
        self.mask_offsets = mask_offsets(self.entries, actions)

    def observation_space(self, params: Any) -> Any:
        return self.entries.get("") or spaces.Dict(self.entries)

    def action_space(self, params: Any) -> Any:
        return spaces.Tuple(self.branches) if isinstance(self.own_actions, dict | tuple) else self.own_actions

    def flat_obs(self, obs: Any) -> Any:
        return obs if "" in self.paths else {name: reduce(getitem, path, obs) for name, path in self.paths.items()}

    def nested_action(self, action: Any) -> Any:
        return jax.tree.unflatten(self.structure, jax.tree.leaves(action))

    def reset(self, key: Any, params: Any) -> tuple:
        obs, state = self.wrapped.reset(key, params)
        return self.flat_obs(obs), state

    def restart(self, state: Any) -> tuple:
        obs, state = self.wrapped.restart(state)
        return self.flat_obs(obs), state

    def step_env(self, key: Any, state: Any, action: Any, params: Any) -> tuple:
        obs, *rest = self.wrapped.step_env(key, state, self.nested_action(action), params)
        return self.flat_obs(obs), *rest

    def in_own_formats(self, act: Callable) -> Callable:
        def nested_act(obs: Any, first: Any = False, reward: Any = None) -> Any:
            return self.nested_action(act(self.flat_obs(obs), first, reward))

        return getattr(self.wrapped, "in_own_formats", lambda act: act)(nested_act)


def flat(env: Any, params: Any) -> Any:
    """The environment itself, if its spaces are flat already."""
    observations = nested(env.observation_space(params))
    actions = nested(env.action_space(params))
    is_name = lambda path: len(path) == 1 and isinstance(path[0], str) and "/" not in path[0]
    flat_observations = all(not path or is_name(path) for path in by_path(observations))
    flat_actions = not isinstance(actions, dict) and all(len(path) < 2 for path in by_path(actions))
    return env if flat_observations and flat_actions else Flat(env, observations, actions)

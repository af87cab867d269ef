"""Any of gymnasium's usual spaces as Discrete and Box spaces, alone or in Dicts and Tuples."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers


class Plain(NamedTuple):
    """A space's plain form, and how a value gets there and back."""

    space: Any
    encode: Callable[[Any], Any] = lambda x: x
    decode: Callable[[Any], Any] = lambda x: x


def plain(space: Any, acting: bool) -> Plain:
    if isinstance(space, spaces.Dict):
        entries = {name: plain(entry, acting) for name, entry in space.items()}
        return Plain(
            spaces.Dict([(name, entry.space) for name, entry in entries.items()]),
            lambda x: {name: entry.encode(x[name]) for name, entry in entries.items()},
            lambda x: {name: entry.decode(x[name]) for name, entry in entries.items()},
        )
    if isinstance(space, spaces.Tuple):
        items = [plain(item, acting) for item in space]
        return Plain(
            spaces.Tuple(item.space for item in items),
            lambda x: tuple(item.encode(each) for item, each in zip(items, x, strict=True)),
            lambda x: tuple(item.decode(each) for item, each in zip(items, x, strict=True)),
        )
    if isinstance(space, spaces.MultiBinary) and not acting:
        return Plain(spaces.Box(0, 1, space.shape, np.int8))
    if isinstance(space, spaces.MultiBinary):
        space = spaces.MultiDiscrete(np.full(space.shape, 2), np.int8)
    if isinstance(space, spaces.MultiDiscrete):
        choices = zip(space.nvec.ravel().tolist(), space.start.ravel().tolist(), strict=True)
        return Plain(
            spaces.Tuple(spaces.Discrete(size, start=start) for size, start in choices),
            lambda x: tuple(np.ravel(x)),
            lambda x: np.array(x, space.dtype).reshape(space.shape),
        )
    if isinstance(space, spaces.Box):  # float32 may have rounded a bound outwards
        return Plain(space, decode=lambda x: np.asarray(x, space.dtype).clip(space.low, space.high))
    if isinstance(space, spaces.Discrete):
        return Plain(space, decode=int)
    raise TypeError(f"a {type(space).__name__} space has no fixed size in numbers. Wrap the environment to remove it")


def with_plain_spaces(env: gymnasium.Env) -> gymnasium.Env:
    observations = plain(env.observation_space, acting=False)
    if observations.space != env.observation_space:
        env = wrappers.TransformObservation(env, observations.encode, observations.space)
    actions = plain(env.action_space, acting=True)
    return wrappers.TransformAction(env, actions.decode, actions.space)

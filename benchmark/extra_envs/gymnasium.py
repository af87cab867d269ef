"""From an id to a function that makes its gymnasium.Env, with the usual preparation of MiniGrid and Atari."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers

from extra_envs.adapter import NO_LIMIT, limit
from extra_envs.host import HostEnv


class Success(gymnasium.Wrapper):
    """In MiniGrid only a solved task is rewarded."""

    def step(self, action: Any) -> tuple:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, info | {"success": float(reward) > 0}


def minigrid(name: str, pixels: bool = False, num_actions: int = 7, **options: Any) -> gymnasium.Env:
    """The cells in view, one-hot or as a picture of about 84 x 84. The mission's text is left out."""
    env = Success(gymnasium.make(name, **options))
    env.action_space = spaces.Discrete(num_actions)  # the first three are left, right and forward
    grid: Any = env.unwrapped
    view = grid.agent_view_size
    if pixels:
        tools = import_module("minigrid.wrappers")
        return tools.ImgObsWrapper(tools.RGBImgPartialObsWrapper(env, tile_size=84 // view))
    starts = np.array([0, 11, 17])  # of the codes of a cell's object, colour and state
    codes = np.eye(20, dtype=np.float32)
    space = spaces.Box(0, 1, (view * view * len(codes),))
    return wrappers.TransformObservation(env, lambda obs: codes[obs["image"] + starts].sum(2).ravel(), space)


def atari(name: str, **options: Any) -> gymnasium.Env:
    """Four grey frames of 84 x 84, each action held for four (Machado et al. 2018). Rewards are not clipped."""
    options.setdefault("frameskip", 1)
    env = wrappers.AtariPreprocessing(gymnasium.make(name, **options))
    stacked: gymnasium.Env = wrappers.FrameStackObservation(env, 4)
    space = spaces.Box(0, 255, (84, 84, 4), np.uint8)
    return wrappers.TransformObservation(stacked, lambda frames: np.moveaxis(frames, 0, -1), space)


FAMILIES: dict[str, tuple[str, str, Callable]] = {  # ids: the module that registers them, its package, their maker
    "(MiniGrid|BabyAI)-.*": ("minigrid", "minigrid", minigrid),
    "ALE/.*|.*NoFrameskip-v4": ("ale_py", "ale-py", atari),
    "(Endless-)?(MortarMayhem|MysteryPath|SearingSpotlights).*": ("memory_gym", "memory-gym", gymnasium.make),
}


def registered(name: str, **options: Any) -> gymnasium.Env:
    """This also runs in the workers, where nothing is registered yet."""
    for pattern, (module, package, maker) in FAMILIES.items():
        if re.fullmatch(pattern, name):
            if not find_spec(module):
                raise ModuleNotFoundError(f"it needs the package {package}; docs/gymnasium.md says how to install it")
            import_module(module)
            return maker(name, **options)
    return gymnasium.make(name, **options)


def is_known(env_id: str) -> bool:
    """An old version of an id counts, so that gymnasium can say what replaces it."""
    stem, versioned, _ = env_id.rpartition("-v")
    in_registry = bool(versioned) and any(name.startswith(f"{stem}-v") for name in gymnasium.registry)
    return in_registry or env_id.startswith("gymnasium/") or any(re.fullmatch(ids, env_id) for ids in FAMILIES)


def make(env_id: str, options: dict[str, Any]) -> tuple[HostEnv, Any] | None:
    options = dict(options)
    workers = options.pop("workers", False)
    if not isinstance(workers, bool):
        raise ValueError(f"workers is True, for a process to each environment, or False; not {workers!r}")
    if ":" in env_id:
        module, name = env_id.split(":", 1)
        factory = getattr(import_module(module), name)
        can_render = "render_mode" in inspect.signature(factory).parameters
    elif is_known(env_id):
        factory = partial(registered, env_id.removeprefix("gymnasium/"))
        can_render = True
    else:
        return None
    if not isinstance(sample := factory(**options), gymnasium.Env):
        return None
    return HostEnv(sample, partial(factory, **options), workers, can_render), limit(NO_LIMIT)

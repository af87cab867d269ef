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

from extra_envs import robots
from extra_envs.adapter import NO_LIMIT, limit
from extra_envs.host import HostEnv
from extra_envs.options import Called
from extra_envs.player import Player, Recipe, own_frames

MINIGRID = "(MiniGrid|BabyAI)-.*"
NO_OPS = 30


class Success(gymnasium.Wrapper):
    """In MiniGrid only a solved task is rewarded."""

    def step(self, action: Any) -> tuple:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, info | {"success": float(reward) > 0}


def minigrid(name: str, pixels: bool = False, num_actions: int | None = None, **options: Any) -> gymnasium.Env:
    """The cells in view, one-hot or as a picture of about 84 x 84. The mission's text is left out."""
    env = Success(gymnasium.make(name, **options))
    if num_actions is not None:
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
    game: Any = gymnasium.make(name, **options)
    can_wait = game.unwrapped.get_action_meanings()[0] == "NOOP"  # Backgammon and VideoCheckers cannot
    env = wrappers.AtariPreprocessing(game, noop_max=NO_OPS if can_wait else 0)
    stacked: gymnasium.Env = wrappers.FrameStackObservation(env, 4)
    space = spaces.Box(0, 255, (84, 84, 4), np.uint8)
    return wrappers.TransformObservation(stacked, lambda frames: np.moveaxis(frames, 0, -1), space)


FAMILIES: dict[str, tuple[str, str, Callable]] = {  # ids: the module that registers them, its package, their maker
    MINIGRID: ("minigrid", "minigrid", minigrid),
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


def switch(options: dict[str, Any], name: str, default: bool | None) -> bool | None:
    if not isinstance(value := options.pop(name, default), bool) and value is not default:
        raise ValueError(f"{name} is True or False, not {value!r}")
    return value


def suggest_atari(env_id: str) -> None:
    if env_id.endswith("-v5") and "/" not in env_id and env_id not in gymnasium.registry and find_spec("ale_py"):
        import_module("ale_py")
        if f"ALE/{env_id}" in gymnasium.registry:
            raise ValueError(f"it is unknown. The nearest is ALE/{env_id}")


def make(env_id: str, options: dict[str, Any], revision: int, called: Called | None) -> tuple[Any, Any] | None:
    """Of a registered id, or of a factory. A factory may also give a robot."""
    workers = switch(options, "workers", False)
    masks = switch(options, "masks", None if revision > 2 else False)
    find_channels = switch(options, "find_channels", revision > 1)
    module, _, name = env_id.rpartition(":")
    steps = None
    can_render = True
    suggest_atari(env_id)
    if module and name.isidentifier():
        factory = getattr(import_module(module), name)
        takes = inspect.signature(factory).parameters
        can_render = "render_mode" in takes
        steps = None if "max_steps_in_episode" in takes else options.pop("max_steps_in_episode", None)
    elif module or is_known(env_id):
        factory = partial(registered, env_id.removeprefix("gymnasium/"))
        if re.fullmatch(MINIGRID, env_id.removeprefix("gymnasium/")) and revision < 3:
            options = {"num_actions": 7} | options
    else:
        return None

    factory = partial(factory, **options)
    if called and called.given != options and isinstance(called.made, gymnasium.Env):
        called.made.close()
    sample = called.made if called and called.given == options else factory()
    if robots.is_robot(sample):
        return robots.adapt(sample, factory, steps or options.get("max_steps_in_episode"), revision)
    if any(base.__module__ == "gym.core" for base in type(sample).__mro__):
        raise TypeError("it is an environment of the old gym. Wrap it in one of shimmy's compatibility classes")
    if not isinstance(sample, gymnasium.Env):
        return None
    if steps:
        raise ValueError("max_steps_in_episode is not one of its options. Give it gymnasium's wrapper TimeLimit")
    with sample, own_frames():
        player = Player(Recipe(factory, masks, bool(find_channels)), seed=0, restarts=False)
    if player.env.unwrapped is sample.unwrapped:
        raise ValueError("its factory returns the same object each time. Make a new environment in each call")
    return HostEnv(player, bool(workers), can_render), limit(NO_LIMIT)

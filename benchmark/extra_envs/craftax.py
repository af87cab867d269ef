"""Wrappers of Craftax, and a cache of its textures that several runs can share."""

import fcntl
import os
from functools import partial
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

from extra_envs.layers import Wrapper


class WrappedCraftax(Wrapper):
    """The scripts keep Craftax's time, so a reset inside the wrapper's step only ever follows a death."""

    def step_env(self, key: Any, state: Any, action: Any, params: Any) -> tuple:
        only_resets = getattr(self.wrapped.step, "__qualname__", "") == "EnvironmentAutoReset.step"
        return (self.wrapped.step_env if only_resets else self.wrapped.step)(key, state, action, params)

    def world(self, state: Any) -> Any:
        while hasattr(state, "env_state"):
            state = state.env_state
        return state


def is_craftax(env: Any, params: Any) -> bool:
    return hasattr(env, "static_env_params") and hasattr(params, "day_length")


def plain(env: Any) -> Any:
    own_step = getattr(type(env), "step", type).__module__.startswith("craftax.")
    return env if own_step else WrappedCraftax(env)


def save_whole(path: str, textures: Any) -> None:
    """No reader, and no kill, meets half a file."""
    import_module("craftax.environment_base.util").save_compressed_pickle(f"{path}.{os.getpid()}", textures)
    os.replace(f"{path}.{os.getpid()}", path)


def load_in_turn(constants: Any) -> Any:
    """The first run builds the cache, and the others wait for it."""
    path = Path(constants.TEXTURE_CACHE_FILE)
    if path.exists():
        return constants.load_all_textures()
    if not os.access(path.parent, os.W_OK):
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        path = caches / "nnx-rl" / f"{constants.__name__}-{version('craftax')}.pbz2"
        path.parent.mkdir(parents=True, exist_ok=True)
        constants.TEXTURE_CACHE_FILE = str(path)
    with path.with_suffix(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return constants.load_all_textures()


def share_textures(*games: str) -> None:
    """For pixel observations and for videos. Nothing is loaded until one of them asks."""
    for game in games:
        constants = import_module(f"craftax.{game}.constants")
        vars(constants)["save_compressed_pickle"] = save_whole
        vars(import_module(f"craftax.{game}.renderer"))["load_all_textures"] = partial(load_in_turn, constants)

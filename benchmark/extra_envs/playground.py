"""playground/NAME: MuJoCo Playground, on MJX's JAX code."""

from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import mujoco
from mujoco_playground import MjxEnv, registry

from extra_envs.adapter import limit, require_known
from extra_envs.options import UsageError
from extra_envs.robots import Robot


def mend_reacher() -> None:
    """It compares MuJoCo's version as text, and so from 3.10 on calls a method that is gone."""
    mujoco.MjSpec.find_body = mujoco.MjSpec.body


def option_names(config: dict[str, Any]) -> Iterator[str]:
    for name, x in config.items():
        if isinstance(x, dict):
            yield from (f"{name}.{inner}" for inner in option_names(x))
        else:
            yield name


def make(name: str, options: dict[str, Any], revision: int) -> tuple[Robot, Any]:
    require_known(name, registry.ALL_ENVS)
    mend_reacher()
    config = registry.get_default_config(name)
    if "max_steps_in_episode" in options:
        options["episode_length"] = options.pop("max_steps_in_episode")
    for option in options if revision > 2 else ():
        require_known(option, [*option_names(config.to_dict()), "max_steps_in_episode"])
    config.update_from_flattened_dict({"impl": "jax"} | options)
    if config.get("vision") or config.impl != "jax":
        raise UsageError("Warp, which `vision` needs too, is not supported. Leave out `impl` and `vision`")
    robot = Robot(registry.load(name, config), config.action_repeat, revision, entry="state")
    return robot, limit(config.episode_length)


def without_warp(factory: Callable) -> Any:
    """What a user's factory makes when Playground's default is MJX's JAX code."""
    init = MjxEnv.__init__

    def init_for_jax(env: Any, *inputs: Any, **named: Any) -> None:
        init(env, *inputs, **named)
        if "impl" in env._config:
            env._config.impl = "jax"

    with mock.patch.object(MjxEnv, "__init__", init_for_jax):
        return factory()

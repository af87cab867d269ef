"""playground/NAME: MuJoCo Playground, on MJX's JAX code."""

from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import mujoco
import numpy as np
from jax import Array
from mujoco_playground import MjxEnv, locomotion, manipulation, registry

from extra_envs import menagerie
from extra_envs.adapter import limit, require_known
from extra_envs.options import UsageError
from extra_envs.robots import Robot

RANDOMIZERS = locomotion._randomizer | manipulation._randomizer  # asking for one that is not there prints a line
LIFTED = 0.15  # the height in metres of a cube that has been picked up. Its lowest target is at 0.23
# What a joystick's `state` holds, in order. Playground notes an action after it observes, so that entry lags a step.
BODY = ("linear_velocity", "angular_velocity", "gravity")
JOINTS = ("joint_angles_from_default", "joint_velocities", "action_before_last")
LAYOUTS = {"Go1Joystick": (*BODY, *JOINTS, "command"), "G1Joystick": (*BODY, "command", *JOINTS, "phase")}


class Task(Robot):
    def __init__(self, name: str, config: Any, revision: int, randomize: bool):
        inner, self.has_meshes = menagerie.load(lambda: registry.load(name, config))
        super().__init__(inner, config.action_repeat, revision, RANDOMIZERS[name] if randomize else None)
        self.task = name

    def get_obs(self, state: Any, params: Any = None, key: Any = None) -> Any:
        obs = state.inner.obs
        return obs["state"] if isinstance(obs, dict) and self.revision < 4 else obs

    def step_env(self, key: Array, state: Any, action: Any, params: Any) -> tuple:
        obs, state, reward, terminated, info = super().step_env(key, state, action, params)
        if self.task.startswith("PandaPickCube"):
            info.setdefault("success", state.inner.data.xpos[self.inner._obj_body, 2] > LIFTED)
        return obs, state, reward, terminated, info

    def description(self) -> dict[str, Any]:
        described = super().description()
        for family, names in LAYOUTS.items():
            if self.task.startswith(family):
                sizes = dict.fromkeys(JOINTS, self.inner.action_size) | {"phase": 4}
                described["observation"] = {name: sizes.get(name, 3) for name in names}
                described["default_pose"] = np.asarray(self.inner._default_pose).tolist()
                described["action_scale"] = self.inner._config.action_scale
        return described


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
        require_known(option, [*option_names(config.to_dict()), "max_steps_in_episode", "randomize"])
    randomize = options.pop("randomize", name in RANDOMIZERS and revision > 3)
    if randomize not in (True, False):
        raise UsageError(f"--env-kwargs randomize takes True or False, not {randomize!r}")
    if randomize and name not in RANDOMIZERS:
        raise UsageError(f"Playground cannot randomize {name}. It can: {', '.join(RANDOMIZERS)}")
    config.update_from_flattened_dict({"impl": "jax"} | options)
    if config.get("vision") or config.impl != "jax":
        raise UsageError("Warp, which `vision` needs too, is not supported. Leave out `impl` and `vision`")
    return Task(name, config, revision, randomize), limit(config.episode_length)


def without_warp(factory: Callable) -> Any:
    """What a user's factory makes when Playground's default is MJX's JAX code."""
    init = MjxEnv.__init__

    def init_for_jax(env: Any, *inputs: Any, **named: Any) -> None:
        init(env, *inputs, **named)
        if "impl" in env._config:
            env._config.impl = "jax"

    with mock.patch.object(MjxEnv, "__init__", init_for_jax):
        return factory()

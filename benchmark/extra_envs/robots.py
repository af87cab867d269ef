"""An environment of brax or of MuJoCo Playground, which have one interface."""

import math
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from gymnasium import spaces
from jax import Array

from extra_envs import brax
from extra_envs.actuators import unreached_ranges
from extra_envs.adapter import Adapter, limit
from extra_envs.layers import Wrapper, around, layers
from extra_envs.randomization import Randomizer

DEFAULT_LIMIT = 1000
RESETTING_WRAPPERS = ("AutoResetWrapper", "BraxAutoResetWrapper")
TRAINING_WRAPPERS = (*RESETTING_WRAPPERS, "EpisodeWrapper", "EvalWrapper", "VmapWrapper")


class State(NamedTuple):
    inner: Any
    time: Array
    sums: dict[str, Array] | None = None  # of each metric over the episode
    model: dict[str, Array] | None = None  # the fields that were drawn for this episode


def repeat_action(env: Any, state: Any, action: Array, count: int) -> tuple[Any, Array]:
    """The state after `count` steps or at an ending among them, and the rewards up to there."""
    step = lambda state: env.step(jax.tree.map(lambda x: x, state), action)  # a step edits its argument's dicts
    last = step(state)
    reward = jnp.float32(0) + last.reward
    for _ in range(count - 1):
        ended = jnp.any(last.done > 0)
        after = step(optax.tree.where(ended, state, last))  # an ended episode is never stepped
        reward += jnp.where(ended, 0, after.reward)
        last = optax.tree.where(ended, last, after)
    return last, reward


def numbers(state: Any) -> dict[str, Array]:
    return {name: x for name, x in state.metrics.items() if jnp.size(x) == 1}


def is_a(env: Any, *class_names: str) -> bool:
    return any(base.__name__ in class_names for base in type(env).__mro__)


class Repeating(Wrapper):
    """Takes the place of an EpisodeWrapper under a user's own wrapper, which may read its `info`. It never ends."""

    def __init__(self, wrapped: Any, count: int):
        super().__init__(wrapped)
        self.count = count

    def reset(self, key: Array) -> Any:
        state = self.wrapped.reset(key)
        return state.replace(info=state.info | {"steps": jnp.float32(0), "truncation": jnp.float32(0)})

    def step(self, state: Any, action: Array) -> Any:
        after, reward = repeat_action(self.wrapped, state, action, self.count)
        counts = {"steps": state.info["steps"] + self.count, "truncation": jnp.float32(0)}
        return after.replace(reward=reward, info=after.info | counts)

    @property
    def action_size(self) -> int:
        return self.wrapped.action_size


class Robot(Adapter):
    def __init__(self, inner: Any, action_repeat: int, revision: int, randomization_fn: Callable | None = None):
        self.inner = inner
        self.action_repeat = action_repeat
        self.revision = revision
        stack = layers(inner, is_robot)
        self.randomizer = Randomizer(randomization_fn, stack) if randomization_fn else None
        self.time_step = action_repeat * math.prod(x.count for x in stack if isinstance(x, Repeating))
        self.limit_flags = ["truncation"] if revision > 2 else []  # in `info`, as brax's PPO reads them
        if not any(base.__module__ == "brax.envs.inverted_pendulum" for base in type(stack[-1]).__mro__):
            self.limit_flags.append("time_out")  # which that one sets when its pole falls
        if hasattr(inner, "sys"):
            self.brax = inner  # which a video draws

    def robot_with(self, model: dict[str, Array] | None) -> Any:
        return self.randomizer.robot_with(model) if self.randomizer and model else self.inner

    def reset_env(self, key: Array, params: Any) -> tuple:
        model = None
        if self.randomizer:
            key, model_key = jax.random.split(key)
            model = self.randomizer.draw(model_key)
        inner = self.robot_with(model).reset(key)
        sums = {name: jnp.float32(0) for name in numbers(inner)} if self.revision > 2 else None
        state = State(inner, jnp.int32(0), sums, model)
        return self.get_obs(state), state

    def step_env(self, key: Array, state: Any, action: Any, params: Any) -> tuple:
        inner, reward = repeat_action(self.robot_with(state.model), state.inner, action, self.action_repeat)
        metrics = numbers(inner)
        info = {name if name == "success" else f"metrics/{name}": x for name, x in metrics.items()}
        sums = state.sums
        if sums:
            sums = {name: x + jnp.float32(metrics.get(name, 0)).reshape(()) for name, x in sums.items()}
            info |= {f"metric_sums/{name}": x for name, x in sums.items()}
        state = State(inner, state.time + self.time_step, sums, state.model)
        return self.get_obs(state), state, reward, (inner.done > 0) & ~self.timed_out(inner), info

    def timed_out(self, inner: Any) -> Array:
        """Whether the robot's own clock has ended the episode."""
        said = jnp.bool(False)
        for name in self.limit_flags:
            said |= inner.info.get(name, 0) > 0
        return said & (inner.done > 0)

    def is_truncated(self, state: Any, params: Any) -> Array:
        return (state.time >= params.max_steps_in_episode) | self.timed_out(state.inner)

    def get_obs(self, state: Any, params: Any = None, key: Any = None) -> Any:
        obs = state.inner.obs
        if not isinstance(obs, Mapping) or self.revision > 3:
            return obs
        return {name: x for name, x in obs.items() if name != "privileged_state"}

    def description(self) -> dict[str, Any]:
        """What a program needs beside the policy to drive the robot. A robot may state more in its own."""
        described: dict[str, Any] = {}
        if hasattr(self.inner, "dt"):
            described["control_period"] = float(self.inner.dt) * self.time_step
        if model := self.mj_model():
            described["actuators"] = [model.actuator(number).name for number in range(model.nu)]
        own = getattr(self.inner, "description", None)
        return described | (own if isinstance(own, dict) else {})

    def mj_model(self) -> Any:
        """For C MuJoCo, if the robot has one."""
        return getattr(getattr(self.inner, "sys", self.inner), "mj_model", None)

    def action_space(self, params: Any) -> Any:
        own = getattr(self.inner, "action_space", None) if self.revision > 2 else None
        if own is None:
            return spaces.Box(-1.0, 1.0, (self.inner.action_size,))
        return own() if callable(own) else own


def is_robot(made: Any) -> bool:
    return all(hasattr(type(made), name) for name in ("reset", "step", "action_size"))


def without_inner_wrappers(env: Any) -> tuple[Any, int | None]:
    """A copy with no training wrapper under the user's own, and the time limit that one of them had."""
    *wrappers, bare = stack = layers(env, is_robot)
    episode_length = None
    for wrapper, inner in zip(wrappers[::-1], stack[:0:-1], strict=True):
        name = type(wrapper).__name__
        if name == "EpisodeWrapper":
            episode_length = wrapper.episode_length
            bare = Repeating(bare, wrapper.action_repeat)
        elif name not in TRAINING_WRAPPERS:
            if is_a(wrapper, *RESETTING_WRAPPERS):
                raise TypeError(f"its {name} resets by itself, which replays one start. Leave that wrapper out")
            bare = wrapper if bare is inner else around(wrapper, inner, bare)
    return bare, episode_length


def adapt(inner: Any, factory: Callable, max_steps_in_episode: int | None, revision: int) -> tuple[Robot, Any]:
    """The wrappers for brax's own trainers come off, as they replay one start and hide the final observation."""
    if "brax.fluid" in sys.modules:
        brax.mend_fluids()
    if getattr(inner, "_config", {}).get("impl") == "warp":
        inner = import_module("extra_envs.playground").without_warp(factory)
    config = getattr(inner, "_config", {})
    if config.get("impl") == "warp":
        raise ValueError('it runs on Warp. Load it with config_overrides={"impl": "jax"}')
    episode_length = action_repeat = None
    while type(inner).__name__ in TRAINING_WRAPPERS:
        episode_length = vars(inner).get("episode_length", episode_length)
        action_repeat = vars(inner).get("action_repeat", action_repeat)
        inner = inner.env
    if revision > 2:
        if inner.action_size == 0:
            raise ValueError("its model has no actuators, so there is nothing to control")
        inner, inner_length = without_inner_wrappers(inner)
        if inner_length:
            episode_length = min(inner_length, episode_length or inner_length)
            action_repeat = action_repeat or 1
    if revision < 3 or not hasattr(inner, "action_space"):
        for note in unreached_ranges(layers(inner, is_robot)):
            print(note, flush=True)
    randomization_fn = getattr(inner, "randomization_fn", None) if revision > 3 else None
    robot = Robot(inner, action_repeat or config.get("action_repeat", 1), revision, randomization_fn)
    return robot, limit(max_steps_in_episode or episode_length or config.get("episode_length", DEFAULT_LIMIT))

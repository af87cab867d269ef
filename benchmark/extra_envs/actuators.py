"""Whether actions in [-1, 1] can reach the whole range of a robot's actuators."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from extra_envs.layers import changed, rewrapped


def control_ranges(robot: Any) -> np.ndarray:
    """[actuators, 2]. One without a limit counts as [-1, 1]."""
    if hasattr(robot, "sys"):
        ranges = np.asarray(robot.sys.actuator.ctrl_range)
        return np.where(np.isfinite(ranges), ranges, [-1, 1])
    if hasattr(robot, "mj_model"):
        return np.where(robot.mj_model.actuator_ctrllimited[:, None], robot.mj_model.actuator_ctrlrange, [-1, 1])
    return np.zeros((0, 2))


def controls(stack: list[Any], actions: np.ndarray) -> list[np.ndarray]:
    """What the physics is given for each action, in an episode's first step. Empty if that cannot be seen."""
    seen: list[Any] = []

    def pipeline_step(physics: Any, control: Any) -> Any:  # brax's, without the physics
        jax.debug.callback(seen.append, control)
        return physics

    env = rewrapped(stack, changed(stack[-1], pipeline_step=pipeline_step))[0]

    @jax.jit
    def first_control(action: jax.Array) -> Any:
        state = env.step(env.reset(jax.random.key(0)), action)
        return getattr(getattr(state, "data", None), "ctrl", None)  # Playground's

    found = []
    for action in actions:
        seen.clear()
        control = first_control(action)
        jax.effects_barrier()
        found += seen[:1] if control is None else [control]
    return [np.asarray(control) for control in found]


def unreached_ranges(stack: list[Any]) -> Iterator[str]:
    """A note for the actuators that get the action as it is, and go further. `stack` is a robot in its wrappers."""
    ranges = control_ranges(stack[-1])
    wide = np.abs(ranges).max(-1) > 1
    if not wide.any() or len(ranges) != stack[0].action_size:
        return
    actions = np.array([[-1], [1]], np.float32).repeat(len(ranges), axis=1)
    given = controls(stack, actions)
    if np.shape(given) != actions.shape:
        return
    unreached = wide & np.isclose(given, actions).all(0)
    if unreached.any():
        names = ", ".join(f"{i} ({ranges[i, 0]:g} to {ranges[i, 1]:g})" for i in np.flatnonzero(unreached))
        yield (
            f"Note: actions lie in [-1, 1] and are passed on as they are, so they never reach the range of actuator "
            f"{names}. Scale them in `step`, or give the robot an `action_space`."
        )

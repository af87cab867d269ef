"""A team's tracking data: a state as a tracker reports it, and a task's observation from such a report alone."""

from typing import Any

import jax
import jax.numpy as jnp

from ssl_env.base import State, Task
from ssl_env.geometry import Vec, direction
from ssl_env.physics import CONTROL_DT, Ball, Robot, World

Frame = dict[str, jax.Array]

BODY = {"x": "m", "y": "m", "heading": "rad", "vx": "m/s", "vy": "m/s", "turn_rate": "rad/s"}
FIELDS = {  # each entry that a frame may have: its values in order, with their units, in the field's frame
    "robot": BODY,
    "keeper": BODY,
    "ball": {"x": "m", "y": "m", "vx": "m/s", "vy": "m/s"},
    "target": {"x": "m", "y": "m"},
    "target_heading": {"heading": "rad"},
    "held_time": {"held_time": "s"},
    "dribble_length": {"dribble_length": "m"},
}
COMMAND_UNITS = {"forward": "m/s", "left": "m/s", "angular": "rad/s", "kick": "m/s", "dribbler": "share of full grip"}


def _heading(facing: Vec) -> jax.Array:
    return jnp.arctan2(facing.y, facing.x)


def _report(robot: Robot) -> list:
    return [robot.pos.x, robot.pos.y, _heading(robot.facing), robot.vel.x, robot.vel.y, robot.turn_rate]


def track(task: Task, state: State) -> Frame:
    """The entries that a task names in `tracked`, without error."""
    ball = state.ball
    values = {
        "robot": _report(state.robot),
        "keeper": _report(state.world.robots[-1]),
        "ball": [ball.pos.x, ball.pos.y, ball.vel.x, ball.vel.y],
        "target": [state.target.x, state.target.y],
        "target_heading": [_heading(state.target_facing)],
        "held_time": [state.held_steps * CONTROL_DT],
        "dribble_length": [jnp.where(state.dribbling, (ball.pos - state.dribble_start).norm(), 0.0)],
    }
    return {name: jnp.array(values[name], jnp.float32) for name in task.tracked}


def _robot(values: jax.Array) -> Robot:
    x, y, heading, vx, vy, turn_rate = values
    return Robot(Vec(x, y), direction(heading), Vec(vx, vy), turn_rate)


def believed(frame: Frame) -> State:
    """The state that a frame shows. What it lacks counts as zero, and the physics as the default."""
    full = {name: jnp.zeros(len(values)) for name, values in FIELDS.items()} | frame
    ball = Ball(Vec(*full["ball"][:2]), Vec(*full["ball"][2:]))
    return State(
        time=0,
        world=World(tuple(_robot(frame[name]) for name in ("robot", "keeper") if name in frame), ball),
        target=Vec(*full["target"]),
        target_facing=direction(full["target_heading"][0]),
        held_steps=full["held_time"][0] / CONTROL_DT,
        dribbling="dribble_length" in frame,
        dribble_start=ball.pos - Vec(full["dribble_length"][0], 0.0),
    )


def features(task: Any, frame: Frame) -> jax.Array:
    """The task's observation."""
    state = believed(frame)
    found = task.features(state)
    if "recent_commands" in frame:
        found += task.command_features(state, frame["recent_commands"])
    return jnp.concatenate([jnp.asarray(x, jnp.float32).ravel() for x in jax.tree.leaves(found)])

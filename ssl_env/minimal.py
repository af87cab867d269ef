"""The `Reach` task as two plain functions in the world frame. Unbatched: jit and vmap them yourself."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from ssl_env.base import State
from ssl_env.geometry import BALL_RADIUS, Scalar, Vec
from ssl_env.physics import Command, strongly_typed
from ssl_env.registry import make

KICK_SPEED = 5.0
Env = State
_TASK, _PARAMS = make("Reach")


class Action(NamedTuple):
    target_vel: jax.Array  # [2], m/s
    kick: jax.Array | bool | float = False  # true, or above 0.5
    angular_vel: Scalar = 0.0  # rad/s, counter-clockwise


class Observation(NamedTuple):
    pos: jax.Array  # [2]
    orientation: jax.Array
    vel: jax.Array  # [2]
    angular_vel: jax.Array
    ball_pos: jax.Array  # [3]; the ball never leaves the ground
    ball_vel: jax.Array  # [3]


def _observe(env: Env) -> Observation:
    robot, ball = env.robot, env.ball
    return Observation(
        pos=jnp.array([robot.pos.x, robot.pos.y]),
        orientation=jnp.arctan2(robot.facing.y, robot.facing.x),
        vel=jnp.array([robot.vel.x, robot.vel.y]),
        angular_vel=jnp.asarray(robot.turn_rate),
        ball_pos=jnp.array([ball.pos.x, ball.pos.y, BALL_RADIUS]),
        ball_vel=jnp.array([ball.vel.x, ball.vel.y, 0.0]),
    )


def new_env(key: jax.Array) -> tuple[Env, Observation]:
    _, env = _TASK.reset_env(key, _PARAMS)
    return env, _observe(env)


def step_env(env: Env, action: Action) -> tuple[Env, Observation, jax.Array, jax.Array]:
    """Advance 25 ms. Returns (env, observation, reward, done), and does not reset."""
    target_vel = jnp.asarray(action.target_vel, float)
    if target_vel.shape != (2,):
        raise ValueError(f"target_vel must have shape (2,), not {target_vel.shape}: use vmap for a batch")
    vel = Vec(*target_vel).to_local(env.robot.facing)
    command = Command(vel.x, vel.y, action.angular_vel, jnp.where(action.kick > 0.5, KICK_SPEED, 0.0))
    after = strongly_typed(_TASK.advance(env, command, _PARAMS).replace(time=env.time + 1))
    success = _TASK.succeeded(after)
    reward = _TASK.reward(env, after, success, _TASK.failed(after))
    return after, _observe(after), reward, success | _TASK.is_truncated(after, _PARAMS)

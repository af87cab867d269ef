"""A scripted controller for each task: the baseline that a learned policy should match."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from ssl_env.base import Params, State
from ssl_env.geometry import GOAL, ZERO, Scalar, Vec, where
from ssl_env.physics import MAX_KICK, Command, in_mouth
from ssl_env.registry import make
from ssl_env.tasks import nearest_on_path


def _braking_speed(distance: Scalar, acceleration: Scalar) -> jax.Array:
    """A speed from which there is room to stop, and proportional close in so that it settles."""
    return jnp.minimum(jnp.sqrt(1.5 * acceleration * distance), 8.0 * distance)


def _approach(offset: Vec, params: Params) -> Vec:
    return offset.unit() * _braking_speed(offset.norm(), params.max_acceleration)


def _steer(state: State, vel: Vec, look: Vec, params: Params, gentle: jax.Array | bool = False) -> Command:
    """Drive at a world velocity and turn towards `look`; `gentle` turns slowly enough to keep the ball."""
    facing = state.robot.facing
    turn = facing.angle_to(look)
    rate = _braking_speed(jnp.abs(turn), params.max_turn_acceleration)
    rate = jnp.minimum(rate, jnp.where(gentle, 3.0, params.max_turn_rate))
    local = vel.capped(params.max_speed).to_local(facing)
    return Command(local.x, local.y, jnp.sign(turn) * rate, dribbler=1.0)


def _fetch_velocity(state: State, params: Params) -> Vec:
    """Match the ball's velocity and close in on it, but keep off until the dribbler faces it."""
    robot, ball = state.robot, state.ball
    offset = ball.pos - robot.pos
    standoff = 0.07 + 0.2 * jnp.minimum(jnp.abs(robot.facing.angle_to(offset)), 1.0)
    return ball.vel + _approach(offset - offset.unit() * standoff, params)


def _go_to_pose(state: State, params: Params) -> Command:
    return _steer(state, _approach(state.target - state.robot.pos, params), state.target_facing, params)


def _intercept(state: State, params: Params) -> Command:
    robot, ball = state.robot, state.ball
    incoming = ball.vel.dot((robot.pos - ball.pos).unit()) > 0.5
    sideways = ball.vel.unit().left()
    block = _approach(sideways * (nearest_on_path(state) - robot.pos).dot(sideways), params)
    # Back away from a fast ball just before it arrives, to soften the rebound.
    arriving = (ball.pos - robot.seat).norm() < 0.3 * ball.vel.norm()
    block = block + where(arriving, ball.vel * 0.3, ZERO)
    vel = where(incoming, block, _fetch_velocity(state, params))
    vel = where(in_mouth(robot, ball), ZERO, vel)
    return _steer(state, vel, where(incoming, ball.vel * -1.0, ball.pos - robot.pos), params)


def _shoot(state: State, params: Params) -> Command:
    (robot, keeper), ball = state.world.robots, state.ball
    has_ball = in_mouth(robot, ball)
    # The keeper stands on the ball's side of the goal, so aim inside the other post.
    aim = GOAL + Vec(0.0, jnp.where(keeper.pos.y > 0, -0.42, 0.42)) - robot.pos
    vel = where(has_ball | (ball.vel.norm() > 2.0), ZERO, _fetch_velocity(state, params))
    command = _steer(state, vel, where(has_ball, aim, ball.pos - robot.pos), params, has_ball)
    ready = (jnp.abs(robot.facing.angle_to(aim)) < 0.015) & (robot.vel.norm() < 0.1)
    return command.replace(kick=jnp.where(ready, MAX_KICK, 0.0))


def _ball_placement(state: State, params: Params) -> Command:
    robot, ball = state.robot, state.ball
    has_ball, offset = in_mouth(robot, ball), state.target - ball.pos
    done = (offset.norm() < 0.08) & (ball.vel.norm() < 0.1)
    ahead = state.target - robot.pos
    carry = where(jnp.abs(robot.facing.angle_to(ahead)) < 0.5, _approach(offset, params), ZERO)
    vel = where(done, robot.facing * -0.5, where(has_ball, carry, _fetch_velocity(state, params)))
    look = where(has_ball & (offset.norm() > 0.08), ahead, ball.pos - robot.pos)
    return _steer(state, vel, look, params, has_ball).replace(dribbler=jnp.where(done, 0.0, 1.0))


def _reach(state: State, params: Params) -> Command:
    # The velocity term makes up for the lag of this task's controller.
    vel = (state.target - state.robot.pos) * 4.0 - state.robot.vel
    return _steer(state, vel, state.robot.facing, params)


_CONTROLLERS = {
    "GoToPose": _go_to_pose,
    "Intercept": _intercept,
    "Shoot": _shoot,
    "BallPlacement": _ball_placement,
    "Reach": _reach,
}


def scripted(name: str) -> Callable[[State, Params], jax.Array]:
    """The task's controller, a pure function (state, params) -> action. It reads the true state."""
    controls = make(name)[0].controls

    def act(state: State, params: Params) -> jax.Array:
        command = _CONTROLLERS[name.removesuffix("Real")](state, params)
        return jnp.array([getattr(command, control) for control in controls], jnp.float32)

    return act

"""The five tasks: where each starts, what the robot sees, what it is paid for and when it ends."""

import math

import jax
import jax.numpy as jnp
from flax import struct

from ssl_env import physics
from ssl_env.base import Params, State, Task
from ssl_env.geometry import (
    BALL_RADIUS,
    GOAL,
    GOAL_HALF_WIDTH,
    HALF_LENGTH,
    ROBOT_RADIUS,
    ZERO,
    Scalar,
    Vec,
    direction,
    in_defence_area,
    in_goal,
    out_of_field,
    where,
)
from ssl_env.physics import CONTROL_DT, Ball, Command, Physics, Robot, World, ball_gap, in_mouth

HOLD_STEPS = 8  # 0.2 s
MAX_DRIBBLE = 1.0
SEPARATION = 0.05  # the clearance that ends a dribble, and that a placed ball needs
PLACEMENT_TOLERANCE = 0.15
KEEPER_X = HALF_LENGTH - 0.15


def near(error: Scalar, scale: float) -> Scalar:
    """1 at no error and 1/2 at `scale`: steepest where precision matters."""
    return scale / (scale + error)


def _zoom(vector: Vec, scale: float) -> Vec:
    """Magnifies a vector shorter than `scale`, and gives only the direction of a long one."""
    return vector * jax.lax.rsqrt(vector.dot(vector) + scale**2)


def _anywhere(u: jax.Array) -> Vec:
    return Vec(4.0 * u[0], 2.5 * u[1])


def _apart(point: Vec, other: Vec) -> Vec:
    """`point`, or a spot 1 m from `other` towards the halfway line if the two are within 0.5 m."""
    return where((point - other).norm() < 0.5, other - Vec(jnp.copysign(1.0, other.x), 0.0), point)


def _motion_features(robot: Robot) -> list[Scalar | Vec]:
    vel = robot.vel.to_local(robot.facing)
    return [vel, _zoom(vel, 0.3), robot.turn_rate]


def _offset_features(robot: Robot, offset: Vec, scale: float) -> list[Scalar | Vec]:
    local = offset.to_local(robot.facing)
    return [local, _zoom(local, scale)]


def _ball_features(robot: Robot, ball: Ball) -> list[Scalar | Vec]:
    return [
        *_offset_features(robot, ball.pos - robot.seat, 0.1),
        (ball.pos - robot.pos).unit().to_local(robot.facing),
        ball.vel.to_local(robot.facing),
        _zoom((ball.vel - robot.vel).to_local(robot.facing), 0.5),
        in_mouth(robot, ball),
    ]


def _bearing(robot: Robot, point: Vec) -> jax.Array:
    return jnp.abs(robot.facing.angle_to(point - robot.pos))


def fetch_potential(robot: Robot, ball: Ball) -> jax.Array:
    """At most 1, with the ball on the dribbler."""
    distance = (ball.pos - robot.seat).norm()
    return near(distance, 0.15) - 0.5 * distance - 0.3 * _bearing(robot, ball.pos)


def _count_hold(state: State, command: Command) -> State:
    slip = (state.ball.vel - state.robot.velocity_at(state.ball.pos)).norm()
    held = in_mouth(state.robot, state.ball) & (command.dribbler > 0) & (slip < 0.3)
    return state.replace(held_steps=jnp.where(held, state.held_steps + 1, 0))


def nearest_on_path(state: State) -> Vec:
    """The point closest to the dribbler on the line that the ball has yet to roll."""
    ball, heading = state.ball, state.ball.vel.unit()
    remaining = ball.vel.dot(ball.vel) / (2 * state.physics.roll_deceleration)
    return ball.pos + heading * jnp.clip((state.robot.seat - ball.pos).dot(heading), 0.0, remaining)


class GoToPose(Task):
    """Stop at a position with a given heading."""

    controls = ("forward", "left", "angular")
    seconds = 6.0
    start_draws = 6
    tracked = ("robot", "target", "target_heading")
    has_ball = False
    target_radius = 0.12

    def start(self, u: jax.Array, constants: Physics) -> State:
        robot = Robot(_anywhere(u[0:2]), direction(math.pi * u[2]))
        return State(0, World((robot,), Ball(ZERO)), _anywhere(u[3:5]), direction(math.pi * u[5]))

    def features(self, state: State) -> list[Scalar | Vec]:
        robot = state.robot
        turn = robot.facing.angle_to(state.target_facing)
        return [
            *_motion_features(robot),
            *_offset_features(robot, state.target - robot.pos, 0.2),
            state.target_facing.to_local(robot.facing),
            jnp.tanh(turn / 0.3),
        ]

    def _errors(self, state: State) -> tuple[jax.Array, jax.Array, jax.Array]:
        robot = state.robot
        turn = jnp.abs(robot.facing.angle_to(state.target_facing))
        return (state.target - robot.pos).norm(), turn, robot.vel.norm()

    def potential(self, state: State) -> Scalar:
        distance, turn, speed = self._errors(state)
        return near(distance, 0.2) * (2 + near(speed, 0.5)) + near(turn, 0.3) - distance - 0.5 * turn

    def succeeded(self, state: State) -> jax.Array:
        distance, turn, speed = self._errors(state)
        return (distance < 0.05) & (turn < 0.1) & (speed < 0.1)


class Intercept(Task):
    """Get in the way of a passing ball and hold it on the dribbler."""

    controls = ("forward", "left", "angular", "dribbler")
    seconds = 5.0
    start_draws = 8
    tracked: tuple[str, ...] = ("robot", "ball", "held_time")

    def start(self, u: jax.Array, constants: Physics) -> State:
        # Built backwards from a meeting point where the robot has time to arrive and stop.
        heading, speed, seconds = direction(math.pi * u[0]), 2.5 + 1.5 * u[1], 1.05 + 0.15 * u[2]
        rolling = jnp.minimum(seconds, speed / constants.roll_deceleration)
        length = speed * rolling - constants.roll_deceleration * rolling**2 / 2
        meeting = Vec(1.5 * u[3], 0.2 * u[4]) + heading * (0.4 * length)
        reach = jnp.minimum(constants.max_acceleration * seconds / 4, constants.max_speed / 2) * seconds
        aside = jnp.minimum(0.75 * reach, 1.0) * u[5]
        robot = Robot(meeting + heading.left() * aside + heading * (0.1 + 0.1 * u[6]), direction(math.pi * u[7]))
        return State(0, World((robot,), Ball(meeting - heading * length, heading * speed, heading * speed)))

    def advance(self, state: State, command: Command, params: Params) -> State:
        return _count_hold(super().advance(state, command, params), command)

    def features(self, state: State) -> list[Scalar | Vec]:
        robot = state.robot
        return [
            *_motion_features(robot),
            *_ball_features(robot, state.ball),
            *_offset_features(robot, nearest_on_path(state) - robot.seat, 0.1),
            state.held_steps * CONTROL_DT,
        ]

    def potential(self, state: State) -> Scalar:
        # Bounded, so that a ball which gets away does not cost more the longer it stays in play.
        robot, ball = state.robot, state.ball
        miss = (nearest_on_path(state) - robot.seat).norm()
        lined_up = 2 * near(miss, 1.0) + near(miss, 0.1) + 1.5 * near(_bearing(robot, ball.pos), 1.0)
        return lined_up + near((ball.pos - robot.seat).norm(), 0.3) + state.held_steps / HOLD_STEPS

    def succeeded(self, state: State) -> jax.Array:
        return (state.held_steps >= HOLD_STEPS) & ~self.failed(state)

    def failed(self, state: State) -> jax.Array:
        return out_of_field(state.ball.pos)


@struct.dataclass
class ShootParams(Params):
    keeper_speed: Scalar = 0.75


def _keeper_spot(ball: Ball) -> Vec:
    """Where a shot would cross the keeper's line; otherwise between the ball and the middle of the goal."""
    path = where(ball.vel.x > 1.5, ball.vel, GOAL - ball.pos)
    y = ball.pos.y + path.y * (KEEPER_X - ball.pos.x) / jnp.maximum(path.x, 0.1)
    return Vec(KEEPER_X, jnp.clip(y, -0.4, 0.4))


class Shoot(Task):
    """Fetch the ball and score past a keeper, within the rules."""

    controls = ("forward", "left", "angular", "kick", "dribbler")
    seconds = 10.0
    start_draws = 5
    tracked: tuple[str, ...] = ("robot", "keeper", "ball", "dribble_length")
    params_class: type[Params] = ShootParams

    def start(self, u: jax.Array, constants: Physics) -> State:
        ball = Ball(Vec(2.25 + 0.75 * u[0], 1.5 * u[1]))
        robot = Robot(_apart(Vec(1.5 + 1.5 * u[2], 2.0 * u[3]), ball.pos), direction(math.pi * u[4]))
        return State(0, World((robot, Robot(_keeper_spot(ball), Vec(-1.0, 0.0))), ball))

    def advance(self, state: State, command: Command, params: ShootParams) -> State:
        keeper = state.world.robots[1]
        vel = ((_keeper_spot(state.ball) - keeper.pos) * 8.0).capped(params.keeper_speed)
        vel = vel.to_local(keeper.facing)
        world = physics.step(state.world, (command, Command(vel.x, vel.y)), state.physics)
        robot = world.robots[0]
        return state.replace(
            world=world,
            dribbling=(state.dribbling | robot.touched) & (ball_gap(robot, world.ball) < SEPARATION),
            dribble_start=where(state.dribbling, state.dribble_start, state.ball.pos),
        )

    def _dribbled(self, state: State) -> jax.Array:
        return jnp.where(state.dribbling, (state.ball.pos - state.dribble_start).norm(), 0.0)

    def features(self, state: State) -> list[Scalar | Vec]:
        (robot, keeper), ball = state.world.robots, state.ball
        post = Vec(0.0, GOAL_HALF_WIDTH)
        sights = [(point - ball.pos).unit() for point in (GOAL + post, GOAL - post, keeper.pos)]
        return [
            *_motion_features(robot),
            *_ball_features(robot, ball),
            (GOAL - robot.pos).to_local(robot.facing),
            Vec(1.0, 0.0).to_local(robot.facing),
            (keeper.pos - robot.pos).to_local(robot.facing),
            keeper.vel.to_local(robot.facing),
            *[jnp.tanh(robot.facing.cross(sight) / 0.2) for sight in sights],
            self._dribbled(state),
        ]

    def potential(self, state: State) -> Scalar:
        robot, ball = state.robot, state.ball
        off_line = jnp.abs((ball.pos - robot.pos).angle_to(GOAL - robot.pos))
        # A shot on target makes up for giving the ball away, or holding it would pay better than trying.
        crossing = ball.pos.y + ball.vel.y * (HALF_LENGTH - ball.pos.x) / jnp.maximum(ball.vel.x, 0.1)
        wide = jnp.maximum(jnp.abs(crossing) - GOAL_HALF_WIDTH, 0.0)
        shot = jnp.maximum(ball.vel.x, 0.0) / physics.MAX_KICK * near(wide, 0.5)
        return fetch_potential(robot, ball) - 0.5 * off_line - (GOAL - ball.pos).norm() + 2 * shot

    def _fouled(self, state: State) -> jax.Array:
        area_touch = in_defence_area(state.robot.pos, ROBOT_RADIUS) & state.robot.touched
        return area_touch | (self._dribbled(state) > MAX_DRIBBLE)

    def succeeded(self, state: State) -> jax.Array:
        return in_goal(state.ball.pos) & ~self._fouled(state)

    def failed(self, state: State) -> jax.Array:
        ball = state.ball
        keepers_ball = in_defence_area(ball.pos, BALL_RADIUS) & (ball.vel.norm() < 0.1)
        return self._fouled(state) | ((out_of_field(ball.pos) | keepers_ball) & ~in_goal(ball.pos))


class BallPlacement(Task):
    """Bring the ball to a target, leave it at rest and stand clear. Dribbling has no limit here."""

    controls = ("forward", "left", "angular", "dribbler")
    seconds = 15.0
    start_draws = 7
    target_radius = PLACEMENT_TOLERANCE

    def start(self, u: jax.Array, constants: Physics) -> State:
        ball = _anywhere(u[0:2])
        robot = Robot(_apart(_anywhere(u[2:4]), ball), direction(math.pi * u[4]))
        return State(0, World((robot,), Ball(ball)), _apart(_anywhere(u[5:7]), ball))

    def _placed(self, state: State) -> jax.Array:
        return (state.target - state.ball.pos).norm() < PLACEMENT_TOLERANCE

    def features(self, state: State) -> list[Scalar | Vec]:
        robot, ball = state.robot, state.ball
        return [
            *_motion_features(robot),
            *_ball_features(robot, ball),
            *_offset_features(robot, state.target - ball.pos, 0.3),
            self._placed(state),
        ]

    def potential(self, state: State) -> Scalar:
        robot, ball = state.robot, state.ball
        distance = (state.target - ball.pos).norm()
        fetch = fetch_potential(robot, ball) + 0.5 * in_mouth(robot, ball)
        # On the target, fetching counts as done, so that letting go costs nothing.
        release = 1.5 + near(ball.vel.norm(), 0.2) * (1 + jnp.minimum(ball_gap(robot, ball) / SEPARATION, 1))
        return 2 * near(distance, 0.3) - distance + jnp.where(self._placed(state), release, fetch)

    def succeeded(self, state: State) -> jax.Array:
        resting = state.ball.vel.norm() < 0.02
        return self._placed(state) & resting & (ball_gap(state.robot, state.ball) >= SEPARATION)

    def failed(self, state: State) -> jax.Array:
        return out_of_field(state.ball.pos)


class Reach(Task):
    """Drive to (3, 2): the task of the minimal interface, with its softer velocity controller."""

    controls = ("forward", "left")
    seconds = 10.0
    start_draws = 2
    tracked = ("robot", "target")
    target_radius = 0.1

    @property
    def default_params(self) -> Params:
        return super().default_params.replace(max_acceleration=5.0)

    def start(self, u: jax.Array, constants: Physics) -> State:
        return State(0, World((Robot(Vec(-2.1 + 1.9 * u[0], 3.0 * u[1])),), Ball(ZERO)), Vec(3.0, 2.0))

    def advance(self, state: State, command: Command, params: Params | None) -> State:
        # An acceleration of 4 x (target - velocity), integrated over the control period.
        vel = state.robot.vel.to_local(state.robot.facing)
        wanted = Vec(command.forward, command.left).capped(state.physics.max_speed)
        vel = vel + (wanted - vel) * (1 - math.exp(-4 * CONTROL_DT))
        return super().advance(state, command.replace(forward=vel.x, left=vel.y), params)

    def features(self, state: State) -> list[Scalar | Vec]:
        robot = state.robot
        return [robot.vel.to_local(robot.facing), *_offset_features(robot, state.target - robot.pos, 0.2)]

    def reward(self, before: State, after: State, success: jax.Array, failure: jax.Array) -> jax.Array:
        return -(after.target - after.robot.pos).norm()

    def succeeded(self, state: State) -> jax.Array:
        return (state.target - state.robot.pos).norm() < self.target_radius

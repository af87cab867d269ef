"""Planar robots, ball, walls and goals in SI units. `step` advances one world by one control period."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import struct

from ssl_env.geometry import (
    BALL_RADIUS,
    GOAL_DEPTH,
    GOAL_HALF_WIDTH,
    GOAL_WALL,
    HALF_LENGTH,
    HALF_WIDTH,
    KICKER_HALF_WIDTH,
    ROBOT_FACE,
    ROBOT_RADIUS,
    WALL_MARGIN,
    ZERO,
    Scalar,
    Vec,
    direction,
    where,
)

CONTROL_DT = 0.025
SUBSTEPS = 6
DT = CONTROL_DT / SUBSTEPS
MAX_KICK = 6.5  # the league's limit on ball speed
MIN_KICK = 1.0  # a weaker command is no kick, so that a noisy policy can hold its fire
KICKER_RECHARGE = 0.1
SEAT = ROBOT_FACE + BALL_RADIUS  # from the robot's centre to a ball that touches the dribbler
MOUTH_DEPTH = 0.015  # how far beyond the seat the kicker and the dribbler still reach
CENTRING_RATE = 20.0  # 1/s, at which the dribbler draws the ball to the seat

T = TypeVar("T")
# A convex obstacle: the ball's centre -> (gap between the surfaces, outward normal).
Shape = Callable[[Vec], tuple[jax.Array, Vec]]


@struct.dataclass
class Physics:
    """The constants that may be traced, and so differ between the worlds of a batch."""

    max_speed: Scalar = 3.0
    max_acceleration: Scalar = 3.0
    max_turn_rate: Scalar = 10.0
    max_turn_acceleration: Scalar = 50.0
    slide_deceleration: Scalar = 3.0
    roll_deceleration: Scalar = 0.4
    roll_ratio: Scalar = 0.7  # the share of its speed at which a kicked ball starts to roll
    dribbler_acceleration: Scalar = 6.0
    hull_restitution: Scalar = 0.6
    dribbler_restitution: Scalar = 0.2
    wall_restitution: Scalar = 0.3
    goal_restitution: Scalar = 0.1


class Command(struct.PyTreeNode):
    """The league's command: m/s in the robot's frame, rad/s, m/s, and the dribbler's power in [0, 1]."""

    forward: Scalar = 0.0
    left: Scalar = 0.0
    angular: Scalar = 0.0
    kick: Scalar = 0.0
    dribbler: Scalar = 0.0


class Robot(struct.PyTreeNode):
    pos: Vec
    facing: Vec = Vec(1.0, 0.0)  # the heading as a unit vector
    vel: Vec = ZERO
    turn_rate: Scalar = 0.0
    recharge: Scalar = 0.0  # seconds until the kicker can fire
    touched: jax.Array | bool = False  # it touched the ball during the last control period

    @property
    def seat(self) -> Vec:
        return self.pos + self.facing * SEAT

    def velocity_at(self, point: Vec) -> Vec:
        return self.vel + (point - self.pos).left() * self.turn_rate


class Ball(struct.PyTreeNode):
    pos: Vec
    vel: Vec = ZERO
    spin: Vec = ZERO  # as the velocity at which this spin would roll: equal to `vel` when rolling


class World(struct.PyTreeNode):
    robots: tuple[Robot, ...]
    ball: Ball


def strongly_typed(tree: T) -> T:
    """Turn Python numbers and weakly typed leaves into arrays, so that jit and scan see one signature."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), tree)


def _stage(function: Callable[..., T]) -> Callable[..., T]:
    """Compute a result once. Left alone, XLA repeats it in every consumer, at half the speed on a CPU."""

    @wraps(function)
    def staged(*args: Any) -> T:
        return jax.lax.optimization_barrier(function(*args))

    return staged


def robot_shape(facing: Vec, offset: Vec) -> tuple[jax.Array, Vec]:
    """A disc with a flat front, for a ball at `offset` from its centre."""
    hull, face = offset.norm() - ROBOT_RADIUS, offset.dot(facing) - ROBOT_FACE
    return jnp.maximum(hull, face) - BALL_RADIUS, where(face > hull, facing, offset.unit())


def ball_gap(robot: Robot, ball: Ball) -> jax.Array:
    """The clearance between the robot and the ball."""
    return robot_shape(robot.facing, ball.pos - robot.pos)[0]


def in_mouth(robot: Robot, ball: Ball) -> jax.Array:
    """The ball is within reach of the kicker and the dribbler: what a robot's light barrier reports."""
    local = (ball.pos - robot.pos).to_local(robot.facing)
    return (jnp.abs(local.y) <= KICKER_HALF_WIDTH) & (local.x > 0) & (local.x <= SEAT + MOUTH_DEPTH)


def _goal_wall(back: bool, radius: float, point: Vec) -> tuple[jax.Array, Vec]:
    """The back or the nearer side wall of the nearer goal, with round ends, for a disc of `radius`."""
    half = GOAL_WALL / 2
    front, rear, side = HALF_LENGTH + half, HALF_LENGTH + GOAL_DEPTH + half, GOAL_HALF_WIDTH + half
    if back:
        nearest = Vec(jnp.copysign(rear, point.x), jnp.clip(point.y, -side, side))
    else:
        along = jnp.clip(jnp.abs(point.x), front, rear)
        nearest = Vec(jnp.copysign(along, point.x), jnp.copysign(side, point.y))
    offset = point - nearest
    return offset.norm() - half - radius, offset.unit()


def _inside_walls(point: Vec, radius: float) -> Vec:
    x, y = HALF_LENGTH + WALL_MARGIN - radius, HALF_WIDTH + WALL_MARGIN - radius
    return Vec(jnp.clip(point.x, -x, x), jnp.clip(point.y, -y, y))


@_stage
def _drive(robot: Robot, velocity: Vec, turn_rate: Scalar, physics: Physics) -> Robot:
    vel = robot.vel + (velocity - robot.vel).capped(physics.max_acceleration * DT)
    limit = physics.max_turn_acceleration * DT
    turn_rate = robot.turn_rate + jnp.clip(turn_rate - robot.turn_rate, -limit, limit)
    angle = (robot.turn_rate + turn_rate) * (DT / 2)
    # (1, tan) by its series: exact to float32 at these angles, and far cheaper than sin and cos.
    facing = Vec(1.0, angle + angle**3 / 3).to_world(robot.facing).unit()
    return robot.replace(
        pos=robot.pos + (robot.vel + vel) * (DT / 2),
        facing=facing,
        vel=vel,
        turn_rate=turn_rate,
        recharge=jnp.maximum(robot.recharge - DT, 0.0),
    )


@_stage
def _block(robot: Robot, gap: jax.Array, normal: Vec) -> Robot:
    """Move a robot out of an obstacle and stop its motion into it."""
    inward = jnp.where(gap < 0, jnp.minimum(robot.vel.dot(normal), 0.0), 0.0)
    return robot.replace(pos=robot.pos - normal * jnp.minimum(gap, 0.0), vel=robot.vel - normal * inward)


@_stage
def _confine(robot: Robot) -> Robot:
    for back in (False, True):
        robot = _block(robot, *_goal_wall(back, ROBOT_RADIUS, robot.pos))
    pos = _inside_walls(robot.pos, ROBOT_RADIUS)
    vel = Vec(
        jnp.where((pos.x - robot.pos.x) * robot.vel.x < 0, 0.0, robot.vel.x),
        jnp.where((pos.y - robot.pos.y) * robot.vel.y < 0, 0.0, robot.vel.y),
    )
    return robot.replace(pos=pos, vel=vel)


@_stage
def _separate(a: Robot, b: Robot) -> tuple[Robot, Robot]:
    """An inelastic collision of equal discs."""
    offset = a.pos - b.pos
    normal, overlap = offset.unit(), jnp.maximum(2 * ROBOT_RADIUS - offset.norm(), 0.0)
    closing = jnp.where(overlap > 0, jnp.maximum((b.vel - a.vel).dot(normal), 0.0), 0.0)
    shift, impulse = normal * (overlap / 2), normal * (closing / 2)
    return a.replace(pos=a.pos + shift, vel=a.vel + impulse), b.replace(pos=b.pos - shift, vel=b.vel - impulse)


@_stage
def _roll(ball: Ball, physics: Physics) -> Ball:
    """Slide until the contact point is at rest, then roll. Both phases are integrated exactly."""
    slip = ball.vel - ball.spin
    # Friction slows the ball and spins it up, so slip shrinks at slide_deceleration / (1 - roll_ratio).
    sliding = jnp.minimum(slip.norm() * (1 - physics.roll_ratio) / physics.slide_deceleration, DT)
    friction = slip.unit() * (physics.slide_deceleration * sliding)
    vel = ball.vel - friction
    spin = ball.spin + friction * (physics.roll_ratio / (1 - physics.roll_ratio))
    pos = ball.pos + (ball.vel + vel) * (sliding / 2)

    speed = vel.norm()
    rolling = jnp.minimum(speed / physics.roll_deceleration, DT - sliding)
    stops = speed <= physics.roll_deceleration * (DT - sliding)
    final = where(stops, ZERO, vel - vel.unit() * (physics.roll_deceleration * rolling))
    return Ball(pos + (vel + final) * (rolling / 2), final, where(sliding < DT, final, spin))


@_stage
def _handle(robot: Robot, ball: Ball, command: Command, physics: Physics) -> tuple[Robot, Ball]:
    """Apply the dribbler and the kicker."""
    reachable = in_mouth(robot, ball)
    grips = reachable & (command.dribbler > 0)
    wanted = robot.velocity_at(ball.pos) + (robot.seat - ball.pos) * CENTRING_RATE
    pulled = ball.vel + (wanted - ball.vel).capped(command.dribbler * physics.dribbler_acceleration * DT)

    kicks = reachable & (command.kick >= MIN_KICK) & (robot.recharge < DT / 2)
    kicked = (robot.vel + robot.facing * command.kick).capped(MAX_KICK)
    ball = ball.replace(
        vel=where(kicks, kicked, where(grips, pulled, ball.vel)),
        spin=where(kicks, ZERO, where(grips, pulled, ball.spin)),
    )
    recharge = jnp.where(kicks, KICKER_RECHARGE, robot.recharge)
    return robot.replace(recharge=recharge, touched=robot.touched | grips | kicks), ball


def _sweep(shape: Shape, start: Vec, end: Vec, advances: int) -> tuple[jax.Array, Vec]:
    """How far `end` lies behind the surface where the path first meets it, and the normal there.

    A convex shape lies wholly behind each of its tangent planes. Advancing to the plane therefore never
    skips a contact, however fast the ball, and each advance better tells a graze from a near miss.
    """
    move = end - start
    share: Scalar = 0.0
    gap, normal = shape(start)
    for _ in range(advances):
        share = jnp.clip(share + jnp.maximum(gap, 0.0) / jnp.maximum(-move.dot(normal), 1e-9), 0.0, 1.0)
        gap, normal = shape(start + move * share)
    return -gap - (1 - share) * move.dot(normal), normal


@_stage
def _bounce(ball: Ball, depth: jax.Array, normal: Vec, restitution: Scalar, surface: Vec = ZERO) -> Ball:
    """Rebound from a surface moving at `surface`. The impact stops the spin towards it."""
    closing = jnp.where(depth > 0, jnp.maximum((surface - ball.vel).dot(normal), 0.0), 0.0)
    return Ball(
        ball.pos + normal * jnp.maximum(depth, 0.0),
        ball.vel + normal * ((1 + restitution) * closing),
        ball.spin - normal * jnp.where(closing > 0, ball.spin.dot(normal), 0.0),
    )


def _bounce_off_walls(start: Vec, ball: Ball, physics: Physics) -> Ball:
    side, back = partial(_goal_wall, False, BALL_RADIUS), partial(_goal_wall, True, BALL_RADIUS)
    ball = _bounce(ball, *_sweep(side, start, ball.pos, 2), physics.wall_restitution)  # ends in the post
    ball = _bounce(ball, *_sweep(back, start, ball.pos, 0), physics.goal_restitution)
    inward = _inside_walls(ball.pos, BALL_RADIUS) - ball.pos
    ball = _bounce(ball, jnp.abs(inward.x), Vec(jnp.sign(inward.x), 0.0), physics.wall_restitution)
    return _bounce(ball, jnp.abs(inward.y), Vec(0.0, jnp.sign(inward.y)), physics.wall_restitution)


def _move_ball(
    before: World, robots: list[Robot], commands: tuple[Command, ...], physics: Physics
) -> tuple[list[Robot], Ball]:
    """One substep of the ball, while the robots go from where they were `before` to `robots`."""
    start, ball = before.ball.pos, _roll(before.ball, physics)
    for i, (old, robot) in enumerate(zip(before.robots, robots, strict=True)):
        depth, normal = _sweep(partial(robot_shape, robot.facing), start - old.pos, ball.pos - robot.pos, 1)
        on_face = normal.dot(robot.facing) > 0.99  # the hull's normals start 0.56 rad to the side
        restitution = jnp.where(on_face, physics.dribbler_restitution, physics.hull_restitution)
        ball = _bounce(ball, depth, normal, restitution, robot.velocity_at(ball.pos))
        robots[i] = robot.replace(touched=robot.touched | (depth > 0))
    # Walls have the last word: a robot that pins the ball gives way, and cannot press it through.
    ball = _bounce_off_walls(start, ball, physics)
    for i, command in enumerate(commands):
        gap, normal = robot_shape(robots[i].facing, ball.pos - robots[i].pos)
        robot = _block(robots[i], gap + 1e-4, normal * -1.0)  # rounding error is not a pinned ball
        robots[i], ball = _handle(robot, ball, command, physics)
    return robots, ball


def step(world: World, commands: tuple[Command, ...], physics: Physics, with_ball: bool = True) -> World:
    """Advance by CONTROL_DT, with one command per robot. `with_ball=False` takes the ball out of play."""
    setpoints = [
        (
            Vec(command.forward, command.left).capped(physics.max_speed).to_world(robot.facing),
            jnp.clip(command.angular, -physics.max_turn_rate, physics.max_turn_rate),
        )
        for robot, command in zip(world.robots, commands, strict=True)
    ]

    def substep(world: World, _: None) -> tuple[World, None]:
        robots = [_drive(robot, *setpoints[i], physics) for i, robot in enumerate(world.robots)]
        for i in range(len(robots)):
            for j in range(i):
                robots[i], robots[j] = _separate(robots[i], robots[j])
        robots, ball = [_confine(robot) for robot in robots], world.ball
        if with_ball:
            robots, ball = _move_ball(world, robots, commands, physics)
        return World(tuple(robots), ball), None

    world = World(tuple(robot.replace(touched=False) for robot in world.robots), world.ball)
    return jax.lax.scan(substep, strongly_typed(world), length=SUBSTEPS)[0]


def see(key: jax.Array, world: World, scale: Scalar) -> World:
    """The world as a camera reports it: noisy positions and headings. `scale` 1 is a realistic level."""
    noise = scale * jax.random.normal(key, (2 + 3 * len(world.robots),))
    robots = tuple(
        robot.replace(pos=robot.pos + Vec(x, y) * 0.0013, facing=direction(0.01 * turn).to_world(robot.facing))
        for robot, (x, y, turn) in zip(world.robots, noise[2:].reshape(-1, 3), strict=True)
    )
    return World(robots, world.ball.replace(pos=world.ball.pos + Vec(noise[0], noise[1]) * 0.0014))

"""Plane vectors and the league's Division B dimensions, in metres. The origin is the centre spot."""

import jax
import jax.numpy as jnp
from flax import struct

Scalar = jax.Array | float

HALF_LENGTH = 4.5
HALF_WIDTH = 3.0
WALL_MARGIN = 0.3
GOAL_HALF_WIDTH = 0.5
GOAL_DEPTH = 0.18
GOAL_WALL = 0.02  # thickness
AREA_DEPTH = 1.0
AREA_HALF_WIDTH = 1.0
BALL_RADIUS = 0.0215
ROBOT_RADIUS = 0.09
ROBOT_FACE = 0.073  # from the centre to the flat front
KICKER_HALF_WIDTH = 0.04


@struct.dataclass
class Vec:
    """Two scalars. Under vmap each is a contiguous array, which XLA vectorises better than [..., 2]."""

    x: Scalar
    y: Scalar

    def __add__(self, other: "Vec") -> "Vec":
        return Vec(self.x + other.x, self.y + other.y)

    def __sub__(self, other: "Vec") -> "Vec":
        return Vec(self.x - other.x, self.y - other.y)

    def __mul__(self, factor: Scalar) -> "Vec":
        return Vec(self.x * factor, self.y * factor)

    def dot(self, other: "Vec") -> Scalar:
        return self.x * other.x + self.y * other.y

    def cross(self, other: "Vec") -> Scalar:
        return self.x * other.y - self.y * other.x

    def norm(self) -> jax.Array:
        return jnp.sqrt(self.dot(self))

    def unit(self) -> "Vec":
        """The direction; zero stays zero."""
        return self * jax.lax.rsqrt(self.dot(self) + 1e-20)

    def capped(self, limit: Scalar) -> "Vec":
        return self * jnp.minimum(1.0, limit / (self.norm() + 1e-12))

    def left(self) -> "Vec":
        """Turned a quarter turn counter-clockwise."""
        return Vec(-self.y, self.x)

    def to_local(self, facing: "Vec") -> "Vec":
        """The (forward, left) components for a body whose heading is the unit vector `facing`."""
        return Vec(facing.dot(self), facing.cross(self))

    def to_world(self, facing: "Vec") -> "Vec":
        return facing * self.x + facing.left() * self.y

    def angle_to(self, other: "Vec") -> jax.Array:
        """The counter-clockwise angle to `other`, in [-pi, pi]."""
        return jnp.arctan2(self.cross(other), self.dot(other))


ZERO = Vec(0.0, 0.0)
GOAL = Vec(HALF_LENGTH, 0.0)  # the middle of the goal under attack


def direction(angle: Scalar) -> Vec:
    """(cos, sin), by the half-angle tangent: XLA would recompute a cos or sin in each of its consumers."""
    t = jnp.tan(angle / 2)
    return Vec((1 - t * t) / (1 + t * t), 2 * t / (1 + t * t))


def where(condition: jax.Array | bool, a: Vec, b: Vec) -> Vec:
    return Vec(jnp.where(condition, a.x, b.x), jnp.where(condition, a.y, b.y))


def in_goal(ball: Vec) -> jax.Array:
    """The whole ball is inside the goal at +x. The goal's walls leave its mouth as the only way in."""
    across = (ball.x > HALF_LENGTH + BALL_RADIUS) & (ball.x < HALF_LENGTH + GOAL_DEPTH)
    return across & (jnp.abs(ball.y) < GOAL_HALF_WIDTH)


def out_of_field(ball: Vec) -> jax.Array:
    """The whole ball is beyond a touch line or a goal line."""
    return (jnp.abs(ball.x) > HALF_LENGTH + BALL_RADIUS) | (jnp.abs(ball.y) > HALF_WIDTH + BALL_RADIUS)


def in_defence_area(centre: Vec, radius: float) -> jax.Array:
    """Any part of a disc is in the defence area at +x."""
    nearest = Vec(
        jnp.clip(centre.x, HALF_LENGTH - AREA_DEPTH, HALF_LENGTH),
        jnp.clip(centre.y, -AREA_HALF_WIDTH, AREA_HALF_WIDTH),
    )
    return (centre - nearest).norm() <= radius

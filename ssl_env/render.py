"""Top-down drawing with Pillow: +x to the right, +y up."""

import math

import numpy as np

from ssl_env import geometry as g
from ssl_env.geometry import Vec
from ssl_env.physics import Ball, Robot

WIDTH, HEIGHT = 640, 440
OVERSAMPLE = 3  # Pillow does not anti-alias shapes, so draw large and shrink
SCALE = OVERSAMPLE * WIDTH / (2 * (g.HALF_LENGTH + g.WALL_MARGIN))  # pixels per metre
GRASS, LINE, WALL = (28, 104, 56), (225, 235, 225), (20, 20, 20)
AGENT, OPPONENT, BALL, TARGET = (70, 150, 255), (250, 215, 50), (255, 120, 0), (255, 130, 220)


def _pixel(point: Vec) -> tuple[float, float]:
    return OVERSAMPLE * WIDTH / 2 + SCALE * float(point.x), OVERSAMPLE * HEIGHT / 2 - SCALE * float(point.y)


def _box(centre: Vec, radius: float) -> tuple[float, float, float, float]:
    (x, y), r = _pixel(centre), SCALE * radius
    return x - r, y - r, x + r, y + r


def draw(
    robots: tuple[Robot, ...],
    ball: Ball | None,
    target: tuple[Vec, float] | None = None,
    target_facing: Vec | None = None,
) -> np.ndarray:
    """A uint8 frame [HEIGHT, WIDTH, 3]. `target` is a centre and a radius."""
    from PIL import Image, ImageDraw  # only drawing needs Pillow

    image = Image.new("RGB", (OVERSAMPLE * WIDTH, OVERSAMPLE * HEIGHT), GRASS)
    pen = ImageDraw.Draw(image)

    def line(points: list[Vec], colour: tuple[int, int, int], width: int = OVERSAMPLE) -> None:
        pen.line([_pixel(point) for point in points], colour, width, joint="curve")

    def bracket(open_x: float, closed_x: float, y: float) -> list[Vec]:
        return [Vec(open_x, y), Vec(closed_x, y), Vec(closed_x, -y), Vec(open_x, -y)]

    line([Vec(0.0, -g.HALF_WIDTH), Vec(0.0, g.HALF_WIDTH)], LINE)
    pen.ellipse(_box(g.ZERO, 0.5), outline=LINE, width=OVERSAMPLE)
    for side in (-1, 1):
        end = side * g.HALF_LENGTH
        line(bracket(0.0, end, g.HALF_WIDTH), LINE)
        line(bracket(end, end - side * g.AREA_DEPTH, g.AREA_HALF_WIDTH), LINE)
        line(bracket(end, end + side * (g.GOAL_DEPTH + 0.01), g.GOAL_HALF_WIDTH + 0.01), WALL, 2 * OVERSAMPLE)

    if target is not None:
        centre, radius = target
        pen.ellipse(_box(centre, radius), outline=TARGET, width=4)
        if target_facing is not None:
            line([centre, centre + target_facing * (2 * radius)], TARGET, 4)
    corner = math.degrees(math.acos(g.ROBOT_FACE / g.ROBOT_RADIUS))
    for i, robot in enumerate(robots):
        heading = -math.degrees(math.atan2(robot.facing.y, robot.facing.x))  # Pillow's angles run clockwise
        colour = OPPONENT if i else AGENT
        pen.chord(_box(robot.pos, g.ROBOT_RADIUS), heading + corner, heading + 360 - corner, colour)
        line([robot.pos, robot.pos + robot.facing * g.ROBOT_FACE], WALL, 5)
    if ball is not None:
        pen.ellipse(_box(ball.pos, 2 * g.BALL_RADIUS), BALL)  # twice its size, to be seen
    return np.array(image.reduce(OVERSAMPLE))

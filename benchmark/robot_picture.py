"""Draw a brax robot with no screen and no OpenGL. video.py calls this."""

import itertools
from typing import Any

import mujoco
import numpy as np
from PIL import Image, ImageDraw

WIDTH, HEIGHT = 480, 320
OVERSAMPLING = 2
TILT = np.radians(25)  # of the camera, which looks along y and down
SKY, TILES, BODY, OUTLINE = (226, 236, 245), [(205, 210, 214), (178, 186, 193)], (224, 140, 62), (92, 52, 20)


def rods(model: Any, qpos: np.ndarray) -> list[tuple[np.ndarray, np.ndarray, float]]:
    """Each shape but the floor as two ends and a radius."""
    data = mujoco.MjData(model)
    data.qpos[:] = qpos
    mujoco.mj_kinematics(model, data)
    shapes = mujoco.mjtGeom
    found = []
    for kind, size, centre, axes in zip(model.geom_type, model.geom_size, data.geom_xpos, data.geom_xmat, strict=True):
        if kind != shapes.mjGEOM_PLANE:
            half = axes.reshape(3, 3)[:, 2] * size[1] * (kind in (shapes.mjGEOM_CAPSULE, shapes.mjGEOM_CYLINDER))
            found.append((centre - half, centre + half, size[0]))
    return found


def draw_robot(model: Any, qpos: np.ndarray) -> np.ndarray:
    """uint8 [height, width, 3], from a camera that follows the robot over tiles of one metre."""
    parts = rods(model, qpos)
    target = np.mean([start + end for start, end, _ in parts], axis=0) / 2 * [1, 1, 0]
    scale = OVERSAMPLING * HEIGHT / max(1.3 * model.stat.extent, 1)

    def pixel(point: Any) -> tuple[float, float]:
        x, y, z = np.asarray(point) - target
        up = z * np.cos(TILT) + y * np.sin(TILT)
        return OVERSAMPLING * WIDTH / 2 + scale * x, OVERSAMPLING * HEIGHT * 0.7 - scale * up

    image = Image.new("RGB", (OVERSAMPLING * WIDTH, OVERSAMPLING * HEIGHT), SKY)
    pen = ImageDraw.Draw(image)
    for x, y in itertools.product(range(-8, 9), range(-6, 4)):
        x, y = x + round(target[0]), y + round(target[1])
        corners = [(x, y, 0), (x + 1, y, 0), (x + 1, y + 1, 0), (x, y + 1, 0)]
        pen.polygon([pixel(corner) for corner in corners], fill=TILES[(x + y) % 2])
    for start, end, radius in sorted(parts, key=lambda rod: -(rod[0] + rod[1])[1]):  # the farthest first
        for colour, size in ((OUTLINE, scale * radius + OVERSAMPLING), (BODY, scale * radius)):
            pen.line([pixel(start), pixel(end)], fill=colour, width=round(2 * size))
            for u, v in (pixel(start), pixel(end)):
                pen.ellipse([u - size, v - size, u + size, v + size], fill=colour)
    return np.asarray(image.reduce(OVERSAMPLING))

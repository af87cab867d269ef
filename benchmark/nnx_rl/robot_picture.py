"""Draw a robot: as rods, with no screen and no OpenGL, or with its meshes. video.py calls this."""

import atexit
import itertools
from collections.abc import Callable
from typing import Any

import mujoco
import numpy as np
from PIL import Image, ImageDraw

WIDTH, HEIGHT = 480, 320
OVERSAMPLING = 2
TILT = np.radians(25)  # of the camera, which looks along y and down
TILES = [(222, 227, 231), (194, 202, 209)]
BODY = (224, 140, 62)
OUTLINE = (92, 52, 20)
UNDRAWN = (int(mujoco.mjtGeom.mjGEOM_PLANE), int(mujoco.mjtGeom.mjGEOM_HFIELD), int(mujoco.mjtGeom.mjGEOM_MESH))
BOX = int(mujoco.mjtGeom.mjGEOM_BOX)
LONG_SHAPES = (int(mujoco.mjtGeom.mjGEOM_CAPSULE), int(mujoco.mjtGeom.mjGEOM_CYLINDER))


def rods(model: Any, qpos: np.ndarray) -> list[tuple[np.ndarray, np.ndarray, float]]:
    """Each shape but the floor and meshes as two ends and a radius."""
    data = mujoco.MjData(model)
    data.qpos[:] = qpos
    mujoco.mj_kinematics(model, data)
    found = []
    for kind, size, centre, axes in zip(model.geom_type, model.geom_size, data.geom_xpos, data.geom_xmat, strict=True):
        if kind == BOX:
            radius = np.median(size)
            half = axes.reshape(3, 3)[:, size.argmax()] * (size.max() - radius)
            found.append((centre - half, centre + half, radius))
        elif kind not in UNDRAWN:
            half = axes.reshape(3, 3)[:, 2] * size[1] * (kind in LONG_SHAPES)
            found.append((centre - half, centre + half, size[0]))
    return found


def draw_robot(model: Any, qpos: np.ndarray) -> np.ndarray:
    """uint8 [height, width, 3], from a camera that follows the robot over tiles of one metre."""
    parts = rods(model, qpos)
    target = np.mean([start + end for start, end, _ in parts], axis=0) / 2 * [1, 1, 0]
    extent = np.ptp([end for rod in rods(model, model.qpos0) for end in rod[:2]], axis=0).max()
    metres = max(1.7 * extent, 6 * max(radius for _, _, radius in parts))  # from the picture's top to its bottom
    scale = OVERSAMPLING * HEIGHT / metres
    reach = range(-round(2 * metres) - 2, round(2 * metres) + 2)

    def pixel(point: Any) -> tuple[float, float]:
        x, y, z = np.asarray(point) - target
        up = z * np.cos(TILT) + y * np.sin(TILT)
        return OVERSAMPLING * WIDTH / 2 + scale * x, OVERSAMPLING * HEIGHT * 0.7 - scale * up

    image = Image.new("RGB", (OVERSAMPLING * WIDTH, OVERSAMPLING * HEIGHT))
    pen = ImageDraw.Draw(image)
    for x, y in itertools.product(reach, reach):
        x, y = x + round(target[0]), y + round(target[1])
        corners = [(x, y, 0), (x + 1, y, 0), (x + 1, y + 1, 0), (x, y + 1, 0)]
        pen.polygon([pixel(corner) for corner in corners], fill=TILES[(x + y) % 2])
    for start, end, radius in sorted(parts, key=lambda rod: -(rod[0] + rod[1])[1]):  # the farthest first
        for colour, size in ((OUTLINE, scale * radius + OVERSAMPLING), (BODY, scale * radius)):
            pen.line([pixel(start), pixel(end)], fill=colour, width=round(2 * size))
            for u, v in (pixel(start), pixel(end)):
                pen.ellipse([u - size, v - size, u + size, v + size], fill=colour)
    return np.asarray(image.reduce(OVERSAMPLING))


def mesh_painter(model: Any) -> Callable[[Any], np.ndarray]:
    """MuJoCo's own picture of MJX's data."""
    try:
        renderer = mujoco.Renderer(model, HEIGHT, WIDTH)
    except Exception as error:
        raise ValueError(
            f"meshes are drawn with OpenGL ({error}). With no screen, set MUJOCO_GL=egl or osmesa"
        ) from error
    atexit.register(renderer.close)  # while its library is still loaded
    renderer.scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = False  # three quarters of a frame's time without a GPU
    data = mujoco.MjData(model)
    camera = mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_CAMERA, "track")  # -1, the free one, if there is none

    def draw(state: Any) -> np.ndarray:
        data.qpos = state.qpos
        data.mocap_pos = state.mocap_pos
        data.mocap_quat = state.mocap_quat
        mujoco.mj_forward(model, data)
        renderer.update_scene(data, camera)
        return renderer.render()

    return draw

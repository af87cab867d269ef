"""Playground's robots without a download, where MuJoCo Menagerie only gives them their looks."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from subprocess import CalledProcessError
from typing import Any
from unittest import mock

import mujoco
import numpy as np
from etils import epath
from mujoco_playground._src import mjx_env

from extra_envs.options import UsageError

VARIABLE = "MUJOCO_MENAGERIE"
REMEDY = f"Clone https://github.com/google-deepmind/mujoco_menagerie, and set {VARIABLE} to its folder"
CORNERS = np.vstack([np.zeros(3), np.eye(3)])


class NeedsMenagerie(Exception):
    pass


def folder() -> Path:
    if not (named := os.environ.get(VARIABLE)):
        return Path(mjx_env.MENAGERIE_PATH)
    if not Path(named).expanduser().is_dir():
        raise UsageError(f"{VARIABLE}={named} is not a folder")
    return Path(named).expanduser()


def with_stand_ins(xml: str, assets: dict[str, bytes], size: float) -> Any:
    """The model with a tetrahedron for each mesh that is missing, so that every geom keeps its number."""
    spec = mujoco.MjSpec.from_string(xml, include=assets, assets=assets)
    for mesh in spec.meshes:
        if mesh.file and Path(mesh.file).name not in assets:
            mesh.name = mesh.name or Path(mesh.file).stem
            mesh.file = ""
            mesh.uservert = size * CORNERS.ravel()
    return spec.compile()


def without_meshes(xml: str, assets: dict[str, bytes]) -> Any:
    """The same physics as with them, or else NeedsMenagerie."""
    try:
        model = with_stand_ins(xml, assets, 0.001)
        larger = with_stand_ins(xml, assets, 0.1)
    except ValueError as error:  # it includes a file of Menagerie's
        raise NeedsMenagerie from error
    collides = (model.geom_contype | model.geom_conaffinity) > 0
    collides[[*model.pair_geom1, *model.pair_geom2]] = True
    resized = model.geom_rbound != larger.geom_rbound
    if (collides & resized).any() or not np.array_equal(model.body_inertia, larger.body_inertia):
        raise NeedsMenagerie
    return model


@contextmanager
def menagerie_at(path: Path) -> Iterator[None]:
    with mock.patch.object(mjx_env, "MENAGERIE_PATH", epath.Path(path)):
        yield


def load(make: Callable[[], Any]) -> tuple[Any, bool]:
    """What `make` loads from Playground, and whether it has its meshes. Only physics is a reason to download."""
    with menagerie_at(folder()):
        if folder().exists():
            return make(), True
        try:
            with (
                mock.patch.object(mjx_env, "ensure_menagerie_exists") as asks_for_it,
                mock.patch.object(mujoco.MjModel, "from_xml_string", partial(compiled, asks_for_it)),
            ):
                return make(), not asks_for_it.called
        except (NeedsMenagerie, ValueError):
            if not asks_for_it.called:
                raise
        try:
            return make(), True
        except (CalledProcessError, OSError) as error:
            raise UsageError(f"its physics needs MuJoCo Menagerie, which cannot be downloaded. {REMEDY}") from error


FROM_XML = mujoco.MjModel.from_xml_string


def compiled(asks_for_it: mock.Mock, xml: str, assets: dict[str, bytes] | None = None) -> Any:
    return without_meshes(xml, assets or {}) if asks_for_it.called else FROM_XML(xml, assets)

"""gymnasium and further JAX suites behind gymnax's interface. See docs/gymnasium.md and docs/environments.md."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

__all__ = ["make"]

SUITES = {  # the start of an id, which is also the name of its adapter and of its extra: the module that it needs
    "jumanji": "jumanji",
    "navix": "navix",
    "pgx": "pgx",
    "playground": "mujoco_playground",
    "xminigrid": "xminigrid",
}


def make(env_id: str, options: dict[str, Any]) -> tuple[Any, Any] | None:
    """A gymnax (environment, parameters), or None if the id is not one of ours."""
    suite, _, name = env_id.partition("/")
    if suite not in SUITES:
        return import_module("extra_envs.gymnasium").make(env_id, options)
    if not find_spec(SUITES[suite]):
        raise ModuleNotFoundError(f"it needs the package {suite}: pip install '.[{suite}]'")
    return import_module(f"extra_envs.{suite}").make(name, **options)

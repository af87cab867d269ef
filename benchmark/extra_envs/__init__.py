"""gymnasium and further JAX suites behind gymnax's interface. See docs/gymnasium.md and docs/environments.md."""

import ast
import inspect
import re
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

__all__ = ["adapt", "make"]

NUMBERS = re.compile(r"[(\[][-+.,\de ()\[\]]*")  # an option such as (0.5, 2)
SUITES = {  # the start of an id, which is also the name of its adapter and of its extra: the module that it needs
    "jumanji": "jumanji",
    "navix": "navix",
    "pgx": "pgx",
    "playground": "mujoco_playground",
    "xminigrid": "xminigrid",
}


def make(env_id: str, options: dict[str, Any], revision: int = 1) -> tuple[Any, Any] | None:
    """A gymnax (environment, parameters), or None if the id is not one of ours.

    A run keeps the revision that it began with. In the first, the axes of a picture are taken as they come, numbers
    in brackets stay text, and XLand needs no benchmark.
    """
    if revision > 1:
        options = {
            name: ast.literal_eval(x) if NUMBERS.fullmatch(str(x)) and isinstance(x, str) else x
            for name, x in options.items()
        }
    suite, _, name = env_id.partition("/")
    if suite not in SUITES:
        return import_module("extra_envs.gymnasium").make(env_id, options, find_channels=revision > 1)
    if not find_spec(SUITES[suite]):
        raise ModuleNotFoundError(f"it needs the package {suite}: pip install '.[{suite}]'")
    if env_id.startswith("xminigrid/XLand") and revision == 1:
        options = {"benchmark": "none"} | options
    return import_module(f"extra_envs.{suite}").make(name, **options)


def adapt(env_id: str, options: dict[str, Any], revision: int, find_factory: Callable) -> tuple[str, Any, Any]:
    """The id as its library spells it, and a plain gymnax environment with its parameters."""
    foreign = ":" not in env_id and env_id not in import_module("gymnax").registered_envs
    if env_id.startswith("ssl/"):
        factory: Callable = lambda: import_module("ssl_env").make(env_id.removeprefix("ssl/"))
    elif made := foreign and make(env_id, options, revision):
        return env_id, *made
    else:
        factory = find_factory(env_id)
    takes = inspect.signature(factory).parameters
    given = {name: x for name, x in options.items() if name in takes or "options" in takes}
    made = factory(**given)
    if not isinstance(made, tuple):
        return env_id, *make(env_id, options, revision)
    return env_id, made[0], made[1].replace(**{name: x for name, x in options.items() if name not in given})

"""Whatever --env-id names, as the plain gymnax environment that the scripts take. See docs/environments.md.

A run keeps the revision that it began with, so that its arrays and spaces stay as they are:

1. The axes of a picture are taken as they come, numbers in brackets stay text, and XLand needs no benchmark.
2. A mask in `info` is used only on request, MiniGrid has seven actions, and a robot's lie in [-1, 1]. A robot has no
   sums of its metrics, and keeps the training wrappers that are inside its own.
3. A robot's `privileged_state` is left out, and any other environment's is shown to the actor. No model is randomised.
   From here on, what earlier revisions let train by mistake is refused.
4. The present one.

Workers import this file, so it imports no JAX.
"""

import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from extra_envs import ids, imports
from extra_envs.options import Called, UsageError, call, set_parameters, with_numbers

__all__ = ["UsageError", "adapt", "make", "make_plain"]

SUITES = {  # the start of an id, which is also the name of its adapter and of its extra: the module that it needs
    "jumanji": "jumanji",
    "navix": "navix",
    "pgx": "pgx",
    "playground": "mujoco_playground",
    "xminigrid": "xminigrid",
}
LIMIT_OPTIONS = {"jumanji": "time_limit", "navix": "max_steps", "xminigrid": "max_steps"}


def make(
    env_id: str, options: dict[str, Any], revision: int = 1, called: Called | None = None
) -> tuple[Any, Any] | None:
    """A gymnax (environment, parameters) for a further suite, gymnasium or a robot, or else None.

    Its spaces may be nested. The script.py of a stored run calls this, with the first three arguments.
    """
    options = with_numbers(options) if revision > 1 else dict(options)
    suite, _, name = env_id.partition("/")
    if suite not in SUITES:
        return import_module("extra_envs.gymnasium").make(env_id, options, revision, called)
    if not find_spec(SUITES[suite]):
        raise ModuleNotFoundError(f"it needs the package {suite}: pip install '.[{suite}]'")
    if suite == "playground":
        return import_module("extra_envs.playground").make(name, options, revision)
    if suite in LIMIT_OPTIONS and "max_steps_in_episode" in options and revision > 2:
        options[LIMIT_OPTIONS[suite]] = options.pop("max_steps_in_episode")
    if env_id.startswith("xminigrid/XLand") and revision == 1:
        options = {"benchmark": "none"} | options
    return import_module(f"extra_envs.{suite}").make(name, **options)


def make_plain(env: Any, params: Any) -> Any:
    """A user's own gymnax environment or wrapper, checked, with no resets in its step and with flat spaces."""
    from extra_envs import craftax, diagnosis, gymnax, nesting

    diagnosis.check_spaces(env, params)
    env = craftax.plain(env) if craftax.is_craftax(env, params) else gymnax.plain(env, params)
    diagnosis.check_step(env, params)
    return nesting.flat(env, params)


def factory_of(env_id: str, find_factory: Callable) -> Callable | None:
    """What makes a library's environment, or the user's own function."""
    if ":" in env_id:
        factory = find_factory(env_id) if env_id.partition(":")[2].isidentifier() else None
        if "craftax" in sys.modules:
            import_module("extra_envs.craftax").share_textures("craftax", "craftax_classic")
        if "mujoco_playground" in sys.modules:
            import_module("extra_envs.playground").mend_reacher()
        return factory
    if env_id not in ids.library_ids(env_id):
        return None
    if env_id.startswith("ssl/"):
        return partial(import_module("ssl_env").make, env_id.removeprefix("ssl/"))
    if env_id.startswith("brax/"):
        return import_module("extra_envs.brax").mended(env_id, find_factory(env_id))
    if env_id in ids.CRAFTAX:
        import_module("extra_envs.craftax").share_textures("craftax_classic" if "Classic" in env_id else "craftax")
    return find_factory(env_id)


def adapt(env_id: str, options: dict[str, Any], revision: int, find_factory: Callable) -> tuple[str, Any, Any]:
    """The id as its library spells it, and a plain gymnax environment with its parameters."""
    with imports.deferring("matplotlib", "matplotlib.colors", "matplotlib.pyplot", "seaborn"):  # for gymnax to draw
        from extra_envs import gymnax, nesting
    if imports.OWN_PROCESS and env_id.lower().startswith(("brax/", "playground/")):
        import_module("extra_envs.brax").import_mjx_without_warp()

    gymnax.require_modern()
    env_id = ids.spelled(env_id)
    factory = factory_of(env_id, find_factory)
    called = call(factory, options) if factory else None
    if called and called.is_gymnax():
        env, params = called.made[0], set_parameters(called, options)
        if ":" not in env_id and not gymnax.is_registered_by_user(env_id, env):
            return env_id, env, params
        if revision > 2 and "max_steps_in_episode" not in options:
            gymnax.require_stated_limit(called, params)
        return env_id, make_plain(env, params), params

    if not (made := make(env_id, options, revision, called)):
        raise UsageError(ids.why_unknown(env_id))
    env, params = made
    if getattr(env, "on_host", False):
        env.report_only_what_is_given()
    elif called:  # the user's own robot
        return env_id, make_plain(env, params), params
    return env_id, nesting.flat(env, params), params

"""gymnax environments that are not plain: wrappers, those with a `step` of their own, and those for gymnax 0.x."""

import inspect
import linecache
import re
from functools import partial
from typing import Any

import gymnax
import jax
import jax.numpy as jnp
import optax
from gymnax.environments.environment import Environment, EnvParams

from extra_envs.diagnosis import action_types, first_state, traced
from extra_envs.final_observation import FinalObservation
from extra_envs.layers import Wrapper, changed, layers, rewrapped
from extra_envs.options import Called, UsageError

LIMIT = "max_steps_in_episode"
FAR_LIMIT = 2**30


def require_modern() -> None:
    if not hasattr(Environment, "is_truncated"):
        raise UsageError("gymnax is older than 1.1, or popgym-arcade's stable-gymnax has overwritten it. Reinstall it")


def is_registered_by_user(env_id: str, env: Any) -> bool:
    return env_id in gymnax.registered_envs and not type(env).__module__.startswith("gymnax.environments.")


def is_env(x: Any) -> bool:
    return not isinstance(x, type) and all(hasattr(x, name) for name in ("reset", "step", "observation_space"))


def inherits(env: Any, name: str) -> bool:
    return getattr(type(env), name, None) is getattr(Environment, name)


def has_plain_step(env: Any) -> bool:
    """Its `step` adds nothing to `step_env` but the time limit and the reset."""
    return not hasattr(env, "step") or getattr(type(env), "step", type).__module__.startswith("gymnax.environments.")


def stack_of(env: Any) -> list[Any]:
    """Its wrappers and the environment, but nothing that the environment holds for its own use."""
    found = layers(env, is_env)
    is_whole = lambda env: has_plain_step(env) or (isinstance(env, Environment) and not inherits(env, "step_env"))
    last = next((i for i, layer in enumerate(found) if is_whole(layer)), len(found) - 1)
    return found[: last + 1]


def is_old(env: Any) -> bool:
    """In gymnax 0.x the time limit is a part of `is_terminal`."""
    return not inherits(env, "is_terminal") and inherits(env, "is_terminated")


def keeps_time(stack: list[Any], params: Any) -> bool:
    """Whether gymnax's `is_truncated` applies to the innermost, or that has its own."""
    env = stack[-1]
    if not inherits(env, "is_truncated"):
        return hasattr(env, "is_truncated")
    limit = getattr(params, LIMIT, 0)
    if not limit or (is_old(env) and limit == 1):
        return False
    state = first_state(stack[0], params)
    names = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(state)]
    return hasattr(state, "time") or (len(stack) > 1 and any(name.endswith(".time") for name in names))


def uses_limit(stack: list[Any], params: Any) -> bool:
    env = stack[-1]
    own = [getattr(type(env), name, None) for name in ("step_env", "is_terminal", "is_terminated", "is_truncated")]
    codes = [inspect.unwrap(method).__code__ for method in own if method and method is not Environment.is_truncated]
    return any(LIMIT in code.co_names for code in codes) or (
        inherits(env, "is_truncated") and keeps_time(stack, params)
    )


def states_its_limit(called: Called) -> bool:
    """Whether a limit of 1 is the user's own word, in a class or in a call."""
    params = called.made[1]
    owner = next((base for base in type(params).__mro__ if LIMIT in vars(base)), None)
    if owner is not EnvParams:
        return owner is None or "__init__" in vars(owner) or vars(owner)[LIMIT] == 1  # or it is no dataclass
    module = inspect.getmodule(called.factory)
    if any(type(x) is type(params) and getattr(x, LIMIT) == 1 for x in getattr(module, "__dict__", {}).values()):
        source = "".join(linecache.getlines(getattr(module, "__file__", "")))  # it was made when that was imported
        return bool(re.search(rf"{LIMIT}\s*=\s*1\b|{type(params).__name__}\(1\b", source))
    init = type(params).__init__
    defaults = init.__defaults__
    init.__defaults__ = (FAR_LIMIT, *defaults[1:])
    try:
        return getattr(called.factory(**called.given)[1], LIMIT) == 1
    finally:
        init.__defaults__ = defaults


def require_stated_limit(called: Called, params: Any) -> None:
    limit = getattr(params, LIMIT, None)
    one_step = isinstance(limit, int) and limit == 1 and uses_limit(stack_of(called.made[0]), params)
    if one_step and not states_its_limit(called):
        raise UsageError(
            f"episodes would last one step, as its parameters inherit gymnax's {LIMIT} of 1. "
            f"Set it there, or give --env-kwargs {LIMIT} N"
        )


def mended(env: Any) -> Any:
    """A copy for which the methods that it inherits from gymnax 1.1 work."""

    def is_truncated(state: Any, params: Any) -> Any:
        if not (hasattr(state, "time") and hasattr(params, LIMIT)):
            return jnp.bool(False)
        limit = getattr(params, LIMIT)
        return jnp.logical_and(state.time >= limit, limit > (1 if is_old(env) else 0))

    methods = {"is_terminated": env.is_terminal} if is_old(env) else {}  # for its `discount`
    if inherits(env, "is_truncated") or not hasattr(env, "is_truncated"):
        methods["is_truncated"] = is_truncated
    return changed(env, **methods)


class Stepped(Wrapper):
    """`step_env` from whatever step it has. Its state is the wrapped environment's, as checkpoints hold that."""

    def __init__(self, stack: list[Any], params: Any):
        env = stack[-1]
        timed = keeps_time(stack, params)
        stack = rewrapped(stack, mended(env))
        super().__init__(stack[0])
        self.final_observation = None if has_plain_step(stack[0]) else FinalObservation(stack)
        self.cuts: dict[int, Any] = {}
        self.hides_limit = hasattr(params, LIMIT) and self.may_hide_limit(is_old(env) or not timed, params)

    def may_hide_limit(self, keeps_own_time: bool, params: Any) -> bool:
        """Whether its one flag may mean a time limit, and it can be asked with another limit."""
        inputs = first_state(self.wrapped, params), action_types(self.wrapped, params)
        count_flags = lambda params: len(traced(partial(self.own_step, params=params), *inputs)[3:-1])
        if not keeps_own_time and count_flags(params) == 2:
            return False
        try:
            count_flags(params.replace(**{LIMIT: FAR_LIMIT}))
        except (AttributeError, TypeError, ValueError):  # the limit is the length of an array, or cannot be replaced
            return False
        return True

    def own_step(self, key: Any, state: Any, action: Any, params: Any) -> tuple:
        """With gymnax 1.1's two flags, or with the one of 0.x."""
        if self.final_observation:
            return self.wrapped.step(key, state, action, params)
        obs, state, reward, terminated, info = self.wrapped.step_env(key, state, action, params)
        return obs, state, reward, terminated, self.wrapped.is_truncated(state, params), info

    def step_env(self, key: Any, state: Any, action: Any, params: Any) -> tuple:
        obs, after, reward, *flags, info = self.own_step(key, state, action, params)
        terminated = flags[0]
        done = jnp.logical_or(flags[0], flags[-1])
        if self.hides_limit:  # a death is an ending that a later limit would not have put off
            anyway = self.own_step(key, state, action, params.replace(**{LIMIT: FAR_LIMIT}))[3]
            terminated = jnp.logical_and(terminated, anyway)
        if self.final_observation:
            final = self.final_observation((key, state, action, params), obs, info)
            terminated = done if final is None else terminated  # there is nothing to bootstrap from
            obs = obs if final is None else optax.tree.where(done.any(), final, obs)
        self.cuts[id(after)] = done & jnp.logical_not(terminated)
        return obs, after, reward, terminated, info

    def is_truncated(self, state: Any, params: Any) -> Any:
        """Of the state that `step_env` has just given, which may have been reset and so cannot tell."""
        return self.cuts.pop(id(state))


def plain(env: Any, params: Any) -> Any:
    """The environment itself, if it is plain already."""
    if has_plain_step(env) and not is_old(env) and keeps_time([env], params):
        return env
    return Stepped(stack_of(env), params)

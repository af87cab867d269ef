"""Compile a script's programs so that a start is short."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import jax
from fused_step.comparison import QUICK_OPTIONS
from fused_step.environments import types_of
from fused_step.loops import with_kernels

KERNELS_FROM = 1e6  # steps. A shorter run would not win back the time that building and checking them takes


def rates_of(script: Any, args: Any) -> dict[str, float]:
    """The rates and coefficients. A float32 could not hold a count of steps, and the host reads the bookkeeping."""
    floats = {name: x for name, x in asdict(args).items() if isinstance(x, float)}
    counts = [name for name in floats if name == script.BUDGET or name.endswith("_steps")]
    return {name: x for name, x in floats.items() if name not in counts and not script.MAY_CHANGE.fullmatch(name)}


def update_with_kernels(script: Any, args: Any, env: Any) -> Any:
    """What `build` gives, with fused_step's kernels in it. None where those cannot be used or would not pay."""
    on_one_cpu = jax.default_backend() == "cpu" and jax.device_count() == 1
    if not (on_one_cpu and getattr(env, "guard", None) and getattr(args, "total_timesteps", 0) >= KERNELS_FROM):
        return None

    def update(state: Any, **rates: float) -> Any:
        plain = partial(script.reported_update, replace(args, **rates), env)
        return with_kernels(plain, env.guard, script.notice)(state)

    return jax.jit(update, donate_argnums=0, compiler_options=script.XLA_OPTIONS.get("cpu"))


def traced_update(script: Any, args: Any, env: Any, jitted: Any, state: Any) -> tuple[Any, dict[str, float]]:
    """With the rates as its inputs, so that other values find the same program in the cache -> and those inputs.

    They stay constants if Python needs one's value, as in an `if`.
    """
    if faster := update_with_kernels(script, args, env):
        jitted = faster
        state = types_of(jax.tree.map(jax.typeof, state))  # without the mesh
    rates = rates_of(script, args)
    try:
        return jitted.trace(state, **rates), rates
    except Exception:  # any other fault shows again below
        pass
    return jitted.trace(state), {}


def holds_a_state(script: Any, tree: Any) -> bool:
    is_state = lambda node: isinstance(node, script.TrainState)
    return any(map(is_state, jax.tree.leaves(tree, is_leaf=is_state)))


def compiled(traced: Any, runs_once: bool) -> Any:
    options = QUICK_OPTIONS if runs_once and jax.default_backend() == "cpu" else None
    return ThreadPoolExecutor().submit(traced.lower().compile, options).result()  # a thread, so that signals are heard

"""Compile a script's programs so that a start is short."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

import jax
from fused_step.comparison import QUICK_OPTIONS


def rates_of(script: Any, args: Any) -> dict[str, float]:
    """The rates and coefficients. A float32 could not hold a count of steps, and the host reads the bookkeeping."""
    floats = {name: x for name, x in asdict(args).items() if isinstance(x, float)}
    counts = [name for name in floats if name == script.BUDGET or name.endswith("_steps")]
    return {name: x for name, x in floats.items() if name not in counts and not script.MAY_CHANGE.fullmatch(name)}


def traced_update(jitted: Any, state: Any, rates: dict[str, float]) -> tuple[Any, dict[str, float]]:
    """With the rates as its inputs, so that other values find the same program in the cache -> and those inputs.

    They stay constants if Python needs one's value, as in an `if`.
    """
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

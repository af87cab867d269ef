"""What --fused-step auto, on and off come to."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from fused_step.comparison import Judge
from fused_step.environments import FusedEnv, PlainEnv, reason, types_of
from fused_step.estimate import objection
from fused_step.faults import Origin
from fused_step.guard import Guard
from fused_step.inlining import check
from fused_step.launch import default_target

# Set this once all the checks of benchmark/on_a_gpu.py have passed. Until then `auto` keeps off a GPU.
PROVEN_ON_A_GPU = False
UNPROVEN = "it is not yet fully checked on a GPU. --fused-step on uses it, and checks it as the run goes"
OLD_SCRIPT = "this script is of an earlier release. Bring it up to date with nnx-rl sync_scripts"


def step_types(env: Any, params: dict[str, Any] | None = None) -> tuple:
    """The arguments of one row's step, as shapes."""
    arguments = lambda key, params: (key, env.start(key, params=params), env.no_action)
    return types_of(jax.eval_shape(arguments, jax.random.key(0), params))


def require_a_gain(judge: Judge, rows: int) -> None:
    check(judge.jaxpr.jaxpr)  # what is not covered is the better reason
    if jax.default_backend() == "cpu" and (why := objection(judge.work, rows)):
        raise RuntimeError(why)


def accelerate(
    env: Any,
    mode: str,
    rows: int,
    say: Callable[[str], None],
    folder: str | Path | None = None,
    was_fused: bool | None = None,
    origin: Origin | None = None,
) -> Any:
    """A script's environment with the step that `mode` comes to, for batches of `rows`. `env` stays as it is.

    Under auto, a run keeps the step that it `was_fused` with. A step that fails the guard is written to `folder`,
    with the `origin` of the environment, which is by default in that folder's config.json.
    """
    if mode not in ("auto", "on", "off"):
        raise ValueError(f"the mode must be auto, on or off, not {mode!r}")
    if not hasattr(env, "kernel_faults"):
        if mode == "on":
            raise RuntimeError(OLD_SCRIPT)
        if mode == "auto":
            say(f"The fused step is not used: {OLD_SCRIPT}.")
        return env
    if mode == "off":
        return PlainEnv(env)
    guard = Guard(None if mode == "on" else say, Path(folder) if folder else None, origin)
    if mode == "auto" and was_fused is False:
        return PlainEnv(env, guard)

    chooses = mode == "auto" and not was_fused
    why = None
    try:
        if chooses and jax.default_backend() != "cpu" and not PROVEN_ON_A_GPU:
            raise RuntimeError(UNPROVEN)
        judge = Judge(env.advance, step_types(env))
        if chooses:
            require_a_gain(judge, rows)
        fused = FusedEnv(env, default_target(), guard, say, insists=mode == "on")
        fused.add_kernel("step", judge)
    except Exception as error:  # whatever is wrong with the kernel, the plain step still works
        why = reason(error)
    if not multihost_utils.process_allgather(np.array(why is None)).all():  # the processes must run one program
        why = why or "another of the processes cannot take it"

    if why and mode == "on":
        raise RuntimeError(why)
    if why:
        warning = " This run has used it, so its rounding changes here." if was_fused else ""
        say(f"The fused step is not used: {why}.{warning}")
        return PlainEnv(env, guard)
    say("The fused step is used, and samples of it are checked against the plain step as the run goes.")
    return fused

"""What --fused-step auto, on and off come to on this machine."""

import hashlib
import json
from collections.abc import Callable
from typing import NamedTuple

import jax

from fused_step.comparison import Comparison, compare
from fused_step.kernel import fuse
from fused_step.cache import cached
from fused_step.launch import default_target
from fused_step.rows import replace_rows
from fused_step.scalars import Unsupported
from fused_step.unrolling import unroll

# Set this once benchmark/check_fused_step.py has passed on an NVIDIA GPU. Until then `auto` never takes the kernel.
PROVEN_ON_A_GPU = False
# Rounding can move a float across a threshold, and that one step then differs by more than rounding.
MAX_DIFFERING_SHARE = 1e-3


class Selection(NamedTuple):
    step: Callable
    replace_rows: Callable | None = None
    note: str = ""  # a line for the user


def checked(plain: Callable, fused: Callable, start: Callable, random_action: Callable) -> Comparison:
    """The start-up comparison, which is run once for each kernel and kind of device."""
    key = jax.random.key(0)
    args = key, jax.eval_shape(start, key), jax.eval_shape(random_action, key)
    program = jax.jit(fused).lower(*args).as_text()  # which holds the kernel, or its checksum
    path = cached(
        f"{jax.devices()[0].device_kind} {hashlib.sha256(program.encode()).hexdigest()}",
        ".json",
        lambda path: path.write_text(json.dumps(compare(plain, fused, start, random_action))),
    )
    result = Comparison(*json.loads(path.read_text()))
    if result.differing_steps > MAX_DIFFERING_SHARE * result.steps:
        where = ", ".join(result.differing_fields[:5])
        raise RuntimeError(
            f"the kernel differs from the plain step in {result.differing_steps} of {result.steps} steps ({where})"
        )
    return result


def select(mode: str, step: Callable, start: Callable, random_action: Callable) -> Selection:
    """`step(key, state, action)` returns the state first. `start(key)` and `random_action(key)` are for comparing."""
    on_cpu = jax.default_backend() == "cpu"
    plain = step if on_cpu else unroll(step)
    declined = lambda reason: Selection(plain, note=f"The fused step is not used: {reason}.")
    if mode == "off":
        return Selection(plain)
    if mode == "auto" and on_cpu:
        return declined("it is for NVIDIA GPUs")
    if mode == "auto" and not PROVEN_ON_A_GPU:
        return declined("it has not yet been run on a real GPU. --fused-step on checks it here, and then uses it")
    try:
        fused = fuse(step, default_target())
        result = checked(plain, fused, start, random_action)
    except (RuntimeError, OSError) as error:
        reason = f"it does not cover {error}" if isinstance(error, Unsupported) else str(error).splitlines()[0]
        if mode == "on":
            raise type(error)(reason if isinstance(error, Unsupported) else error) from error
        return declined(reason)
    speed = f"{result.plain_seconds / result.fused_seconds:.2g} times as fast as the plain step"
    if mode == "auto" and result.fused_seconds >= result.plain_seconds:
        return declined(f"it is {speed}")
    same = f"{result.steps - result.differing_steps:,} of {result.steps:,}"
    return Selection(fused, replace_rows, f"The fused step is used: it is {speed}, and equal to it in {same} steps.")

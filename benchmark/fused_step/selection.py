"""What --fused-step auto, on and off come to on this machine."""

import contextlib
import copy
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from fused_step.cache import cached, version
from fused_step.comparison import Comparison, compare, compare_starts
from fused_step.kernel import fuse
from fused_step.launch import default_target
from fused_step.rows import replace_rows
from fused_step.scalars import Unsupported
from fused_step.unrolling import unroll

# Set this once all the checks of benchmark/on_a_gpu.py have passed. Until then `auto` keeps off a GPU.
PROVEN_ON_A_GPU = False
# Rounding can move a float across a threshold, and that one step then differs by more than rounding.
MAX_DIFFERING_SHARE = 1e-3
MIN_GAIN = 1.25  # below this, the choice would turn on the noise of a timing
MAX_ROWS = 128  # that are compared at a time
ROUNDING_CHANGES = " This run has used it, so its rounding changes here."


class Selection(NamedTuple):
    step: Callable
    replace_rows: Callable | None = None
    note: str = ""  # a line for the user
    step_if: Callable | None = None  # `step` behind a first argument, which lets rows sit out. Only a kernel has it
    restart_if: Callable | None = None  # likewise


def remembered(fused: Callable, args: tuple, rows: int, work: Callable[[], Comparison]) -> Comparison:
    """A comparison is run once for each kernel, number of rows and kind of device."""
    program = jax.jit(fused).lower(*args).as_text()  # which holds the kernel, or its checksum
    description = f"{version()} {jax.local_devices()[0].device_kind} {rows} {program}"
    path = cached(description, ".json", lambda path: path.write_text(json.dumps(work())))
    result = Comparison(*json.loads(path.read_text()))
    if result.differing_steps > MAX_DIFFERING_SHARE * result.steps:
        where = ", ".join(result.differing_fields[:5])
        raise RuntimeError(
            f"the kernel differs from the plain step in {result.differing_steps} of {result.steps} steps ({where})"
        )
    return result


def reason(error: Exception) -> str:
    return f"it does not cover {error}" if isinstance(error, Unsupported) else str(error) or repr(error)


def select(
    mode: str,
    step: Callable,
    start: Callable,
    random_action: Callable,
    rows: int | None = None,
    restart: Callable | None = None,
) -> Selection:
    """`step(key, state, action)` returns the state first. `start(key)` and `random_action(key)` are for comparing.

    The modes are auto, on, off, and keep, which is `on` but goes on without the kernel if it must. On a CPU, `auto`
    needs the number of `rows` that step together. `restart(key, state)` gives a new start, and may be fused too.
    """
    on_cpu = jax.default_backend() == "cpu"
    plain = step if on_cpu else unroll(step)

    def declined(why: str) -> Selection:
        warning = ROUNDING_CHANGES if mode == "keep" else ""
        return Selection(plain, note=f"The fused step is not used: {why.splitlines()[0]}.{warning}")

    if mode == "off":
        return Selection(plain)
    if mode == "auto" and on_cpu and rows is None:
        return declined("on a CPU this script takes it only with --fused-step on")
    if mode == "auto" and not on_cpu and not PROVEN_ON_A_GPU:
        return declined("it is not yet fully checked on a GPU. --fused-step on checks it here, and then uses it")
    rows = min(rows or MAX_ROWS, MAX_ROWS)
    key = jax.random.key(0)
    state: Any = jax.eval_shape(start, key)
    starts = jax.jit(jax.vmap(start))
    try:
        fused = fuse(step, default_target())
        args = (key, state, jax.eval_shape(random_action, key))
        result = remembered(fused, args, rows, partial(compare, plain, fused, starts, random_action, rows))
    except Exception as error:  # whatever is wrong with the kernel, the plain step still works
        if mode == "on":
            raise (Unsupported if isinstance(error, Unsupported) else RuntimeError)(reason(error)) from error
        return declined(reason(error))
    gain = result.plain_seconds / result.fused_seconds
    speed = f"{gain:.{0 if gain >= 10 else 1}f} times as fast as the plain step"
    if mode == "auto" and gain < MIN_GAIN:
        return declined(f"it is only {speed}")

    restart_if = None
    if restart:
        with contextlib.suppress(Exception):
            fused_restart = fuse(restart, default_target())
            remembered(fused_restart, (key, state), rows, partial(compare_starts, fused_restart, starts, rows))
            restart_if = fused_restart.where
    same = f"{result.steps - result.differing_steps:,} of {result.steps:,}"
    note = f"The fused step is used: it is {speed}, and equal to it up to rounding in {same} steps."
    return Selection(fused, replace_rows, note, fused.where, restart_if)


def select_varied(env: Any, plain: Selection, mode: str, rows: int | None, params: tuple) -> Selection:
    """Kernels that take these parameters, by name and type, from each row. They are compared at the default values."""
    defaults = {
        jax.tree_util.keystr(path, simple=True, separator="."): x
        for path, x in jax.tree.leaves_with_path(env.source[1])
    }
    start = partial(env.start, params={name: np.full(x.shape, defaults[name], x.dtype) for name, x in params})
    chosen = select("on" if mode == "on" else "keep", plain.step, start, env.random_action, rows, env.restart)
    note = chosen.note.removesuffix(ROUNDING_CHANGES).replace(
        "The fused step", "With varied parameters, the fused step", 1
    )
    return chosen._replace(
        note=note, step_if=chosen.step_if or plain.step_if, restart_if=chosen.restart_if or plain.restart_if
    )


def accelerate(
    env: Any, mode: str, rows: int | None, say: Callable[[str], None], folder: Any = None, was_fused: bool | None = None
) -> Any:
    """An environment with the kernels that `select` chooses in the place of this one's methods."""
    if mode == "auto" and was_fused is not None:
        mode = "keep" if was_fused else "off"
    env = copy.copy(env)
    env.restart = partial(env.restart_if, True)
    env.random_action = lambda key: (
        jax.random.randint(key, env.no_action.shape, 0, np.array(env.choices))
        if env.choices
        else jax.random.uniform(key, env.no_action.shape, minval=-1)
    )
    restart = None if env.abilities.steps_per_world else env.restart  # a pool's worlds are made in one batch
    plain = Selection(env.advance, step_if=env.advance_if, restart_if=env.restart_if)
    chosen = select(mode, env.advance, env.start, env.random_action, rows, restart)
    taken = multihost_utils.process_allgather(np.array(chosen.step_if is not None))
    if taken.any() and not taken.all():  # the processes must run one program
        note = "The fused step is not used: some of the processes cannot take it, or find it too slow."
        chosen = select("off", env.advance, env.start, env.random_action)._replace(note=note)
    chosen = chosen._replace(restart_if=chosen.restart_if or plain.restart_if)

    @cache
    def varied(params: tuple) -> Selection:
        with ThreadPoolExecutor() as outside_the_trace:
            selection = outside_the_trace.submit(select_varied, env, plain, mode, rows, params).result()
        say(selection.note)
        return selection

    def kernels(envs: Any) -> Any:
        """Rows with parameters of their own need other kernels, which are built and compared at their first use."""
        if not envs.params:
            return chosen
        env.varied(envs.params)  # refuses an unknown name
        return varied(tuple((name, jax.ShapeDtypeStruct(x.shape, x.dtype)) for name, x in sorted(envs.params.items())))

    env.advance = chosen.step
    env.replace_rows = chosen.replace_rows or env.replace_rows
    env.fused = bool(chosen.step_if)
    if chosen.step_if:
        env.advance = lambda key, envs, action: kernels(envs).step(key, envs, action)
        env.advance_if = lambda wanted, key, envs, action: kernels(envs).step_if(wanted, key, envs, action)
        env.restart_if = lambda done, key, envs: kernels(envs).restart_if(done, key, envs)
    if chosen.note:
        say(chosen.note)
    return env

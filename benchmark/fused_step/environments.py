"""A script's environment with other ways to step. All that is not defined here is the wrapped environment's."""

import copy
import logging
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from fused_step.comparison import Judge
from fused_step.guard import Guard, Watch
from fused_step.kernel import Fused, fuse
from fused_step.launch import Target
from fused_step.rehearsal import Rehearsal, Rehearsed
from fused_step.rows import replace_rows
from fused_step.scalars import Unsupported
from fused_step.tap import Tap
from fused_step.unrolling import unroll


def reason(error: Exception) -> str:
    text = f"it does not cover {error}" if isinstance(error, Unsupported) else str(error) or repr(error)
    return text.splitlines()[0]


def types_of(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type), tree)


def has_taps() -> bool:
    return jax.default_backend() == "cpu"


def method_of(env: Any, method: str) -> Callable:
    """What a kernel takes the place of: `step(key, envs, action)` or `reset(key, envs)`."""
    return env.advance if method == "step" else partial(env.restart_if, True)


class PlainEnv:
    """The plain step, as XLA runs it best."""

    fused = False

    def __init__(self, env: Any, guard: Guard | None = None):
        """With a guard, the update around it may have kernels."""
        self.plain = env
        self.guard: Any = guard
        self.plain_step = env.advance if jax.default_backend() == "cpu" else unroll(env.advance)

    def __getattr__(self, name: str) -> Any:
        if name in ("plain", "play"):  # a copy has no `plain` yet, and a compiled `play` has the other step in it
            raise AttributeError(name)
        return getattr(self.plain, name)

    def advance(self, key: jax.Array, envs: Any, action: jax.Array) -> Any:
        return self.plain_step(key, envs, action)

    def advance_if(self, wanted: jax.Array, key: jax.Array, envs: Any, action: jax.Array) -> Any:
        return type(self.plain).advance_if(self, wanted, key, envs, action)

    def replace_rows(self, rows: Any, fresh: Any, source: jax.Array) -> Any:
        """Rows are large and few change, so no other is read."""
        chunk = math.ceil(len(source) / 64)
        changed = jnp.nonzero(source >= 0, size=len(source) + chunk, fill_value=len(source))[0]

        def rewrite(index: jax.Array, rows: Any) -> Any:
            chosen = changed[index * chunk + jnp.arange(chunk)]
            return jax.tree.map(lambda old, new: old.at[chosen].set(new[source[chosen]], mode="drop"), rows, fresh)

        return jax.lax.fori_loop(0, ((source >= 0).sum() + chunk - 1) // chunk, rewrite, rows)

    def kernel_faults(self, state: Any, wait: bool) -> dict[str, bool]:
        return self.guard.faults(state, wait) if self.guard and self.guard.watches else {}


class Kernel:
    """One method's, for arguments of one form. Making it builds it."""

    def __init__(self, step: Callable, judge: Judge, target: Target):
        self.judge = judge
        self.target = target
        self.fused = fuse(step, target)
        jax.eval_shape(self.fused, *judge.args)
        self.uses: dict[str, Fused] = {}

    def tapped(self, use: str) -> tuple[Fused, Tap]:
        """Each use is sampled by itself, so that a short evaluation is not lost among the steps of a long run."""
        leaves, structure = jax.tree.flatten((self.judge.args, {}))
        program = self.fused.program(self.target, structure, tuple(leaves))
        tap = Tap(program.source, use, self.judge)
        fused: Any = copy.copy(self.fused)
        fused.program = lambda *_: program._replace(source=tap.source)
        return fused, tap


class FusedEnv(PlainEnv):
    """Kernels for the step and the reset, each under the guard. Varied parameters get their own, at their first use."""

    fused = True

    def __init__(self, env: Any, target: Target, guard: Guard, say: Callable[[str], None], insists: bool):
        super().__init__(env, guard)
        self.target = target
        self.say = say
        self.insists = insists  # that every step is fused. A reset need not be
        self.kernels: dict[Any, Kernel | None] = {}
        self.rehearsal = None if has_taps() else Rehearsal(self)

    def add_kernel(self, method: str, judge: Judge) -> Kernel:
        logging.getLogger("start-up").info(f"Compiling the environment's {method} to a kernel")
        kernel = Kernel(method_of(self.plain, method), judge, self.target)
        leaves, structure = jax.tree.flatten(judge.args)
        self.kernels[method, structure, *leaves] = kernel
        if self.rehearsal:
            self.guard.watches.append(Watch(method, Rehearsed(judge)))
        return kernel

    def try_kernel(self, method: str, args: tuple) -> Kernel | None:
        subject = "With varied parameters, the fused step" if args[1].params else "The fused step"
        judge = Judge(method_of(self.plain, method), args)  # an error here is the environment's own
        try:
            kernel = self.add_kernel(method, judge)
        except Exception as error:  # whatever is wrong with the kernel, the plain step still works
            if method == "step" and self.insists:
                raise RuntimeError(f"{subject} cannot be used: {reason(error)}") from error
            if method == "step":
                self.say(f"{subject} is not used: {reason(error)}.")
            return None
        if method == "step" and args[1].params:
            self.say(f"{subject} is used too.")
        return kernel

    def kernel(self, method: str, use: str, *args: Any) -> Fused | None:
        types = types_of(jax.tree.map(jax.typeof, args))
        leaves, structure = jax.tree.flatten(types)
        name = (method, structure, *leaves)
        if name not in self.kernels:
            with ThreadPoolExecutor() as outside_the_trace:
                self.kernels[name] = outside_the_trace.submit(self.try_kernel, method, types).result()
        kernel = self.kernels[name]
        if kernel is None:
            return None
        if self.rehearsal:
            return kernel.fused
        if use not in kernel.uses:
            kernel.uses[use], tap = kernel.tapped(use)
            self.guard.watches.append(Watch(method, tap))
        return kernel.uses[use]

    def samplers_for(self, envs: Any) -> list[Watch]:
        """Of the kernels that have been built for rows like these."""
        form: Any = jax.tree.structure(envs)
        alike = [watch for watch in self.guard.watches if form == jax.tree.structure(watch.sampler.judge.args[1])]
        return [*{watch.method: watch for watch in alike}.values()]

    def advance(self, key: jax.Array, envs: Any, action: jax.Array) -> Any:
        return (self.kernel("step", "rollouts", key, envs, action) or self.plain_step)(key, envs, action)

    def advance_if(self, wanted: jax.Array, key: jax.Array, envs: Any, action: jax.Array) -> Any:
        """A row that is not `wanted` is not stepped at all."""
        kernel = self.kernel("step", "episodes", key, envs, action)
        return (kernel.where if kernel else super().advance_if)(wanted, key, envs, action)

    def start(self, key: jax.Array, ended: Any = None, params: dict[str, Any] | None = None) -> Any:
        """By the reset's kernel, so that XLA never compiles a reset."""
        if self.plain.abilities.steps_per_world:
            return self.plain.start(key, ended, params)
        like = jax.eval_shape(self.plain.start, key, params=params)
        blank = jax.tree.map(jnp.zeros_like, like)._replace(params=params)
        kernel = self.kernel("reset", "resets", key, blank)
        return kernel(key, blank) if kernel else self.plain.start(key, ended, params)

    def restart_if(self, done: jax.Array, key: jax.Array, envs: Any) -> Any:
        kernel = self.kernel("reset", "resets", key, envs)
        return (kernel.where if kernel else self.plain.restart_if)(done, key, envs)

    def replace_rows(self, rows: Any, fresh: Any, source: jax.Array) -> Any:
        return replace_rows(rows, fresh, source, self.target)

    def kernel_faults(self, state: Any, wait: bool) -> dict[str, bool]:
        if self.rehearsal and state is not None and not self.guard.verdict:
            self.rehearsal(state, wait)
        return self.guard.faults(state, wait)

"""Samples on a GPU, where a kernel cannot be tapped: the run's policy plays on from a few of the run's own rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fused_step.comparison import ROWS, Judge, Samples, arrays_of

EVERY = 64  # updates
MOST_STEPS_FROM_A_ROW = 8
MOST_STEPS_FROM_A_START = 256  # for ES and evaluation, whose states hold no environments


class Rehearsed:
    """The newest samples of one kernel. They stay on the device until they are taken."""

    def __init__(self, judge: Judge):
        self.judge = judge
        self.waiting: list[tuple[Any, Any]] = []

    def is_due(self) -> bool:
        return bool(self.waiting)

    def is_empty(self) -> bool:
        return not self.waiting

    def offer(self, args: Any, result: Any) -> None:
        self.waiting = [(args, result)]

    def take(self) -> Samples:
        return Samples(*map(arrays_of, self.waiting.pop()))


def local(x: Any) -> Any:
    return x.addressable_data(0) if isinstance(x, jax.Array) else x


def last_steps(advance_if: Callable, policy: Any, envs: Any, key: jax.Array, most: int) -> tuple:
    """Each row plays for its own number of steps, or until it ends -> the arguments of its last step."""
    limits = np.geomspace(1, most, ROWS).round()

    def step(carry: tuple) -> tuple:
        count, live, memory, envs, last = carry
        keys = jax.random.split(jax.random.fold_in(key, count), ROWS + 1)
        decision = policy.act(memory, envs.timestep, keys[0], False)
        args = (keys[1:], envs, decision.action.astype(last[2].dtype))
        stepped, outcome = jax.vmap(advance_if)(live, *args)
        last = jax.vmap(optax.tree.where)(live, args, last)
        return count + 1, live & ~outcome.done & (count < limits), decision.memory, stepped, last

    first = (jax.random.split(key, ROWS), envs, envs.timestep.prev_action)
    carry = (1, jnp.ones(ROWS, bool), policy.begin(ROWS, key), envs, first)
    return jax.lax.while_loop(lambda carry: carry[1].any(), step, carry)[-1]


def rehearse(env: Any, state: Any, number: jax.Array) -> tuple[tuple, Any]:
    """`state` is a TrainState, a batch of them, or a Policy -> arguments for a batch of steps, and their results."""
    row_key, start_key, play_key = jax.random.split(jax.random.key(number), 3)
    if hasattr(state, "policy") and state.key.ndim:
        state = jax.tree.map(lambda x: x[number % len(x)], state)
    is_envs = lambda node: hasattr(node, "timestep") and hasattr(node, "tally")
    if own := [node for node in jax.tree.leaves(state, is_leaf=is_envs) if is_envs(node)]:
        rows = jax.random.randint(row_key, (ROWS,), 0, len(own[0].episode_return))
        envs = jax.tree.map(lambda x: x[rows], own[0]._replace(pool=None))
    else:
        envs = jax.vmap(env.start)(jax.random.split(start_key, ROWS))
    most = MOST_STEPS_FROM_A_ROW if own else MOST_STEPS_FROM_A_START
    args = last_steps(env.advance_if, getattr(state, "policy", state), envs, play_key, most)
    return args, jax.vmap(env.advance)(*args)


class Rehearsal:
    def __init__(self, env: Any):
        self.env = env
        self.calls = 0
        self.rehearse = jax.jit(partial(rehearse, env))
        self.restart = jax.jit(jax.vmap(partial(env.restart_if, True)))

    def __call__(self, state: Any, wait: bool) -> None:
        """Nothing is waited for, and the state is read before the next update takes it over."""
        self.calls += 1
        if wait or self.calls % EVERY == 1:
            args, result = self.rehearse(jax.tree.map(local, state), self.calls)
            keys, envs, _ = args
            for method, sampler in self.env.samplers_for(envs):
                if method == "step":
                    sampler.offer(args, result)
                else:
                    sampler.offer((keys, envs), self.restart(keys, envs))

"""A gymnasium environment as a gymnax one. Under `vmap`, a batch steps on the host in one callback."""

import atexit
import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from functools import partial, reduce
from numbers import Real
from operator import getitem
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import create_empty_array
from gymnax.environments import environment
from jax import Array

from extra_envs.spaces import with_plain_spaces

MAX_WORKERS = 64
PROBE_STEPS = 2_000


class State(NamedTuple):
    """The real state is on the host."""

    ticket: Array  # which batch it is in, and how many steps that batch has taken
    next_obs: Any  # after an episode's end, the first of the next
    truncated: Array


def numbers_in(info: dict[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """The path to each single number in an `info`."""
    for name, value in info.items():
        if isinstance(value, dict):
            yield from numbers_in(value, (*path, name))
        elif isinstance(value, Real | np.bool_):
            yield (*path, name)


def episode_statistics(env: gymnasium.Env) -> dict[str, tuple[str, ...]]:
    """What an environment reports at the end of a random episode, by the name under which it is logged."""
    env.reset(seed=0)
    env.action_space.seed(0)
    info: dict[str, Any] = {}
    with contextlib.suppress(Exception):  # it may refuse an illegal action; a real fault shows again in training
        for _ in range(PROBE_STEPS):
            _, _, terminated, truncated, info = env.step(env.action_space.sample())
            if terminated or truncated:
                break
    successes = [("success",), ("is_success",)]
    return {"success" if path in successes else "/".join(["info", *map(str, path)]): path for path in numbers_in(info)}


def make_one(factory: Callable, parent: int) -> gymnasium.Env:
    if os.getpid() != parent:  # a signal to the whole job must leave the workers up until the run has saved
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
            signal.signal(number, signal.SIG_IGN)
    return with_plain_spaces(factory())


class Batch:
    """One of gymnasium's vector environments."""

    def __init__(self, factory: Callable, size: int, workers: bool, autoreset: AutoresetMode):
        makers = [partial(make_one, factory, os.getpid())] * size
        self.steps = 0
        self.failed = False
        self.envs: Any
        if workers:  # forking under JAX's threads can deadlock
            self.envs = AsyncVectorEnv(makers, context="spawn", autoreset_mode=autoreset)
        else:
            self.envs = SyncVectorEnv(makers, autoreset_mode=autoreset)
        self.processes = getattr(self.envs, "processes", [])

    def step(self, actions: Any) -> tuple:
        self.steps += 1
        try:
            return self.envs.step(actions)
        except Exception as error:
            self.failed = True
            if self.processes and isinstance(error, EOFError | ConnectionError):
                raise RuntimeError("an environment's worker process has died") from error
            raise

    def close(self) -> None:
        if all(process.is_alive() for process in self.processes) and not self.failed:
            self.envs.close()
        self.envs.closed = True
        for process in self.processes:  # they ignore gymnasium's own SIGTERM
            process.kill()
            process.join()


class HostEnv(environment.Environment):
    """Every reset makes a batch. The first, which trains, and the newest, which evaluates, are kept."""

    on_host = True

    def __init__(self, sample: gymnasium.Env, factory: Callable, workers: bool, can_render: bool):
        with with_plain_spaces(sample) as env:
            self.spaces = env.observation_space, env.action_space
            self.statistics = episode_statistics(env)
            self.frames_per_second = int(env.metadata.get("render_fps") or 10)
        self.factory = factory
        self.workers = workers
        self.can_render = can_render and "rgb_array" in sample.metadata.get("render_modes", ())
        self.batches: dict[int, Batch] = {}
        self.made = 0
        narrow = lambda x: jax.ShapeDtypeStruct(x.shape[1:], jax.dtypes.canonicalize_dtype(x.dtype))
        self.obs_types = jax.tree.map(narrow, create_empty_array(self.spaces[0], 1))

    def observation_space(self, params: Any) -> gymnasium.Space:
        return self.spaces[0]

    def action_space(self, params: Any) -> gymnasium.Space:
        return self.spaces[1]

    # The tickets chain the callbacks, so they run in order, and a step that came twice would be noticed.

    def reset_env(self, key: Array, params: Any) -> tuple:
        types = jax.ShapeDtypeStruct((2,), jnp.int32), self.obs_types
        ticket, obs = jax.pure_callback(self.reset_on_host, types, jax.random.bits(key), vmap_method="broadcast_all")
        return obs, State(ticket, obs, jnp.bool(False))

    def step_env(self, key: Array, state: Any, action: Any, params: Any) -> tuple:
        types = jax.ShapeDtypeStruct((3 + len(self.statistics),), jnp.float32), self.obs_types, self.obs_types
        call = partial(jax.pure_callback, self.step_on_host, types, vmap_method="broadcast_all")
        (reward, terminated, truncated, *statistics), obs, next_obs = call(state.ticket, action)
        state = State(state.ticket.at[1].add(1), next_obs, truncated > 0)
        return obs, state, reward, terminated > 0, dict(zip(self.statistics, statistics, strict=True))

    def is_truncated(self, state: Any, params: Any) -> Array:
        return state.truncated

    def restart(self, state: State) -> tuple[Any, State]:
        """The episode that the host has begun in place of one that ended."""
        return state.next_obs, state._replace(truncated=jnp.bool(False))

    def shaped(self, obs: Any, batch_shape: tuple[int, ...]) -> Any:
        convert = lambda like, x: np.asarray(x, like.dtype).reshape(batch_shape + like.shape)
        return jax.tree.map(convert, self.obs_types, obs)

    def reset_on_host(self, seeds: Any) -> tuple[np.ndarray, Any]:
        seeds = np.asarray(seeds)
        if seeds.ndim > 1:
            raise ValueError("an environment on the host takes one level of vmap")
        if len(self.batches) > 1:
            self.batches.pop(self.made).close()
        workers = self.workers and not self.batches and seeds.ndim == 1
        if workers and seeds.size > MAX_WORKERS:
            print(f"Note: a batch of more than {MAX_WORKERS} environments steps in this process.", flush=True)
        if seeds.ndim:
            batch = Batch(self.factory, seeds.size, workers and seeds.size <= MAX_WORKERS, AutoresetMode.SAME_STEP)
        else:  # a lone episode is for watching, up to its last frame
            factory = partial(self.factory, render_mode="rgb_array") if self.can_render else self.factory
            batch = Batch(factory, 1, False, AutoresetMode.NEXT_STEP)
        self.made += 1
        self.batches[self.made] = batch
        atexit.register(self.close)
        obs, _ = batch.envs.reset(seed=seeds.ravel().tolist())
        return np.full((*seeds.shape, 2), [self.made, 0], np.int32), self.shaped(obs, seeds.shape)

    def step_on_host(self, ticket: Any, action: Any) -> tuple[np.ndarray, Any, Any]:
        batch_shape = ticket.shape[:-1]
        number, steps = np.asarray(ticket).reshape(-1, 2)[0].tolist()
        if number not in self.batches or (self.batches[number].steps - steps) % 2**32:
            raise RuntimeError("this state is out of date: an environment on the host cannot go back to an earlier one")
        actions = jax.tree.map(lambda x: np.asarray(x) if batch_shape else np.asarray(x)[None], action)
        next_obs, reward, terminated, truncated, info = self.batches[number].step(actions)
        figures = np.zeros((len(reward), 3 + len(self.statistics)), np.float32)
        figures[:, :3] = np.transpose([reward, terminated, truncated])
        obs = next_obs = self.shaped(next_obs, batch_shape)
        if "final_obs" in info:
            obs = jax.tree.map(np.copy, next_obs)
            for row in np.flatnonzero(info["_final_obs"]):
                final = self.shaped(info["final_obs"][row], ())
                for rows, x in zip(jax.tree.leaves(obs), jax.tree.leaves(final), strict=True):
                    rows[row] = x
            for column, path in enumerate(self.statistics.values(), 3):
                with contextlib.suppress(KeyError):  # what an episode does not report counts as 0
                    figures[:, column] = reduce(getitem, path, info["final_info"])
        return figures.reshape(*batch_shape, -1), obs, next_obs

    def render(self, state: State, params: Any) -> np.ndarray:
        (frame,) = self.batches[int(state.ticket[0])].envs.render()
        if frame is None:
            raise ValueError("it has no picture: its factory must take render_mode, and it must offer rgb_array")
        return frame

    def close(self) -> None:
        while self.batches:
            self.batches.popitem()[1].close()

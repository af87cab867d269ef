"""A gymnasium environment as a gymnax one. Under `vmap`, a batch steps on the host in one callback."""

import atexit
import contextlib
import logging
import math
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array
from gymnax.environments import environment
from jax import Array

from extra_envs.batches import Alarm, Local, Workers
from extra_envs.player import EnvironmentFailure, Player, own_frames
from extra_envs.spaces import is_batch, rows_of

# JAX would log such a failure with the frames of its own callbacks. `close` raises it again without them.
logging.getLogger("jax._src.callback").addFilter(
    lambda record: not (record.exc_info and isinstance(record.exc_info[1], EnvironmentFailure))
)


class State(NamedTuple):
    """The real state is on the host."""

    ticket: Array  # which batch it is in, and how many steps that batch has taken
    next_obs: Any  # after an episode's end, the first of the next
    truncated: Array
    ended: Array  # and not restarted, as in evaluation. Its actions are chosen for no real state, so none is taken


class HostEnv(environment.Environment):
    """Every reset makes a batch. The first, which trains, and the newest, which evaluates, are kept."""

    on_host = True

    def __init__(self, sample: Player, workers: bool, can_render: bool):
        with sample.env:
            for note in sample.observations.notes:
                print(note, flush=True)
            with own_frames():
                self.statistics = sample.probe()
        self.spaces = sample.observations.space, sample.actions.space
        self.observations, self.actions = sample.observations, sample.actions
        self.own_spaces = sample.observation_space, sample.env.action_space
        self.obs_types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), sample.obs)
        self.recipe = sample.recipe._replace(masks=sample.adds_mask, statistics=tuple(self.statistics.values()))
        self.unlisted: set[str] = set()
        self.frames_per_second = int(sample.env.metadata.get("render_fps") or 10)
        self.can_render = can_render and "rgb_array" in sample.env.metadata.get("render_modes", ())
        self.alarm = Alarm() if workers else None
        self.batches: dict[int, Local | Workers] = {}
        self.steps: dict[int, int] = {}
        self.streams: dict[int, tuple] = {}  # the global random streams of the batches that are not in use
        self.made = 0
        self.in_use = 0
        self.failure: EnvironmentFailure | None = None

    def observation_space(self, params: Any) -> gymnasium.Space:
        return self.spaces[0]

    def action_space(self, params: Any) -> gymnasium.Space:
        return self.spaces[1]

    def report_only_what_is_given(self) -> None:
        """A number that an episode's last `info` lacks becomes NaN. The script.py of a stored run needs a 0 there."""
        self.recipe = self.recipe._replace(absent=math.nan)

    def in_own_formats(self, act: Callable) -> Callable:
        def own_act(obs: Any, first: Any = False, reward: Any = None) -> Any:
            return self.own_action(act(self.plain_obs(obs), first, reward))

        return own_act

    def plain_obs(self, obs: Any) -> Any:
        """One observation in the environment's own format, or a vector environment's batch, as a policy takes it."""
        if self.recipe.masks and not (isinstance(obs, dict) and "action_mask" in obs):
            raise ValueError('the policy was trained with masks, so give it {"action_mask": mask, "observation": obs}')
        if not is_batch(self.own_spaces[0], obs):
            return self.observations.encode(obs)
        rows = [self.observations.encode(row) for row in rows_of(self.own_spaces[0], obs)]
        return self.stacked(rows, (len(rows),))

    def own_action(self, action: Any) -> Any:
        """One action of a policy, or a batch, in the format of the environment or of a vector of them."""
        if not is_batch(self.actions.space, action):
            return self.actions.decode(action)
        rows = [self.actions.decode(row) for row in rows_of(self.actions.space, action)]
        return concatenate(self.own_spaces[1], rows, create_empty_array(self.own_spaces[1], len(rows)))

    # The tickets chain the callbacks, so they run in order, and a step that came twice would be noticed.

    def reset_env(self, key: Array, params: Any) -> tuple:
        types = jax.ShapeDtypeStruct((2,), jnp.int32), self.obs_types
        seed = jax.random.bits(key, dtype=jnp.uint32)
        ticket, obs = jax.pure_callback(self.reset_on_host, types, seed, vmap_method="broadcast_all")
        return obs, State(ticket, obs, truncated=jnp.bool(False), ended=jnp.bool(False))

    def step_env(self, key: Array, state: Any, action: Any, params: Any) -> tuple:
        types = jax.ShapeDtypeStruct((3 + len(self.statistics),), jnp.float32), self.obs_types, self.obs_types
        call = partial(jax.pure_callback, self.step_on_host, types, vmap_method="broadcast_all")
        (reward, terminated, truncated, *statistics), obs, next_obs = call(state.ticket, state.ended, action)
        ended = state.ended | (terminated > 0) | (truncated > 0)
        state = State(state.ticket.at[1].add(1), next_obs, truncated > 0, ended)
        return obs, state, reward, terminated > 0, dict(zip(self.statistics, statistics, strict=True))

    def is_truncated(self, state: Any, params: Any) -> Array:
        return state.truncated

    def restart(self, state: State) -> tuple[Any, State]:
        """The episode that the host has begun in place of one that ended."""
        return state.next_obs, state._replace(truncated=jnp.bool(False), ended=jnp.bool(False))

    def stacked(self, rows: list[Any], batch_shape: tuple[int, ...]) -> Any:
        return jax.tree.map(lambda like, *xs: np.array(xs).reshape(batch_shape + like.shape), self.obs_types, *rows)

    @contextlib.contextmanager
    def using(self, number: int) -> Iterator[None]:
        """Each batch has global random streams of its own, so an evaluation does not disturb training."""
        if number != self.in_use:
            if self.in_use in self.batches:
                self.streams[self.in_use] = random.getstate(), np.random.get_state()
            if streams := self.streams.pop(number, None):
                random.setstate(streams[0])
                np.random.set_state(streams[1])
            self.in_use = number
        try:
            yield
        except EnvironmentFailure as failure:
            self.failure = self.failure or failure
            raise

    def reset_on_host(self, seeds: Any) -> tuple[np.ndarray, Any]:
        seeds = np.asarray(seeds)
        if seeds.ndim > 1:
            raise ValueError("an environment on the host takes one level of vmap")
        if len(self.batches) > 1:
            self.streams.pop(self.made, None)
            self.batches.pop(self.made).close()
        alarm = self.alarm if seeds.ndim and not self.batches else None
        batch: Local | Workers
        with self.using(self.made + 1):
            if alarm:
                batch = Workers(self.recipe, seeds.tolist(), alarm)
            elif seeds.ndim:
                batch = Local(self.recipe, seeds.tolist())
            else:  # a lone episode is for watching, up to its last frame
                factory = partial(self.recipe.factory, **{"render_mode": "rgb_array"} if self.can_render else {})
                batch = Local(self.recipe._replace(factory=factory), [seeds.item()], restarts=False)
        self.made += 1
        self.batches[self.made] = batch
        self.steps[self.made] = 0
        atexit.register(self.close_batches)
        return np.full((*seeds.shape, 2), [self.made, 0], np.int32), self.stacked(batch.first_obs, seeds.shape)

    def step_on_host(self, ticket: Any, ended: Any, action: Any) -> tuple[np.ndarray, Any, Any]:
        batch_shape = ticket.shape[:-1]
        number, steps = np.asarray(ticket).reshape(-1, 2)[0].tolist()
        if number not in self.batches or (self.steps[number] - steps) % 2**32:
            raise RuntimeError("this state is out of date: an environment on the host cannot go back to an earlier one")
        self.steps[number] += 1
        leaves, structure = jax.tree.flatten(action)
        rows = zip(*(np.asarray(x) if batch_shape else np.asarray(x)[None] for x in leaves), strict=True)
        actions = [
            None if over else jax.tree.unflatten(structure, row)
            for over, row in zip(np.ravel(ended), rows, strict=True)
        ]
        with self.using(number):
            figures, obs, next_obs, unlisted = zip(*self.batches[number].step(actions), strict=True)
        for name in sorted(set().union(*unlisted) - self.unlisted):
            print(f"Note: {name} is not logged, as no random episode at the start reported it.", flush=True)
            self.unlisted.add(name)
        table = np.array(figures, np.float32).reshape(*batch_shape, -1)
        return table, self.stacked(list(obs), batch_shape), self.stacked(list(next_obs), batch_shape)

    def render(self, state: State, params: Any) -> np.ndarray:
        batch: Any = self.batches[int(state.ticket[0])]
        if not self.can_render or (frame := batch.players[0].env.render()) is None:
            raise ValueError("it has no picture: its factory must take render_mode, and it must offer rgb_array")
        return frame

    def close_batches(self) -> None:
        atexit.unregister(self.close_batches)
        while self.batches:
            self.batches.popitem()[1].close()

    def close(self) -> None:
        """This also raises the environment's failure, if it has had one."""
        self.close_batches()
        if self.alarm:
            self.alarm.close()
        failure, self.failure, self.alarm = self.failure, None, None
        if failure:
            raise EnvironmentFailure(str(failure)) from None

"""Environments whose kernels are wrong in known places, for `--env-id planted:NAME`."""

import jax
import jax.numpy as jnp
from flax import struct
from fused_step.rules import RULES
from gymnax.environments import environment, spaces


def plant(monkeypatch):
    """From here on a kernel takes `tan` for `tanh`. Its cache does not see that, so only these steps may use both."""
    monkeypatch.setitem(RULES, "tanh", RULES["tan"])


def wrong_if(condition):
    """Zero, and in a kernel far from it."""
    x = jnp.where(condition, 1.0, 0.0)
    return jnp.round(jnp.tanh(x)) - x


@struct.dataclass
class Params(environment.EnvParams):
    max_steps_in_episode: int = 5
    level: float = 0.0


@struct.dataclass
class State:
    time: jax.Array
    label: jax.Array


class Planted(environment.Environment):
    def __init__(self, in_step=lambda state, action, params: False, in_reset=False):
        self.in_step = in_step
        self.in_reset = in_reset

    def reset_env(self, key, params):
        label = jax.random.uniform(key)
        state = State(jnp.int32(0), label + wrong_if(label < 2) if self.in_reset else label)
        return jnp.array([0.0, state.label]), state

    def step_env(self, key, state, action, params):
        reward = state.label * action + wrong_if(self.in_step(state, action, params))
        state = state.replace(time=state.time + 1)
        return jnp.array([jnp.cos(state.time), state.label]), state, reward, False, {}

    def observation_space(self, params):
        return spaces.Box(-9, 9, (2,))

    def action_space(self, params):
        return spaces.Discrete(2)


def late(after=2):
    """Wrong for one action, once an episode is this old."""
    return Planted(lambda state, action, params: (state.time >= after) & (action == 1)), Params()


def in_reset():
    return Planted(in_reset=True), Params()


def at_a_level():
    return Planted(lambda state, action, params: params.level > 0.5), Params()


class Board(Planted):
    """Each step draws cells until it finds a free one, and the game ends when none is left."""

    def reset_env(self, key, params):
        return jnp.zeros(2), State(jnp.int32(0), jnp.arange(4) < jax.random.randint(key, (), 0, 4))

    def step_env(self, key, state, action, params):
        cell = lambda count: jax.random.randint(jax.random.fold_in(key, count), (), 0, 4)
        count = jax.lax.while_loop(lambda count: state.label[cell(count)], lambda count: count + 1, 0)
        state = State(state.time + 1, state.label.at[cell(count)].set(True))
        return jnp.ones(2), state, 1.0, state.label.all(), {}


def board():
    return Board(), Params()

"""The observation that an episode ends on, as the outermost wrapper would show it.

gymnax's `step` resets inside, so wrappers see only the next episode's first observation, and most leave
info["final_observation"] as it is. So a copy of all the layers takes the same step, and in that copy a reset gives
back what the step has just led to. Only its observation is used, and XLA shares the rest with the real step.
"""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import get_opaque_trace_state

from extra_envs.diagnosis import alike
from extra_envs.layers import changed, rewrapped

FINAL = "final_observation"
GIVEN = "final_observation_of_the_layer_below"


def equal(a: Any, b: Any) -> Any:
    return alike(a, b) and jnp.array(jax.tree.leaves(jax.tree.map(jnp.array_equal, a, b))).all()


class Layer:
    """A copy of one wrapper, or of the environment itself, that does not reset."""

    def __init__(self, env: Any, innermost: bool):
        self.env = env
        self.last: tuple | None = None  # the trace of the step that was just taken, and what it led to
        self.has_reset = False  # for real: it resets before it steps, or in a branch or a loop of its own
        replaced = {"step": self.stepping(env.step)}
        if innermost and hasattr(env, "step_env"):
            replaced["step_env"] = self.stepping(env.step_env)
        for name in ("reset", "reset_env"):
            if method := getattr(type(env), name, None):
                replaced[name] = self.resetting(inspect.unwrap(method), innermost)  # without its jit
        vars(env).update(replaced)

    def stepping(self, step: Callable) -> Callable:
        def step_to_the_end(*inputs: Any, **named: Any) -> tuple:
            self.last = None
            obs, state, reward, *endings, info = step(*inputs, **named)
            if FINAL in info and alike(obs, info[FINAL]):
                is_own = self.has_reset or jnp.logical_not(GIVEN in info and equal(info[GIVEN], info[FINAL]))
                ended = jnp.logical_or(endings[0], endings[-1]).any()
                obs = optax.tree.where(ended & is_own, info[FINAL], obs)
            self.last = get_opaque_trace_state(), (obs, state)
            return obs, state, reward, *endings, {**info, GIVEN: obs, FINAL: obs}

        return step_to_the_end

    def resetting(self, reset: Callable, innermost: bool) -> Callable:
        def stay(*inputs: Any, **named: Any) -> tuple:
            if self.last and self.last[0] == get_opaque_trace_state():
                return self.last[1]
            self.has_reset |= innermost
            return reset(self.env, *inputs, **named)

        return stay


class FinalObservation:
    def __init__(self, layers: list[Any]):
        """Of the layers from the outermost in."""
        copies = rewrapped(layers, changed(layers[-1]))
        self.layers = [Layer(env, innermost=env is copies[-1]) for env in reversed(copies)]

    def __call__(self, inputs: tuple, obs: Any, info: dict[str, Any]) -> Any:
        """Of a step with these inputs, which gave this observation and info. None if it cannot be known."""
        final = self.layers[-1].env.step(*inputs)[0]
        for layer in self.layers:
            layer.last = None
        if not self.layers[0].has_reset:
            return final
        return info[FINAL] if FINAL in info and alike(obs, info[FINAL]) else None

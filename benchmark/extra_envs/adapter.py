"""What the adapters of JAX suites share."""

import difflib
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from gymnasium import spaces
from gymnax.environments import environment

NO_LIMIT = 2**31 - 1


class Adapter(environment.Environment):
    """A subclass defines `reset_env`, `step_env`, `is_truncated` and `action_space`."""

    def observation_space(self, params: Any) -> spaces.Space:
        def box(x: jax.ShapeDtypeStruct) -> spaces.Box:
            return spaces.Box(-np.inf, np.inf, x.shape)

        obs, _ = jax.eval_shape(lambda key: self.reset_env(key, params), jax.random.key(0))
        return spaces.Dict(jax.tree.map(box, obs)) if isinstance(obs, dict) else box(obs)


def limit(steps: int) -> environment.EnvParams:
    return environment.EnvParams(max_steps_in_episode=steps)


def require_known(name: str, names: Iterable[str]) -> None:
    if name not in (names := list(names)):
        nearest = ", ".join(difflib.get_close_matches(name, names, cutoff=0))
        raise ValueError(f"{name} is unknown. The nearest are: {nearest}")

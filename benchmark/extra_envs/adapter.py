"""What the adapters of JAX suites share."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnax.environments import environment

from extra_envs.diagnosis import traced
from extra_envs.options import UsageError

NO_LIMIT = 2**31 - 1


class Adapter(environment.Environment):
    """A subclass defines `reset_env`, `step_env`, `is_truncated` and `action_space`."""

    def observation_space(self, params: Any) -> spaces.Space:
        obs, _ = traced(lambda key: self.reset(key, params))  # which is jitted, and so is traced only once
        return space_of(obs)


def space_of(obs: Any) -> spaces.Space:
    if isinstance(obs, Mapping):
        return spaces.Dict({name: space_of(x) for name, x in obs.items()})
    if isinstance(obs, tuple | list):
        return spaces.Tuple(map(space_of, obs))
    return spaces.Box(-np.inf, np.inf, obs.shape)


def limit(steps: int) -> environment.EnvParams:
    return environment.EnvParams(max_steps_in_episode=steps)


def require_known(name: str, names: Iterable[str]) -> None:
    if name not in (names := list(names)):
        nearest = ", ".join(difflib.get_close_matches(name, names, cutoff=0))
        raise UsageError(f"{name} is unknown. The nearest are: {nearest}")

"""One gymnasium environment, in this process or in a worker. Whatever leaves it is checked, and is a copy."""

import contextlib
import math
import random
import traceback
from collections.abc import Callable, Iterator
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

from extra_envs.masks import branches, flat_mask, legal_action, offered_mask
from extra_envs.spaces import plain

PROBE_STEPS = 2_000
PROBE_EPISODES = 32
ENOUGH_STEPS = 500  # after which a probe begins no further episode
LARGEST = float(np.finfo(np.float32).max)
SHOWN_FRAMES = 3
OLD_GYM = "as in the old gym. Wrap it in shimmy's GymV21CompatibilityV0"
OFF = "--env-kwargs masks False turns it off"
MACHINERY = (Path(__file__).parent, *(Path(gymnasium.__file__).with_name(x) for x in ("core.py", "utils", "wrappers")))


class EnvironmentFailure(ChildProcessError):
    """Its message is all that a user needs."""


class Recipe(NamedTuple):
    """How to make a player."""

    factory: Callable[..., gymnasium.Env]
    masks: bool | None = None  # put the mask that it offers into the observation. None does so if there is one
    find_channels: bool = True
    statistics: tuple[tuple[str, ...], ...] = ()  # the paths in `info` of what is reported at an episode's end
    absent: float = 0.0  # stands for one of those that an episode does not report


class Result(NamedTuple):
    figures: list[float]  # reward, terminated, truncated, and the statistics
    obs: Any
    next_obs: Any  # after an episode's end, the first of the next
    unlisted: tuple[str, ...] = ()  # what an episode has reported beyond the recipe's statistics


@contextlib.contextmanager
def own_frames() -> Iterator[None]:
    """Turn an exception into a message with the last frames of the environment's own code."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        own = [x for x in frames if not any(Path(x.filename).is_relative_to(folder) for folder in MACHINERY)]
        where = "".join(traceback.format_list(own[-SHOWN_FRAMES:]))
        raise EnvironmentFailure(
            f"the environment has failed: {type(error).__name__}: {error}\n{where}".strip()
        ) from None


def numbers_in(info: dict[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], float]]:
    """Each single number in an `info`, with the path to it."""
    for name, value in info.items():
        if isinstance(value, dict):
            yield from numbers_in(value, (*path, name))
        elif isinstance(value, Real | np.bool_) or (is_array(value) and value.size == 1):
            yield (*path, name), number(name, value)


def is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype.kind in "biuf"


def logged_as(path: tuple[str, ...]) -> str:
    return "success" if path in (("success",), ("is_success",)) else "/".join(["info", *map(str, path)])


def is_finite(obs: Any) -> bool:
    if isinstance(obs, dict | tuple):
        return all(map(is_finite, obs.values() if isinstance(obs, dict) else obs))
    return obs.dtype.kind != "f" or bool(np.isfinite(obs).all())


def number(name: str, x: Any) -> float:
    if np.size(x) != 1:
        raise ValueError(f"its {name} must be one number, but has shape {np.shape(x)}")
    return float(np.asarray(x).item())


class Player:
    def __init__(self, recipe: Recipe, seed: int, restarts: bool = True):
        random.seed(seed)  # for an environment that draws from the global streams
        np.random.seed(seed)
        self.recipe = recipe
        self.restarts = restarts
        self.env = recipe.factory()
        self.actions = plain(self.env.action_space, acting=True)
        space = self.env.observation_space
        self.discrete = all(isinstance(branch, spaces.Discrete) for branch in branches(self.actions.space))
        self.has_mask = isinstance(space, spaces.Dict) and "action_mask" in space.spaces
        obs = self.begin(seed)
        offers_mask = recipe.masks is None and self.discrete and offered_mask(self.env, self.info) is not None
        self.adds_mask = bool(recipe.masks or offers_mask) and not self.has_mask
        if self.adds_mask:
            if not self.discrete:
                raise ValueError("masks True needs discrete actions")
            self.mask_size = sum(int(branch.n) for branch in branches(self.actions.space))
            space = spaces.Dict(action_mask=spaces.MultiBinary(self.mask_size), observation=space)
        self.observation_space = space
        self.observations = plain(space, acting=False, find_channels=recipe.find_channels)
        self.obs = self.observe_first(obs)

    def observe(self, obs: Any, ended: bool = False) -> Any:
        if self.adds_mask:
            mask = np.ones(self.mask_size) if ended else offered_mask(self.env, self.info)
            if mask is None:
                raise ValueError(f'masking needs a method action_masks(), or info["action_mask"] at every step. {OFF}')
            if len(mask := flat_mask(self.actions.space, mask)) != self.mask_size:
                raise ValueError(f"its action mask must have {self.mask_size} values, but has {len(mask)}. {OFF}")
            obs = {"action_mask": mask, "observation": obs}
        return self.observations.encode(obs)

    def observe_first(self, obs: Any) -> Any:
        obs = self.observe(obs)
        self.episode_return = 0.0 if is_finite(obs) else math.nan
        return obs

    def reset(self, seed: int | None = None) -> Any:
        return self.observe_first(self.begin(seed))

    def begin(self, seed: int | None) -> Any:
        """An episode's first observation, as the environment gives it."""
        try:
            result = self.env.reset(seed=seed)
        except TypeError as error:
            if "argument 'seed'" in str(error):
                raise TypeError(f"its reset takes no seed, {OLD_GYM}") from error
            raise
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise TypeError(f"its reset gives no (obs, info), {OLD_GYM}")
        self.info: dict[str, Any] = result[1]
        return result[0]

    def step(self, action: Any) -> Result:
        """With no action, it waits."""
        if action is None:
            return Result([0.0] * (3 + len(self.recipe.statistics)), self.obs, self.obs)
        result = self.env.step(self.actions.decode(action))
        if len(result) == 4:
            raise TypeError(f"its step gives four values, {OLD_GYM}")
        obs, reward, terminated, truncated, self.info = result
        figures = [number("reward", reward), number("ending", terminated), number("time limit", truncated)]
        self.episode_return += figures[0]
        self.obs = obs = self.observe(obs, ended=any(figures[1:]))
        if not (abs(self.episode_return) <= LARGEST and is_finite(obs)):  # the scripts end such an episode
            figures[1] = 1.0
        if not any(figures[1:]):
            return Result(figures + [0.0] * len(self.recipe.statistics), obs, obs)
        reported = dict(numbers_in(self.info))
        figures += [reported.pop(path, self.recipe.absent) for path in self.recipe.statistics]
        if self.restarts:
            self.obs = self.reset()
        return Result(figures, obs, self.obs, tuple(map(logged_as, reported)))

    def probe(self) -> dict[str, tuple[str, ...]]:
        """Play random, legal episodes -> what any reports at its end, by the name under which it is logged."""
        dice = np.random.default_rng(0)
        space = self.actions.space
        space.seed(0)
        masked = self.discrete and (self.has_mask or self.adds_mask)
        paths: dict[str, tuple[str, ...]] = {}
        episodes = 0
        for steps in range(1, PROBE_STEPS + 1):
            action = legal_action(space, self.obs["action_mask"], dice) if masked else space.sample()
            if any(self.step(action).figures[1:3]) or steps == PROBE_STEPS:
                paths |= {logged_as(path): path for path, _ in numbers_in(self.info)}
                episodes += 1
                if episodes == PROBE_EPISODES or steps >= ENOUGH_STEPS:
                    break
                self.obs = self.reset(seed=episodes)
        return paths

"""Small gymnasium environments. Worker processes import this file, so it imports no JAX."""

import copy
import os
import random
import signal
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

GRID = spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[0, -1], [5, 0]])
OBSERVATIONS = [
    spaces.Box(0, 255, (5, 4, 3), np.uint8),
    GRID,
    spaces.MultiBinary((2, 3)),
    spaces.Dict(a=spaces.Discrete(4, start=-2), b=spaces.Tuple([GRID, spaces.Box(-3, 9, (2,), np.int64)])),
    spaces.Box(-1e6, 1e6, (3,), np.float64),
]
ACTIONS = [
    GRID,
    spaces.MultiBinary((2, 3)),
    spaces.Dict(a=spaces.Discrete(3, start=7), b=spaces.Tuple([GRID, spaces.MultiBinary(2)])),
    spaces.Tuple([spaces.Box(-0.1, 0.1, (2,), np.float64), spaces.Box(2, 5, (1,), np.int64)]),
    spaces.Discrete(3, start=-5),
]


class Echo(gymnasium.Env):
    """Shows samples of its space, and pays for an action that is inside its own."""

    def __init__(self, kind):
        self.observation_space, self.action_space = copy.deepcopy((OBSERVATIONS[kind], ACTIONS[kind]))

    def reset(self, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(action in self.action_space), True, False, {}


class Counter(gymnasium.Env):
    """Five steps, and then a report."""

    metadata = {"render_modes": ["rgb_array"]}
    observation_space = spaces.Box(0, 6, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, fail_at=None, render_mode=None):
        self.fail_at, self.render_mode, self.total = fail_at, render_mode, 0

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.total = self.total if seed is None else 0
        return self.np_random.random(1, "float32"), {}

    def step(self, action):
        self.time += 1
        self.total += 1
        if self.total == self.fail_at:
            raise OSError("the gears are jammed")
        info = {"is_success": True, "counts": {"steps": self.time}, "text": "done"} if self.time == 5 else {}
        return np.float32([self.time]), float(action), False, self.time == 5, info

    def render(self):
        return np.full((8, 8, 3), 40 * self.time, np.uint8)


class Quirky(gymnasium.Env):
    """Counts from 0 to 3 and is cut there, with one habit of environments as people write them."""

    observation_space = spaces.Box(0, 4e9, (1,), np.int64)
    action_space = spaces.Discrete(2)

    def __init__(self, habit):
        self.habit, self.obs, self.info, self.total = habit, np.zeros(1, np.int64), {}, 0
        if habit == "signal":
            signal.signal(signal.SIGALRM, signal.SIG_IGN)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.obs[:] = 0
        self.total = self.total if seed is None else 0
        self.info["cost"] = -1
        self.cost = self.cost if seed is None else [0, 0.25][int(self.np_random.integers(2))]
        return self.obs, self.info

    def step(self, action):
        self.obs += 1
        self.total += 1
        self.info["cost"] = self.cost
        obs, reward, late = self.obs, 1.0, self.total > 20
        match self.habit:
            case "large":
                obs = np.array([3_000_000_000])
            case "global":
                reward = random.random() + np.random.random()
            case "column":
                reward = np.ones(1)
            case "old":
                return obs, reward, False, {}
            case "shape" if late:
                obs = np.zeros(2, np.int64)
            case "type" if late:
                obs = np.array([0.5])
            case "hang" if self.total > 100:
                Path("hanging").touch()
                time.sleep(1000)
            case "platform":
                reward = float(os.environ.get("JAX_PLATFORMS") == "cpu")
        return obs, reward, False, self.obs[0] == 3, self.info


SHARED = Counter()


def shared():
    return SHARED


class Strict(gymnasium.Env):
    """Each branch has one legal choice, and any other raises. Episodes have 1 to 4 steps."""

    def __init__(self, form):
        self.form = form
        branches = [("move", spaces.Discrete(3)), ("fire", spaces.Discrete(2))]
        self.action_space = spaces.Dict(branches) if form in ("flat", "dict") else spaces.MultiDiscrete([3, 2])
        self.observation_space = spaces.Box(0, 9, (1,))
        masks = {
            "flat": spaces.MultiBinary(5),
            "dict": spaces.Dict([("move", spaces.MultiBinary(3)), ("fire", spaces.MultiBinary(2))]),
            "tuple": spaces.Tuple([spaces.MultiBinary(3), spaces.MultiBinary(2)]),
        }
        if form in masks:
            self.observation_space = spaces.Dict(action_mask=masks[form], left=self.observation_space)
        if form == "method":
            self.action_masks = lambda: np.concatenate(self.masks).tolist()

    def observe(self):
        self.legal = self.np_random.integers([3, 2])
        self.masks = move, fire = tuple(np.int8(np.arange(n) == x) for n, x in zip((3, 2), self.legal, strict=True))
        forms = {"flat": np.concatenate(self.masks), "dict": {"move": move, "fire": fire}, "tuple": self.masks}
        left = np.float32([self.left])
        obs = {"action_mask": forms[self.form], "left": left} if self.form in forms else left
        return obs, {"action_mask": self.masks} if self.form == "info" else {}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(1, 5)
        return self.observe()

    def step(self, action):
        if [*((action["move"], action["fire"]) if isinstance(action, dict) else action)] != [*self.legal]:
            raise ValueError("an illegal move")
        self.left -= 1
        obs, info = self.observe()
        return obs, 1.0, self.left == 0, False, info


class Picture(gymnasium.Env):
    """Every value is its own index, as far as a byte goes."""

    action_space = spaces.MultiBinary(3)

    def __init__(self, shape):
        shape = tuple(map(int, shape.split("x")))
        self.observation_space = spaces.Box(0, 255, shape, np.uint8)
        self.obs = np.arange(np.prod(shape)).astype(np.uint8).reshape(shape)

    def reset(self, seed=None, options=None):
        return self.obs, {}

    def step(self, action):
        return self.obs, 0.0, True, False, {}


class Moody(gymnasium.Env):
    """Episodes of three steps, in which it shows its time. One in four reports a lap of 8, and never the first."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(self, broken="nothing"):
        self.broken, self.episodes = broken, 0

    def reset(self, seed=None, options=None):
        self.time = 0
        self.episodes += 1
        return np.array([np.nan if self.broken == "start" and self.episodes == 1 else 0]), {}

    def step(self, action):
        self.time += 1
        broken = self.broken if (self.episodes, self.time) == (1, 1) else "nothing"
        obs = {"obs": np.nan, "huge": 1e300}.get(broken, self.time)
        info = {"lap": 8} if self.episodes % 4 == 2 else {}
        return np.array([obs], float), np.nan if broken == "reward" else 1.0, self.time == 3, False, info


MADE = []


def counted(**options):
    MADE.append(options)
    return Counter(**options)


gymnasium.register("Registered-v0", Counter)

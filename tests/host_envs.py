"""Small gymnasium environments. Worker processes import this file, so it imports no JAX."""

import copy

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

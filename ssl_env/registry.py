"""The tasks by name."""

from ssl_env.base import Params, Task
from ssl_env.real import BallPlacementReal, GoToPoseReal, InterceptReal, ShootReal
from ssl_env.tasks import BallPlacement, GoToPose, Intercept, Reach, Shoot

_IDEAL = (GoToPose, Intercept, Shoot, BallPlacement, Reach)
_REAL = (GoToPoseReal, InterceptReal, ShootReal, BallPlacementReal)
TASKS: dict[str, type[Task]] = {task.__name__: task for task in (*_IDEAL, *_REAL)}


def make(name: str) -> tuple[Task, Params]:
    """A task and its default parameters."""
    if name not in TASKS:
        raise ValueError(f"unknown SSL task {name!r}: choose from {', '.join(TASKS)}")
    env = TASKS[name]()
    return env, env.default_params

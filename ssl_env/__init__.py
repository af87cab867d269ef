"""RoboCup Small Size League tasks in pure JAX, as gymnax environments. See docs/ssl.md."""

from ssl_env.base import Params, State, Task
from ssl_env.controllers import scripted
from ssl_env.minimal import Action, Env, Observation, new_env, step_env
from ssl_env.physics import CONTROL_DT
from ssl_env.tasks import TASKS, BallPlacement, GoToPose, Intercept, Reach, Shoot, make

__all__ = [
    "CONTROL_DT",
    "TASKS",
    "Action",
    "BallPlacement",
    "Env",
    "GoToPose",
    "Intercept",
    "Observation",
    "Params",
    "Reach",
    "Shoot",
    "State",
    "Task",
    "make",
    "new_env",
    "scripted",
    "step_env",
]

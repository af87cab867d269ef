"""RoboCup Small Size League tasks in pure JAX, as gymnax environments. See docs/ssl.md."""

from ssl_env.base import Params, State, Task
from ssl_env.controllers import scripted
from ssl_env.minimal import Action, Env, Observation, new_env, step_env
from ssl_env.physics import CONTROL_DT
from ssl_env.real import Real, raw_inputs
from ssl_env.registry import TASKS, make
from ssl_env.tasks import BallPlacement, GoToPose, Intercept, Reach, Shoot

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
    "Real",
    "Shoot",
    "State",
    "Task",
    "make",
    "new_env",
    "raw_inputs",
    "scripted",
    "step_env",
]

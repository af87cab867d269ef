"""What the tasks share: parameters, state, and the gymnax step with delay, noise and randomisation."""

import dataclasses
import math
from numbers import Integral, Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces

from ssl_env import physics
from ssl_env.geometry import ZERO, Scalar, Vec
from ssl_env.physics import Ball, Command, Physics, Robot, World
from ssl_env.render import draw

SUCCESS_BONUS = 10.0
FAILURE_PENALTY = 1.0
RANDOMIZED = tuple(
    field.name for field in dataclasses.fields(Physics) if field.name.endswith(("celeration", "restitution"))
)


@struct.dataclass
class Params(Physics, environment.EnvParams):
    """The fields of `Physics`, the time limit, and the options below. Set them with `replace`."""

    delay_steps: int = struct.field(pytree_node=False, default=0)  # before a command takes effect
    vision_noise: Scalar = 0.0  # 1 is a realistic camera
    randomize: Scalar = 0.0  # each episode scales each RANDOMIZED constant by up to this share

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(value, Real | str):  # arrays and tracers cannot be checked
                _check(field.name, value)


def _check(name: str, value: Any) -> None:
    if isinstance(value, str) or not math.isfinite(value):
        valid, wanted = False, "a finite number"
    elif name == "delay_steps":
        valid, wanted = isinstance(value, Integral) and 0 <= int(value) <= 40, "an integer from 0 to 40"
    elif name == "max_steps_in_episode":
        valid, wanted = value >= 1, "at least 1"
    elif name in ("randomize", "roll_ratio"):
        valid, wanted = 0 <= value < 1, "at least 0 and less than 1"
    elif name.endswith("restitution") or name.startswith("lost_"):
        valid, wanted = 0 <= value <= 1, "from 0 to 1"
    elif name in ("vision_noise", "keeper_speed", "dribbler_acceleration"):
        valid, wanted = value >= 0, "at least 0"
    else:
        valid, wanted = value > 0, "greater than 0"
    if not valid:
        raise ValueError(f"{name} must be {wanted}, not {value!r}")


@struct.dataclass
class State(environment.EnvState):
    world: World  # robot 0 is the agent
    target: Vec = ZERO
    target_facing: Vec = Vec(1.0, 0.0)
    physics: Physics = Physics()  # this episode's constants
    pending: tuple[Command, ...] = ()  # delayed commands, oldest first
    held_steps: jax.Array | int = 0  # for how long the dribbler has held the ball
    dribbling: jax.Array | bool = False  # the ball has stayed close since it was touched...
    dribble_start: Vec = ZERO  # ...at this place

    @property
    def robot(self) -> Robot:
        return self.world.robots[0]

    @property
    def ball(self) -> Ball:
        return self.world.ball


def _is_off(option: Scalar) -> bool:
    """Known to be zero while tracing, so that its random numbers need not be drawn."""
    return isinstance(option, int | float) and option == 0


def _sample_physics(key: jax.Array, params: Params) -> Physics:
    values = {field.name: getattr(params, field.name) for field in dataclasses.fields(Physics)}
    if not _is_off(params.randomize):
        spread = jax.random.uniform(key, (len(RANDOMIZED),), minval=-1.0, maxval=1.0)
        for name, share in zip(RANDOMIZED, spread, strict=True):
            value = values[name] * (1 + params.randomize * share)
            values[name] = jnp.minimum(value, 1.0) if name.endswith("restitution") else value
    return Physics(**{name: jnp.asarray(value, float) for name, value in values.items()})


class Task(environment.Environment):
    """A task defines `start`, `features`, `potential` and `succeeded`, and the other hooks if it must."""

    controls: tuple[str, ...]  # the fields of `Command` that make up an action
    seconds: float  # the default time limit
    start_draws: int  # how many random numbers `start` takes
    tracked: tuple[str, ...] = ("robot", "ball", "target")  # what `features` reads, of tracking.FIELDS
    params_class: type[Params] = Params
    has_ball = True
    frames_per_second = round(1 / physics.CONTROL_DT)
    target_radius: float | None = None  # for drawing; None if the task has no target

    def start(self, u: jax.Array, constants: Physics) -> State:
        """The first state, from `start_draws` numbers uniform in [-1, 1]."""
        raise NotImplementedError

    def features(self, state: State) -> list[Scalar | Vec]:
        """The observation, in order."""
        raise NotImplementedError

    def potential(self, state: State) -> Scalar:
        """How far along the task is. Each step is paid the change."""
        raise NotImplementedError

    def succeeded(self, state: State) -> jax.Array:
        raise NotImplementedError

    def failed(self, state: State) -> jax.Array:
        return jnp.asarray(False)

    def advance(self, state: State, command: Command, params: Any) -> State:
        """Apply the agent's command for one control period."""
        return state.replace(world=physics.step(state.world, (command,), state.physics, self.has_ball))

    def reward(self, before: State, after: State, success: jax.Array, failure: jax.Array) -> jax.Array:
        progress = self.potential(after) - self.potential(before)
        return progress + SUCCESS_BONUS * success - FAILURE_PENALTY * failure

    @property
    def default_params(self) -> Params:
        return self.params_class(max_steps_in_episode=round(self.seconds / physics.CONTROL_DT))

    def reset_env(self, key: jax.Array, params: Params) -> tuple[jax.Array, State]:
        start_key, physics_key, vision_key = jax.random.split(key, 3)
        constants = _sample_physics(physics_key, params)
        state = self.start(jax.random.uniform(start_key, (self.start_draws,), minval=-1, maxval=1), constants)
        state = physics.strongly_typed(self._first_state(vision_key, state.replace(physics=constants), params))
        return self.observe(vision_key, state, None, params), state

    def to_send(self, action: jax.Array, inputs: Any, params: Params) -> jax.Array:
        """The command for the robot, as a vector of `controls`. A Real task may consult its raw inputs."""
        bounds = self.bounds(params)
        return jnp.stack([jnp.clip(action[i], *bounds[name]) for i, name in enumerate(self.controls)])

    def _first_state(self, key: jax.Array, state: State, params: Params) -> State:
        return state.replace(pending=(Command(),) * params.delay_steps)

    def _command(self, action: jax.Array) -> Command:
        return Command(**dict(zip(self.controls, action, strict=True)))

    def _transition(self, key: jax.Array, state: State, action: jax.Array, params: Params) -> State:
        """Send a command, and let the robot obey the one that arrives."""
        command, *pending = (*state.pending, self._command(self.to_send(action, None, params)))
        return self.advance(state, command, params).replace(pending=tuple(pending))

    def step_env(
        self, key: jax.Array, state: State, action: Any, params: Params
    ) -> tuple[jax.Array, State, jax.Array, jax.Array, dict[str, jax.Array]]:
        action = jnp.asarray(action, float)
        if action.shape != (self.num_actions,):
            raise ValueError(f"{self.name} takes an action {self.controls}, not one of shape {action.shape}")
        after = self._transition(key, state, action, params)
        after = physics.strongly_typed(after.replace(time=state.time + 1))
        success = self.succeeded(after)
        failure = self.failed(after) & ~success
        reward = self.reward(state, after, success, failure).astype(jnp.float32)
        obs, after = self._apply_transition_gradient_policy(self.observe(key, after, action, params), after)
        return obs, after, reward, success | failure, {"success": success}

    def observe(self, key: jax.Array, state: State, action: Any, params: Params) -> jax.Array:
        if not _is_off(params.vision_noise):
            state = state.replace(world=physics.see(key, state.world, params.vision_noise))
        return jnp.stack([jnp.asarray(x, jnp.float32) for x in jax.tree.leaves(self.features(state))])

    def is_terminated(self, state: State, params: Params) -> jax.Array:
        return self.succeeded(state) | self.failed(state)

    @property
    def num_actions(self) -> int:
        return len(self.controls)

    def bounds(self, params: Params) -> dict[str, tuple[Scalar, Scalar]]:
        return {
            "forward": (-params.max_speed, params.max_speed),
            "left": (-params.max_speed, params.max_speed),
            "angular": (-params.max_turn_rate, params.max_turn_rate),
            "kick": (0.0, physics.MAX_KICK),
            "dribbler": (0.0, 1.0),
        }

    def action_space(self, params: Params) -> spaces.Box:
        low, high = zip(*(self.bounds(params)[name] for name in self.controls), strict=True)
        return spaces.Box(jnp.array(low, jnp.float32), jnp.array(high, jnp.float32), (self.num_actions,))

    def observation_space(self, params: Params) -> spaces.Box:
        obs, _ = jax.eval_shape(lambda: self.reset_env(jax.random.key(0), params))
        return spaces.Box(-np.inf, np.inf, obs.shape)

    def render(self, state: State, params: Params | None = None) -> np.ndarray:
        """A top-down uint8 frame [440, 640, 3] of one unbatched state."""
        state = jax.device_get(state)
        return draw(
            state.world.robots,
            state.ball if self.has_ball else None,
            None if self.target_radius is None else (state.target, self.target_radius),
            None if self.has_ball else state.target_facing,
        )

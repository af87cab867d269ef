"""The tasks as a real robot meets them: late and lost commands, and noisy and lost tracking frames."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from ssl_env import tracking
from ssl_env.base import Params, State, Task
from ssl_env.geometry import BALL_RADIUS, GOAL, GOAL_HALF_WIDTH, HALF_LENGTH, ROBOT_RADIUS, Scalar, Vec
from ssl_env.physics import CONTROL_DT, MAX_KICK, Robot
from ssl_env.tasks import KEEPER_X, BallPlacement, GoToPose, Intercept, Shoot, ShootParams, fetch_potential, near

RECENT = 4  # the commands that are observed, and the longest delay that an episode draws
BODY_NOISE = np.array([0.0013, 0.0013, 0.01, 0.03, 0.03, 0.1], np.float32)
NOISE = {"robot": BODY_NOISE, "keeper": BODY_NOISE, "ball": np.array([0.0014, 0.0014, 0.05, 0.05], np.float32)}


@struct.dataclass
class RealParams(Params):
    delay_steps: Any = struct.field(pytree_node=False, default=None)  # None: each episode draws 1 to RECENT
    vision_noise: Scalar = 1.0  # on velocities too
    randomize: Scalar = 0.2
    lost_frames: Scalar = 0.05  # the share of steps at which the last frame is seen again
    lost_commands: Scalar = 0.03  # the share of steps at which the robot keeps its last command


@struct.dataclass
class RealShootParams(RealParams, ShootParams):
    pass


@struct.dataclass
class RealState(State):
    delay: Any = 0
    sent: Any = None  # [steps, controls], the newest command first
    obeyed: Any = None  # the command that the robot is following
    frame: Any = None  # the tracker's latest report


class Real(Task):
    """Goes before a task among the bases of a class. The policy then sees only a frame and its own commands."""

    params_class: type[Params] = RealParams

    def _first_state(self, key: jax.Array, state: State, params: Any) -> RealState:
        delay_key, noise_key = jax.random.split(key)
        drawn = jax.random.randint(delay_key, (), 1, RECENT + 1)
        return RealState(
            **vars(state),
            delay=drawn if params.delay_steps is None else params.delay_steps,
            sent=jnp.zeros((max(RECENT, params.delay_steps or 0), self.num_actions)),
            obeyed=jnp.zeros(self.num_actions),
            frame=self._noisy_frame(noise_key, state, params),
        )

    def _noisy_frame(self, key: jax.Array, state: State, params: Any) -> tracking.Frame:
        frame = tracking.track(self, state)
        noise = params.vision_noise * jax.random.normal(key, (len(NOISE), len(BODY_NOISE)))
        for (name, spread), row in zip(NOISE.items(), noise, strict=True):
            if name in frame:
                frame[name] += spread * row[: len(spread)]
        return frame

    def _transition(self, key: jax.Array, state: Any, action: jax.Array, params: Any) -> RealState:
        loss_key, noise_key = jax.random.split(key)
        command_draw, frame_draw = jax.random.uniform(loss_key, (2,))
        sent = jnp.concatenate([self.to_send(action, raw_inputs(self, state), params)[None], state.sent])
        obeyed = jnp.where(command_draw < params.lost_commands, state.obeyed, sent[state.delay])
        after = self.advance(state, self._command(obeyed), params)
        fresh = self._noisy_frame(noise_key, after, params)
        frame = {name: jnp.where(frame_draw < params.lost_frames, state.frame[name], fresh[name]) for name in fresh}
        return after.replace(sent=sent[:-1], obeyed=obeyed, frame=frame)

    def command_features(self, state: State, recent: jax.Array) -> list:
        """What follows `features` in the observation. `recent` is [RECENT, controls], the newest first."""
        return [recent]

    def observe(self, key: jax.Array, state: Any, action: Any, params: Params) -> jax.Array:
        return tracking.features(self, raw_inputs(self, state))


def raw_inputs(task: Task, state: State) -> tracking.Frame:
    """What a policy's observation is computed from: the inputs of a model exported with --raw."""
    if isinstance(state, RealState):
        return state.frame | {"recent_commands": state.sent[:RECENT]}
    return tracking.track(task, state)


class GoToPoseReal(Real, GoToPose):
    pass


class InterceptReal(Real, Intercept):
    tracked = ("robot", "ball")


def _shot_margin(state: State, vel: Vec) -> jax.Array:
    """From -1 to 1: how safely a ball at this velocity would pass inside the post, and beyond the keeper's reach."""
    ball = state.ball.pos
    forward = jnp.maximum(vel.x, 1.0)
    seconds = jnp.maximum(KEEPER_X - ball.x, 0.0) / forward
    reach = ROBOT_RADIUS + BALL_RADIUS + jnp.minimum(1.5 * seconds, 0.5) * seconds
    post = GOAL_HALF_WIDTH - BALL_RADIUS - jnp.abs(ball.y + vel.y * (HALF_LENGTH - ball.x) / forward)
    keeper = jnp.abs(ball.y + vel.y * seconds - state.world.robots[1].pos.y) - reach
    metres = jnp.where(vel.x > 1.0, jnp.minimum(post, keeper), -5.0)
    return metres / (0.1 + jnp.abs(metres))


def _kicks(robot: Robot, recent: jax.Array) -> list[Vec]:
    """The ball's velocity after a kick that is sent now, for each delay. Until then, the waiting commands turn."""
    angles = itertools.accumulate(CONTROL_DT * command[2] for command in recent[:RECENT])
    return [robot.vel + Vec(1.0, angle).unit().to_world(robot.facing) * MAX_KICK for angle in angles]


def _margins(state: State, recent: jax.Array) -> jax.Array:
    return jnp.stack([_shot_margin(state, kick) for kick in _kicks(state.robot, recent)])


class ShootReal(Real, Shoot):
    """With a delay, a shot on the move is a gamble, and Shoot's reward teaches nothing else. This one pays for aim."""

    tracked = ("robot", "keeper", "ball")
    params_class = RealShootParams

    def to_send(self, action: jax.Array, inputs: Any, params: Params) -> jax.Array:
        """The policy arms the kicker, which fires at full speed if the frame shows the shot on target.

        Left to fire at will, a policy shoots at first touch, and never finds out that it can hold the ball and aim.
        """
        margin = _margins(tracking.believed(inputs), inputs["recent_commands"]).mean()
        return self._fire(super().to_send(action, inputs, params), margin)

    def to_send_seeing(self, action: jax.Array, obs: jax.Array, params: Params) -> jax.Array:
        """The same command, from the observation of that frame."""
        return self._fire(super().to_send(action, None, params), margin=obs[-4])

    def _fire(self, command: jax.Array, margin: jax.Array) -> jax.Array:
        on_target = margin > 0.2
        return jnp.where(np.array(self.controls) == "kick", MAX_KICK * (command > MAX_KICK / 2) * on_target, command)

    def features(self, state: State) -> list[Scalar | Vec]:
        return super().features(state)[:-1]  # a tracker gives no dribble's length

    def command_features(self, state: State, recent: jax.Array) -> list:
        kicks = _kicks(state.robot, recent)
        margins = _margins(state, recent)
        usual = (kicks[1] + kicks[2]).unit()
        corners = [(GOAL + Vec(0.0, y) - state.ball.pos).unit() for y in (0.37, -0.37)]
        errors = [jnp.tanh(usual.cross(corner) / 0.15) for corner in corners]
        return [recent, margins.min(), margins.mean(), *errors, (GOAL - state.ball.pos).norm()]

    def potential(self, state: Any) -> Scalar:
        robot = state.robot
        ball = state.ball
        aim = 1 + _margins(state, state.sent).mean()
        at_hand = near((ball.pos - robot.seat).norm(), 0.1)
        off_line = jnp.abs((ball.pos - robot.pos).angle_to(GOAL - robot.pos))
        closer = 2.5 - jnp.maximum((GOAL - ball.pos).norm(), 1.4)
        preparing = fetch_potential(robot, ball) - 0.5 * off_line + 3 * aim * at_hand + 3 * closer
        return jnp.where(ball.vel.x > 4.0, 5 + 9 * _shot_margin(state, ball.vel), preparing)

    def reward(self, before: State, after: State, success: jax.Array, failure: jax.Array) -> jax.Array:
        """A miss forfeits the progress that the shot was paid."""
        return jnp.where(success, 14.0, jnp.where(failure, -4.0, self.potential(after))) - self.potential(before)


class BallPlacementReal(Real, BallPlacement):
    def to_send(self, action: jax.Array, inputs: Any, params: Params) -> jax.Array:
        """The dribbler stops while the frame shows the ball well inside the target.

        Letting go takes many steps in a row with no grip at all, which a policy that has learned to hold never tries.
        """
        state = tracking.believed(inputs)
        return self._release(super().to_send(action, inputs, params), state.target - state.ball.pos)

    def to_send_seeing(self, action: jax.Array, obs: jax.Array, params: Params) -> jax.Array:
        """The same command, from the observation of that frame."""
        features = obs[: -RECENT * self.num_actions]
        return self._release(super().to_send(action, None, params), to_target=Vec(features[-5], features[-4]))

    def _release(self, command: jax.Array, to_target: Vec) -> jax.Array:
        arrived = to_target.norm() < 0.12
        return jnp.where((np.array(self.controls) == "dribbler") & arrived, 0.0, command)

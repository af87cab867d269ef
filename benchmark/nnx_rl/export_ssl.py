"""An SSL task's part of a model: its interlock, and with --raw the way from a tracker's frame to a command."""

import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import ssl_env
from ssl_env import physics, tracking
from ssl_env.geometry import Vec


def sent(env: Any, obs: Array, action: Array) -> Array:
    """An action after the task's interlock, if it has one."""
    source, params = env.source
    task = getattr(getattr(source, "to_send", None), "__self__", None)  # which a wrapper passes on
    if not isinstance(task, ssl_env.Task) or type(task).to_send is ssl_env.Task.to_send:
        return action
    if task is not source:
        raise ValueError(
            f"{env.id} wraps a task with an interlock, which a model would lack. Subclass the task instead"
        )
    author = next((base for base in type(task).__mro__ if "to_send_seeing" in vars(base)), None)
    hooks = ("to_send", "features", "command_features")
    if any(getattr(type(task), hook, None) is not getattr(author, hook, None) for hook in hooks):
        raise ValueError(
            f"{env.id} has an interlock that reads a tracker's frame, and a model without it would send other "
            "commands than in training. Export it with --raw, or give the task to_send_seeing(action, obs, params)"
        )
    return task.to_send_seeing(action, obs, params)  # type: ignore[attr-defined]


def observation(env: Any, inputs: dict[str, Array]) -> Array:
    return tracking.features(env.source[0], inputs)


def outputs(env: Any, inputs: dict[str, Array], action: Array) -> dict[str, Array]:
    """All five values of the command, as the simulated robot would have obeyed them."""
    task, params = env.source
    sent = task.to_send(action, inputs, params)
    command = physics.Command(**dict(zip(task.controls, sent, strict=True)))
    vel = Vec(command.forward, command.left).capped(params.max_speed)
    kick = jnp.where(command.kick >= physics.MIN_KICK, command.kick, 0.0)
    result = {"command": jnp.array([vel.x, vel.y, command.angular, kick, command.dribbler], jnp.float32)}
    if "recent_commands" in inputs:
        result["next_recent_commands"] = jnp.concatenate([sent[None], inputs["recent_commands"][:-1]])
    return result


def trial_frames(env: Any, episodes: int = 16, steps: int = 32) -> dict[str, np.ndarray]:
    """Frames of random play. They must give the observations that the task itself gives."""
    task, params = env.source
    if not isinstance(task, ssl_env.Task):
        raise ValueError(f"--raw is for the tasks of ssl_env, and this run's is {env.id}")
    if not isinstance(task, ssl_env.Real):  # these add their noise after the frame, and observe their true physics
        params = params.replace(vision_noise=0.0, randomize=0.0)

    def step(state: Any, key: Array) -> tuple[Any, tuple]:
        obs, state, *_ = task.step_env(key, state, task.action_space(params).sample(key), params)
        frame = ssl_env.raw_inputs(task, state)
        return state, (frame, abs(obs - tracking.features(task, frame)).max())

    def episode(key: Array) -> tuple:
        return jax.lax.scan(step, task.reset_env(key, params)[1], jax.random.split(key, steps))[1]

    frames, errors = jax.jit(jax.vmap(episode))(jax.random.split(jax.random.key(0), episodes))
    if not np.quantile(errors, 0.98) < 1e-3:
        raise ValueError(f"--raw cannot compute the features of {env.id} from {', '.join(frames)} and default physics")
    return {name: np.reshape(x, (-1, *x.shape[2:])) for name, x in frames.items()}


def metadata(env: Any, inputs: dict[str, Any]) -> dict[str, str]:
    """Each value is JSON."""
    task, params = env.source
    units = {name: tracking.FIELDS[name] for name in task.tracked}
    if "recent_commands" in inputs:
        units["recent_commands"] = {name: tracking.COMMAND_UNITS[name] for name in task.controls}
    limits = task.bounds(params)
    described = {
        "task": env.id,
        "control_period": physics.CONTROL_DT,
        "frame": "Origin at the centre spot, the goal under attack at +x, angles counter-clockwise, times in seconds",
        "inputs": units,
        "command": {name: {"unit": unit, "limits": limits[name]} for name, unit in tracking.COMMAND_UNITS.items()},
    }
    return {name: json.dumps(value) for name, value in described.items()}

"""Time an environment's step alone, fused and plain. speed.py --step calls this."""

import time
from collections.abc import Callable
from typing import Any

import fused_step
import jax
import jax.numpy as jnp
import numpy as np
from fused_step.comparison import QUICK_OPTIONS

SECONDS = 1.0  # that one timing takes at least
ACTIONS = 16  # batches of random ones, which are used in turn


def random_actions(env: Any, key: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    shape = (*batch, *env.no_action.shape)
    if env.choices:
        return jax.random.randint(key, shape, 0, jnp.array(env.choices))
    return jax.random.uniform(key, shape, minval=-1)


def best_rate(run: Callable[[int], Any], rows: int, repeats: int) -> float:
    """Steps a second, where `run(n)` takes n steps of each row."""
    steps = 1
    rates: list[float] = []
    while len(rates) < repeats:
        started = time.perf_counter()
        jax.block_until_ready(run(steps))
        seconds = time.perf_counter() - started
        if seconds >= SECONDS:
            rates.append(rows * steps / seconds)
        else:
            steps = max(2 * steps, min(20 * steps, int(1.2 * steps * SECONDS / seconds)))
    return max(rates)


def time_step(step: Callable, envs: Any, actions: jax.Array, repeats: int) -> tuple[float, float]:
    """Steps a second with no resets, and the seconds that compiling took."""
    keys = jax.random.split(jax.random.key(0), actions.shape[:2])

    def run(envs: Any, count: int) -> Any:
        body = lambda number, envs: jax.vmap(step)(keys[number % ACTIONS], envs, actions[number % ACTIONS])[0]
        return jax.lax.fori_loop(0, count, body, envs)

    started = time.perf_counter()
    compiled = jax.jit(run).lower(envs, 0).compile()
    compile_seconds = time.perf_counter() - started
    return best_rate(lambda count: compiled(envs, count), actions.shape[1], repeats), compile_seconds


def brax_in_mujoco(robot: Any) -> Any:
    model = robot.sys.mj_model
    model.opt.timestep = float(robot.sys.opt.timestep)
    model.opt.solver = int(robot.sys.opt.solver)
    model.opt.disableflags = int(robot.sys.opt.disableflags)
    model.opt.iterations = robot.sys.opt.iterations
    model.opt.ls_iterations = robot.sys.opt.ls_iterations
    return model


def time_mujoco(env: Any, envs: Any, actions: jax.Array, repeats: int) -> float:
    """C MuJoCo with the same model, options and starts, on one thread, in float64, with no observation or reward."""
    import mujoco
    from mujoco import rollout

    task = env.source[0]
    if env.id.startswith("playground/"):
        robot, model, state = task.inner, task.mj_model(), envs.state.inner.data
        described = task.description()
        actions = jnp.array(described.get("default_pose", 0)) + described.get("action_scale", 1) * actions
    else:
        robot, model, state = task.brax, brax_in_mujoco(task.brax), envs.state[0].pipeline_state
    starts = np.hstack([np.zeros((len(state.qpos), 1)), state.qpos, state.qvel, state.act])
    substeps = round(float(robot.dt) / model.opt.timestep)
    controls = np.float64(actions).repeat(substeps, 0).swapaxes(0, 1)
    data = mujoco.MjData(model)

    def run(count: int) -> None:
        for _ in range(count):
            rollout.rollout(model, data, starts, controls)

    return best_rate(run, len(starts) * ACTIONS, repeats)


def step_figures(env: Any, rows: int, repeats: int, plain: bool) -> dict[str, float]:
    keys = jax.random.split(jax.random.key(1), (ACTIONS, rows))
    quick = QUICK_OPTIONS if jax.default_backend() == "cpu" else None
    envs = jax.jit(jax.vmap(env.start), compiler_options=quick)(keys[0])
    actions = random_actions(env, jax.random.key(2), keys.shape)
    jax.eval_shape(jax.vmap(env.advance), keys[0], envs, actions[0])  # tracing is the same for both
    figures: dict[str, float] = {}
    for name, step in ({"fused": fused_step.fuse(env.advance)} | ({"plain": env.advance} if plain else {})).items():
        rate, seconds = time_step(step, envs, actions, repeats)
        figures |= {f"{name}_steps_per_second": rate, f"{name}_compile_seconds": seconds}
    if plain:
        figures["fused_over_plain"] = figures["fused_steps_per_second"] / figures["plain_steps_per_second"]
    if env.id.startswith("playground/") or getattr(getattr(env.source[0], "brax", None), "backend", "") == "mjx":
        figures["mujoco_steps_per_second"] = time_mujoco(env, envs, actions, repeats)
        figures["fused_over_mujoco"] = figures["fused_steps_per_second"] / figures["mujoco_steps_per_second"]
    return figures

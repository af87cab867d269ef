"""How often a Go1 policy falls, with friction and mass at the ends of the ranges that Playground randomises over.

    python benchmark/go1_falls.py runs/go1

A fall is a trunk that turns over or sinks to the floor, at any time in a greedy episode.
"""

import itertools
from functools import partial
from typing import Any

import fused_step
import jax
import jax.numpy as jnp
from jax import Array
from nnx_rl.cli import new_parser, run_tool, user_path
from nnx_rl.scripts import open_policy
from nnx_rl.tables import markdown_table

EPISODES = 128
FRICTIONS = (0.4, 1.0)
MASSES = ((0.9, -1.0), (1.1, 1.0))  # a factor on every link, and kilograms added to the trunk
FLOOR = 0  # the number of its geom
TRUNK = 1
LOWEST = 0.1  # metres. Only the feet collide, so a trunk can sink without turning over


def model_fields(task: Any, friction: float, factor: float, payload: float) -> dict[str, Array]:
    usual = task.inner.mjx_model
    fields = {name: getattr(usual, name) for name in jax.eval_shape(task.randomizer.draw, jax.random.key(0))}
    fields["geom_friction"] = usual.geom_friction.at[FLOOR, 0].set(friction)
    fields["body_mass"] = (factor * usual.body_mass).at[TRUNK].add(payload)
    return fields


def play(env: Any, policy: Any, envs: Any, fields: dict[str, Array]) -> tuple[Array, Array]:
    """Whether each episode had a fall, and its return."""

    def step(carry: tuple, key: Array) -> tuple[tuple, Array]:
        memory, envs, fell = carry
        decision = policy.act(memory, envs.timestep, key, greedy=True)
        envs, outcome = jax.vmap(env.advance_if)(~fell, jax.random.split(key, EPISODES), envs, decision.action)
        sank = envs.state.inner.data.qpos[:, 2] < LOWEST
        return (decision.memory, envs, fell | outcome.terminated | sank), outcome.reward * ~fell

    model = jax.tree.map(lambda x: jnp.broadcast_to(x, (EPISODES, *x.shape)), fields)
    envs = envs._replace(state=envs.state._replace(model=model))
    keys = jax.random.split(jax.random.key(0), env.source[1].max_steps_in_episode)
    (_, _, fell), rewards = jax.lax.scan(step, (policy.begin(EPISODES, keys[0]), envs, jnp.zeros(EPISODES, bool)), keys)
    return fell, rewards.sum(axis=0)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("run_dirs", type=user_path, nargs="+", metavar="run_dir")
    runs = {run_dir: open_policy(run_dir, "latest") for run_dir in parser.parse_args().run_dirs}
    script = next(iter(runs.values()))[0]
    env = script.make_env("playground/Go1JoystickFlatTerrain", {"randomize": True})
    env = fused_step.accelerate(env, "auto", EPISODES, print)
    envs = jax.jit(jax.vmap(env.start))(jax.random.split(jax.random.key(0), EPISODES))
    jitted = jax.jit(partial(play, env))
    rows = []
    for (run_dir, (*_, policy)), friction, (factor, payload) in itertools.product(runs.items(), FRICTIONS, MASSES):
        fell, returns = jitted(policy, envs, model_fields(env.source[0], friction, factor, payload))
        rows.append(
            [str(run_dir), str(friction), f"x{factor}, {payload:+} kg", str(fell.sum()), f"{returns.mean():.1f}"]
        )
    print(markdown_table(["Run", "Friction", "Mass", f"Falls in {EPISODES}", "Return"], rows))


if __name__ == "__main__":
    run_tool(main)

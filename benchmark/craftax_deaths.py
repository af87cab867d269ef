"""What a Craftax policy dies of: the player's state before the last step of the first 250 of 256 episodes to end.

    python benchmark/craftax_deaths.py runs/hour

The rows overlap, as a player may be thirsty and asleep at once.
"""

from functools import partial
from typing import Any

import fused_step
import jax
import jax.numpy as jnp
import optax
from jax import Array
from nnx_rl.cli import new_parser, run_tool, user_path
from nnx_rl.scripts import open_policy
from nnx_rl.tables import markdown_table

EPISODES = 256
LEFT_OUT = 6  # the longest, as one survivor can keep all the rows busy for 100,000 steps
DUSK = 0.5  # the light falls from 1 at noon to 0 at midnight


def plight(state: Any) -> dict[str, Array]:
    return {
        "In the dungeon": state.player_level > 0,
        "On the surface at night": (state.player_level == 0) & (state.light_level < DUSK),
        "Asleep": state.is_sleeping,
        "Without water": state.player_drink == 0,
        "Without food": state.player_food == 0,
        "Without energy": state.player_energy == 0,
    }


def play(env: Any, policy: Any, key: Array) -> dict[str, Array]:
    """The share of the ended episodes that ended in each plight."""

    def step(carry: tuple) -> tuple:
        key, memory, envs, alive, last = carry
        key, action_key, env_key = jax.random.split(key, 3)
        last = optax.tree.where(alive, plight(envs.state), last)
        decision = policy.act(memory, envs.timestep, action_key, greedy=False)
        envs, outcome = jax.vmap(env.advance_if)(alive, jax.random.split(env_key, EPISODES), envs, decision.action)
        return key, decision.memory, envs, alive & ~outcome.done, last

    key, start_key, memory_key = jax.random.split(key, 3)
    envs = jax.vmap(env.start)(jax.random.split(start_key, EPISODES))
    start = key, policy.begin(EPISODES, memory_key), envs, jnp.ones(EPISODES, bool), plight(envs.state)
    *_, alive, last = jax.lax.while_loop(lambda carry: carry[3].sum() > LEFT_OUT, step, start)
    return {name: x.mean(where=~alive) for name, x in last.items()}


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("run_dir", type=user_path)
    *_, env, policy = open_policy(parser.parse_args().run_dir, "latest")
    if env.id != "Craftax-Symbolic-v1":
        raise ValueError(f"the run is of {env.id}, and this tool reads Craftax-Symbolic-v1")
    env = fused_step.accelerate(env, "auto", EPISODES, print)
    shares = jax.jit(partial(play, env))(policy, jax.random.key(0))
    print(markdown_table(["At the end", "Episodes"], [[name, f"{x:.0%}"] for name, x in shares.items()]))


if __name__ == "__main__":
    run_tool(main)

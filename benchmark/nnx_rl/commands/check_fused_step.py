"""Compare the fused step with the environment's own, one step at a time from the same state.

    python benchmark/check_fused_step.py craftax --steps 1e6
    python benchmark/check_fused_step.py ssl/Shoot --target warp

Craftax starts from staged scenes, which reach the floors and achievements that random play never would.
The exit status is 1 if more than one step in 10,000 differs by more than rounding explains.
"""

import sys
from dataclasses import dataclass, field
from typing import Any, get_args

import fused_step
import jax
import jax.numpy as jnp
import numpy as np
import optax
from fused_step.comparison import Judge
from fused_step.launch import Target
from jax import Array
from tqdm import trange

from nnx_rl.cli import new_parser
from nnx_rl.machine import hardware
from nnx_rl.scripts import load_script, parse_pairs

MAX_DIFFERING_SHARE = 1e-4  # rounding can move a float across a threshold
# Craftax's actions that are drawn more often. 5 strikes, mines, eats and opens; planting and enchanting seldom succeed.
FAVOURED = np.array([5, 5, 5, 5, 5, 5, 10, 36, 37], np.int32)


def stage_craftax(key: Array, state: Any) -> Any:
    """A random floor, purse and neighbourhood, often with a weak creature in front of the player."""
    from craftax.craftax.constants import DIRECTIONS, BlockType

    keys = iter(jax.random.split(key, 100))
    draw = lambda count, shape=(): jax.random.randint(next(keys), shape, 0, count)
    among = lambda *blocks: jnp.array([block.value for block in blocks])[draw(len(blocks), (3, 3))]
    level = draw(9)
    direction = 1 + draw(4)
    position = jnp.where(draw(8) == 0, draw(2, (2,)) * 47, draw(48, (2,)))  # some in a corner of the map
    front = position + DIRECTIONS[direction]
    common = among(BlockType.GRASS, BlockType.PATH, BlockType.CRAFTING_TABLE, BlockType.FURNACE)
    common = jnp.where(draw(4) == 0, among(BlockType.ENCHANTMENT_TABLE_FIRE, BlockType.ENCHANTMENT_TABLE_ICE), common)
    blocks = jnp.where(draw(2, (3, 3)) == 0, draw(len(BlockType), (3, 3)), common)
    treasure = among(BlockType.CHEST, BlockType.DIAMOND, BlockType.SAPPHIRE, BlockType.RUBY)
    blocks = jnp.where(draw(6, (3, 3)) == 0, treasure, blocks)
    blocks = jnp.where((level == 8) & (draw(3) == 0), BlockType.NECROMANCER.value, blocks)
    most = {"pickaxe": 5, "sword": 5, "bow": 2, "armour": 3}
    purse = {name: draw(most.get(name, 12), x.shape) * (draw(4) > 0) for name, x in vars(state.inventory).items()}
    changes = {}
    creature = draw(6)
    for number, name in enumerate(["melee_mobs", "passive_mobs", "ranged_mobs"]):
        mobs = getattr(state, name)
        changes[name] = mobs.replace(
            position=mobs.position.at[level, 0].set(front.clip(0, 47)),
            mask=mobs.mask.at[level, 0].set(creature == number),
            health=mobs.health.at[level, 0].set(0.01 + draw(2) * 5),
            type_id=mobs.type_id.at[level, 0].set(draw(3 if name == "passive_mobs" else 8)),
        )
    return state.replace(
        **changes,
        player_level=level,
        player_position=position,
        player_direction=direction,
        map=jax.lax.dynamic_update_slice(state.map, blocks[None], (level, *jnp.maximum(position - 1, 0))),
        item_map=state.item_map.at[level, *position].set(draw(4)),  # nothing, a torch, or a ladder
        mob_map=state.mob_map.at[level, *front.clip(0, 47)].set(creature < 3),
        inventory=state.inventory.replace(**purse),
        is_sleeping=draw(16) == 0,
        player_energy=draw(15),
        player_mana=draw(15),
        player_xp=draw(3),
        player_strength=1 + draw(5),
        player_dexterity=1 + draw(5),
        player_intelligence=1 + draw(5),
        learned_spells=draw(2, (2,)) > 0,
        sword_enchantment=draw(3),
        bow_enchantment=draw(3),
        armour_enchantments=draw(3, (4,)),
        monsters_killed=draw(16, (9,)),
        boss_progress=jnp.minimum(draw(12), 7),
        boss_timesteps_to_spawn_this_round=draw(2) * draw(7),
        growing_plants_age=draw(700, (10,)),
        growing_plants_mask=draw(2, (10,)) > 0,
        growing_plants_positions=draw(48, (10, 2)),
    )


@dataclass
class Findings:
    judge: Judge = field(default_factory=Judge)
    actions: set[int] = field(default_factory=set)  # this and the rest are of Craftax
    floors: set[int] = field(default_factory=set)
    achievements: set[int] = field(default_factory=set)


def check(env: Any, target: Any, rows: int, steps: int, scene_steps: int, seed: int = 0) -> Findings:
    """`steps` steps of `rows` environments. Each goes back to a start after `scene_steps`, or when it ends."""
    keys = jax.random.split(jax.random.key(seed), (steps + 1, 3, rows))
    starts = jax.jit(jax.vmap(env.start))(keys[steps, 0])
    staged = hasattr(starts.state, "boss_progress")

    @jax.jit
    @jax.vmap
    def prepare(scene_key: Array, action_key: Array, start: Any, envs: Any, restart: Array) -> tuple[Any, Array]:
        action_key, favour_key, choice_key = jax.random.split(action_key, 3)
        action = env.random_action(action_key)
        if staged:
            start = start._replace(state=env.typed(stage_craftax(scene_key, start.state)))
            action = jnp.where(jax.random.bernoulli(favour_key, 0.45), jax.random.choice(choice_key, FAVOURED), action)
        return optax.tree.where(restart, start, envs), action

    plain = jax.jit(jax.vmap(env.advance))
    fused = jax.jit(jax.vmap(fused_step.fuse(env.advance, target)), donate_argnums=1)
    found = Findings()
    envs = starts
    done = np.zeros(rows, bool)
    for number in trange(steps, disable=None):
        step_keys, scene_keys, action_keys = keys[number]
        before, action = prepare(scene_keys, action_keys, starts, envs, done | (number % scene_steps == 0))
        envs, outcome = found.judge.try_step(plain, fused, step_keys, before, action)
        done = np.asarray(outcome.done)
        if staged:
            found.actions |= {*np.ravel(action).tolist()}
            found.floors |= {*envs.state.player_level.tolist()}
            found.achievements |= {*np.flatnonzero(np.any(envs.state.achievements, axis=0)).tolist()}
    return found


def main(argv: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("env_id")
    parser.add_argument("--steps", type=float, default=1e5, help="in all; default 1e5")
    parser.add_argument("--num-envs", type=int, default=100, help="default 100")
    parser.add_argument("--target", choices=get_args(Target), help="default: the device in use")
    parser.add_argument("--env-kwargs", nargs="+", action="extend", default=[], metavar="KEY VALUE")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    if not 1 <= options.num_envs <= options.steps <= 1e9:
        raise ValueError("--num-envs must be at least 1, and --steps from that to 1e9")
    env = load_script("ppo_nnx").make_env(options.env_id, parse_pairs(options.env_kwargs))
    scene_steps = 50 if env.id == "Craftax-Symbolic-v1" else 1000
    found = check(
        env, options.target, options.num_envs, int(options.steps) // options.num_envs, scene_steps, options.seed
    )
    print(f"{env.id} on {hardware([jax.devices()[0].device_kind])}, jax {jax.__version__}")
    judge = found.judge
    print(f"{judge.inexact_steps:,} of {judge.steps:,} steps differ by more than 1e-5")
    print(f"{judge.differing_steps:,} differ by more than the plain step's own rounding explains")
    for name, count in list(judge.differing_fields.items())[:10]:
        print(f"  {name}: {count}")
    if found.floors:
        print(
            f"Reached {len(found.actions)} actions, {len(found.floors)} floors, {len(found.achievements)} achievements"
        )
    sys.exit(judge.differing_steps > MAX_DIFFERING_SHARE * judge.steps)

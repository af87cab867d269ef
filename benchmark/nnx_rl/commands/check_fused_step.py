"""Compare the fused step and reset with the environment's own, one step at a time from the same state.

    python benchmark/check_fused_step.py craftax --steps 1e6
    python benchmark/check_fused_step.py ssl/Shoot --target warp
    python benchmark/check_fused_step.py --replay runs/mine/kernel-fault-20260101-120000-1a2b3c.npz

Craftax starts from staged scenes, which reach the floors and achievements that random play never would.
It stops with exit status 1 at the first step that differs by more than rounding explains.
"""

import argparse
import sys
from dataclasses import dataclass, field
from typing import Any, get_args

import fused_step
import jax
import jax.numpy as jnp
import numpy as np
import optax
from fused_step.comparison import ROWS, Fault, Judge, error_of, names_of
from fused_step.environments import method_of
from fused_step.faults import read_report
from fused_step.kernel import wrapped
from fused_step.launch import Target
from fused_step.selection import step_types
from jax import Array
from tqdm import trange

from nnx_rl import trust
from nnx_rl.cli import new_parser, user_path
from nnx_rl.machine import hardware
from nnx_rl.scripts import load_script, offer_our_factory, parse_pairs

MAX_RESETS = 10_000
PARAMS = "1.params."  # how the names of a step's arguments begin, for the parameters that a run varies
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
    judge: Judge
    fault: Fault | None = None
    actions: set[int] = field(default_factory=set)  # this and the rest are of Craftax
    floors: set[int] = field(default_factory=set)
    achievements: set[int] = field(default_factory=set)


def random_action(env: Any, key: Array) -> Array:
    if env.choices:
        return jax.random.randint(key, env.no_action.shape, 0, np.array(env.choices))
    return jax.random.uniform(key, env.no_action.shape, minval=-1)


def check(env: Any, target: Any, rows: int, steps: int, scene_steps: int, seed: int = 0) -> Findings:
    """`steps` steps of `rows` environments. Each goes back to a start after `scene_steps`, or when it ends."""
    start_key, play_key = jax.random.split(jax.random.key(seed))
    starts = jax.jit(jax.vmap(env.start))(jax.random.split(start_key, rows))
    staged = hasattr(starts.state, "boss_progress")

    def prepare_row(key: Array, start: Any, envs: Any, restart: Array) -> tuple[Array, Any, Array]:
        step_key, scene_key, action_key, favour_key, choice_key = jax.random.split(key, 5)
        action = random_action(env, action_key)
        if staged:
            start = start._replace(state=optax.tree.cast_like(stage_craftax(scene_key, start.state), start.state))
            action = jnp.where(jax.random.bernoulli(favour_key, 0.45), jax.random.choice(choice_key, FAVOURED), action)
        return step_key, optax.tree.where(restart, start, envs), action

    @jax.jit
    def prepare(number: int, starts: Any, envs: Any, restart: Array) -> tuple[Array, Any, Array]:
        keys = jax.random.split(jax.random.fold_in(play_key, number), rows)
        return jax.vmap(prepare_row)(keys, starts, envs, restart)

    fused = jax.jit(jax.vmap(fused_step.fuse(env.advance, target)))
    found = Findings(Judge(env.advance, step_types(env), max(rows, ROWS), quick=False))
    envs = starts
    done = np.zeros(rows, bool)
    for number in trange(steps, disable=None):
        keys, before, action = prepare(number, starts, envs, done | (number % scene_steps == 0))
        envs, outcome = fused(keys, before, action)
        found.fault = found.judge.fault_of((keys, before, action), (envs, outcome))
        if found.fault:
            break
        done = np.asarray(outcome.done)
        if staged:
            found.actions |= {*np.ravel(action).tolist()}
            found.floors |= {*envs.state.player_level.tolist()}
            found.achievements |= {*np.flatnonzero(np.any(envs.state.achievements, axis=0)).tolist()}
    return found


def check_resets(env: Any, target: Any, rows: int, batches: int, seed: int = 0) -> Findings:
    reset = method_of(env, "reset")
    fused = jax.jit(jax.vmap(fused_step.fuse(reset, target)))
    types = step_types(env)[:2]
    envs = jax.tree.map(lambda x: jnp.zeros((rows, *x.shape), x.dtype), types[1])  # a reset only copies their tally
    found = Findings(Judge(reset, types, max(rows, ROWS), quick=False))
    for keys in jax.random.split(jax.random.key(seed), (batches, rows)):
        found.fault = found.judge.fault_of((keys, envs), fused(keys, envs))
        if found.fault:
            break
    return found


def describe(fault: Fault) -> None:
    """The worst value of each field."""
    for name in fault.fields[:10]:
        plain = fault.plain[name]
        kernel = fault.kernel[name]
        index = np.unravel_index(np.argmax(error_of(plain, kernel)), plain.shape)
        place = f"[{', '.join(map(str, index))}]" if index else ""
        print(f"  {name}{place}: the plain step gives {plain[index]}, and the kernel {kernel[index]}")


def summarise(found: Findings, what: str) -> None:
    print(f"{found.judge.inexact_steps:,} of {found.judge.steps:,} {what} differ by more than 1e-5")
    if found.fault:
        print("One differs by more than the plain step's own rounding explains:")
        describe(found.fault)
        sys.exit(1)
    print("0 differ by more than the plain step's own rounding explains")


def replay(options: argparse.Namespace) -> None:
    """Take the step of a fault's file again, with today's kernel."""
    origin, method, recorded = read_report(options.replay)
    if not options.trust:
        trust.require_known_factory(options.replay.resolve().parent, origin.env_id)
    offer_our_factory(origin.env_id)
    env = load_script("ppo_nnx").make_env(*origin)
    params = {name.removeprefix(PARAMS): x for name, x in recorded.inputs.items() if name.startswith(PARAMS)}
    judge = Judge(method_of(env, method), step_types(env, params or None)[: 3 if method == "step" else 2])
    names = names_of(judge.args)
    needed = {name: (x.shape, x.dtype) for name, x in zip(names, judge.input_types, strict=True)}
    stored = {name: (x.shape, x.dtype) for name, x in recorded.inputs.items()}
    if unlike := sorted(name for name in needed | stored if needed.get(name) != stored.get(name)):
        raise ValueError(f"{options.replay} does not fit {env.id} as it is today, in {', '.join(unlike[:5])}")

    types, structure = jax.tree.flatten(judge.args)
    batch = [jnp.asarray(recorded.inputs[name][None]) for name in names]
    args = jax.tree.unflatten(structure, map(wrapped, types, batch))
    fault = judge.fault_of(args, jax.jit(jax.vmap(fused_step.fuse(method_of(env, method), options.target)))(*args))
    print(f"A {method} of {env.id}, which differed in {', '.join(recorded.fields[:10])}")
    if fault:
        print("It still differs by more than the plain step's own rounding explains:")
        describe(fault)
        sys.exit(1)
    print("On this machine, and alone in its batch, the kernel now equals the plain step up to rounding")


def compare(options: argparse.Namespace) -> None:
    rows = options.num_envs
    if not 1 <= rows <= options.steps <= 1e9:
        raise ValueError("--num-envs must be at least 1, and --steps from that to 1e9")
    env = load_script("ppo_nnx").make_env(options.env_id, parse_pairs(options.env_kwargs))
    scene_steps = 50 if env.id == "Craftax-Symbolic-v1" else 1000
    found = check(env, options.target, rows, int(options.steps) // rows, scene_steps, options.seed)
    print(f"{env.id} on {hardware([jax.devices()[0].device_kind])}, jax {jax.__version__}")
    summarise(found, "steps")
    if found.floors:
        print(
            f"Reached {len(found.actions)} actions, {len(found.floors)} floors, {len(found.achievements)} achievements"
        )
    if env.abilities.steps_per_world:  # its worlds come from a pool, which XLA makes
        return
    batches = max(1, int(min(options.steps / 10, MAX_RESETS)) // rows)
    try:
        summarise(check_resets(env, options.target, rows, batches, options.seed), "resets")
    except fused_step.Unsupported as error:
        print(f"Resets stay plain: the kernel does not cover {error}")


def main(argv: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("env_id", nargs="?")
    subject.add_argument("--replay", type=user_path, metavar="FILE", help="a run's kernel-fault-*.npz")
    parser.add_argument("--steps", type=float, default=1e5, help="in all; default 1e5")
    parser.add_argument("--num-envs", type=int, default=100, help="default 100")
    parser.add_argument("--target", choices=get_args(Target), help="default: the device in use")
    parser.add_argument("--env-kwargs", nargs="+", action="extend", default=[], metavar="KEY VALUE")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trust", action="store_true", help="call the factory that FILE names, even if it is unknown")
    options = parser.parse_args(argv)
    if options.replay:
        replay(options)
    else:
        compare(options)

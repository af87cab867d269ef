"""The directories of a sweep: starting, resuming, extending and finishing its seeds."""

import contextlib
import json
import zlib
from collections import defaultdict
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax

from nnx_rl.members import Program, alike, floats_that_differ, programs
from nnx_rl.old_formats.sweep import sweep_format_1
from nnx_rl.runs import read_run
from nnx_rl.seeds import Seed, one, seed_dirs, stacked, train_seeds, write_result

MAX_SEEDS = 512
MAX_MEMBERS = 256  # that settings fill a batch up to. The seeds of one setting always stay together


class Setting(NamedTuple):
    args: Any
    root: Path
    count: int  # type: ignore[assignment]
    seeds: list[Seed]  # those that have work left


def member(args: Any, seed: Seed) -> Any:
    return replace(args, seed=seed.number, run_dir=str(seed.run_dir))


def open_setting(script: Any, args: Any, count: int) -> Setting:
    root = script.find_run_dir(args)
    script.require(not (root / "metrics.jsonl").exists(), f"{root} is a single run, not a sweep")
    existing = len(seed_dirs(root))
    script.require(existing <= count, f"{root} was started with {existing} seeds of a sweep, not --seeds {count}")
    seeds = [Seed(number, root / f"seed-{number}", None) for number in range(args.seed, args.seed + count)]
    seeds = [seed for seed in seeds if not (seed.failed or script.finished_result(args, seed.run_dir))]
    for seed in seeds:
        own = script.checkpoints(seed.run_dir) or script.checkpoints(root)
        lost = (seed.run_dir / "policies/latest.npz").exists() and not own
        script.require(not lost, f"{seed.run_dir} has no checkpoint; a script can --init-from its policy")
    if not seeds:
        script.say(f"The sweep in {root} is finished.")
    return Setting(args, root, count, seeds)


def split_format_1(script: Any, program: Program, setting: Setting) -> None:
    """Format 1 has one checkpoint for all seeds. Give each seed its own."""
    run_dirs = seed_dirs(setting.root)
    like = stacked([program.initial_state(replace(setting.args, seed=number)) for number in run_dirs])
    states, progress = script.restore(program.env, setting.root, like)
    for index, run_dir in enumerate(run_dirs.values()):
        rows = read_run(run_dir).rows[: progress.updates]  # ES takes a different number of steps for each seed
        global_step = int(rows[-1]["global_step"]) if len(rows) == progress.updates else progress.global_step
        script.save(program.env, run_dir, one(states, index), replace(progress, global_step=global_step))
    (setting.root / "checkpoints").rename(setting.root / "checkpoints-format-1")


def describe_seeds(script: Any, env: Any, setting: Setting) -> None:
    script.describe_run(setting.args, setting.root, fused=bool(env.replace_rows))
    config = script.read_config(setting.root)
    for seed in setting.seeds:
        own = asdict(member(setting.args, seed))
        changes = {"args": own, "checksum": zlib.crc32(json.dumps(own).encode()), "sweep": setting.count}
        script.write_file(seed.run_dir / "config.json", json.dumps(config | changes, indent=2).encode())
        script.write_file(seed.run_dir / "script.py", (setting.root / "script.py").read_bytes())
        script.trim_log(seed.run_dir, seed.progress)
        (seed.run_dir / "result.json").unlink(missing_ok=True)


def save_seeds(script: Any, env: Any, states: Any, due: dict[int, Seed]) -> None:
    for index, seed in due.items():
        script.save(env, seed.run_dir, one(states, index), seed.progress)


def finish_seed(script: Any, args: Any, env: Any, seed: Seed, like: Any) -> None:
    state, _ = script.load(env, script.checkpoints(seed.run_dir)[0], like)
    script.write_arrays(seed.run_dir / "policies" / "latest.npz", state.policy)
    write_result(script, args, env, seed, state.policy)


def train_batch(script: Any, program: Program, batch: list[Setting]) -> bool:
    """Train all seeds of these settings together -> False if several do not fit the memory, and nothing was done."""
    env = program.env
    seeds = [seed for setting in batch for seed in setting.seeds]
    members = [member(setting.args, seed) for setting in batch for seed in setting.seeds]
    with contextlib.ExitStack() as locks:
        for setting in batch:
            locks.enter_context(script.locked(setting.root))
            if script.checkpoints(setting.root):
                split_format_1(script, program, setting)
        where = batch[0].root if len(batch) == 1 else f"{len(batch)} settings in {batch[0].root.parent}"
        script.say(f"Compiling {len(seeds)} seeds for {where}...")
        like = program.initial_state(members[0])
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((len(seeds), *x.shape), x.dtype), like)
        try:
            step = program.step(members, shapes)
        except script.UsageError as error:
            if len(batch) == 1 or "GiB" not in str(error):
                raise
            script.say(f"The settings are split in two, as {error}.")
            return False

        restored = []
        for args, seed in zip(members, seeds, strict=True):
            state, seed.progress = script.restore(env, seed.run_dir, program.initial_state(args))
            restored.append(state)
        states = jax.device_put(stacked(restored), jax.devices()[0])
        del restored
        for setting in batch:
            describe_seeds(script, env, setting)
        train_seeds(script, batch[0].args, step, states, seeds, partial(save_seeds, script, env))
        for args, seed in zip(members, seeds, strict=True):
            if not seed.failed and seed.progress.updates >= script.num_updates(args):
                finish_seed(script, args, env, seed, like)
    return True


def train_settings(script: Any, program: Program, waiting: list[Setting], together: int | None) -> None:
    size = together or max(1, MAX_MEMBERS // max(len(setting.seeds) for setting in waiting))
    while waiting:
        if train_batch(script, program, batch := waiting[:size]):
            waiting = waiting[size:]
        else:
            size = (len(batch) + 1) // 2


def history(script: Any, root: Path) -> tuple | None:
    """What a run that has trained keeps from its start, which decides how its environment is made."""
    config = script.read_config(root) if script.has_trained(root) else None
    return config and (config.get("revision"), config.get("fused"))


def sweep(script: Any, jobs: list[tuple[Any, int]], together: int | None = None) -> list[Path]:
    """Train, resume or extend settings, each of which is arguments and a number of seeds -> their directories."""
    for args, count in jobs:
        for name in ("track", "distributed", "init_from", "eval_interval"):
            if getattr(args, name):
                raise ValueError(f"a sweep does not take {script.flag(name)}; run the script itself for that")
        if not 1 <= count <= MAX_SEEDS:
            raise ValueError(f"--seeds must be from 1 to {MAX_SEEDS}, not {count}")
    if script.FORMAT_VERSION == 1:
        for args, _ in jobs[1:]:
            script.set_up(replace(args, fused_step="off"))
        return [sweep_format_1(script, args, count) for args, count in jobs]

    settings = []
    for args, count in jobs:  # a mistake in the last setting shows before the first one trains
        checked, env = script.set_up(replace(args, fused_step="off"))
        script.require(not env.abilities.on_host, f"{env.id} steps on the host, so its seeds cannot share a process")
        settings.append(open_setting(script, replace(checked, fused_step=args.fused_step), count))

    by_directory = {setting.args.run_dir: setting for setting in settings}
    by_history = defaultdict(list)
    for setting in settings:
        if setting.seeds:
            by_history[history(script, setting.root)].append(setting.args)
    for unfinished in by_history.values():
        for group in alike(unfinished, floats_that_differ(script, unfinished)):
            _, env = script.set_up(group[0])
            for program, sharing in programs(script, group, env):
                train_settings(script, program, [by_directory[args.run_dir] for args in sharing], together)
    return [setting.root for setting in settings]

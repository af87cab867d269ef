"""The directories of a sweep: starting, resuming, extending and finishing its seeds."""

import contextlib
import copy
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax

from nnx_rl import history
from nnx_rl.members import Program, alike, floats_that_differ, programs
from nnx_rl.runs import FAILURE, read_run
from nnx_rl.seeds import Batch, one, seed_class, seed_dirs, stacked

MAX_SEEDS = 512
MAX_MEMBERS = 256  # that settings fill a batch up to. The seeds of one setting always stay together


class Setting(NamedTuple):
    args: Any
    root: Path
    count: int  # type: ignore[assignment]
    members: list[Any]  # the arguments of each seed that has work left


def open_setting(script: Any, args: Any, env: Any, count: int) -> Setting:
    root = Path(args.run_dir)
    script.require(not env.abilities.on_host, f"{env.id} steps on the host, so its seeds cannot share a process")
    single = any(path.stat().st_size for path in root.glob("metrics.jsonl"))
    script.require(not single, f"{root} is a single run, not a sweep")
    existing = len(seed_dirs(root))
    script.require(existing <= count, f"{root} was started with {existing} seeds of a sweep, not --seeds {count}")
    members = []
    for number in range(args.seed, args.seed + count):
        seed = seed_class(script)(replace(args, seed=number, run_dir=str(root / f"seed-{number}")), env)
        if seed.result() or (seed.failed and not history.edited(seed.dir, seed.sources)):  # mended code tries again
            continue
        saved = script.checkpoints(seed.dir) or script.checkpoints(root)
        lost = (seed.dir / "policies/latest.npz").exists() and not saved
        script.require(not lost, f"{seed.dir} has no checkpoint; a script can --init-from its policy")
        members.append(seed.args)
    if not members:
        script.say(f"The sweep in {root} is finished.")
    return Setting(args, root, count, members)


def split_format_1(script: Any, program: Program, setting: Setting) -> None:
    """Format 1 has one checkpoint for all seeds. Give each seed its own."""
    run_dirs = seed_dirs(setting.root)
    like = stacked([program.initial_state(replace(setting.args, seed=number)) for number in run_dirs])
    shared = seed_class(script)(setting.args, program.env)
    states = shared.restore(like, script.checkpoints(setting.root))
    updates = shared.progress.updates
    for index, run_dir in enumerate(run_dirs.values()):
        progress = dict(vars(shared.progress))
        if len(rows := read_run(run_dir).rows) >= updates:  # ES takes a different number of steps for each seed
            progress["global_step"] = int(rows[updates - 1]["global_step"])
        arrays = shared.storable(one(states, index)) | {"progress": progress}
        script.write_arrays(run_dir / f"checkpoints/{updates}.npz", arrays)
    (setting.root / "checkpoints").rename(setting.root / "checkpoints-format-1")


def begin_setting(script: Any, env: Any, setting: Setting, seeds: list[Any]) -> None:
    """A seed that is new has its setting's origin, and so its revision."""
    whole = seed_class(script)(setting.args, env)
    whole.begin()
    (setting.root / "metrics.jsonl").unlink()
    for seed in seeds:
        if "args" not in seed.config:
            seed.config = copy.deepcopy(whole.config)
        seed.config["sweep"] = setting.count
        (seed.dir / FAILURE).unlink(missing_ok=True)
        with contextlib.redirect_stdout(None):  # the setting has said what has changed
            seed.begin()


def train_batch(script: Any, program: Program, batch: list[Setting]) -> bool:
    """Train all seeds of these settings together -> False if several do not fit the memory, and nothing was done."""
    env = program.env
    members = [args for setting in batch for args in setting.members]
    with contextlib.ExitStack() as locks:
        for setting in batch:
            locks.enter_context(seed_class(script)(setting.args, env).exclusive())
            if script.checkpoints(setting.root):
                split_format_1(script, program, setting)
        where = batch[0].root if len(batch) == 1 else f"{len(batch)} settings in {batch[0].root.parent}"
        script.say(f"Compiling {len(members)} seeds for {where}...")
        like = program.initial_state(members[0])
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((len(members), *x.shape), x.dtype), like)
        try:
            step = program.step(members, shapes)
        except script.UsageError as error:
            if len(batch) == 1 or "GiB" not in str(error):
                raise
            script.say(f"The settings are split in two, as {error}.")
            return False

        seeds = [seed_class(script)(args, env) for args in members]
        restored = [seed.restore(program.initial_state(seed.args), script.checkpoints(seed.dir)) for seed in seeds]
        for seed, state in zip(seeds, restored, strict=True):
            seed.policy = None if seed.has_work() else state.policy
        states = jax.device_put(stacked(restored), jax.devices()[0])
        del restored
        for setting in batch:
            begin_setting(script, env, setting, [seed for seed in seeds if seed.dir.parent == setting.root])
        together = Batch(script, env, seeds)
        script.run_updates(together, step, states)
        together.finish()
    return True


def train_settings(script: Any, program: Program, waiting: list[Setting], together: int | None) -> None:
    size = together or max(1, MAX_MEMBERS // max(len(setting.members) for setting in waiting))
    while waiting:
        if train_batch(script, program, batch := waiting[:size]):
            waiting = waiting[size:]
        else:
            size = (len(batch) + 1) // 2


def kept_from_start(script: Any, root: Path) -> tuple | None:
    """What a run that has trained keeps, and what decides how its environment is made."""
    config = script.read_config(root) if script.has_trained(root) else None
    return config and (config.get("revision"), config.get("fused"))


def open_settings(script: Any, jobs: list[tuple[Any, int]]) -> list[Setting]:
    """A mistake in the last setting shows before the first one trains."""
    if not hasattr(script, "run_updates"):
        raise ValueError(f"{script.__file__} is of an earlier release. Bring it up to date with nnx-rl sync_scripts")
    settings = []
    for args, count in jobs:
        for name in ("track", "distributed", "init_from", "eval_interval"):
            if getattr(args, name):
                raise ValueError(f"a sweep does not take {script.flag(name)}; run the script itself for that")
        if not 1 <= count <= MAX_SEEDS:
            raise ValueError(f"--seeds must be from 1 to {MAX_SEEDS}, not {count}")
        try:
            checked, env = script.set_up(replace(args, fused_step="off"))
            settings.append(open_setting(script, replace(checked, fused_step=args.fused_step), env, count))
        except script.UsageError as error:
            if len(jobs) == 1:
                raise
            raise script.UsageError(f"in the setting {Path(args.run_dir).name}: {error}") from error
    return settings


def sweep(script: Any, jobs: list[tuple[Any, int]], together: int | None = None) -> list[Path]:
    """Train, resume or extend settings, each of which is arguments and a number of seeds -> their directories."""
    settings = open_settings(script, jobs)
    by_directory = {setting.args.run_dir: setting for setting in settings}
    by_start = defaultdict(list)
    for setting in settings:
        if setting.members:
            by_start[kept_from_start(script, setting.root)].append(setting.args)
    for unfinished in by_start.values():
        for group in alike(unfinished, floats_that_differ(script, unfinished)):
            _, env = script.set_up(group[0])
            try:
                for program, sharing in programs(script, group, env):
                    train_settings(script, program, [by_directory[args.run_dir] for args in sharing], together)
            except script.RunError:
                if group[0].fused_step == "on" or not env.kernel_faults(None, True):
                    raise
                plain = [(replace(args, fused_step="off"), by_directory[args.run_dir].count) for args in group]
                sweep(script, plain, together)  # from their last checkpoints
    return [setting.root for setting in settings]

"""Train many seeds of a script or a fork at once, with vmap, and optionally a grid of settings.

    python benchmark/sweep.py ppo_nnx --seeds 64 --run-dir runs/cartpole --env-id CartPole-v1
    python benchmark/sweep.py ppo_nnx --seeds 5 --run-dir runs/rates --grid learning-rate=3e-4,1e-3,3e-3

Flags that this tool does not know go to the script. The seeds count up from --seed, and each gets a run directory,
seed-N, that plot.py, evaluate.py and load_policy read. Repeating the command resumes the sweep, and it may then
have more seeds or a longer budget. It uses one device, and writes no TensorBoard events.
"""

import argparse
import itertools
import json
import math
import shlex
import statistics
import sys
import time
import zlib
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jax
import jax.numpy as jnp
from common import load_script, markdown_table, read_run, run_tool, user_path

MAX_SEEDS = 512
MAX_SETTINGS = 1000
FAILURE = "failure.txt"


@dataclass
class Seed:
    number: int
    run_dir: Path
    progress: Any
    last_return: float = math.nan

    @property
    def failed(self) -> bool:
        return (self.run_dir / FAILURE).exists()

    def fail(self, error: Exception) -> None:
        (self.run_dir / FAILURE).write_text(f"{error}\n")


def one(tree: Any, index: int) -> Any:
    return jax.tree.map(lambda x: x[index], tree)


def seed_dirs(root: Path) -> dict[int, Path]:
    return dict(sorted((int(path.name[5:]), path) for path in root.glob("seed-*") if path.name[5:].isdigit()))


def initial_states(script: Any, args: Any, env: Any, numbers: list[int]) -> Any:
    keys = jnp.stack([jax.random.key(number) for number in numbers])
    return script.compiled(jax.jit(jax.vmap(partial(script.init, args, env))), keys)(keys)


def split_format_1(script: Any, args: Any, env: Any, root: Path) -> None:
    """Format 1 has one checkpoint for all seeds. Give each seed its own."""
    run_dirs = seed_dirs(root)
    states, progress = script.restore(env, root, initial_states(script, args, env, list(run_dirs)))
    for index, run_dir in enumerate(run_dirs.values()):
        rows = read_run(run_dir).rows[: progress.updates]  # ES takes a different number of steps for each seed
        global_step = int(rows[-1]["global_step"]) if len(rows) == progress.updates else progress.global_step
        script.save(env, run_dir, one(states, index), replace(progress, global_step=global_step))
    (root / "checkpoints").rename(root / "checkpoints-format-1")


def describe_seeds(script: Any, args: Any, env: Any, root: Path, seeds: list[Seed], count: int) -> None:
    script.describe_run(args, root, fused=bool(env.replace_rows))
    config = script.read_config(root)
    for seed in seeds:
        own = asdict(replace(args, seed=seed.number, run_dir=str(seed.run_dir)))
        changes = {"args": own, "checksum": zlib.crc32(json.dumps(own).encode()), "sweep": count}
        script.write_file(seed.run_dir / "config.json", json.dumps(config | changes, indent=2).encode())
        script.write_file(seed.run_dir / "script.py", (root / "script.py").read_bytes())
        script.trim_log(seed.run_dir, seed.progress)
        (seed.run_dir / "result.json").unlink(missing_ok=True)


def record(script: Any, seed: Seed, report: Any, seconds: float) -> None:
    """Log one seed's update, or mark the seed as failed."""
    try:
        row = script.make_row(report, seed.progress)
    except script.RunError as error:
        script.say(f"Seed {seed.number} has failed: {error}")
        return seed.fail(error)
    seed.progress.wall_time += seconds
    seed.last_return = row.get("charts/episodic_return", seed.last_return)
    row["charts/SPS"] = seed.progress.global_step / seed.progress.wall_time
    with (seed.run_dir / "metrics.jsonl").open("a") as log:
        log.write(json.dumps(row) + "\n")


def progress_line(seeds: list[Seed], total: int) -> str:
    returns = [seed.last_return for seed in seeds if math.isfinite(seed.last_return)]
    shown = f"{statistics.fmean(returns):.4g} ({min(returns):.4g} to {max(returns):.4g})" if returns else "none yet"
    rate = sum(seed.progress.global_step / seed.progress.wall_time for seed in seeds)
    done = min(seed.progress.updates for seed in seeds)
    return f"update {done}/{total}: return {shown}, {rate:,.0f} steps/s over {len(seeds)} seeds"


def train_seeds(script: Any, args: Any, env: Any, step: Any, states: Any, seeds: list[Seed]) -> int:
    """Step all seeds together. One that is done or has failed is ignored from then on -> the signal, or 0."""
    total = script.num_updates(args)
    stop = total if args.stop_after_updates is None else min(total, args.stop_after_updates)
    active = {index: seed for index, seed in enumerate(seeds) if seed.progress.updates < stop}
    saved_at = recorded_at = time.monotonic()
    signals: list[int] = []
    with script.on_signals(signals.append):
        while active:
            states, report = step(states)
            report = jax.device_get(report)
            now = time.monotonic()
            leaving = bool(signals)
            overdue = now - saved_at >= 60 * args.checkpoint_minutes
            for index, seed in active.items():
                record(script, seed, one(report, index), now - recorded_at)
            active = {index: seed for index, seed in active.items() if not seed.failed}
            for index, seed in active.items():
                if args.snapshot_interval and seed.progress.updates % args.snapshot_interval == 0:
                    path = seed.run_dir / "policies" / f"{seed.progress.global_step}.npz"
                    script.write_arrays(path, one(states.policy, index))
                if overdue or leaving or seed.progress.updates == stop:
                    script.save(env, seed.run_dir, one(states, index), seed.progress)
            saved_at = time.monotonic() if overdue else saved_at
            recorded_at = now
            done = min((seed.progress.updates for seed in active.values()), default=0)
            if active and (done == stop or done % math.ceil(total / 10) == 0):
                script.say(progress_line(list(active.values()), total))
            active = {index: seed for index, seed in active.items() if seed.progress.updates < stop and not leaving}
    return max(signals, default=0)


def finish_seed(script: Any, args: Any, env: Any, seed: Seed, like: Any) -> None:
    state, _ = script.load(env, script.checkpoints(seed.run_dir)[0], like)
    script.write_arrays(seed.run_dir / "policies" / "latest.npz", state.policy)
    result = asdict(seed.progress)
    try:
        if args.eval_episodes:
            result |= script.evaluate(env, state.policy, args.eval_episodes, seed.number, args.eval_greedy)
    except script.RunError as error:
        return seed.fail(error)
    script.write_file(seed.run_dir / "result.json", json.dumps(result, indent=2).encode())


def sweep(script: Any, args: Any, count: int) -> Path | None:
    """Train, resume or extend the seeds of one setting -> their directory."""
    for name in ("track", "distributed", "init_from", "eval_interval"):
        if getattr(args, name):
            raise ValueError(f"a sweep does not take {script.flag(name)}; run the script itself for that")
    if not 1 <= count <= MAX_SEEDS:
        raise ValueError(f"--seeds must be from 1 to {MAX_SEEDS}, not {count}")
    if script.FORMAT_VERSION == 1:
        import sweep_format_1

        sweep_format_1.sweep(script, args, count)
        return None
    args, env = script.set_up(args)
    root = script.find_run_dir(args)
    script.require(not env.abilities.on_host, f"{env.id} steps on the host, so its seeds cannot share a process")
    script.require(not (root / "metrics.jsonl").exists(), f"{root} is a single run, not a sweep")
    existing = len(seed_dirs(root))
    script.require(existing <= count, f"{root} was started with {existing} seeds of a sweep, not --seeds {count}")
    seeds = [Seed(number, root / f"seed-{number}", None) for number in range(args.seed, args.seed + count)]
    seeds = [seed for seed in seeds if not (seed.failed or script.finished_result(args, seed.run_dir))]
    if not seeds:
        script.say(f"The sweep in {root} is finished.")
        return root

    with script.locked(root):
        script.say(f"Compiling {len(seeds)} seeds for {root}...")
        if script.checkpoints(root):
            split_format_1(script, args, env, root)
        states = initial_states(script, args, env, [seed.number for seed in seeds])
        restored = []
        for index, seed in enumerate(seeds):
            lost = (seed.run_dir / "policies/latest.npz").exists() and not script.checkpoints(seed.run_dir)
            script.require(not lost, f"{seed.run_dir} has no checkpoint; a script can --init-from its policy")
            state, seed.progress = script.restore(env, seed.run_dir, one(states, index))
            restored.append(state)
        states = jax.device_put(jax.tree.map(lambda *rows: jnp.stack(rows), *restored), jax.devices()[0])
        update = jax.vmap(partial(script.reported_update, args, env))
        options = script.XLA_OPTIONS.get(jax.default_backend())
        step = script.compiled(jax.jit(update, donate_argnums=0, compiler_options=options), states)
        describe_seeds(script, args, env, root, seeds, count)
        if caught := train_seeds(script, args, env, step, states, seeds):
            script.say(f"Saved. To carry on, repeat the command with --run-dir {shlex.quote(str(root))}")
            raise SystemExit(128 + caught)
        for seed in seeds:
            if not seed.failed and seed.progress.updates >= script.num_updates(args):
                finish_seed(script, args, env, seed, restored[0])
    return root


def grid_settings(script: Any, axes: list[str]) -> dict[str, list[str]]:
    """Every combination: the name of its directory, and its flags."""
    defaults = asdict(script.Args())
    choices: dict[str, list[tuple[str, list[str]]]] = {}
    for axis in axes:
        name, _, values = axis.lstrip("-").partition("=")
        name = name.replace("_", "-")
        if name.replace("-", "_") not in defaults.keys() - {"seed", "run_dir"} or not values or name in choices:
            raise ValueError(f"--grid {axis} must be a flag of the script, once, and values: learning-rate=1e-3,3e-3")
        choices[name] = []
        for value in values.split(","):
            flags = [f"--{name}", *value.split()]
            if isinstance(defaults[name.replace("-", "_")], bool):
                if value.lower() not in ("true", "false"):
                    raise ValueError(f"--grid {name} takes true and false, not {value!r}")
                flags = [f"--{name}" if value.lower() == "true" else f"--no-{name}"]
            choices[name].append((f"{name}={quote(value, safe='')}", flags))
    if (size := math.prod(map(len, choices.values()))) > MAX_SETTINGS:
        raise ValueError(f"--grid has {size} combinations, and the limit is {MAX_SETTINGS}")
    return {
        ",".join(label for label, _ in combination): [word for _, flags in combination for word in flags]
        for combination in itertools.product(*choices.values())
    }


def summary(roots: list[Path]) -> str:
    def spread(values: list[float]) -> str:
        values = [x for x in values if math.isfinite(x)]
        return f"{statistics.fmean(values):.4g} ({min(values):.4g} to {max(values):.4g})" if values else ""

    rows = []
    for root in roots:
        paths = seed_dirs(root).values()
        runs = [read_run(path) for path in paths if not (path / FAILURE).exists()]
        evaluated = [(run.result or {}).get("eval/episodic_return", math.nan) for run in runs]
        counts = [str(len(runs)), str(len(paths) - len(runs))]
        rows.append([root.name, *counts, spread([run.final() for run in runs]), spread(evaluated)])
    return markdown_table(["Setting", "Seeds", "Failed", "Final training return", "Evaluation return"], rows)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("script", help="one of the scripts by name, or the path of a fork")
    parser.add_argument("--seeds", type=int, help="how many; default 8, or as many as the sweep has")
    parser.add_argument("--grid", action="append", default=[], metavar="FLAG=A,B", help="try each; may be repeated")
    parser.add_argument("--run-dir", "--run_dir", type=user_path, help="holds the seeds, or a folder for each setting")
    parser.add_argument("--commands", action="store_true", help="print a command for each setting, and run nothing")
    options, flags = parser.parse_known_args(argv)
    script = load_script(options.script)
    root = options.run_dir
    if root is None and (options.grid or options.commands):  # a name that repeating the command finds again
        root = Path("runs", f"{Path(options.script).stem}__grid__{zlib.crc32(str([flags, options.grid]).encode()):08x}")
    jobs = []
    for name, own in grid_settings(script, options.grid).items():
        words = [*flags, *own, *(["--run-dir", str(root / name)] if root else [])]
        started = len(seed_dirs(root / name)) if root else 0
        count = (started or 8) if options.seeds is None else options.seeds
        jobs.append((words, script.parse_args(words), count))
    if options.commands:
        for words, _, count in jobs:
            print(shlex.join(["python", "benchmark/sweep.py", options.script, "--seeds", str(count), *words]))
        return
    for _, args, _ in jobs[1:]:  # a mistake in the last setting shows before the first one trains
        script.set_up(replace(args, distributed=False, fused_step="off"))
    roots = [root for _, args, count in jobs if (root := sweep(script, args, count))]
    if roots:
        script.say(summary(roots))
    if failures := [path for root in roots for path in root.glob(f"seed-*/{FAILURE}")]:
        sys.exit(f"error: {len(failures)} of the seeds failed. See {failures[0]}")


if __name__ == "__main__":
    run_tool(main)

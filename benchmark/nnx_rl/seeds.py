"""The training loop of a sweep: many seeds in one batch, each with its own log."""

import contextlib
import json
import math
import shlex
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnx_rl.runs import FAILURE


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


def stacked(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *rows: jnp.stack(rows), *trees)


def seed_dirs(root: Path) -> dict[int, Path]:
    return dict(sorted((int(path.name[5:]), path) for path in root.glob("seed-*") if path.name[5:].isdigit()))


def top_of(seed: Seed) -> Path:
    """The sweep's --run-dir, which in a grid holds a folder FLAG=VALUE for each setting."""
    setting = seed.run_dir.parent
    return setting.parent if "=" in setting.name else setting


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
        log.write(json.dumps({name: x for name, x in row.items() if np.ndim(x) == 0}) + "\n")


def progress_line(seeds: list[Seed], total: int) -> str:
    returns = [seed.last_return for seed in seeds if math.isfinite(seed.last_return)]
    shown = f"{statistics.fmean(returns):.4g} ({min(returns):.4g} to {max(returns):.4g})" if returns else "none yet"
    rate = sum(seed.progress.global_step / seed.progress.wall_time for seed in seeds)
    done = min(seed.progress.updates for seed in seeds)
    return f"update {done}/{total}: return {shown}, {rate:,.0f} steps/s over {len(seeds)} seeds"


@contextlib.contextmanager
def heard_signals(script: Any) -> Iterator[list[int]]:
    signals: list[int] = []
    with script.caught_signals() if script.FORMAT_VERSION == 1 else script.on_signals(signals.append) as own:
        yield signals if own is None else own


def train_seeds(script: Any, args: Any, step: Callable, states: Any, seeds: list[Seed], save: Callable) -> None:
    """Step all seeds together. One that is done or has failed is ignored from then on.

    `save(states, seeds)` gets the seeds that are due, by their rows.
    """
    total = script.num_updates(args)
    stop = total if args.stop_after_updates is None else min(total, args.stop_after_updates)
    active = {index: seed for index, seed in enumerate(seeds) if seed.progress.updates < stop and not seed.failed}
    interval = getattr(args, "snapshot_interval", 0)
    saved_at = recorded_at = time.monotonic()
    with heard_signals(script) as signals:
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
                if interval and seed.progress.updates % interval == 0:
                    path = seed.run_dir / "policies" / f"{seed.progress.global_step}.npz"
                    script.write_arrays(path, one(states.policy, index))
            due = {index: seed for index, seed in active.items() if overdue or leaving or seed.progress.updates == stop}
            if due:
                save(states, due)
            saved_at = time.monotonic() if overdue else saved_at
            recorded_at = now
            done = min((seed.progress.updates for seed in active.values()), default=0)
            if active and (done == stop or done % math.ceil(total / 10) == 0):
                script.say(progress_line(list(active.values()), total))
            active = {index: seed for index, seed in active.items() if seed.progress.updates < stop and not leaving}
    if signals:
        script.say(f"Saved. To carry on, repeat the command with --run-dir {shlex.quote(str(top_of(seeds[0])))}")
        raise SystemExit(128 + max(signals))


def write_result(script: Any, args: Any, env: Any, seed: Seed, policy: Any) -> None:
    result = asdict(seed.progress)
    try:
        if args.eval_episodes:
            result |= script.evaluate(env, policy, args.eval_episodes, seed.number, args.eval_greedy)
    except script.RunError as error:
        return seed.fail(error)
    script.write_file(seed.run_dir / "result.json", json.dumps(result, indent=2).encode())

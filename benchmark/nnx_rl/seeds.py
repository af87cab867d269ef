"""Many seeds in one batch, as one run to a script's training loop. Each has a `Run` of its own."""

import contextlib
import copy
import io
import math
import statistics
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from nnx_rl.runs import FAILURE
from nnx_rl.upkeep import careful


def one(tree: Any, index: int) -> Any:
    return jax.tree.map(lambda x: x[index], tree)


def stacked(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *rows: jnp.stack(rows), *trees)


def seed_dirs(root: Path) -> dict[int, Path]:
    return dict(sorted((int(path.name[5:]), path) for path in root.glob("seed-*") if path.name[5:].isdigit()))


class Row(NamedTuple):
    """One seed's state, which is cut out of the batch only if it is written."""

    states: Any
    number: int

    @property
    def policy(self) -> Any:
        return one(self.states.policy, self.number)


@cache
def seed_class(script: Any) -> Any:
    class Seed(careful(script.Run)):  # type: ignore[misc]
        """A run without dashboards."""

        tracks = False
        last_return = math.nan
        policy: Any = None  # once it has no work left

        @property
        def failed(self) -> bool:
            return (self.dir / FAILURE).exists()

        def storable(self, state: Any) -> dict[str, Any]:
            return super().storable(one(*state) if isinstance(state, Row) else state)

        def show(self, row: dict[str, Any]) -> None:
            self.last_return = row.get("charts/episodic_return", self.last_return)

    return Seed


class Batch:
    """The seeds step together. One that is done or has failed is ignored from then on."""

    def __init__(self, script: Any, env: Any, seeds: list[Any]):
        self.script = script
        self.env = env
        self.seeds = seeds
        self.active = {row: seed for row, seed in enumerate(seeds) if seed.has_work()}
        self.args = seeds[0].args
        setting = seeds[0].dir.parent
        self.dir = setting.parent if "=" in setting.name else setting  # a grid has a folder FLAG=VALUE for each

        shared = copy.copy(env)  # the guard is shown the batch's states, and a seed only waits for its verdict
        shared.kernel_faults = lambda _, wait: env.kernel_faults(None, True) if wait else {}
        for seed in seeds:
            seed.env = shared

    @property
    def progress(self) -> Any:
        sound = [seed.progress.updates for seed in self.seeds if not seed.failed]
        return SimpleNamespace(updates=min(sound, default=self.script.num_updates(self.args)))

    def has_work(self) -> bool:
        return bool(self.active)

    def fail(self, seed: Any, error: Exception) -> None:
        self.script.raise_faults(self.env.kernel_faults(None, True), f"in seed {seed.args.seed}")
        self.script.say(f"{seed.dir.relative_to(self.dir)} has failed: {error}")
        (seed.dir / FAILURE).write_text(f"{error}\n")

    def record(self, reports: Any, states: Any) -> None:
        reports = jax.device_get(reports)
        for row, seed in list(self.active.items()):
            try:
                seed.record(one(reports, row), None)
                seed.read_report()
            except self.script.RunError as error:
                self.fail(self.active.pop(row), error)

    def keep(self, states: Any, urgent: bool) -> None:
        self.script.raise_faults(self.env.kernel_faults(states, False), "in the sweep")
        self.say_progress()
        for row, seed in list(self.active.items()):
            seed.keep(Row(states, row), urgent)
            if not seed.has_work():
                self.active.pop(row).policy = jax.device_get(Row(states, row).policy)

    def say_progress(self) -> None:
        seeds = list(self.active.values())
        total = self.script.num_updates(self.args)
        done = min((seed.progress.updates for seed in seeds), default=0)
        if not seeds or (done % math.ceil(total / 10) and any(seed.has_work() for seed in seeds)):
            return
        returns = [seed.last_return for seed in seeds if math.isfinite(seed.last_return)]
        shown = f"{statistics.fmean(returns):.4g} ({min(returns):.4g} to {max(returns):.4g})" if returns else "none yet"
        rate = sum(seed.row["charts/SPS"] for seed in seeds)
        self.script.say(f"update {done}/{total}: return {shown}, {rate:,.0f} steps/s over {len(seeds)} seeds")

    def finish(self) -> None:
        """Evaluate the seeds that have used their budget, and write their results."""
        for seed in self.seeds:
            try:
                with contextlib.redirect_stdout(io.StringIO()):  # the sweep sums them up in a table
                    if not seed.failed:
                        seed.finish(SimpleNamespace(policy=seed.policy))
            except self.script.RunError as error:
                self.fail(seed, error)

"""Reading a run directory's logs."""

import contextlib
import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

PER_UPDATE = re.compile(  # the metrics that are not means over training episodes
    "losses/|grad_norm/|eval/|global_step|charts/(SPS|episodes|learning_rate|rho|value_mean|advantage_mean"
    "|reused_worlds|nan_members|parameter_norm|firing_rate|eval_return|warmup_)"
)

FAILURE = "failure.txt"  # in the directory of a sweep's seed that has failed
Row = dict[str, float]


def weights(rows: list[Row], metric: str) -> list[float]:
    """Every episode counts alike, whatever its update."""
    return [1 if PER_UPDATE.match(metric) else row.get("charts/episodes") or 1 for row in rows]


@dataclass
class Run:
    path: Path
    config: dict[str, Any]
    rows: list[Row]
    result: Row | None  # None until the run is finished

    @property
    def failed(self) -> bool:
        return (self.path / FAILURE).exists()

    def final(self, metric: str = "charts/episodic_return") -> float:
        """The mean over the last 5% of the updates: over their episodes, if the metric is one of episodes."""
        if self.result and metric.startswith("eval/") and metric in self.result:
            return self.result[metric]
        count = max(1, round(0.05 * len(self.rows)))
        rows = [row for row in self.rows[-count:] if metric in row]
        return float(np.average([row[metric] for row in rows], weights=weights(rows, metric)) if rows else np.nan)

    def binned(self, metric: str, axis: str, points: int) -> tuple[np.ndarray, np.ndarray]:
        """The steps or the time, and the metric, averaged down to at most `points`."""
        rows = [row for row in self.rows if metric in row]
        x = [row["global_step"] / (row["charts/SPS"] if axis == "time" else 1) for row in rows]
        table = np.column_stack([x, [row[metric] for row in rows], weights(rows, metric)])
        bins = np.array_split(table, min(points, len(rows)))
        means = np.array([np.average(part, axis=0, weights=part[:, 2]) for part in bins])
        return means[:, 0], means[:, 1]


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path} is a damaged file: {error}") from error


def numbers(text: str) -> Row:
    row = json.loads(text)
    for name, value in row.items() if isinstance(row, dict) else [("a row", None)]:
        if not isinstance(value, int | float):
            raise ValueError(f"{name} is {json.dumps(value)}, and not a number")
    return row


def read_run(path: Path) -> Run:
    if not (path / "config.json").is_file():
        raise ValueError(f"{path} holds no run: it has no config.json")
    with naming(file := path / "config.json"):
        run = Run(path, json.loads(file.read_text("utf-8")), [], None)
        if not (isinstance(run.config, dict) and "args" in run.config):
            raise ValueError("it has no args")
    with naming(file := path / "result.json"):
        run.result = numbers(file.read_text("utf-8")) if file.exists() else None
    with naming(log := path / "metrics.jsonl"):
        lines = log.read_text("utf-8").split("\n") if log.exists() else []
        run.rows = [numbers(line) for line in lines[:-1]]  # what follows the last newline is half-written
    if run.result and len(run.rows) < run.result.get("updates", 0):
        print(f"warning: {log} has only {len(run.rows)} of its {run.result['updates']} rows", file=sys.stderr)
    return run

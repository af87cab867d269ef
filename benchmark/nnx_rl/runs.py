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
ENCODING = "utf-8-sig"  # an editor may have added a byte order mark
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


def read_config(path: Path) -> dict[str, Any]:
    if not (file := path / "config.json").is_file():
        raise ValueError(f"{path} holds no run: it has no config.json")
    with naming(file):
        config = json.loads(file.read_text(ENCODING))
        if not (isinstance(config, dict) and isinstance(config.get("args"), dict)):
            raise ValueError("it has no args")
    return config


def read_rows(text: str) -> list[Row]:
    *lines, last = text.split("\n")
    rows = [numbers(line) for line in lines if line.strip()]
    with contextlib.suppress(json.JSONDecodeError):  # what follows the last newline may be half-written
        rows.append(numbers(last))
    return rows


def read_run(path: Path) -> Run:
    run = Run(path, read_config(path), [], None)
    with naming(file := path / "result.json"):
        run.result = numbers(file.read_text(ENCODING)) if file.exists() else None
    with naming(log := path / "metrics.jsonl"):
        run.rows = read_rows(log.read_text(ENCODING)) if log.exists() else []
    if run.result and len(run.rows) < run.result.get("updates", 0):
        print(f"warning: {log} has only {len(run.rows)} of its {run.result['updates']} rows", file=sys.stderr)
    return run

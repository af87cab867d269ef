"""Learning curves, Craftax achievements and tables of final values, with 95% intervals over seeds.

    python benchmark/plot.py runs/rates --metric eval/episodic_return
    python benchmark/plot.py runs/my_fork --baseline ppo_nnx --output plots

A directory stands for all the runs in it, at any depth. Runs that differ only in seed and bookkeeping form a group.
Versions of a script or of a factory's file are kept apart, and a seed that is repeated in a group counts once.
"""

import difflib
import io
import itertools
import json
import math
import os
import re
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from nnx_rl.cli import new_parser, user_path
from nnx_rl.estimates import Estimate, improvement, iqm, mean_of
from nnx_rl.places import SCRIPTS
from nnx_rl.records import all_recorded
from nnx_rl.references import References, read_references
from nnx_rl.runs import Run, read_run
from nnx_rl.tables import Table, to_csv, to_latex, to_markdown
from nnx_rl.versions import versions_of

BOOKKEEPING = re.compile(
    "seed|preset|run_dir|stop_after_updates|checkpoint_minutes|snapshot_interval|fused_step|eval_(episodes|interval)"
    "|track|wandb_.*|distributed|coordinator_address|num_processes|process_id"
)
UNSET = {"prev_action_reward": False, "cnn": True}  # as in a run whose script had no such flag
CODE = ("script", "env_source")  # of which a run keeps copies
MAX_PAIRED = 8
FEWEST_FOR_IQM = 4
LINES = ("-", "--", ":", "-.")  # each with ten colours
MARKERS = ("", "o", "s", "^", "v", "D", "x", "+")
HATCHES = ("", "//", "..", "xx")
X_LABELS = {"steps": "Environment steps", "time": "Training time (s)"}


@dataclass
class Group:
    env_id: str
    label: str
    runs: list[Run]
    failed: int = 0  # seeds, which are not among the runs
    repeats: int = 0  # runs of a seed that is already among them


class Look(NamedTuple):
    colour: str
    line: str
    marker: str
    hatch: str


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def run_dirs_in(path: Path) -> list[Path]:
    found = []
    for folder, children, files in os.walk(path):
        children[:] = sorted(name for name in children if ".stale-" not in name)
        if "config.json" in files and not any(name.startswith("seed-") for name in children):
            found.append(Path(folder))
            children.clear()
        found += [
            Path(folder, name)
            for name in children
            if Path(folder, name).is_symlink() and Path(folder, name, "config.json").exists()
        ]
    return found


def find_runs(paths: list[Path]) -> list[Run]:
    found = [run for path in paths for run in run_dirs_in(path) or [path]]
    runs = [read_run(path) for path in {path.resolve(): path for path in found}.values()]
    for run in runs:
        if not {"env_id", "exp_name", "seed"} <= set(run.config["args"]):
            raise ValueError(f"{run.path} holds no run: its config.json is another program's")
        if run.rows and run.result:  # the final evaluation belongs to the last row
            run.rows[-1] |= {name: value for name, value in run.result.items() if name.startswith("eval/")}
    return runs


def settings(run: Run) -> dict[str, Any]:
    """What the runs of a group share. Each seed may start from a policy of its own."""
    args: dict[str, Any] = UNSET | {
        name: value for name, value in run.config["args"].items() if not BOOKKEEPING.fullmatch(name)
    }
    args = {name: value for name, value in args.items() if value is not None}
    env_kwargs = {f"env.{name}": value for name, value in args.pop("env_kwargs", {}).items()}
    code = {name: "+".join(versions_of(run.path, name)) or "unknown" for name in CODE}
    return args | env_kwargs | code | {"init_from": bool(args.get("init_from"))}


def one_for_each_seed(runs: list[Run]) -> list[Run]:
    """Runs of one seed from one start are not independent. The one that has come furthest stands for them."""
    repeats = defaultdict(list)
    for run in runs:
        repeats[run.config["args"]["seed"], run.config["args"].get("init_from")].append(run)
    chosen = []
    for same in repeats.values():
        chosen.append(kept := max(same, key=lambda run: (not run.failed, run.result is not None, len(run.rows))))
        for run in same:
            if run is not kept:
                warn(f"{run.path} repeats the seed of {kept.path}, so it is left out")
    return chosen


def by_value(value: Any) -> tuple:
    """A sort key under which 3e-4 comes before 1e-3, and the sizes 64 64 before 128 128."""
    numbers = value if isinstance(value, list) else [value]
    return (1, numbers, "") if all(isinstance(x, int | float) for x in numbers) else (value is not None, [], str(value))


def group_runs(runs: list[Run]) -> list[Group]:
    """Groups are labelled by --exp-name, and by the settings that differ where they share it."""
    named: dict[tuple[str, str], dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        own = settings(run)
        named[own["env_id"], own["exp_name"]][json.dumps(own, sort_keys=True)].append(run)
    groups = []
    for (env_id, name), variants in named.items():
        each = [settings(members[0]) for members in variants.values()]
        differing = sorted({key for a in each for b in each for key in a if a[key] != b.get(key)})
        is_a_grid = all("=" in members[0].path.parent.name for members in variants.values())
        if set(CODE) & set(differing) or (differing and not is_a_grid):
            warn(f"the runs named {name} on {env_id} differ in {', '.join(differing)}, so they are kept apart")
        pairs = zip(each, variants.values(), strict=True)
        for own, members in sorted(pairs, key=lambda pair: [by_value(pair[0].get(key)) for key in differing]):
            label = " ".join([name, *(f"{key}={own[key]}" for key in differing if key in own)])
            seeds = one_for_each_seed(members)
            if sound := [run for run in seeds if not run.failed]:
                groups.append(Group(env_id, label, sound, len(seeds) - len(sound), len(members) - len(seeds)))
            else:
                warn(f"every seed of {label} on {env_id} has failed, so it is left out")
    return groups


def concerns(group: Group) -> list[str]:
    """Why a group's mean should not be taken at face value."""
    runs, notes = group.runs, []
    if group.failed:
        notes.append(f"{group.failed} failed and left out")
    if unfinished := sum(run.result is None for run in runs):
        notes.append(f"{unfinished} unfinished")
    if len(lengths := {len(run.rows) for run in runs}) > 1:
        notes.append(f"lengths differ ({min(lengths)} to {max(lengths)} updates)")
    if group.repeats:
        notes.append(f"{group.repeats} repeated and left out")
    return notes


def curve(runs: list[Run], metric: str, axis: str, points: int) -> np.ndarray:
    """[(x, mean, low, high), points] over the range that every run covers, so that the seeds never change along it."""
    each = [run.binned(metric, axis, points) for run in runs]
    start, end = max(x[0] for x, _ in each), min(x[-1] for x, _ in each)
    count = max(np.sum((start <= x) & (x <= end)) for x, _ in each)
    grid = np.linspace(start, end, max(count, 2 if start < end else 0))
    return np.vstack([grid, *mean_of([np.interp(grid, x, y) for x, y in each])])


def final(runs: list[Run], metric: str) -> list[float]:
    """How many runs have a final value of the metric, and then its mean, low and high."""
    values = [value for run in runs if math.isfinite(value := run.final(metric))]
    return [len(values), *mean_of(values)]


def by_env(groups: list[Group]) -> dict[str, list[Group]]:
    return {first.env_id: [group for group in groups if group.env_id == first.env_id] for first in groups}


def style(group: Group, groups: list[Group]) -> tuple[Look, str]:
    """A look that the label keeps in every panel, and the legend's text."""
    labels = list(dict.fromkeys(other.label for other in groups))
    notes = [f"{len(group.runs)} seed{'s' * (len(group.runs) > 1)}", *concerns(group)]
    index = labels.index(group.label)
    look = Look(f"C{index % 10}", LINES[index // 10 % 4], MARKERS[index // 40 % 8], HATCHES[index // 10 % 4])
    return look, f"{group.label} ({', '.join(notes)})"


def recorded_curve(script: str, env_id: str, metric: str) -> tuple[str, np.ndarray] | None:
    """The plainest recorded command of one of our scripts, and its [(steps, mean, low, high), points]."""
    for name, result in sorted(all_recorded().items(), key=lambda item: len(item[0])):
        if name.lower().split()[:2] == [script, env_id.lower()] and metric in result.get("curves", {}):
            steps, *seeds = result["curves"][metric]
            return name.replace(f" {env_id}", "", 1), np.vstack([steps, *mean_of(seeds)])
    warn(f"{script} has no recorded curve of {metric} on {env_id}")
    return None


def plot_curves(
    groups: list[Group], metric: str, axis: str, points: int, baseline: str | None = None
) -> tuple[Figure, Table]:
    panels = by_env(groups)
    table: Table = [["env_id", "label", "seeds", axis, metric, "low", "high"]]
    columns, rows = min(3, len(panels)), math.ceil(len(panels) / 3)
    figure = Figure((6 * columns, 4.5 * rows), layout="constrained")
    for index, (env_id, members) in enumerate(panels.items()):
        axes, lines, labels = figure.add_subplot(rows, columns, index + 1), [], []
        if baseline and (found := recorded_curve(baseline, env_id, metric)):
            name, (x, mean, low, high) = found
            lines += axes.plot(x, mean, "--", color="grey")
            labels.append(f"{name} (recorded)")
            axes.fill_between(x, low, high, color="grey", alpha=0.15, linewidth=0)
        for group in members:
            x, mean, low, high = values = curve(group.runs, metric, axis, points)
            if not len(x):
                warn(f"{group.label} on {env_id} has no curve: its runs cover no common range of {axis}")
            (colour, line, marker, _), label = style(group, groups)
            marker = marker or ("o" if len(x) == 1 else "")
            lines += axes.plot(x, mean, color=colour, linestyle=line, marker=marker, markevery=max(len(x) // 10, 1))
            labels.append(label)
            axes.fill_between(x, low, high, color=colour, alpha=0.2, linewidth=0)
            if len(x) == 1:  # a band would have no width
                axes.vlines(x, low, high, color=colour, alpha=0.3, linewidth=8)
            table += [[env_id, group.label, len(group.runs), *row] for row in values.T]
        axes.set(title=env_id, xlabel=X_LABELS[axis], ylabel=metric)
        if axis == "steps":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
        axes.legend(lines, labels, fontsize="small", loc="upper left", bbox_to_anchor=(0, -0.15), frameon=False)
    return figure, table


def achievements(group: Group) -> set[str]:
    return {name for run in group.runs for row in run.rows for name in row if name.startswith("Achievements/")}


def plot_achievements(groups: list[Group]) -> tuple[Figure, Table]:
    panels = by_env([group for group in groups if achievements(group)])
    table: Table = [["env_id", "label", "achievement", "seeds", "percent", "low", "high"]]
    figure = Figure((12, 5 * len(panels)), layout="constrained")
    for index, (env_id, members) in enumerate(panels.items()):
        axes, bars, labels = figure.add_subplot(len(panels), 1, index + 1), [], []
        keys = sorted(set.union(*map(achievements, members)))
        rates = np.array([[final(group.runs, key) for key in keys] for group in members])
        rates[..., 2:] = rates[..., 2:].clip(0, 100)
        order, width = np.argsort(-np.nansum(rates[..., 1], 0), kind="stable"), 0.8 / len(members)
        names = [keys[i].removeprefix("Achievements/") for i in order]
        for place, (group, own) in enumerate(zip(members, rates[:, order], strict=True)):
            x = np.arange(len(keys)) + (place + 0.5) * width - 0.4
            look, label = style(group, groups)
            bars.append(axes.bar(x, own[:, 1], width, color=look.colour, hatch=look.hatch))
            labels.append(label)
            axes.vlines(x, own[:, 2], own[:, 3], color="black", linewidth=0.8)
            table += [[env_id, group.label, name, *row] for name, row in zip(names, own, strict=True)]
        axes.set_xticks(range(len(keys)), names, rotation=60, ha="right", rotation_mode="anchor", fontsize="small")
        axes.set(title=env_id, ylabel="Episodes with the achievement (%)", ylim=(0, 100), xlim=(-1, len(keys)))
        axes.legend(bars, labels, fontsize="small")
    return figure, table


def summary(groups: list[Group], metric: str) -> Table:
    table: Table = [["env_id", "label", "steps", "seeds", f"final {metric}", "low", "high", "notes"]]
    table[0] += ["IQM", "IQM low", "IQM high"]
    for group in groups:
        steps = round(np.mean([run.rows[-1]["global_step"] for run in group.runs]))
        notes = concerns(group)
        if 1 < len(scores(group, metric)) < FEWEST_FOR_IQM:
            notes.append(f"under {FEWEST_FOR_IQM} seeds, the IQM is the mean")
        table.append([group.env_id, group.label, steps, *final(group.runs, metric), "; ".join(notes)])
        table[-1] += iqm([scores(group, metric)])
    return table


def scores(group: Group, metric: str) -> np.ndarray:
    values = np.array([run.final(metric) for run in group.runs])
    return values[np.isfinite(values)]


def comparable(groups: list[Group], metric: str, references: References | None = None) -> dict[str, list[np.ndarray]]:
    """The scores of each label that has some on every environment, from 0 to 1 by the references or by all runs."""
    panels = by_env(groups)
    found = defaultdict(list)
    for env_id, members in panels.items():
        each = {group.label: values for group in members if len(values := scores(group, metric))}
        pooled = np.concatenate([*each.values(), []])
        for label, values in each.items():
            low, high = references[env_id] if references else (pooled.min(), pooled.max())
            found[label].append((values - low) / (high - low or 1))
    for label in {group.label for group in groups if len(found[group.label]) < len(panels)}:
        warn(f"{label} lacks a final value on some environment, so it is not compared with the others")
    return {label: values for label, values in found.items() if len(values) == len(panels)}


def comparisons(groups: list[Group], metric: str, references: References | None = None) -> dict[str, Table]:
    variants = comparable(groups, metric, references)
    overall = {label: iqm(values) for label, values in variants.items()}
    ranked = sorted(overall, key=lambda label: -overall[label].value)
    pairs = list(itertools.combinations(ranked, 2))
    if len(ranked) > MAX_PAIRED:  # then only the best is set against the rest
        pairs = pairs[: len(ranked) - 1]
    tables: dict[str, Table] = {}
    if overall and (references or len(by_env(groups)) > 1):
        tables["aggregate"] = [["label", "normalised IQM", "low", "high"], *([x, *overall[x]] for x in overall)]
    if pairs:
        rows = [[x, y, *improvement(variants[x], variants[y])] for x, y in pairs]
        tables["improvement"] = [["X", "Y", "P(X above Y)", "low", "high"], *rows]
    return tables


def plot_iqm(groups: list[Group], metric: str, aggregate: Table | None) -> Figure:
    panels = {env: {x.label: iqm([scores(x, metric)]) for x in members} for env, members in by_env(groups).items()}
    if aggregate:
        panels["All environments, normalised"] = {label: Estimate(*values) for label, *values in aggregate[1:]}
    colours = {group.label: style(group, groups)[0].colour for group in groups}
    figure = Figure((7, sum(1.1 + 0.3 * len(each) for each in panels.values())), layout="constrained")
    for index, (title, estimates) in enumerate(panels.items()):
        axes = figure.add_subplot(len(panels), 1, index + 1)
        for row, (label, (value, low, high)) in enumerate(estimates.items()):
            axes.plot([low, high], [row, row], color=colours[label], linewidth=10, alpha=0.5, solid_capstyle="butt")
            axes.plot(value, row, "k|", markersize=12)
        axes.set_yticks(range(len(estimates)), list(estimates))
        axes.set(title=title, xlabel=f"IQM of {metric}", ylim=(len(estimates) - 0.5, -0.5))
        axes.grid(axis="x", alpha=0.3)
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("run_dirs", type=user_path, nargs="+", metavar="RUN_DIR")
    parser.add_argument("--metric", default="charts/episodic_return", help="default %(default)s")
    parser.add_argument("--x", choices=X_LABELS, default="steps", help="time leaves compilation out; default steps")
    parser.add_argument("--points", type=int, default=100, help="the most points on a curve; default 100")
    parser.add_argument("--baseline", choices=SCRIPTS, help="draw this script's recorded curve behind the runs")
    parser.add_argument("--reference", type=user_path, metavar="CSV", help="normalise by its env_id,low,high")
    parser.add_argument("--output", type=user_path, default=Path("plots"), metavar="DIR", help="default plots")
    options = parser.parse_args(argv)
    if options.points < 2:
        raise ValueError(f"--points must be at least 2, not {options.points}")
    if options.baseline and options.x != "steps":
        raise ValueError("--baseline needs --x steps, as the recorded times are another machine's")
    metric, runs = options.metric, find_runs(options.run_dirs)
    logged = {run.path: {name for row in run.rows for name in row} for run in runs}
    if metric not in (names := set.union(*logged.values())):
        nearest = ", ".join(difflib.get_close_matches(metric, names, 5, cutoff=0))
        raise ValueError(f"no run has logged --metric {metric}" + (f". The nearest are: {nearest}" if names else ""))
    for run in (run for run in runs if not run.failed):
        if metric not in logged[run.path]:
            warn(f"{run.path} has not logged {metric}, so it is left out")
        elif run.result is None:
            warn(f"{run.path} is unfinished, at step {run.rows[-1]['global_step']:,}")
    groups = group_runs([run for run in runs if metric in logged[run.path] or run.failed])
    if not groups:
        raise ValueError("every run has failed")
    for group in groups:
        if notes := concerns(group):
            warn(f"{group.label} on {group.env_id}: {'; '.join(notes)}")

    references = options.reference and read_references(options.reference, list(by_env(groups)))
    tables = {"table": summary(groups, metric)} | comparisons(groups, metric, references)
    files = {}  # all are made before any is written
    for name, table in tables.items():
        files[f"{name}.csv"] = to_csv(table)
        files[f"{name}.md"] = f"{to_markdown(table)}\n".encode()
        files[f"{name}.tex"] = f"{to_latex(table)}\n".encode()
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "pdf.fonttype": 42}):
        charts = {"curves": plot_curves(groups, metric, options.x, options.points, options.baseline)}
        charts["iqm"] = plot_iqm(groups, metric, tables.get("aggregate")), []
        if any(map(achievements, groups)):
            charts["achievements"] = plot_achievements(groups)
        for name, (figure, values) in charts.items():
            if values:
                files[f"{name}.csv"] = to_csv(values)
            for kind in ("png", "pdf"):
                figure.savefig(buffer := io.BytesIO(), format=kind, dpi=150, bbox_inches="tight")
                files[f"{name}.{kind}"] = buffer.getvalue()
    try:
        options.output.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (options.output / ".partial").write_bytes(content)
            (options.output / ".partial").replace(options.output / name)
    except OSError as error:
        raise ValueError(f"--output {options.output} cannot be written as a directory: {error}") from error
    print("\n\n".join(map(to_markdown, tables.values())))
    print(f"\nWrote {', '.join(files)} in {options.output}")

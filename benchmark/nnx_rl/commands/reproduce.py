"""Run a named suite over its seeds and compare the scores with the pass marks.

    python benchmark/reproduce.py quick
    python benchmark/reproduce.py craftax-1b --commands > jobs.txt
    python benchmark/reproduce.py classic --sweep --record

Repeating a command resumes what was cut off. The exit status is 1 if a mark is missed or a run is unfinished.
"""

import json
import math
import re
import shlex
import statistics
import subprocess
import sys
import time
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nnx_rl.cli import new_parser, replacing, user_path
from nnx_rl.machine import ROOT, hardware
from nnx_rl.patches import FORKS, forked
from nnx_rl.runs import Run, read_run
from nnx_rl.scripts import load_script
from nnx_rl.suites import OWN_TABLE, RETURN, SUITES, Task
from nnx_rl.tables import markdown_table

RESULTS = ROOT / "benchmark" / "results"
CURVE_POINTS = 20
PACKAGES = ("jax", "flax", "optax", "gymnax", "brax", "craftax")


def task_dir(task: Task, runs: Path) -> Path:
    name = re.sub(r"[^\w.]+", "-", task.name)
    return runs / (name if len(name) <= 220 else f"{name[:150]}-{zlib.crc32(name.encode()):08x}")  # a name's limit


def script_file(task: Task, runs: Path) -> str:
    """One of our scripts, or a baseline, which is written beside the runs."""
    if (patch := FORKS.get(task.script.removesuffix("_nnx"))) is None:
        return f"{task.script}.py"
    runs.mkdir(parents=True, exist_ok=True)
    with replacing(path := runs / f"{task.script}.py") as file:
        file.write_text(forked(patch), "utf-8")
    return str(path)


def commands(task: Task, runs: Path, seeds: int, sweep: bool, fused_step: str | None = None) -> list[list[str]]:
    """What trains a task, from the project's root. The score is from training, so nothing is evaluated."""
    flags = ["--env-id", task.env_id, *task.flags.split(), "--eval-episodes", "0"]
    flags += ["--fused-step", fused_step] if fused_step else []
    script = script_file(task, runs)
    if sweep:
        flags += ["--seed", str(task.first_seed), "--run-dir", str(task_dir(task, runs))]
        return [["benchmark/sweep.py", script, "--seeds", str(seeds), *flags]]
    run_dirs = {seed: task_dir(task, runs) / f"seed-{seed}" for seed in task.seeds(seeds)}
    return [[script, *flags, "--seed", str(seed), "--run-dir", str(path)] for seed, path in run_dirs.items()]


def is_stale(task: Task, runs: Path, run_dir: Path) -> bool:
    """Whether a run was trained by another version of the script, which holds the presets too, or with other flags."""
    if not (run_dir / "script.py").exists():
        return False
    script = load_script(script_file(task, runs))
    if (run_dir / "script.py").read_bytes() != Path(script.__file__).read_bytes() or any(run_dir.glob("script.until*")):
        return True
    saved = script.saved_args(run_dir)
    wanted = script.parse_args(["--env-id", task.env_id, *task.flags.split()])
    return bool(script.differences(saved, replace(wanted, seed=saved.seed, env_id=saved.env_id)))


def finished_runs(task: Task, runs: Path, seeds: int) -> list[Run] | None:
    """A task's runs, if all of them are done."""
    paths = [task_dir(task, runs) / f"seed-{seed}" for seed in task.seeds(seeds)]
    found = [read_run(path) for path in paths if (path / "config.json").exists()]
    done = [run for run in found if run.result or len(run.rows) == run.config["args"]["stop_after_updates"]]
    return done if len(done) == seeds else None


def small_curves(runs: list[Run], metric: str) -> list[list[float]]:
    """The steps, and then each seed's values there, for plot.py --baseline."""
    each = [run.binned(metric, "steps", CURVE_POINTS) for run in runs]
    steps = each[0][0]
    return [[*map(round, steps)], *([float(f"{y:.4g}") for y in np.interp(steps, *curve)] for curve in each)]


def summarise(task: Task, runs: list[Run]) -> dict[str, Any]:
    config, last = runs[0].config, runs[0].rows[-1]
    scores = [run.final(task.metric) for run in runs]
    logged = [name for name in sorted({RETURN, task.metric}) if all(any(name in x for x in run.rows) for run in runs)]
    runner = f"benchmark/sweep.py {task.script} --seeds {len(runs)}" if "sweep" in config else f"{task.script}.py"
    return {
        "command": f"python {runner} --env-id {task.env_id} {task.flags}".strip(),
        "scores": [round(score, 4) if math.isfinite(score) else None for score in scores],
        "steps": last["global_step"],
        "seconds": round(last["global_step"] / last["charts/SPS"]),
        "commit": config["git_commit"],
        "versions": {name: config["versions"].get(name) for name in PACKAGES},
        "hardware": hardware(config["devices"]),
        "curves": {metric: small_curves(runs, metric) for metric in logged},
    }


def mean_score(result: dict[str, Any]) -> float:
    return statistics.fmean(math.nan if score is None else score for score in result["scores"])


def verdict(task: Task, result: dict[str, Any] | None) -> str:
    if result is None:
        return "not yet run"
    if task.at_least is None and task.at_most is None:
        return "no mark"
    low, high = (-math.inf if task.at_least is None else task.at_least), task.at_most
    return "pass" if low <= mean_score(result) <= (math.inf if high is None else high) else "**miss**"


def table(tasks: list[Task], results: dict[str, Any]) -> str:
    rows = []
    for task in tasks:
        bounds = {"≥": task.at_least, "≤": task.at_most}
        mark = ", ".join(f"{sign} {bound:g}" for sign, bound in bounds.items() if bound is not None)
        measured = ["", ""]
        source = ["", ""]
        if result := results.get(task.name):
            seeds = ", ".join("none" if score is None else f"{score:.4g}" for score in result["scores"])
            measured = [f"{result['steps'] / 1e6:.3g}M", f"{mean_score(result):.4g} ({seeds})"]
            source = [result["hardware"], (result["commit"] or "")[:7]]
        name = f"`{task.name}`" + (" (success rate)" if task.metric.endswith("success_rate") else "")
        rows.append([name, *measured, mark, verdict(task, result), task.published, *source])
    return markdown_table(["Run", "Steps", "Score (seeds)", "Mark", "Verdict", "Published", "Hardware", "Commit"], rows)


def recorded(suite: str) -> dict[str, Any]:
    path = RESULTS / f"{suite}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def with_tables(page: str) -> str:
    """A docs page with each `<!-- results SCRIPT -->` or `<!-- results SUITE -->` block made anew."""
    results = {name: result for suite in SUITES for name, result in recorded(suite).items()}

    def block(match: re.Match[str]) -> str:
        shared = [task for name, suite in SUITES.items() if name not in OWN_TABLE for task in suite]
        tasks = SUITES.get(match[1]) or [task for task in shared if task.script == match[1]]
        return f"<!-- results {match[1]} -->\n{table(tasks, results).replace(f'`{match[1]} ', '`')}\n<!-- end -->"

    return re.sub(r"<!-- results ([\w-]+) -->.*?<!-- end -->", block, page, flags=re.DOTALL)


def record(suite: str, results: dict[str, Any]) -> None:
    merged = recorded(suite) | results
    current = {task.name: merged[task.name] for task in SUITES[suite] if task.name in merged}
    if current:
        RESULTS.mkdir(exist_ok=True)
        on_one_line = lambda numbers: json.dumps(json.loads(numbers[0]))
        text = re.sub(r"\[\n[-+.,\de\s]*\]", on_one_line, json.dumps(current, indent=1))
        (RESULTS / f"{suite}.json").write_text(text + "\n")
    for page in (ROOT / "docs").glob("*.md"):
        page.write_text(with_tables(page.read_text()))


def main(argv: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("suite", choices=SUITES, type=str.lower)
    parser.add_argument("--only", default="", help="keep the runs whose name holds this text")
    parser.add_argument("--seeds", type=int, default=3, help="how many seeds to run")
    parser.add_argument("--runs", type=user_path, default=Path("runs/reproduce"), help="where the runs are kept")
    parser.add_argument("--sweep", action="store_true", help="train a task's seeds in one process, with sweep.py")
    parser.add_argument("--fused-step", choices=["auto", "on", "off"], help="passed to the scripts")
    parser.add_argument("--commands", action="store_true", help="print one command a line, and run nothing")
    parser.add_argument("--no-train", action="store_true", help="only report the runs that are there")
    parser.add_argument("--record", action="store_true", help="write benchmark/results/ and the docs' tables")
    options = parser.parse_args(argv)
    tasks, runs = [task for task in SUITES[options.suite] if options.only in task.name], options.runs.resolve()
    if not tasks:
        raise ValueError(f"--only {options.only} matches none of: {'; '.join(t.name for t in SUITES[options.suite])}")
    if options.seeds < 1:
        raise ValueError("--seeds must be at least 1")

    results = {}
    stale = set()
    for task in tasks:
        folder = task_dir(task, runs)
        if any(is_stale(task, runs, run_dir) for run_dir in folder.glob("seed-*")):
            if options.no_train:
                stale.add(task.name)
                continue
            kept = folder.rename(f"{folder}.stale-{time.time_ns()}")
            print(f"The runs of {task.name} are of another version, so they are moved to {kept}", file=sys.stderr)
        for command in commands(task, runs, options.seeds, options.sweep, options.fused_step):
            if options.commands:
                print(shlex.join(["python", *command]))
            elif not options.no_train and not finished_runs(task, runs, options.seeds):
                print(shlex.join(["python", *command]), flush=True)
                if (status := subprocess.run([sys.executable, *command], cwd=ROOT).returncode) not in (0, 1, 2):
                    sys.exit(status if status > 0 else 128 - status)  # it was told to stop, so stop too
        if done := finished_runs(task, runs, options.seeds):
            results[task.name] = summarise(task, done)
    if options.commands:
        return
    print(table(tasks, results))
    for name in sorted(stale):
        print(f"Stale, as the script or its preset has changed, and so not counted: {name}")
    if options.record:
        record(options.suite, results)
    if any(verdict(task, results.get(task.name)) not in ("pass", "no mark") for task in tasks):
        sys.exit(1)

"""Run a named suite over its seeds and compare the scores with the pass marks.

    python benchmark/reproduce.py quick
    python benchmark/reproduce.py craftax-1b --commands > jobs.txt
    python benchmark/reproduce.py classic --sweep --record
    python benchmark/reproduce.py --tables

Repeating a command resumes what was cut off. The exit status is 1 if a mark is missed or a run is unfinished.
"""

import inspect
import math
import re
import shlex
import subprocess
import sys
import time
import zlib
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from nnx_rl.cli import new_parser, replacing, user_path
from nnx_rl.machine import hardware
from nnx_rl.patches import FORKS, forked
from nnx_rl.places import IN_A_CLONE, SCRIPTS, as_typed, tool_words
from nnx_rl.records import record, table, verdict, write_page
from nnx_rl.runs import Run, read_run
from nnx_rl.scripts import load_script
from nnx_rl.suites import RETURN, SUITES, Task
from nnx_rl.upkeep import differences
from nnx_rl.versions import version, versions_of

CURVE_POINTS = 20
PACKAGES = ("jax", "flax", "optax", "gymnax", "brax", "craftax")


def task_dir(task: Task, runs: Path) -> Path:
    name = re.sub(r"[^\w.]+", "-", task.name)
    return runs / (name if len(name) <= 220 else f"{name[:150]}-{zlib.crc32(name.encode()):08x}")  # a name's limit


def script_file(task: Task, runs: Path) -> str:
    """One of our scripts, or a baseline, which is written beside the runs."""
    if (patch := FORKS.get(task.script.removesuffix("_nnx"))) is None:
        return as_typed(SCRIPTS[task.script])
    runs.mkdir(parents=True, exist_ok=True)
    with replacing(path := runs / f"{task.script}.py") as file:
        file.write_text(forked(patch), "utf-8")
    return str(path)


def commands(task: Task, runs: Path, seeds: int, sweep: bool, fused_step: str | None = None) -> list[list[str]]:
    """What trains a task, from the working directory. Nothing is evaluated if the score is from training."""
    flags = ["--env-id", task.env_id, *task.flags.split()]
    flags += [] if task.metric.startswith("eval/") else ["--eval-episodes", "0"]
    flags += ["--fused-step", fused_step] if fused_step else []
    script = script_file(task, runs)
    if sweep:
        flags += ["--seed", str(task.first_seed), "--run-dir", str(task_dir(task, runs))]
        return [[*tool_words("sweep"), script, "--seeds", str(seeds), *flags]]
    run_dirs = {seed: task_dir(task, runs) / f"seed-{seed}" for seed in task.seeds(seeds)}
    return [[script, *flags, "--seed", str(seed), "--run-dir", str(path)] for seed, path in run_dirs.items()]


def is_stale(task: Task, runs: Path, run_dir: Path) -> bool:
    """Whether a run has other flags, or another version of its factory or of the script, which holds the presets."""
    if not (run_dir / "script.py").exists():
        return False
    script = load_script(script_file(task, runs))
    if versions_of(run_dir) != [version(Path(script.__file__).read_bytes())]:
        return True
    if kept := versions_of(run_dir, "env_source"):
        factory_file = inspect.getfile(import_module(task.env_id.partition(":")[0]))
        if kept != [version(Path(factory_file).read_bytes())]:
            return True
    saved = script.saved_args(run_dir)
    wanted = script.parse_args(["--env-id", task.env_id, *task.flags.split()])
    return bool(differences(script, saved, replace(wanted, seed=saved.seed, env_id=saved.env_id)))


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
    commits = dict.fromkeys(run.config["git_commit"] for run in runs if run.config["git_commit"])
    runner = f"benchmark/sweep.py {task.script} --seeds {len(runs)}" if "sweep" in config else f"{task.script}.py"
    return {
        "command": f"python {runner} --env-id {task.env_id} {task.flags}".strip(),
        "scores": [round(score, 4) if math.isfinite(score) else None for score in scores],
        "steps": last["global_step"],
        "seconds": round(last["global_step"] / last["charts/SPS"]),
        "commit": ", ".join(commits) or None,
        "versions": {name: config["versions"].get(name) for name in PACKAGES},
        "hardware": hardware(config["devices"]),
        "curves": {metric: small_curves(runs, metric) for metric in logged},
    }


def main(argv: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("suite", nargs="?", choices=SUITES, type=str.lower)
    parser.add_argument("--only", default="", help="keep the runs whose name holds this text")
    parser.add_argument("--seeds", type=int, default=3, help="how many seeds to run")
    parser.add_argument("--runs", type=user_path, default=Path("runs/reproduce"), help="where the runs are kept")
    parser.add_argument("--sweep", action="store_true", help="train a task's seeds in one process, with sweep.py")
    parser.add_argument("--fused-step", choices=["auto", "on", "off"], help="passed to the scripts")
    parser.add_argument("--commands", action="store_true", help="print one command a line, and run nothing")
    parser.add_argument("--no-train", action="store_true", help="only report the runs that are there")
    parser.add_argument("--record", action="store_true", help="keep the results in a clone's benchmark/results/")
    parser.add_argument("--tables", action="store_true", help="only make that folder's README.md anew")
    options = parser.parse_args(argv)
    if (options.record or options.tables) and not IN_A_CLONE:
        raise ValueError("--record and --tables write into benchmark/results/, so they need a clone")
    if options.tables == bool(options.suite):
        raise ValueError(f"give either --tables or one of the suites: {', '.join(SUITES)}")
    if options.tables:
        return write_page()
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
                if (status := subprocess.run([sys.executable, *command]).returncode) not in (0, 1, 2):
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

"""Time whole processes: from the command to the first update, and a run of two updates. speed.py calls this."""

import io
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from nnx_rl.places import ROOT

UNIT = "import jax, optax, flax.nnx"
GIB = 2**30 if sys.platform == "darwin" else 2**20  # in the units of ru_maxrss


class Version(NamedTuple):
    """A script, and the folder with the packages that go with it."""

    script: Path
    root: Path


class Ended(NamedTuple):
    cpu_seconds: float  # with the compilers that it has run
    peak_memory_gib: float


def at_commit(commit: str, script: Path, folder: Path) -> Version:
    done = subprocess.run(["git", "-C", ROOT, "archive", "--end-of-options", commit], capture_output=True)
    if done.returncode:
        raise ValueError(f"--against {commit} is not a commit of this clone: {done.stderr.decode().strip()}")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder, filter="data")
    if not (folder / script.name).is_file():
        raise ValueError(f"--against {commit} has no {script.name}")
    return Version(folder / script.name, folder)


def launch(version: Version, words: list[Any], caches: Path) -> subprocess.Popen:
    paths = [version.root, version.root / "benchmark", *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {"XDG_CACHE_HOME": str(caches), "JAX_COMPILATION_CACHE_DIR": str(caches / "jax")}
    variables["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    with open(caches / "output", "w") as output:
        return subprocess.Popen([sys.executable, *words], env=os.environ | variables, stdout=output, stderr=output)


def failure(caches: Path) -> ValueError:
    return ValueError(f"the script has failed: {(caches / 'output').read_text().strip().splitlines()[-1]}")


def end_of(process: subprocess.Popen) -> Ended:
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return Ended(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / GIB)


def wait_for_rows(process: subprocess.Popen, log: Path, count: int, caches: Path) -> list[dict[str, float]]:
    while True:
        has_ended = os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        if len(lines) >= count:
            return [json.loads(line) for line in lines]
        if has_ended:
            raise ValueError(f"the run has fewer than {count} updates") if lines else failure(caches)
        time.sleep(0.05)


def median_rate(rows: list[dict[str, float]]) -> float:
    """Steps a second. The median leaves out the updates that share the processor with the guard's compiler."""
    points = [(row["global_step"], row["global_step"] / row["charts/SPS"]) for row in rows]
    return statistics.median((b[0] - a[0]) / (b[1] - a[1]) for a, b in itertools.pairwise(points))


def time_start(version: Version, flags: list[str], caches: Path, updates: int) -> dict[str, float]:
    """Of a run that is stopped after this many further updates. It then saves, so the guard fills its caches too."""
    with tempfile.TemporaryDirectory() as run_dir:
        log = Path(run_dir, "metrics.jsonl")
        started = time.perf_counter()
        process = launch(version, [version.script, *flags, "--run-dir", run_dir], caches)
        try:
            wait_for_rows(process, log, 1, caches)
            figures = {"start_seconds": time.perf_counter() - started}
            rows = wait_for_rows(process, log, 1 + updates, caches)
        finally:
            os.kill(process.pid, signal.SIGTERM)
            ended = end_of(process)
    figures["memory_gib"] = ended.peak_memory_gib
    return figures | ({"steps_per_second": median_rate(rows)} if updates else {})


def figures_of(version: Version, flags: list[str], other: list[str], updates: int) -> dict[str, float]:
    """With empty caches, with full ones, and then with `other` flags too."""
    starts = {"cold": (flags, 0), "warm": (flags, updates)} | ({"changed": ([*flags, *other], 0)} if other else {})
    figures: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as caches:
        for name, (words, count) in starts.items():
            figures |= {f"{name}_{key}": x for key, x in time_start(version, words, Path(caches), count).items()}
    return figures


def start_up_figures(script: Path, args: Any, flags: list[str], against: str | None, updates: int) -> dict[str, float]:
    other = ["--seed", str(args.seed + 1), "--learning-rate", str(args.learning_rate / 2)]
    with tempfile.TemporaryDirectory() as folder:
        earlier = at_commit(against, script, Path(folder)) if against else None
        figures = figures_of(Version(script, ROOT), flags, other, updates)
        theirs = figures_of(earlier, flags, [], updates) if earlier else {}
    figures |= {f"{against}_{name}": x for name, x in theirs.items()}
    if theirs:
        for start in ("cold_start", "warm_start"):
            figures[f"{start}_times_sooner"] = theirs[f"{start}_seconds"] / figures[f"{start}_seconds"]
        figures[f"training_over_{against}"] = figures["warm_steps_per_second"] / theirs["warm_steps_per_second"]
    return figures


def cpu_seconds(version: Version, words: list[Any], caches: Path) -> float:
    process = launch(version, words, caches)
    ended = end_of(process)
    if process.returncode:
        raise failure(caches)
    return ended.cpu_seconds


def short_run_figures(script: Path, args: Any, flags: list[str]) -> dict[str, float]:
    """A whole run of two updates, with its save and evaluation, in units of the CPU time that JAX's imports take."""
    version = Version(script, ROOT)
    is_es = hasattr(args, "total_generations")
    budget = ["--total-generations", "2"] if is_es else ["--total-timesteps", str(2 * args.num_envs * args.num_steps)]
    seconds = {}
    units = []
    with tempfile.TemporaryDirectory() as folder:
        for name in ("cold", "warm"):
            units.append(cpu_seconds(version, ["-c", UNIT], Path(folder)))
            words = [script, *flags, *budget, "--run-dir", f"{folder}/{name}"]
            seconds[name] = cpu_seconds(version, words, Path(folder))
        units.append(cpu_seconds(version, ["-c", UNIT], Path(folder)))
    figures = {"unit_cpu_seconds": statistics.median(units)}
    for name, x in seconds.items():
        figures |= {f"{name}_run_cpu_seconds": x, f"{name}_run_units": x / statistics.median(units)}
    return figures

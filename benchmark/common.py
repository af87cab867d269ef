"""What the benchmark tools share: loading scripts, reading runs, and naming the machine."""

import importlib.util
import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT))  # for ssl_env and benchmark.memory_tasks, in a checkout that is not installed


def find_script(name: str | Path) -> Path:
    """A path to a script, or the name of one of ours."""
    for path in (Path(name), ROOT / name, ROOT / f"{name}.py"):
        if path.is_file():
            return path.resolve()
    raise ValueError(f"there is no script {name}; give a path, or a name such as ppo_nnx")


def load_script(name: str | Path) -> Any:
    """Import a script or a fork by its path. This runs the file, so it must be one you trust."""
    path = find_script(name)
    module_name = "script_" + re.sub(r"\W", "_", str(path))
    if module_name not in sys.modules:
        spec = importlib.util.spec_from_file_location(module_name, path)
        if spec is None or spec.loader is None:
            raise ValueError(f"{path} is not a Python file")
        sys.modules[module_name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return sys.modules[module_name]


def script_of(run_dir: Path) -> Any:
    """The script that trained a run."""
    if not (run_dir / "script.py").is_file():
        raise ValueError(f"{run_dir} holds no run: it has no script.py")
    return load_script(run_dir / "script.py")


def act(
    policy: Any, memory: Any, obs: Any, age: Any, prev_action: Any, prev_reward: Any, key: Any, greedy: bool
) -> tuple[Any, Any]:
    """The next memory and the action of any run's policy, for a batch."""
    script = sys.modules[type(policy).__module__]
    if not hasattr(script, "TimeStep"):  # the script of a format 1 run, which is told less
        return policy.act(memory, obs, age, key, greedy)
    decision = policy.act(memory, script.TimeStep(obs, age, prev_action, prev_reward), key, greedy)
    return decision.memory, decision.action


@dataclass
class Run:
    path: Path
    config: dict[str, Any]
    rows: list[dict[str, float]]
    result: dict[str, float] | None  # None until the run is finished

    def final(self, metric: str = "charts/episodic_return") -> float:
        """The mean of a per-episode metric over the episodes of the last 5% of the updates."""
        rows = [row for row in self.rows[-max(1, round(0.05 * len(self.rows))) :] if metric in row]
        weights = [row.get("charts/episodes") or 1 for row in rows]
        if not rows:
            return float("nan")
        return sum(row[metric] * weight for row, weight in zip(rows, weights, strict=True)) / sum(weights)


def read_run(path: Path) -> Run:
    if not (path / "config.json").is_file():
        raise ValueError(f"{path} holds no run: it has no config.json")
    log, result = path / "metrics.jsonl", path / "result.json"
    lines = log.read_text().split("\n")[:-1] if log.exists() else []  # what follows the last newline is half-written
    try:
        config, rows = json.loads((path / "config.json").read_text()), [json.loads(line) for line in lines]
        return Run(path, config, rows, json.loads(result.read_text()) if result.exists() else None)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} has a damaged file: {error}, in {error.doc[:60]!r}") from error


def hardware(devices: list[str]) -> str:
    """Devices in words, from their JAX device kinds."""
    if devices[0] != "cpu":
        return f"{len(devices)} x {devices[0]}"
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{os.cpu_count()} CPU cores ({model[1] if model else platform.machine()})"


def git_commit() -> str | None:
    try:
        git = ["git", "-C", str(ROOT), "describe", "--always", "--dirty"]
        return subprocess.check_output(git, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def markdown_table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def run_tool(main: Callable[[], None]) -> None:
    """Bad input ends a tool with one message and exit status 2."""
    try:
        main()
    except ValueError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)

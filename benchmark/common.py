"""What the benchmark tools share: loading scripts, reading runs, and naming the machine."""

import contextlib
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
PER_UPDATE = re.compile(  # the metrics that are not means over training episodes
    "losses/|grad_norm/|eval/|global_step|charts/(SPS|episodes|learning_rate|rho|value_mean|advantage_mean"
    "|reused_worlds|nan_members|parameter_norm|firing_rate|eval_return|warmup_)"
)


def user_path(text: str) -> Path:
    """A path from the command line, where a quoted ~ still means the home directory."""
    return Path(os.path.expanduser(text))


def parse_pairs(words: list[str]) -> dict[str, Any]:
    """--env-kwargs, as `key value` or `key=value`."""

    def value(word: str) -> Any:
        for kind in (int, float):
            with contextlib.suppress(ValueError):
                return kind(word)
        return {"true": True, "false": False}.get(word.lower(), word)

    flat: list[str] = []
    for word in words:
        flat += [word] if len(flat) % 2 else word.split("=", 1)
    if len(flat) % 2:
        raise ValueError(f"--env-kwargs takes pairs of a key and a value, but {flat[-1]} has no value")
    return {key: value(word) for key, word in zip(flat[::2], flat[1::2], strict=True)}


def find_script(name: str | Path) -> Path:
    """A path to a script, or the name of one of ours."""
    for path in (user_path(str(name)), ROOT / name, ROOT / f"{name}.py"):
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
        try:
            spec.loader.exec_module(module)
        except Exception as error:
            del sys.modules[module_name]
            raise ValueError(f"{path} is damaged or cannot be imported: {error!r}") from error
    return sys.modules[module_name]


def script_of(run_dir: Path) -> Any:
    """The script that trained a run."""
    if not (run_dir / "script.py").is_file():
        raise ValueError(f"{run_dir} holds no run: it has no script.py")
    script = load_script(run_dir / "script.py")
    if not hasattr(script, "main"):  # which is its last function
        raise ValueError(f"{run_dir / 'script.py'} is damaged: its end is missing")
    return script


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
        """The mean over the last 5% of the updates: over their episodes, if the metric is one of episodes."""
        if self.result and metric.startswith("eval/") and metric in self.result:
            return self.result[metric]
        rows = [row for row in self.rows[-max(1, round(0.05 * len(self.rows))) :] if metric in row]
        weights = [1 if PER_UPDATE.match(metric) else row.get("charts/episodes") or 1 for row in rows]
        if not rows:
            return float("nan")
        return sum(row[metric] * weight for row, weight in zip(rows, weights, strict=True)) / sum(weights)


def read_run(path: Path) -> Run:
    if not (path / "config.json").is_file():
        raise ValueError(f"{path} holds no run: it has no config.json")
    log, result = path / "metrics.jsonl", path / "result.json"
    lines = log.read_text().split("\n")[:-1] if log.exists() else []  # what follows the last newline is half-written
    try:
        config = json.loads((path / "config.json").read_text())
        rows = [json.loads(line) for line in lines]
        run = Run(path, config, rows, json.loads(result.read_text()) if result.exists() else None)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} has a damaged file: {error}, in {error.doc[:60]!r}") from error
    if not (isinstance(config, dict) and "args" in config):
        raise ValueError(f"{path} has a damaged file: its config.json has no args")
    if run.result and len(rows) < run.result.get("updates", 0):
        print(f"warning: {log} has only {len(rows)} of its {run.result['updates']} rows", file=sys.stderr)
    return run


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
    """Bad input ends a tool with one message and exit status 2; a failed run or file, with status 1."""
    try:
        main()
    except (ValueError, RuntimeError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ValueError) else 1)
    except KeyboardInterrupt:
        print("Stopped by SIGINT.", file=sys.stderr)
        sys.exit(130)

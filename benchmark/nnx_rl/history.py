"""What a run directory records of its past: where it came from, and what has changed between its starts."""

import contextlib
import importlib.metadata
import subprocess
import sys
import time
from functools import cache
from pathlib import Path
from typing import Any

import jax

from nnx_rl.versions import version

ENV_SOURCE = "env_source.py"


@cache
def package_versions() -> dict[str, str]:
    described = [package.metadata for package in importlib.metadata.distributions()]  # each reading parses a file
    return {metadata["Name"]: metadata["Version"] for metadata in described}


def origin(script_file: str) -> dict[str, Any]:
    """The entries of config.json that a run's first start writes."""
    commit = None
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        git = ["git", "-C", str(Path(script_file).parent), "describe", "--always", "--dirty", "--abbrev=40"]
        commit = subprocess.check_output(git, text=True, stderr=subprocess.DEVNULL).strip()
    devices = [device.device_kind for device in jax.devices()]
    return {"command": sys.argv, "git_commit": commit, "versions": package_versions(), "devices": devices}


def sources(script: Any, env_id: str) -> dict[str, bytes]:
    """The code that a run keeps a copy of, by that copy's name: its script, and the file of a module:factory."""
    found = {"script.py": script.SOURCE}
    if file := getattr(sys.modules.get(env_id.rpartition(":")[0]), "__file__", None):
        found[ENV_SOURCE] = Path(file).read_bytes()
    return found


def edited(run_dir: Path, current: dict[str, bytes]) -> list[str]:
    """The names of the copies that do something else than the current code."""
    kept = {name: (run_dir / name).read_bytes() for name in current if (run_dir / name).exists()}
    return [name for name, code in kept.items() if version(code) != version(current[name])]


def stamped(name: str) -> str:
    """A name under which a file is set aside."""
    return f"{Path(name).stem}.until-{time.time_ns() // 10**6}{Path(name).suffix}"

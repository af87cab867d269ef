"""What a measurement was made on."""

import os
import platform
import re
import subprocess
from pathlib import Path

from nnx_rl.places import ROOT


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

"""How much memory a compiled program needs, and how much this process may have."""

import os
import re
from pathlib import Path
from typing import Any

import jax

MEMBERSHIP = Path("/proc/self/cgroup")
GROUPS = Path("/sys/fs/cgroup")


def group_limits() -> list[int]:
    """Of this process's control group and those above it, in version 2 or 1. SLURM and containers set them."""
    membership = MEMBERSHIP.read_text() if MEMBERSHIP.exists() else ""
    files = []
    for controllers, group in re.findall(r"(?m)^\d+:(|[\w,]*memory[\w,]*):/(.*)$", membership):
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        files += [GROUPS / controllers / folder / name for folder in (Path(group), *Path(group).parents)]
    texts = [file.read_text().strip() for file in files if file.exists()]
    return [int(text) for text in texts if text.isdigit()]


def available() -> int:
    if device := jax.local_devices()[0].memory_stats():
        return device["bytes_limit"]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *group_limits()])


def needed(program: Any) -> int:
    sizes = program.memory_analysis()
    return sizes.temp_size_in_bytes + max(sizes.argument_size_in_bytes, sizes.output_size_in_bytes)

"""The script.py that a run of an earlier release has stored."""

import itertools
import json
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nnx_rl import runs

MOST_ORDERS = 5040  # of env_kwargs that are tried: all, for up to seven keys


def is_earlier(script: Any) -> bool:
    return not hasattr(getattr(script, "Env", None), "kernel_faults")


def fits_checksum(args: dict[str, Any], names: list[str], checksum: int) -> bool:
    """It is of the arguments in the order in which they were written, and an editor may have sorted them."""
    in_order = {name: args[name] for name in names if name in args} | args
    for pairs in itertools.islice(itertools.permutations(args.get("env_kwargs", {}).items()), MOST_ORDERS):
        if zlib.crc32(json.dumps(in_order | {"env_kwargs": dict(pairs)}).encode()) == checksum:
            return True
    return False


def read_config(script: Any, run_dir: str | Path) -> dict[str, Any]:
    """In the place of such a script's own, which refuses a file that an editor has saved again."""
    config = runs.read_config(Path(run_dir))
    if "checksum" in config and not fits_checksum(config["args"], list(asdict(script.Args())), config["checksum"]):
        raise ValueError(f"the arguments in {run_dir}/config.json have been changed")
    return config

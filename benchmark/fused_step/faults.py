"""The file that holds a step which the kernel got wrong, and what is needed to take that step again."""

import json
import time
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from fused_step.comparison import Fault

PARTS = ("inputs", "kernel", "plain")
MAX_BYTES = 2**28  # unpacked, which is far more than a kernel takes for a row


class Origin(NamedTuple):
    """What `make_env` was given."""

    env_id: str
    env_kwargs: dict[str, Any]
    revision: int


class Report(NamedTuple):
    origin: Origin
    method: str  # "step" or "reset"
    fault: Fault


def origin_in(folder: Path) -> Origin:
    config = json.loads((folder / "config.json").read_bytes())
    return Origin(config["args"]["env_id"], config["args"].get("env_kwargs", {}), config.get("revision", 1))


def write_report(folder: Path, report: Report) -> Path:
    about = report.origin._asdict() | {"method": report.method, "fields": report.fault.fields, "jax": jax.__version__}
    arrays: dict[str, Any] = {"about": json.dumps(about)}
    for part in PARTS:
        arrays |= {f"{part}/{name}": x for name, x in getattr(report.fault, part).items()}
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"kernel-fault-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}.npz"
    np.savez_compressed(path, **arrays)
    return path


def read_report(path: Path) -> Report:
    """It runs nothing, so the file may be a stranger's."""
    try:
        with np.load(path, allow_pickle=False) as file:
            if sum(entry.file_size for entry in file.zip.infolist()) > MAX_BYTES:
                raise ValueError(f"it unpacks to over {MAX_BYTES:,} bytes")
            arrays = dict(file)
        about = json.loads(arrays.pop("about").item())
        parts: dict[str, dict[str, np.ndarray]] = {part: {} for part in PARTS}
        for name, x in arrays.items():
            part, _, field = name.partition("/")
            parts[part][field] = x
        if about["method"] not in ("step", "reset"):
            raise ValueError(f"there is no method {about['method']!r}")
        origin = Origin(str(about["env_id"]), dict(about["env_kwargs"]), int(about["revision"]))
        return Report(origin, about["method"], Fault([*map(str, about["fields"])], **parts))
    except Exception as error:
        raise ValueError(f"{path} cannot be read as a kernel fault: {type(error).__name__}: {error}") from error

"""A checkpoint of format 1, as the arrays of format 2."""

import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np


def read_checkpoint(path: Path, wanted: dict[str, Any], pack: Callable) -> dict[str, Any]:
    """It is orbax's. Its environments have a plain observation, which `pack` stores, and no previous action."""
    import orbax.checkpoint as ocp

    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(path / "state", Path(folder, "state"))  # orbax takes a path for a pattern
        shutil.copy(path / "_CHECKPOINT_METADATA", copy)
        reader: Any = ocp.PyTreeCheckpointer()
        names = reader.metadata(copy).item_metadata.keys()
        saved = reader.restore(copy, restore_args={name: ocp.RestoreArgs(np.ndarray) for name in names})
    progress = json.loads((path / "progress" / "metadata").read_text())
    saved |= {f"progress.{name}": np.array(value) for name, value in progress.items()}
    if (obs := saved.pop("actors.envs.obs", None)) is not None:
        stored = jnp.vectorize(lambda x, piece: pack(x)[piece], excluded=[1], signature="(n)->(m)")
        saved |= {name: np.zeros(x.shape) for name, x in wanted.items() if ".timestep.prev_" in name}
        saved |= {name: stored(obs, int(name.split(".")[-1])) for name in wanted if ".timestep.stored." in name}
        saved["actors.envs.timestep.age"] = saved.pop("actors.envs.age")
    return saved

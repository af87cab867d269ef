"""--init-from: another run's policy, if its weights mean the same in this run."""

import json
import re
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax


def policy_file(init_from: str) -> Path:
    path = Path(init_from)
    return path if path.suffix == ".npz" and not path.is_dir() else path / "policies" / "latest.npz"


def policy_shapes(script: Any, args: Any, env: Any) -> Any:
    return jax.eval_shape(partial(script.init, args, env), jax.random.key(0)).policy


def wiring(policy: Any) -> str:
    """All of a network but its weights, such as its activations. A function is known by its name."""
    return re.sub(r" at 0x\w+", "", str(jax.tree.structure(policy)))


def flags_that_differ(script: Any, args: Any, path: Path) -> dict[str, Any]:
    """The hyperparameters of the run that holds a policy, where they are not ours. A loose file has none."""
    config = path.parent.parent / "config.json"
    if path.parent.name != "policies" or not config.exists():
        return {}
    with script.blaming(f"{config} is damaged"):
        theirs = asdict(script.Args()) | json.loads(config.read_bytes())["args"]  # an earlier run lacks later flags
    theirs = {name: tuple(x) if isinstance(x, list) else x for name, x in theirs.items()}
    fixed = {name: x for name, x in asdict(args).items() if not script.MAY_CHANGE.fullmatch(name)}
    return {name: theirs[name] for name, x in fixed.items() if theirs[name] != x}


def first_policy(script: Any, args: Any, env: Any) -> Any:
    path = policy_file(args.init_from)
    script.require(path.is_file(), f"there is no policy at {path}")
    like = policy_shapes(script, args, env)
    saved = script.read_arrays(path, script.leaves_by_name(like))

    changed = []
    before = wiring(like)
    for name, theirs in flags_that_differ(script, args, path).items():
        try:
            after = wiring(policy_shapes(script, replace(args, **{name: theirs}), env))
        except Exception:  # their value does not fit with our others, so it is not free to differ
            after = ""
        if after != before:
            changed.append(f"{script.flag(name)} {theirs} (not {getattr(args, name)})")
    script.require(not changed, f"{path} was trained with {', '.join(changed)}, and its weights mean nothing without")
    return script.with_leaves(like, saved)

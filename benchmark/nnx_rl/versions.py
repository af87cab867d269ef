"""Telling versions of a script apart. Comments and spacing are no change."""

import ast
import functools
import hashlib
from pathlib import Path


@functools.cache
def version(source: bytes) -> str:
    try:
        meaning = ast.dump(ast.parse(source)).encode()
    except (SyntaxError, ValueError):  # a damaged copy equals only itself
        meaning = source
    return hashlib.sha256(meaning).hexdigest()[:7]


def versions_of(run_dir: Path, name: str = "script") -> list[str]:
    """Of the scripts that have trained a run, or with "env_source" of its factory's file. The oldest is first."""
    copies = [*sorted(run_dir.glob(f"{name}.until-*.py")), *run_dir.glob(f"{name}.py")]
    return list(dict.fromkeys(version(copy.read_bytes()) for copy in copies))

"""Files that are made once and kept, under a name that covers all that they depend on."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

PACKAGE = Path(__file__).parent


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


@cache
def version() -> str:
    """Of JAX, and of this package's own text."""
    files = sorted([*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.h")])
    return f"{jax.__version__} {checksum(b''.join(path.read_bytes() for path in files))}"


def cached(description: str, suffix: str, write: Callable[[Path], Any]) -> Path:
    """The file that `write` makes for this description, again if it is damaged. Several processes may ask at once."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nnx-rl", "fused-step")
    path = folder / (checksum(f"{jax.__version__} {description}".encode()) + suffix)
    record = path.with_suffix(".sha256")
    if path.exists() and record.exists() and record.read_bytes() == checksum(path.read_bytes()).encode():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as private:
        made = Path(private, path.name)
        write(made)
        record.write_text(checksum(made.read_bytes()))
        made.replace(path)
    return path


def fingerprint(closed: Any) -> str:
    """A checksum of a jaxpr with its constants. Printing one is slower, and leaves those out."""
    known: dict[int, str] = {}

    def of_jaxpr(jaxpr: Any) -> str:
        numbers: dict[Any, int] = {}
        name = lambda var: of(var.val) if isinstance(var, Literal) else numbers.setdefault(var, len(numbers))
        words: list[Any] = [
            (name(var), var.aval.shape, str(var.aval.dtype)) for var in (*jaxpr.constvars, *jaxpr.invars)
        ]
        for equation in jaxpr.eqns:
            words += [equation.primitive.name, [name(var) for var in equation.invars], of(equation.params)]
            words += [(name(var), var.aval.shape) for var in equation.outvars]
            words += [var.aval for var in equation.invars if isinstance(var, Literal)]
        return checksum(repr([words, [name(var) for var in jaxpr.outvars]]).encode())

    def of(x: Any) -> str:
        if hasattr(x, "eqns"):
            if id(x) not in known:
                known[id(x)] = of_jaxpr(getattr(x, "jaxpr", x)) + of(getattr(x, "consts", []))
            return known[id(x)]
        if isinstance(x, dict):
            return of(sorted(x.items()))
        if isinstance(x, tuple | list):
            return f"({','.join(map(of, x))})"
        if isinstance(x, jax.core.Tracer):
            return "traced"
        if isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            with jax.ensure_compile_time_eval():
                return of(jax.random.key_data(x))
        if hasattr(x, "__array__") and not isinstance(x, type):
            array = np.asarray(x)
            return f"{array.dtype.str}{array.shape}{checksum(array.tobytes())}"
        text = repr(x)
        return "function" if " at 0x" in text or hasattr(x, "call_wrapped") else text  # no rule calls one

    return of(closed)

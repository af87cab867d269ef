"""The tables of primitives."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fused_step.arrays import Array


class Type(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


# A rule takes the type of the first result, then the primitive's operands and parameters.
RULES: dict[str, Callable[..., Array | list[Array]]] = {}
# A decomposition is a JAX function of the operands and parameters, written with primitives that have rules.
DECOMPOSITIONS: dict[str, Callable] = {}


def rule(*names: str) -> Callable:
    def register(function: Callable) -> Callable:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register

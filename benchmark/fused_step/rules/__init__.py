"""A rule for each primitive of JAX, by subject. Those for `cond` and loops are in the interpreter."""

from fused_step.rules import axes, elementwise, indexing, linalg, moves, products, random, special  # noqa: F401
from fused_step.rules.registry import DECOMPOSITIONS, RULES, Type, rule

__all__ = ["DECOMPOSITIONS", "RULES", "Type", "rule"]

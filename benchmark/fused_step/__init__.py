"""Compile a pure JAX step into one kernel. See docs/fused-step.md."""

from fused_step.comparison import differences
from fused_step.kernel import fuse
from fused_step.rows import replace_rows
from fused_step.scalars import Unsupported
from fused_step.selection import accelerate
from fused_step.unrolling import unroll

__all__ = ["Unsupported", "accelerate", "differences", "fuse", "replace_rows", "unroll"]

"""Stored runs name `benchmark.lib.small_tasks:cue`, and a script that resumes one imports that."""

from nnx_rl.small_tasks import cue

__all__ = ["cue"]

"""What earlier releases wrote."""

from .checkpoints import read_checkpoint

__all__ = ["read_checkpoint"]

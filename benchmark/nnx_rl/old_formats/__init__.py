"""What earlier releases wrote. This folder is also installed as a package, for the scripts to call."""

from .checkpoints import read_checkpoint

__all__ = ["read_checkpoint"]

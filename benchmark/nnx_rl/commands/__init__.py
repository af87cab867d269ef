"""A module for each tool of `nnx-rl`."""

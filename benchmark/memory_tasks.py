"""`--env-id benchmark.memory_tasks:NAME` in a clone. From any folder, it is `nnx_rl.memory_tasks:NAME`."""

from nnx_rl.memory_tasks import masked_cartpole, minigrid_memory, proof_of_memory

__all__ = ["masked_cartpole", "minigrid_memory", "proof_of_memory"]

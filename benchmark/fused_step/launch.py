"""Call a kernel from JAX."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp

from fused_step.build import cpu_target, ptx
from fused_step.emitters.text import Source
from fused_step.scalars import Unsupported, require

# "cpu" means "vectors". "warp" is a CPU that plays a GPU's lanes, for tests.
Target = Literal["cuda", "cpu", "vectors", "rows", "simd", "warp"]
FIRST_BUFFER = 2  # those before it hold the number of rows, and which of them are active
MAX_GPU_BUFFERS = 500  # a CUDA kernel takes 4 kB of arguments


def default_target() -> Target:
    if jax.default_backend() == "cpu":
        return "cpu"
    if "cuda" not in jax.devices()[0].client.platform_version.lower():
        raise Unsupported(f"a device that is neither a CPU nor an NVIDIA GPU ({jax.devices()[0].device_kind})")
    return "cuda"


def ptx_config(source: str, blocks: int, threads: int) -> str:
    """For XLA's own custom call that launches PTX, which is why no compiler has to be installed."""
    escaped = ptx(source).translate({ord("\\"): "\\\\", ord('"'): '\\"', ord("\n"): "\\n", ord("\t"): " "})
    return (
        f'{{name = "fused_step", kernel_type = "ptx", kernel_data = "{escaped}", grid_x = {blocks}, grid_y = 1, '
        f"grid_z = 1, block_x = {threads}, block_y = 1, block_z = 1, shared_mem_bytes = 0}}"
    )


def launch(
    source: Source, target: Target, active: Any, inputs: Sequence[Any], outputs: Sequence[Any], in_place: dict[int, int]
) -> Sequence[jax.Array]:
    """Run a kernel on each active row. `in_place` maps an output to the input whose memory it takes over."""
    aliases = {FIRST_BUFFER + number: output for output, number in in_place.items()}
    options: dict[str, Any] = {"input_output_aliases": aliases}
    if target == "cuda":
        buffers = FIRST_BUFFER + len(inputs) + len(outputs)
        require(buffers <= MAX_GPU_BUFFERS, f"more than {MAX_GPU_BUFFERS} arrays on a GPU, in and out together")
        threads = max(source.lanes, 32)
        blocks = math.ceil(len(active) * source.lanes / threads)
        options["legacy_backend_config"] = ptx_config(source.text, blocks, threads)
        options["custom_call_api_version"] = 2
    name = "__gpu$xla.gpu.ptx" if target == "cuda" else cpu_target(source.text)
    count = jnp.full(1, len(active), jnp.int32)  # a NumPy constant would fail in `custom_vmap` under a batched `cond`
    return jax.ffi.ffi_call(name, outputs, **options)(count, active, *inputs)

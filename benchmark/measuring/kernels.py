"""Compile an update for an H100 with no GPU, and count each loop's kernels and bytes. speed.py --kernels calls this."""

import math
import re
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import fused_step
import jax
from jax.experimental import topologies

H100 = """
gpu_device_info {
  threads_per_block_limit: 1024  threads_per_warp: 32  threads_per_core_limit: 2048
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  memory_bandwidth: 3352320000000  l2_cache_size: 52428800  device_memory_size: 80000000000
  cuda_compute_capability { major: 9 }
}
platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 20 }  runtime_version { major: 13 }
"""
WITHOUT_A_DEVICE = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
COMPUTATION = re.compile(r"(?ms)^(ENTRY )?%?([\w.-]+) \([^\n]*\{\n(.*?)^\}")
INSTRUCTION = re.compile(r"(?m)^\s*(?:ROOT )?%?(\S+) = (.*?) ([a-z][\w-]*)\((.*)$")


class Launch(NamedTuple):
    name: str
    kind: str
    output_bytes: int
    workspace_bytes: int  # what cuBLAS is lent, and need not write


class Loop(NamedTuple):
    depth: int
    trips: int | None  # None if the host decides
    times: int  # that its body runs in an update, with a loop of unknown length counted once
    launches: list[Launch]


def size_in_bytes(shapes: str) -> int:
    arrays = re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", shapes)
    return sum(int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", sizes))) for bits, sizes in arrays)


def loops(hlo: str) -> list[Loop]:
    """The program and its loops, each before those in it. Both sides of a conditional count."""
    computations = {name: body for _, name, body in COMPUTATION.findall(hlo)}

    def visit(name: str, depth: int, trips: int | None, times: int) -> Iterator[Loop]:
        yield (loop := Loop(depth, trips, times, []))
        for result, shapes, kind, rest in INSTRUCTION.findall(computations[name]):
            if kind in ("fusion", "custom-call", "copy", "sort"):
                workspace = size_in_bytes(shapes.rpartition(" ")[2]) if "__cublas" in rest else 0
                loop.launches.append(Launch(result, kind, size_in_bytes(shapes) - workspace, workspace))
            elif kind in ("while", "conditional"):
                count = next(map(int, re.findall(r'known_trip_count":\{"n":"(\d+)"', rest)), None)
                for called in re.findall(r"(?:body=|branch_computations=\{)([^}=]*)[,}]", rest):
                    for inner in re.findall(r"%([\w.-]+)", called):
                        yield from visit(inner, depth + 1, count, times * (count or 1))

    entry = next(name for is_entry, name, _ in COMPUTATION.findall(hlo) if is_entry)
    return list(visit(entry, 0, 1, 1))


def compile_for_h100(script: Any, args: Any) -> Any:
    fused = args.fused_step == "on"
    dtype = "bfloat16" if args.compute_dtype == "auto" else args.compute_dtype
    args, env = script.set_up(replace(args, fused_step="off", compute_dtype=dtype))
    try:
        device = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1").devices[0]
    except (RuntimeError, NotImplementedError) as error:
        raise ValueError(f"--kernels needs jax[cuda13] 0.11 or newer, and JAX_PLATFORMS=cpu: {error}") from error
    env.advance = fused_step.fuse(env.advance, "cuda") if fused else fused_step.unroll(env.advance)
    if fused and not env.abilities.steps_per_world:
        env.restart_if = fused_step.fuse(partial(env.restart_if, True), "cuda").where
    if fused:
        env.replace_rows = partial(fused_step.replace_rows, target="cuda")
    on_device = lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.sharding.SingleDeviceSharding(device))
    state = jax.tree.map(on_device, jax.eval_shape(partial(script.init, args, env), jax.random.key(0)))
    update = jax.jit(partial(script.reported_update, args, env), donate_argnums=0)
    return update.lower(state).compile(WITHOUT_A_DEVICE | script.XLA_OPTIONS.get("gpu", {}))


def count(script: Any, args: Any) -> dict[str, float]:
    """Print each loop that has some weight, and return the totals."""
    started = time.perf_counter()
    program = compile_for_h100(script, args)
    found = loops(program.as_text())
    for loop in found:
        if len(loop.launches) * loop.times >= 100:
            copies = [launch.output_bytes for launch in loop.launches if launch.kind == "copy"]
            written = sum(launch.output_bytes for launch in loop.launches)
            workspace = sum(launch.workspace_bytes for launch in loop.launches)
            print(
                f"{'  ' * loop.depth}{loop.trips or '?'} x {len(loop.launches)} kernels with outputs of "
                f"{written / 1e6:,.0f} MB, of which {len(copies)} copies of {sum(copies) / 1e6:,.1f} MB; "
                f"and {workspace / 1e6:,.0f} MB of workspace"
            )
    memory = program.memory_analysis()
    return {
        "kernels_per_update": sum(len(loop.launches) * loop.times for loop in found),
        "compiled_memory_gib": (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 2**30,
        "compile_seconds": time.perf_counter() - started,
    }

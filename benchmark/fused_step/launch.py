"""Build source text for a target, keep the result on disk, and call it from JAX."""

import ctypes
import hashlib
import math
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from fused_step.scalars import Unsupported

Target = Literal["cuda", "cpu", "warp"]  # warp is a CPU that plays 32 lanes, to test what a GPU would run
MAX_BUFFERS = 500  # a CUDA kernel takes 4 kB of arguments
CXX_FLAGS = "-std=c++17 -O1 -fwrapv -fno-strict-aliasing -fno-math-errno -shared -fPIC -w"


class Kernel(NamedTuple):
    """Statements that `lanes` threads run for one row. They see `row`, `lane`, and pointers `buffer1` and up."""

    statements: str
    lanes: int
    declarations: str = ""


def default_target() -> Target:
    if jax.default_backend() == "cpu":
        return "cpu"
    if "cuda" not in jax.devices()[0].client.platform_version.lower():
        raise Unsupported(f"a device that is neither a CPU nor an NVIDIA GPU ({jax.devices()[0].device_kind})")
    return "cuda"


def cached(description: str, suffix: str, write: Callable[[Path], Any]) -> Path:
    """The file that `write` makes for this description, once. Several processes may ask at the same time."""
    folder = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "nnx-rl", "fused-step")
    path = folder / (
        hashlib.sha256(f"{jax.__version__} {platform.machine()} {description}".encode()).hexdigest() + suffix
    )
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as private:
            write(Path(private, path.name))
            Path(private, path.name).replace(path)
    return path


def header(name: str) -> str:
    return Path(__file__).with_name(name).read_text()


def full_source(kernel: Kernel, buffers: int, target: Target) -> str:
    """Buffer 0 holds the number of rows."""
    lanes = {"cuda": kernel.lanes, "warp": min(kernel.lanes, 32), "cpu": 1}[target]
    parts = [f"#define LANES {lanes}", f"#define BUFFERS {buffers}"]
    parts += [header("warp.h")] if target == "warp" and lanes > 1 else []
    parts += [header("runtime.h"), kernel.declarations]
    if target == "cuda":
        signature = ", ".join(f"void* buffer{k}" for k in range(buffers))
        parts += [
            f'extern "C" __global__ void __launch_bounds__({max(lanes, 32)}) fused_step({signature}) {{',
            "const long long row = ((long long)blockIdx.x * blockDim.x + threadIdx.x) / LANES;",
            "const int lane = threadIdx.x % LANES;",
            "if (row >= *(int*)buffer0) return;",
        ]
        return "\n".join([*parts, kernel.statements, "}"])
    parts.append("static void run_row(long long row, int lane, void** buffers) {")
    parts += [f"void* buffer{k} = buffers[{k}];" for k in range(buffers)]
    return "\n".join([*parts, kernel.statements, "}", header("handler.h")])


@cache
def cpu_target(source: str) -> str:
    """The name under which XLA can call this source."""

    def build(path: Path) -> None:
        compiler = shlex.split(os.environ.get("CXX") or "c++")
        if not shutil.which(compiler[0]):
            raise RuntimeError(f"on a CPU the kernel needs a C++ compiler, and there is no {compiler[0]}")
        command = [*compiler, *CXX_FLAGS.split(), "-I", jax.ffi.include_dir(), "-x", "c++", "-", "-o", str(path)]
        done = subprocess.run(command, input=source, text=True, capture_output=True)
        if done.returncode:
            raise RuntimeError(f"{compiler[0]} failed: {done.stderr[:2000]}")

    path = cached(CXX_FLAGS + source, ".so", build)
    jax.ffi.register_ffi_target(path.stem, jax.ffi.pycapsule(ctypes.CDLL(str(path)).handler), platform="cpu")
    return path.stem


def to_ptx(source: str) -> str:
    """With NVRTC, which jax[cuda12] and jax[cuda13] install. It needs no GPU."""
    spec = find_spec("nvidia")
    folders = spec.submodule_search_locations if spec else None
    found = sorted(path for folder in folders or [] for path in Path(folder).glob("*/lib/libnvrtc.so*"))
    if not found:
        raise RuntimeError("on a GPU the kernel needs NVRTC, which comes with jax[cuda12] or jax[cuda13]")
    for builtins in found[0].parent.glob("libnvrtc-builtins.so*"):
        ctypes.CDLL(str(builtins))
    nvrtc = ctypes.CDLL(str(found[0]))
    program = ctypes.c_void_p()
    size = ctypes.c_size_t()
    options = [b"--gpu-architecture=compute_75", b"--std=c++17", b"-w"]
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"step.cu", 0, None, None)
    failed = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    result = "ProgramLog" if failed else "PTX"
    nvrtc[f"nvrtcGet{result}Size"](program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    nvrtc[f"nvrtcGet{result}"](program, text)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    if failed:
        raise RuntimeError(f"NVRTC failed: {text.value.decode()[:2000]}")
    # A driver refuses PTX that claims a newer version than its own, and nothing here is newer than CUDA 12.0.
    return re.sub(r"(?m)^\.version .*", ".version 8.0", text.value.decode())


def ptx_config(source: str, blocks: int, threads: int) -> str:
    """For XLA's own custom call that launches PTX, which is why no compiler has to be installed."""
    ptx = cached(source, ".ptx", lambda path: path.write_text(to_ptx(source))).read_text()
    escaped = ptx.translate({ord("\\"): "\\\\", ord('"'): '\\"', ord("\n"): "\\n", ord("\t"): " "})
    return (
        f'{{name = "fused_step", kernel_type = "ptx", kernel_data = "{escaped}", grid_x = {blocks}, grid_y = 1, '
        f"grid_z = 1, block_x = {threads}, block_y = 1, block_z = 1, shared_mem_bytes = 0}}"
    )


def launch(
    kernel: Kernel, target: Target, rows: int, inputs: Sequence[Any], outputs: Sequence[Any], in_place: dict[int, int]
) -> Sequence[jax.Array]:
    """Run a kernel on each row. `in_place` maps an output to the input whose memory it takes over."""
    buffers = 1 + len(inputs) + len(outputs)
    if buffers > MAX_BUFFERS:
        raise Unsupported(f"more than {MAX_BUFFERS} arrays, counting those that go in and those that come out")
    source = full_source(kernel, buffers, target)
    options: dict[str, Any] = {"input_output_aliases": {1 + number: output for output, number in in_place.items()}}
    if target == "cuda":
        threads = max(kernel.lanes, 32)
        options["legacy_backend_config"] = ptx_config(source, math.ceil(rows * kernel.lanes / threads), threads)
        options["custom_call_api_version"] = 2
    name = "__gpu$xla.gpu.ptx" if target == "cuda" else cpu_target(source)
    return jax.ffi.ffi_call(name, outputs, **options)(np.full(1, rows, np.int32), *inputs)

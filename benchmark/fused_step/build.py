"""From source text to something that XLA can call: a shared library for a CPU, or PTX for a GPU."""

import ctypes
import os
import platform
import re
import shlex
import shutil
import subprocess
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import jax

from fused_step.cache import cached

# Without the second flag, g++ does not fuse a multiplication and an addition at -O1.
CXX_FLAGS = "-O1 -fexpensive-optimizations -ffp-contract=fast -std=c++17 -fwrapv -fno-strict-aliasing -fno-math-errno"
CXX_FLAGS += " -fPIC -w" + (" -march=native" if platform.machine() == "x86_64" else "")
# XLA's own division and square root on a GPU are the approximate ones too.
NVRTC_FLAGS = "--gpu-architecture=compute_75 --std=c++17 --prec-div=false --prec-sqrt=false -w"
REGISTERED: set[str] = set()


def compiler() -> tuple[str, ...]:
    """The command. Flags in CXX come last, and so win."""
    program, *flags = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(program):
        raise RuntimeError(f"it needs a C++ compiler, and there is no {program}. Install g++ or clang, or set CXX")
    return program, *CXX_FLAGS.split(), *flags, "-I", jax.ffi.include_dir()


def run_compiler(command: tuple[str, ...], source: str, *options: str) -> str:
    done = subprocess.run([*command, *options, "-x", "c++", "-"], input=source, text=True, capture_output=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {done.stderr[:2000]}")
    return done.stdout


@cache
def machine(command: tuple[str, ...]) -> str:
    """The compiler's macros name its version and every feature of this CPU that it will use."""
    return f"{command} {sorted(run_compiler(command, '', '-dM', '-E').splitlines())}"


def library(source: str) -> Path:
    command = compiler()
    return cached(machine(command) + source, ".so", lambda path: run_compiler(command, source, "-shared", "-o", str(path)))


def cpu_target(source: str) -> str:
    """The name under which XLA can call this source."""
    path = library(source)
    if path.stem not in REGISTERED:
        jax.ffi.register_ffi_target(path.stem, jax.ffi.pycapsule(ctypes.CDLL(str(path)).handler), platform="cpu")
        REGISTERED.add(path.stem)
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
    options = NVRTC_FLAGS.encode().split()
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


def ptx(source: str) -> str:
    return cached(NVRTC_FLAGS + source, ".ptx", lambda path: path.write_text(to_ptx(source))).read_text()

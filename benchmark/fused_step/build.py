"""From source text to something that XLA can call: a shared library for a CPU, or PTX for a GPU."""

import ctypes
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import jax

from fused_step.cache import cached
from fused_step.scalars import InternalError

CXX_FLAGS = "-O2 -std=c++17 -ffp-contract=fast -fwrapv -fno-strict-aliasing -fno-math-errno -fPIC -w"
GCC_FLAGS = "-fno-tree-ter -fschedule-insns -fsched-pressure"  # which keep independent chains of arithmetic mixed
# A step's kernel is simplified already. With these g++ takes down to a third of the time, and the kernel is as fast.
LONG_FROM = 1000  # lines
LONG_GCC_FLAGS = """-O1 -fexpensive-optimizations -fno-schedule-insns -fno-tree-dse -fno-dse -fno-tree-fre -fno-tree-pta
    --param=max-cselib-memory-locations=4"""
SIMD_FLAGS = "-fopenmp-simd -fno-trapping-math -fno-wrapv"  # for loops that the compiler puts into vectors
# XLA's own division and square root on a GPU are the approximate ones too.
NVRTC_FLAGS = "--gpu-architecture=compute_75 --std=c++17 --prec-div=false --prec-sqrt=false -w"
# What lets a compiler change results: as options, and as the macros that give away a wrapper which adds them.
UNSAFE_OPTION = re.compile(
    r"-Ofast|-f(fast|unsafe|associative|reciprocal|finite)-math.*|-fno-(signed-zeros|honor-.*)|-fapprox-func"
    r"|-ffp-(model=(fast|aggressive)|eval-method=.*)|-fdenormal-fp-math.*|-m(recip.*|daz-ftz|fpmath=.*387.*)"
)
UNSAFE_MACRO = re.compile(
    r"(?m)^#define (__((FAST|ASSOCIATIVE|RECIPROCAL)_MATH|FINITE_MATH_ONLY|NO_SIGNED_ZEROS)__) 1$"
)
REGISTERED: set[str] = set()


def run_compiler(command: Sequence[str], source: str) -> str:
    done = subprocess.run([*command, "-x", "c++", "-"], input=source, text=True, capture_output=True)
    if done.returncode and (fault := re.search(r"<stdin>:\d+:\d+: error: .*", done.stderr)):
        raise InternalError(f"{command[0]} rejects the kernel: {fault[0][:300]}")
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {done.stderr[:2000]}")
    return done.stdout


@cache
def compiler(cxx: str, flags: str = CXX_FLAGS) -> tuple[list[str], str]:
    """The command, and its macros, which name its version and every feature of this CPU that it will use."""
    words = shlex.split(cxx)
    if not shutil.which(words[0]):
        raise RuntimeError(f"it needs a C++ compiler, and there is no {words[0]}. Install g++ or clang, or set CXX")
    command = [*words, *flags.split(), "-I", jax.ffi.include_dir()]
    if "__x86_64__" in run_compiler([*words, "-dM", "-E"], "") and "-march" not in cxx:
        command.append("-march=native")
    macros = "\n".join(sorted(run_compiler([*command, "-dM", "-E"], "").splitlines()))
    unsafe = [*filter(UNSAFE_OPTION.fullmatch, words), *(found[1] for found in UNSAFE_MACRO.finditer(macros))]
    if unsafe:
        raise RuntimeError(f"CXX={cxx} lets the compiler change arithmetic ({unsafe[0]}). Set CXX without that option")
    return command if "__clang__" in macros else command + GCC_FLAGS.split(), macros


def library(source: str) -> Path:
    command, macros = compiler(os.environ.get("CXX") or "c++", CXX_FLAGS)
    if "omp simd" in source:
        command = command + SIMD_FLAGS.split()
    elif "-O2" in command and "__clang__" not in macros and source.count("\n") >= LONG_FROM:
        command = command + LONG_GCC_FLAGS.split()
    build = lambda path: run_compiler([*command, "-shared", "-o", str(path)], source)
    return cached(f"{command} {macros} {source}", ".so", build)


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
        raise InternalError(f"NVRTC rejects the kernel: {text.value.decode()[:2000]}")
    # A driver refuses PTX that claims a newer version than its own. Only one hint here is newer than CUDA 12.0.
    without_hint = re.sub(r"(?m)^\s*\.pragma \"used_bytes_mask.*", "", text.value.decode())
    return re.sub(r"(?m)^\.version .*", ".version 8.0", without_hint)


def ptx(source: str) -> str:
    return cached(NVRTC_FLAGS + source, ".ptx", lambda path: path.write_text(to_ptx(source))).read_text()

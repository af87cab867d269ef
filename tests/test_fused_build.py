"""Building a kernel: compilers, vector widths, threads and the cache."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import fused_step
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import test_fused_rules as rules
from fused_step import build, kernel
from fused_step.cache import cached, fingerprint
from helpers import finish, launch

needs = lambda *programs: pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {programs}")
ON_X86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")


def swing(x):
    """Chaotic, so that one other bit in any row would show."""
    return jax.lax.fori_loop(0, 500, lambda _, x: 3 * jnp.sin(x + jnp.roll(x, 1)) + jnp.arctan2(x, 0.3), x)


def starts(rows):
    return np.random.default_rng(0).normal(size=(rows, 19)).astype("float32")


def save_swings(path):
    np.save(path, jax.jit(jax.vmap(fused_step.fuse(swing)))(starts(203)))


def swings_in_a_process(path, prefix=""):
    finish(launch("-c", f"import os; {prefix}import test_fused_build as t; t.save_swings('{path}')"))
    return np.load(path)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity") or os.cpu_count() < 2, reason="needs two cores")
def test_one_thread_gives_the_bits_of_several():
    alone = swings_in_a_process("one.npy", "os.sched_setaffinity(0, {min(os.sched_getaffinity(0))}); ")
    save_swings("all.npy")
    np.testing.assert_array_equal(alone, np.load("all.npy"))


def test_a_row_gives_the_same_bits_in_any_lane_and_beside_any_other():
    run = jax.jit(jax.vmap(fused_step.fuse(swing)))
    x = starts(35)
    x[::4, 0] = [1e30, np.nan, np.inf] * 3  # which take the slow way through the sine
    np.testing.assert_array_equal(run(x[::-1])[::-1], run(x))
    np.testing.assert_array_equal(run(x[5:8]), run(x)[5:8])


@pytest.mark.slow
def test_a_damaged_cache_is_made_again(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    expected = swings_in_a_process("first.npy")
    kept = [path for path in tmp_path.glob("nnx-rl/fused-step/*") if path.suffix != ".sha256"]
    assert {path.suffix for path in kept} == {".so", ".source"}
    for path in kept:
        os.truncate(path, path.stat().st_size // 2)
    np.testing.assert_array_equal(swings_in_a_process("second.npy"), expected)


@ON_X86
def test_the_cache_tells_cpus_apart(monkeypatch):
    """Two nodes run the same command, and -march=native means something else on each."""
    paths = set()
    for features in ("", "-mno-sse4.2"):
        Path("cxx").write_text(f'#!/bin/sh\nexec c++ "$@" {features}\n')
        Path("cxx").chmod(0o755)
        monkeypatch.setenv("CXX", "./cxx")
        build.compiler.cache_clear()
        paths.add(build.library("int x;"))
    assert len(paths) == 2


def test_the_fingerprint_sees_constants_parameters_and_inner_functions():
    table = np.arange(5000.0, dtype="float32")
    variants = [
        lambda x: x + table,
        lambda x: x + np.where(table == 2500, 0, table),
        lambda x: jax.jit(lambda y: y + table)(x),
        lambda x: jax.jit(lambda y: y + table[::-1])(x),
        lambda x: x[1:3],
        lambda x: x[2:4],
        lambda x: x * 2,
        lambda x: x * 2.000001,
        lambda x: x - jnp.sin(x),
        lambda x: jnp.sin(x) - x,
    ]
    found = [[fingerprint(jax.make_jaxpr(lambda x, f=f: f(x))(table)) for f in variants] for _ in range(2)]
    assert found[0] == found[1] and len(set(found[0])) == len(variants)


@pytest.mark.slow
@pytest.mark.parametrize(
    "cxx", [pytest.param("clang++", marks=needs("clang++")), pytest.param("c++ -march=x86-64", marks=ON_X86)]
)
@pytest.mark.parametrize("case", [rules.floats, rules.integers, rules.long_loops, rules.random_numbers])
def test_clang_and_narrow_vectors_give_the_same(monkeypatch, cxx, case, optimised):
    monkeypatch.setenv("CXX", cxx)
    rules.assert_same(*case(np.random.default_rng(0)))


def source_for(function, target, *args):
    return kernel.lower(function, target, tuple(map(jnp.asarray, args)), {}).source.text


@pytest.mark.slow
@ON_X86
def test_it_builds_for_avx_512(monkeypatch):
    monkeypatch.setenv("CXX", "c++ -march=skylake-avx512")
    assert build.library(source_for(swing, "vectors", starts(1)[0])).stat().st_size > 0


MAIN = """
#include <stdio.h>
int main() {
  static float x[WIDTH * 19];  // which the result takes over
  void* buffers[] = {nullptr, nullptr, x, x};
  fread(x, sizeof x, 1, stdin);
  run_group(Slots().memory, {buffers, {0, 1, 2, 3}, true});
  fwrite(x, sizeof x, 1, stdout);
}
"""


@pytest.mark.slow
@needs("aarch64-linux-gnu-g++", "qemu-aarch64")
def test_it_cross_compiles_for_aarch64_and_is_right_there():
    function = lambda x: jnp.sqrt(abs(x)) + jnp.sin(x[::-1]) * jnp.exp(x) + jnp.maximum(x, x[jnp.argmax(x)] / 2)
    x = starts(4)
    command, _ = build.compiler("aarch64-linux-gnu-g++")
    build.run_compiler([*command, "-static", "-o", "step"], source_for(function, "vectors", x[0]) + MAIN)
    output = subprocess.run(["qemu-aarch64", "./step"], input=x.tobytes(), capture_output=True, check=True).stdout
    np.testing.assert_allclose(np.frombuffer(output, "float32").reshape(x.shape), jax.vmap(function)(x), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("case", [rules.floats, rules.long_axes, rules.long_loops, rules.large_constants])
def test_nvrtc_compiles_the_rules(case):
    pytest.importorskip("nvidia")
    function, *batches = case(np.random.default_rng(0))
    assert ".entry fused_step" in build.to_ptx(source_for(function, "cuda", *(x[0] for x in batches)))


def test_nvrtc_takes_a_table_with_infinity_and_nan_and_divides_as_xla_does():
    pytest.importorskip("nvidia")
    table = np.float32([np.inf, np.nan, -np.inf, *range(20)])
    ptx = build.to_ptx(source_for(lambda i, x: jnp.sqrt(jnp.asarray(table)[i] / x), "cuda", 0, 1.0))
    assert "div.full.f32" in ptx and "sqrt.approx.f32" in ptx
    rules.assert_same(lambda i: jnp.asarray(table)[i], np.arange(5, dtype="int32"), target="warp")


def test_the_ptx_has_nothing_newer_than_the_version_that_it_claims(one_script):
    pytest.importorskip("nvidia")
    env, key = one_script.make_env("Breakout-MinAtar"), jax.random.key(0)
    ptx = build.to_ptx(
        kernel.lower(env.advance, "cuda", (key, jax.eval_shape(env.start, key), env.no_action), {}).source.text
    )
    assert ".version 8.0" in ptx and "used_bytes_mask" not in ptx


@pytest.mark.parametrize("option", ["-ffast-math", "-Ofast", "-fno-signed-zeros", "-ffinite-math-only"])
def test_options_that_change_arithmetic_are_refused_even_in_a_wrapper(monkeypatch, option):
    monkeypatch.setenv("CXX", f"c++ {option}")
    with pytest.raises(RuntimeError, match=f"lets the compiler change arithmetic .{option}"):
        build.library("int x;")
    wrapper = Path(f"cxx{option}").absolute()
    wrapper.write_text(f'#!/bin/sh\nexec c++ "$@" {option}\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("CXX", str(wrapper))
    with pytest.raises(RuntimeError, match="lets the compiler change arithmetic"):
        build.library("int x;")


def test_an_empty_cache_variable_is_as_good_as_none(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert cached("a file", ".txt", Path.touch).parent == tmp_path / "home/.cache/nnx-rl/fused-step"

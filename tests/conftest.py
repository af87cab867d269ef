"""Fixtures that give a test each script it applies to: ours, or the fork that `--script` names."""

import gc
import os
from importlib.metadata import version
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
# Set before JAX is imported, and inherited by the processes that tests start.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "tests"), str(ROOT / "benchmark")])
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(ROOT / ".pytest_cache" / "jax"))
os.environ["XDG_CACHE_HOME"] = str(ROOT / ".pytest_cache")  # for built kernels
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # tiny runs spend their time compiling; see `optimised`
OLDER_GENERATOR = version("jaxlib").startswith("0.10.")  # which 0.11 lacks. Unoptimised, it compiles in half the time
if OLDER_GENERATOR:
    os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"

import jax  # noqa: E402
from helpers import SCRIPTS, kind  # noqa: E402
from nnx_rl.scripts import load_script  # noqa: E402

gc.set_threshold(100_000)  # tracing makes many objects, and the default collects too often

KINDS = {
    "script": ("ppo", "trxl", "impala", "es"),
    "gradient_script": ("ppo", "trxl", "impala"),
    "ppo": ("ppo", "trxl"),
    "trxl": ("trxl",),
    "impala": ("impala",),
    "es": ("es",),
    "one_script": ("ppo", "trxl", "impala", "es"),  # for the repeated sections, where one copy speaks for all
    "one_gradient_script": ("ppo", "trxl", "impala"),
}


def pytest_configure(config):
    if fork := config.getoption("script"):
        try:
            kind(load_script(fork))
        except ValueError as error:
            raise pytest.UsageError(f"--script: {error}") from error


def pytest_generate_tests(metafunc):
    fork = metafunc.config.getoption("script")
    for name in KINDS.keys() & set(metafunc.fixturenames):
        scripts = [load_script(path) for path in ([fork] if fork else SCRIPTS)]
        scripts = [script for script in scripts if kind(script) in KINDS[name]][
            : 1 if name.startswith("one_") else None
        ]
        metafunc.parametrize(name, scripts, ids=[Path(script.__file__).stem for script in scripts], scope="session")


def pytest_collection_modifyitems(config, items):
    if config.getoption("script"):
        items[:] = [
            item for item in items if KINDS.keys() & set(item.fixturenames) and not item.get_closest_marker("skip")
        ]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def optimised(request, monkeypatch):
    """Compile as a user's run does, for tests that train for long."""
    for script in map(request.getfixturevalue, KINDS.keys() & set(request.fixturenames)):
        if OLDER_GENERATOR and kind(script) == "trxl":  # it takes minutes to optimise a transformer
            options = script.XLA_OPTIONS.get("cpu", {}) | {"xla_cpu_use_fusion_emitters": True}
            monkeypatch.setitem(script.XLA_OPTIONS, "cpu", options)
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)

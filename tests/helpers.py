"""Small runs of any script, and ways to compare them."""

import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from nnx_rl.scripts import load_script

ROOT = Path(__file__).resolve().parents[1]
SCRIPTS = [ROOT / f"{name}_nnx.py" for name in ("ppo", "ppo_trxl", "impala", "es")]
ROLLOUT = "--num-envs 8 --num-steps 8 --num-minibatches 2 --update-epochs 2 --norm-obs --norm-reward"
CURRICULUM = "--env-id toy_envs:styled --main-terms goal --curriculum-steps 64 192"
TINY = {
    "ppo": f"{ROLLOUT} --norm-adv --hidden-size 8",
    "trxl": f"{ROLLOUT} --norm-adv --hidden-size 8 --trxl-dim 8 --trxl-memory-length 4 --trxl-grad-window 4",
    "impala": f"{ROLLOUT} --actor-sizes 8 --critic-sizes 8 --actor-lag 1",
    "es": "--pop-size 16 --eval-size 2 --hidden-size 4 --network lstm",
}


def slow(*values):
    """Parameters of a test that run only with -m slow."""
    return [pytest.param(*x if isinstance(x, tuple) else [x], marks=pytest.mark.slow) for x in values]


def kind(script):
    """Which of our scripts this is, or was forked from."""
    for name, field in {"trxl": "trxl_dim", "impala": "actor_lag", "es": "sigma", "ppo": "clip_coef"}.items():
        if field in getattr(getattr(script, "Args", None), "__dataclass_fields__", ()):
            return name
    raise ValueError(f"{script.__file__} has no Args like those of the four scripts")


def tiny_flags(script, flags="", updates=4):
    budget = f"--total-generations {updates}" if kind(script) == "es" else f"--total-timesteps {64 * updates}"
    env = "" if "--env-id" in flags else "--env-id toy_envs:bounded --env-kwargs offset 100"
    return f"{TINY[kind(script)]} {env} {budget} --eval-episodes 0 --fused-step off {flags}".split()


def tiny(script, flags="", updates=4):
    """The arguments and the environment of a very small run."""
    return script.set_up(script.parse_args(tiny_flags(script, flags, updates)))


def train(script, run_dir, flags="", updates=4):
    return script.train(script.parse_args([*tiny_flags(script, flags, updates), "--run-dir", str(run_dir)]))


def initial_state(script, args, env):
    return jax.jit(partial(script.init, args, env))(jax.random.key(args.seed))


def jitter(tree, scale=0.3):
    """Weights far from their initial values, so that no term hides behind a zero."""
    random = np.random.default_rng(0)
    return jax.tree.map(lambda x: x + scale * random.standard_normal(x.shape, np.float32), tree)


def arrays(tree):
    is_key = lambda x: jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    return [np.asarray(jax.random.key_data(x) if is_key(x) else x) for x in jax.tree.leaves(tree)]


def assert_trees_close(actual, expected, tolerance=0.0):
    for a, b in zip(arrays(actual), arrays(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def timestep(script, env, obs, age):
    """A batch of observations as a policy is given them, with no previous action or reward."""
    count = len(obs)
    return script.TimeStep(np.float32(obs), np.full(count, age), np.stack([env.no_action] * count), np.zeros(count))


def edited(source, *diffs):
    """With the diffs of a page applied. Each hunk must fit one place."""
    for hunk in [hunk.splitlines(keepends=True) for diff in diffs for hunk in diff.split("@@\n")]:
        old, new = ("".join(line[1:] for line in hunk if line[0] != sign) for sign in "+-")
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source


def forked(script, *diffs):
    """A script with these edits above its fold, as my_fork.py."""
    source, *below = Path(script.__file__).read_text().partition("# ==== The fold")
    Path("my_fork.py").write_text("".join([edited(source, *diffs), *below]))
    return load_script("my_fork.py")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def checkpoint(run_dir, updates):
    with np.load(Path(run_dir, "checkpoints", f"{updates}.npz")) as file:
        return {name: x for name, x in file.items() if not name.startswith("progress.")}


def failure(script, capsys, flags, status):
    """The one message with which a command line ends."""
    with pytest.raises(SystemExit) as stop:
        script.main(flags)
    message = capsys.readouterr().err
    assert stop.value.code == status and message.startswith("error: "), message
    return message


def rows(run_dir):
    """A run's log, read as strict JSON, without the one metric that depends on the clock."""

    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    lines = Path(run_dir, "metrics.jsonl").read_text().splitlines()
    parsed = [json.loads(line, parse_constant=refuse) for line in lines]
    return [{name: x for name, x in row.items() if name != "charts/SPS"} for row in parsed]


def weights(run_dir):
    with np.load(Path(run_dir, "policies", "latest.npz")) as file:
        return dict(file)


def launch(*command, devices=1):
    """Start Python, with its output and errors in one pipe."""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, *map(str, command)], env=environment, **output)


def finish(process, status=0):
    """A process's output, once it has ended with this status."""
    try:
        output = process.communicate(timeout=900)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output


def wait_for_rows(process, run_dir, count):
    log, deadline = Path(run_dir, "metrics.jsonl"), time.monotonic() + 600
    while not log.exists() or log.read_bytes().count(b"\n") < count:
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            raise AssertionError(f"no row {count}: {process.communicate()[0]}")
        time.sleep(0.002)

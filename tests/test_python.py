"""The Python interface: callbacks, threads, notebooks, batches, and docs/python.md as it is written."""

import gc
import os
import re
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import gymnasium
import host_envs
import jax
import numpy as np
import psutil
import pytest
from helpers import ROOT, SCRIPTS, assert_trees_close, forked, rows, slow, tiny_flags, train, weights
from jupyter_client.manager import start_new_kernel
from nnx_rl.scripts import load_script, open_policy
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

PAGE = (ROOT / "docs/python.md").read_text()
WATCH, GO_ON, STUDY = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
(PAPER,) = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
EACH = ["ppo_nnx", *slow("ppo_trxl_nnx", "impala_nnx", "es_nnx")]


def arguments(script, run_dir, flags=""):
    return replace(script.parse_args(tiny_flags(script, flags)), run_dir=run_dir)


@pytest.mark.parametrize("name", EACH)
def test_a_callback_sees_every_update_and_its_stop_is_resumed_exactly(name):
    script, seen = load_script(name), []

    def watch(row, state):
        seen.append((row, state))
        return len(seen) == 3

    args = script.parse_args(tiny_flags(script, "--eval-episodes 4 --run-dir run", updates=16))
    early = script.train(args, watch)  # the third of 16 updates is not one that would be saved anyway
    assert (early["updates"], early["eval/episodes"]) == (3, 4) and not Path("run/result.json").exists()
    assert_trees_close(script.leaves_by_name(seen[-1][1].policy), weights("run"))
    assert script.train(args, watch)["updates"] == 16
    assert [{name: x for name, x in row.items() if name != "charts/SPS"} for row, _ in seen] == rows("run")
    assert len({jax.random.key_data(state.key).tobytes() for _, state in seen}) == 16  # all can still be read
    script.train(replace(args, run_dir="whole"))
    assert rows("whole") == rows("run")


def test_numpy_numbers_and_paths_are_arguments_too(one_script):
    args = replace(arguments(one_script, Path("run")), seed=np.int64(3), checkpoint_minutes=np.float32(0.5))
    assert one_script.train(args)["updates"] == 4 and one_script.saved_args("run").seed == 3


@pytest.mark.slow
def test_an_exception_in_the_callback_saves_the_run_and_passes_through(one_script):
    args = one_script.parse_args(tiny_flags(one_script, "--run-dir run", updates=16))
    with pytest.raises(ZeroDivisionError):
        one_script.train(args, lambda row, state: len(rows("run")) == 3 and 1 / 0)
    assert os.listdir("run/checkpoints") == ["3.npz"]
    one_script.train(args)
    one_script.train(replace(args, run_dir="whole"))
    assert rows("run") == rows("whole")


def test_only_a_boolean_stops_a_run(one_script):
    answers = iter([1, [object()], "done", 2.5, np.ones(3), None, False, np.True_])
    args = one_script.parse_args(tiny_flags(one_script, updates=16))
    assert one_script.train(args, lambda row, state: next(answers))["updates"] == 8


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"fused_step": False}, "--fused-step cannot be False"),
        ({"norm_obs": "false"}, "--norm-obs cannot be 'false'"),
        ({"compute_dtype": "Float32"}, "--compute-dtype cannot be 'Float32'.*bfloat16"),
        ({"seed": 1.5}, "--seed cannot be 1.5"),
        ({"preset": "brax/ant"}, r"replace\(preset"),
    ],
)
def test_python_gets_the_checks_of_the_command_line(script, changes, words):
    with pytest.raises(script.UsageError, match=words):
        script.train(replace(arguments(script, "run"), **changes))
    assert not os.listdir()


@pytest.mark.slow
def test_runs_in_threads_equal_a_run_in_the_main_one(one_script):
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(one_script.train, [arguments(one_script, name) for name in "ab"]))
    train(one_script, "main")
    assert rows("a") == rows("b") == rows("main")


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--fused-step on", "--env-id gymnasium/CartPole-v1"])
def test_runs_leave_no_array_program_file_thread_or_handler_behind(one_gradient_script, flags, monkeypatch):
    script, envs, make_env = one_gradient_script, [], one_gradient_script.make_env

    def tracked(*inputs):
        envs.append(weakref.ref(env := make_env(*inputs)))
        return env

    def after_a_run(number):
        script.train(arguments(script, f"run-{number}", f"{flags} --eval-episodes 2"), lambda row, state: None)
        gc.collect()
        handlers = [signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)]
        programs = len(jax.devices()[0].client.live_executables())
        return [len(jax.live_arrays()), programs, psutil.Process().num_fds(), threading.active_count()], handlers

    monkeypatch.setattr(script, "make_env", tracked)
    _, (before, handlers), _, (after, handlers_after) = map(after_a_run, range(4))
    assert (np.array(after) <= before).all() and handlers == handlers_after
    assert [env() for env in envs[:-1]] == [None] * 3


def test_an_array_is_logged_as_a_histogram_of_its_finite_values():
    diff = """\
     metrics |= losses
+    metrics["spread"] = jnp.array([[1.0, 2.0], [jnp.nan, 6.0]]) + state.updates
+    metrics |= {"flags": jnp.ones(3, bool), "none": jnp.full(2, jnp.inf), "empty": jnp.zeros(0), "one": jnp.ones(1)}
"""
    script, seen = forked(load_script("ppo_nnx"), diff), []
    script.train(arguments(script, "run"), lambda row, state: seen.append(row))
    board = EventAccumulator("run", {"histograms": 0}).Reload()
    found = [
        (x.step, *(getattr(x.histogram_value, y) for y in ("min", "sum", "num"))) for x in board.Histograms("spread")
    ]
    assert found == [(64 * (n + 1), 1 + n, 9 + 3 * n, 3) for n in range(4)]
    assert sorted(board.Tags()["histograms"]) == ["flags", "spread"]
    assert seen[0]["spread"].shape == (2, 2) and seen[0].keys() - rows("run")[0].keys() == {
        "spread",
        "flags",
        "charts/SPS",
    }


@pytest.mark.parametrize("name", ["es_nnx", *slow("ppo_trxl_nnx", "ppo_nnx", "impala_nnx")])
def test_each_row_of_a_batch_acts_as_a_policy_of_its_own(name):
    script, random = load_script(name), np.random.default_rng(0)
    train(script, "run", "--learning-rate 0.1" + " --prev-action-reward" * (name == "ppo_trxl_nnx"))
    obs, reward = 100 + random.normal(size=(12, 3, 2)), random.normal(size=(12, 3))
    first = random.random((12, 3)) < 0.2
    act = script.load_policy("run", greedy=False, seed=5)
    together = np.array([act(*step) for step in zip(obs, first, reward, strict=True)])
    for row in range(3):
        lone = script.load_policy("run", greedy=False, seed=5 + row)
        alone = [lone(*step) for step in zip(obs[:, row], first[:, row], reward[:, row], strict=True)]
        np.testing.assert_allclose(together[:, row], alone, atol=1e-4)

    act = script.load_policy("run")
    start = act(obs[0], True)
    later = act(obs[0], [False, True, False], reward[0])
    remembers = name in ("es_nnx", "ppo_trxl_nnx")
    assert np.isclose(start, later, rtol=0, atol=1e-6).all(1).tolist() == [not remembers, True, not remembers]
    with pytest.raises(ValueError, match="need 3 values"):
        act(obs[0], [True, False])
    with pytest.raises(ValueError, match="had 3 rows"):
        act(obs[0, :2], reward=0)
    assert act(obs[0, :1], True).shape == (1, 2) and act(obs[0, 0], True).shape == (2,)


@pytest.mark.parametrize("env_id", ["Blackjack-v1", "Pendulum-v1"])
@pytest.mark.slow
def test_a_loaded_policy_drives_a_gymnasium_vector(one_gradient_script, env_id):
    train(one_gradient_script, "run", f"--env-id gymnasium/{env_id}", updates=1)
    envs = gymnasium.make_vec(env_id, 3, "sync", {"autoreset_mode": "SameStep"})
    act, (obs, _), first = one_gradient_script.load_policy("run", greedy=False), envs.reset(seed=0), True
    for _ in range(5):
        assert (action := act(obs, first)) in envs.action_space
        obs, _, terminated, truncated, _ = envs.step(action)
        first = terminated | truncated


@pytest.mark.slow
@pytest.mark.parametrize("form", ["dict", "tuple"])
def test_a_batch_of_nested_observations_gets_legal_nested_actions(one_gradient_script, form):
    train(one_gradient_script, "run", f"--env-id host_envs:Strict --env-kwargs form {form}", updates=1)
    envs = gymnasium.vector.SyncVectorEnv([lambda: host_envs.Strict(form)] * 4)
    action = one_gradient_script.load_policy("run", greedy=False)(envs.reset(seed=0)[0], first=True)
    assert action in envs.action_space and envs.step(action)[1].tolist() == [1] * 4


@pytest.mark.slow
def test_the_manual_acts_on_one_observation_and_then_drives_a_batch():
    train(load_script("ppo_nnx"), "runs/pose", "--env-id ssl/GoToPose", updates=1)
    one, batch = re.findall(r"```python\n(.*?)```", (ROOT / "docs/results.md").read_text(), re.DOTALL)[:2]
    exec(one + batch, names := {})
    assert names["action"].shape == (3,) and names["act"](names["obs"]).shape == (8, 3)


@pytest.fixture
def notebook():
    """Runs a cell in a real kernel, and gives what it has printed."""
    manager, client = start_new_kernel(cwd=os.getcwd())

    def run(cell):
        printed = []
        reply = client.execute_interactive(cell, output_hook=lambda x: printed.append(x["content"].get("text", "")))
        assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
        return "".join(printed)

    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.mark.slow
def test_the_manuals_notebook_stops_early_plots_and_goes_on(notebook):
    notebook(WATCH)
    steps, early, final = map(float, notebook(GO_ON).splitlines()[-1].split())
    assert steps < 9e4 and 50 < early < final and Image.open("cartpole.png").size == (640, 480)


@pytest.mark.slow
def test_a_script_pasted_into_a_cell_trains_and_the_tools_open_its_run(notebook):
    for path in SCRIPTS:
        assert notebook(path.read_text()) == ""
        notebook(f"train(parse_args({tiny_flags(load_script(path), f'--run-dir {path.stem}', 1)}))")
        _, args, _, _ = open_policy(Path(path.stem), "latest")
        assert args.exp_name == "notebook" and Path(path.stem, "script.py").read_text() == path.read_text()

"""gymnasium environments on the host: known values, spaces, workers and their failures."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import extra_envs.gymnasium
import gymnasium
import jax
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from helpers import failure, finish, launch, rows, tiny_flags, train, wait_for_rows
from host_envs import ACTIONS, OBSERVATIONS
from nnx_rl.commands import evaluate, export, sweep
from nnx_rl.commands.check_env import random_action
from nnx_rl.runs import read_run
from PIL import Image

KEYS = jax.random.split(jax.random.key(0), 4)


def test_a_batch_equals_gymnasiums_own_loop_across_resets(one_gradient_script):
    script = one_gradient_script
    env = script.make_env("gymnasium/CartPole-v1", {"max_episode_steps": 12})
    actions = np.random.default_rng(0).integers(2, size=(40, 4, 1), dtype="int32")
    actions[:, 0] = 1  # so that one falls before the time limit

    def step(envs, action):
        after, outcome = script.step_envs(env, envs, action, KEYS[0])
        return after, (envs.timestep.obs, outcome.final.obs, outcome.terminated, outcome.done)

    seen = jax.jit(lambda: jax.lax.scan(step, jax.vmap(env.start)(KEYS), actions)[1])()
    assert seen[2].any() and (seen[3] & ~seen[2]).any()
    for row, key in enumerate(KEYS):
        own = gymnasium.make("CartPole-v1", max_episode_steps=12)
        obs, _ = own.reset(seed=int(jax.random.bits(key)))
        for t in range(40):
            final, _, terminated, truncated, _ = own.step(actions[t, row, 0])
            for ours, theirs in zip(seen, (obs, final, terminated, terminated or truncated), strict=True):
                np.testing.assert_array_equal(ours[t, row], theirs)
            obs = own.reset()[0] if terminated or truncated else final


def test_the_shared_ids_mean_gymnax(one_script):
    assert [one_script.make_env(name).abilities.on_host for name in ("CartPole-v1", "gymnasium/CartPole-v1")] == [0, 1]


@pytest.mark.parametrize("kind", range(len(OBSERVATIONS)))
def test_observations_lose_nothing_and_actions_are_inside_their_space(one_script, kind):
    env = one_script.make_env("host_envs:Echo", {"kind": kind})
    envs = jax.jit(jax.vmap(env.start))(KEYS)
    for key, obs in zip(KEYS, envs.timestep.obs, strict=True):
        OBSERVATIONS[kind].seed(int(jax.random.bits(key)))
        expected = spaces.flatten(OBSERVATIONS[kind], OBSERVATIONS[kind].sample())
        pixels = OBSERVATIONS[kind].dtype == np.uint8
        np.testing.assert_allclose(obs, expected / 255 if pixels else expected, rtol=1e-6)
        assert (envs.timestep.stored[0].dtype == np.uint8) == pixels
    action = jax.vmap(lambda key: random_action(env, key, None))(KEYS) * (1 if env.choices else 3)
    assert jax.jit(jax.vmap(env.advance))(KEYS, envs, action)[1].reward.all(), ACTIONS[kind]


@pytest.mark.slow
def test_a_run_logs_statistics_resumes_and_serves_every_tool(gradient_script, capsys):
    script, flags = gradient_script, "--env-id host_envs:Counter --eval-episodes 4 --eval-interval 1"
    train(script, "run", f"{flags} --stop-after-updates 2")
    assert train(script, "run", flags)["eval/info/counts/steps"] == 5
    assert re.search("Resuming after update 2.\n.* with new episodes", capsys.readouterr().out)
    assert [(row["charts/episodic_length"], row["charts/success_rate"]) for row in rows("run")] == [(5, 1)] * 4
    evaluate.main(["run", "--episodes", "0", "--video", "run.gif"])
    assert Image.open("run.gif").n_frames == 6
    export.main(["run"])
    assert script.load_policy("run")(np.zeros(1), first=True) in (0, 1)


@pytest.mark.slow
def test_ppo_learns_cartpole_on_the_host(one_gradient_script, optimised):
    one_gradient_script.main(
        ["--env-id", "gymnasium/CartPole-v1", "--total-timesteps", "3e4", "--eval-episodes", "0", "--run-dir", "a"]
    )
    assert read_run(Path("a")).final() > 120  # random play gets 22


WORKERS = "--env-id host_envs:Counter --num-envs 2 --num-steps 32 --run-dir run --env-kwargs workers True"


def workers_of(process):
    return [child for child in psutil.Process(process.pid).children() if "spawn_main" in " ".join(child.cmdline())]


def assert_gone(workers):
    deadline = time.monotonic() + 60
    while any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in workers):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.slow
def test_workers_outlast_a_signal_to_the_whole_job_and_give_the_same_run(one_gradient_script):
    script = one_gradient_script
    command = [sys.executable, script.__file__, *tiny_flags(script, f"{WORKERS} --no-anneal-lr", updates=10**6)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True)
    wait_for_rows(process, "run", 4)
    workers = workers_of(process)
    os.killpg(process.pid, signal.SIGINT)
    assert b"Saved after update" in finish(process, 130) and len(workers) == 2
    assert_gone(workers)
    train(script, "alone", f"{WORKERS} --env-kwargs workers False --no-anneal-lr")
    assert rows("run")[:4] == rows("alone")


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["worker", "run"])
def test_a_kill_leaves_a_checkpoint_and_no_worker(one_gradient_script, victim):
    flags = tiny_flags(one_gradient_script, f"{WORKERS} --checkpoint-minutes 0", updates=10**6)
    process = launch(one_gradient_script.__file__, *flags)
    wait_for_rows(process, "run", 3)
    workers = workers_of(process)
    (workers[0] if victim == "worker" else process).kill()
    output = finish(process, 1 if victim == "worker" else -9)
    assert victim == "run" or "worker process has died" in output.splitlines()[-1]
    assert_gone(workers)
    assert list(Path("run/checkpoints").glob("*.npz"))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [False, True])
def test_an_exception_ends_the_run_with_its_message(one_gradient_script, capsys, workers):
    flags = f"{WORKERS} --env-kwargs workers {workers} fail_at 100 --checkpoint-minutes 0"
    assert "the gears are jammed" in failure(one_gradient_script, capsys, tiny_flags(one_gradient_script, flags), 1)
    assert Path("run/checkpoints/3.npz").exists()
    assert not [child for child in psutil.Process().children() if "spawn_main" in " ".join(child.cmdline())]


def test_what_cannot_step_on_the_host_is_refused_at_once(es, capsys):
    assert "host" in failure(es, capsys, ["--env-id", "gymnasium/CartPole-v1"], 2)
    with pytest.raises(ValueError, match="steps on the host"):
        sweep.main(["ppo_nnx", "--env-id", "gymnasium/CartPole-v1"])


@pytest.mark.parametrize(
    ("env_id", "words"),
    [("ALE/Pong-v5", "package ale-py"), ("MysteryPath-Grid-v0", "package memory-gym"), ("LunarLander-v2", "v3")],
)
def test_a_missing_package_or_version_is_named(one_script, monkeypatch, capsys, env_id, words):
    monkeypatch.setattr(extra_envs.gymnasium, "find_spec", lambda name: None)
    assert words in failure(one_script, capsys, ["--env-id", env_id], 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env_id", "options", "shape", "dtype"),
    [
        ("ALE/Pong-v5", {}, (84, 84, 4), "uint8"),
        ("MiniGrid-MemoryS7-v0", {"pixels": True, "agent_view_size": 3}, (84, 84, 3), "uint8"),
        ("MiniGrid-MemoryS7-v0", {"agent_view_size": 3}, (180,), "float32"),
        ("Hopper-v5", {}, (11,), "float32"),
    ],
)
def test_the_usual_families_step(one_script, env_id, options, shape, dtype):
    env = one_script.make_env(env_id, options)
    envs, _ = jax.jit(lambda key: env.advance(key, env.start(key), env.no_action))(KEYS[0])
    assert (env.parts[""].shape, envs.timestep.stored[0].dtype) == (shape, dtype) and envs.timestep.obs.any()


@pytest.mark.slow
def test_minigrid_has_its_own_actions_unless_a_run_began_with_seven(one_script):
    env_id = "MiniGrid-Dynamic-Obstacles-5x5-v0"
    assert one_script.make_env(env_id).choices == (3,)
    assert one_script.make_env(env_id, revision=2).choices == (7,)


@pytest.mark.slow
@pytest.mark.parametrize("game", ["Backgammon", "VideoCheckers"])
def test_an_atari_game_that_cannot_wait_starts_at_once(game):
    with extra_envs.gymnasium.registered(f"ALE/{game}-v5") as env:
        bare = env.unwrapped.reset(seed=0)[1]["episode_frame_number"]
        assert env.reset(seed=0)[1]["episode_frame_number"] == bare and env.step(0)[0].any()

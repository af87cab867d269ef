"""gymnasium environments as people write them: masks, pictures, shared state, and faults."""

import contextlib
import json
import os
import signal
import time
from collections import namedtuple
from pathlib import Path

import extra_envs
import gymnasium
import host_envs
import jax
import numpy as np
import psutil
import pytest
from helpers import failure, finish, launch, rows, slow, tiny_flags, train
from nnx_rl.commands import check_env
from test_gymnasium import assert_gone, workers_of

KEYS = jax.random.split(jax.random.key(0), 8)
Step = namedtuple("Step", "obs state reward terminated done info")
PAIR = "--num-envs 2 --num-steps 32"


def quirky(habit, workers=False):
    return f"--env-id host_envs:Quirky --env-kwargs habit {habit} workers {workers} {PAIR}"


def play(script, habit, steps, workers=False, count=8):
    """The last step of a batch."""
    env = script.make_env("host_envs:Quirky", {"habit": habit, "workers": workers})
    with contextlib.closing(env.source[0]):
        state = jax.jit(jax.vmap(env.reset))(KEYS[:count])[1]
        step = jax.jit(jax.vmap(env.step))
        for _ in range(steps):
            last = Step(*jax.device_get(step(KEYS[:count], state, np.zeros((count, 1), "int32"))))
            state = last.state
        return last


@pytest.mark.parametrize("form", ["flat", *slow("dict", "tuple", "method", "info")])
def test_no_illegal_move_is_made_in_training_evaluation_or_use(one_gradient_script, form):
    result = train(one_gradient_script, "run", f"--env-id host_envs:Strict --env-kwargs form {form} --eval-episodes 16")
    assert result["eval/episodes"] == 16 and 1 < result["eval/episodic_return"] < 4
    env, act = host_envs.Strict(form), one_gradient_script.load_policy("run", greedy=False)
    for seed in range(8):
        obs, _ = env.reset(seed=seed)
        if form in ("method", "info"):
            with pytest.raises(ValueError, match="trained with masks"):
                act(obs, first=True)
            obs = {"action_mask": np.concatenate(env.masks), "observation": obs}
        assert env.step(act(obs, first=True))[1] == 1


def test_a_mask_that_is_offered_is_used_unless_a_run_began_without_it(one_script):
    assert one_script.make_env("Taxi-v4", {"masks": False}).mask is None
    assert one_script.make_env("Taxi-v4", revision=2).mask is None
    env = one_script.make_env("Taxi-v4")
    _, info = gymnasium.make("Taxi-v4").reset(seed=int(jax.random.bits(KEYS[0])))
    assert jax.jit(env.reset)(KEYS[0])[0][:6].tolist() == info["action_mask"].tolist()


def test_an_array_and_an_info_that_are_edited_in_place_keep_their_final_values(one_script):
    last = play(one_script, "none", 3)
    costs = [[0, 0.25][np.random.default_rng(int(jax.random.bits(key))).integers(2)] for key in KEYS]
    assert (last.obs == 3).all() and last.info["info/cost"].tolist() == costs and set(costs) == {0, 0.25}


def test_a_large_integer_a_reward_in_a_column_and_a_constructor_that_sets_a_handler(one_script):
    assert (play(one_script, "large", 1).obs == 3e9).all()
    assert (play(one_script, "column", 1).reward == 1).all()
    before = signal.getsignal(signal.SIGALRM)
    try:
        assert train(one_script, "run", quirky("signal"), updates=1)["updates"] == 1
    finally:
        signal.signal(signal.SIGALRM, before)


@pytest.mark.parametrize("workers", [False, *slow(True)])
def test_the_global_random_streams_follow_the_seed(one_script, workers):
    first, again = (play(one_script, "global", 2, workers, count=2).reward for _ in range(2))
    assert (first == again).all() and first[0] != first[1]


@pytest.mark.slow
def test_an_evaluation_does_not_move_the_global_streams_of_training(one_gradient_script):
    train(one_gradient_script, "plain", quirky("global"))
    train(one_gradient_script, "evaluated", f"{quirky('global')} --eval-episodes 2 --eval-interval 1")
    returns = [[row["charts/episodic_return"] for row in rows(name)] for name in ("plain", "evaluated")]
    assert returns[0] == returns[1] and len(set(returns[0])) == 4


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--env-id host_envs:shared", "the same object each time"),
        (quirky("old"), "shimmy"),
        ("--env-id host_envs:Strict --env-kwargs form method masks False", "an illegal move"),
        ("--env-id host_envs:Counter --env-kwargs masks True", "needs a method action_masks"),
        ("--env-id Pong-v5", "ALE/Pong-v5"),
    ],
)
def test_a_faulty_environment_is_refused_before_anything_compiles(one_script, capsys, flags, words):
    assert words in failure(one_script, capsys, tiny_flags(one_script, flags), 2) and not os.listdir()
    with pytest.raises(SystemExit):
        check_env.main(flags.removeprefix("--env-id").removesuffix(PAIR).split())
    assert words in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("workers", [False, True])
@pytest.mark.parametrize(("habit", "words"), [("shape", "shape (2,), but its space says (1,)"), ("type", "float64")])
def test_a_wrong_observation_in_training_gets_one_line(one_gradient_script, capfd, habit, words, workers):
    message = failure(one_gradient_script, capfd, tiny_flags(one_gradient_script, quirky(habit, workers)), 1)
    assert words in message and message.count("\n") == 1


@pytest.mark.slow
def test_an_exception_in_a_worker_shows_its_own_frames_and_no_others(one_gradient_script):
    flags = f"--env-id host_envs:Counter --env-kwargs workers True fail_at 50 {PAIR}"
    output = finish(launch(one_gradient_script.__file__, *tiny_flags(one_gradient_script, flags)), 1)
    files = [line for line in output.splitlines() if "File " in line]
    assert len(files) == 1 and "host_envs.py" in files[0] and "the gears are jammed" in output


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_run_whose_workers_hang_can_be_stopped_and_leaves_none(one_gradient_script, number):
    flags = tiny_flags(one_gradient_script, f"{quirky('hang', True)} --checkpoint-minutes 0 --run-dir run", 100)
    process = launch(one_gradient_script.__file__, *flags)
    workers = []
    try:
        while not Path("hanging").exists():
            assert process.poll() is None
            time.sleep(0.05)
        workers = workers_of(process)
        process.send_signal(number)
        assert process.wait(60) == (1 if number == signal.SIGINT else -number)
        assert_gone(workers)
    finally:
        for each in (process, *workers):
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
    assert len(workers) == 2 and Path("run/checkpoints/3.npz").exists()


@pytest.mark.slow
def test_workers_are_kept_off_the_gpu(one_script, monkeypatch):
    jax.devices()
    monkeypatch.setenv("JAX_PLATFORMS", "")
    assert play(one_script, "platform", 1, workers=True, count=1).reward == 1 and os.environ["JAX_PLATFORMS"] == ""


@pytest.mark.parametrize(
    ("shape", "read_as", "pixel"),
    [
        ("4x84x84", (84, 84, 4), np.s_[:, 5, 7]),
        ("4x84x84x3", (84, 84, 12), np.s_[:, 5, 7]),
        ("3x64x48", (64, 48, 3), np.s_[:, 5, 7]),
        ("4x3x64x64", (64, 64, 12), np.s_[:, :, 5, 7]),
        ("40x40", (40, 40, 1), np.s_[5, 7]),
        ("64x48x3", (64, 48, 3), np.s_[5, 7]),
        ("7x9x21", (7, 9, 21), np.s_[5, 7]),
    ],
)
def test_frames_and_channels_go_last_with_a_note(one_script, capsys, shape, read_as, pixel):
    env, own = one_script.make_env("host_envs:Picture", {"shape": shape}), host_envs.Picture(shape).obs
    assert env.parts[""].shape == read_as and (str(list(read_as)) in capsys.readouterr().out) == (own.shape != read_as)
    seen = jax.jit(env.reset)(KEYS[0])[0].reshape(read_as)
    np.testing.assert_allclose(255 * seen[5, 7], np.ravel(own[pixel]), atol=1e-3)
    released, params = extra_envs.make("host_envs:Picture", {"shape": shape})  # as a released script calls it
    assert released.observation_space(params).shape == own.shape


@pytest.mark.slow
@pytest.mark.parametrize("revision", [1, 2])
def test_a_run_keeps_the_way_that_it_read_pictures(one_gradient_script, monkeypatch, revision):
    script, flags = one_gradient_script, "--env-id host_envs:Picture --env-kwargs shape 4x12x12"
    with monkeypatch.context() as patch:
        patch.setattr(script, "REVISION", revision)
        train(script, "run", f"{flags} --stop-after-updates 2")
    config = script.read_config("run")
    if revision == 1:  # which a release did not record
        del config["revision"]
        Path("run/config.json").write_text(json.dumps(config))
    assert train(script, "run", flags)["updates"] == 4
    assert script.open_run("run")[1].parts[""].shape == [(4, 12, 12), (12, 12, 4)][revision - 1]
    env = host_envs.Picture("4x12x12")
    action, sample = script.load_policy("run")(env.obs, first=True), env.action_space.sample()
    assert (type(action), action.dtype, action.shape) == (type(sample), sample.dtype, sample.shape)


@pytest.mark.slow
def test_a_loaded_policy_drives_frozen_lake(one_gradient_script):
    train(one_gradient_script, "run", "--env-id FrozenLake-v1", updates=1)
    env = gymnasium.make("FrozenLake-v1")
    action = one_gradient_script.load_policy("run")(env.reset(seed=0)[0], first=True)
    assert type(action) is type(env.action_space.sample()) and env.step(action)[0] in (0, 1, 4)


def test_an_id_that_a_module_registers_and_a_tuple_as_an_option(one_script):
    assert one_script.make_env("host_envs:Registered-v0").choices == (2,)
    hopper = one_script.make_env("Hopper-v5", {"healthy_z_range": "(0.5,2.0)"})
    assert hopper.source[0].recipe.factory().unwrapped._healthy_z_range == (0.5, 2.0)


def rollout(script, steps, **options):
    """Of one host environment, as in training -> what it showed and whether it ended at each step, and the metrics."""
    env = script.make_env("host_envs:Moody", options)

    def step(envs, key):
        envs, outcome = script.step_envs(env, envs, np.zeros((1, 1), "int32"), key)
        return envs, (envs.timestep.obs[0, 0], outcome.done[0])

    def run():
        envs, seen = jax.lax.scan(step, jax.vmap(env.start)(KEYS[:1]), jax.random.split(KEYS[0], steps))
        return *seen, script.end_rollout(env, envs)[1]

    return jax.jit(run)()


def test_a_number_that_few_episodes_report_is_the_mean_of_those(one_gradient_script):
    metrics = rollout(one_gradient_script, 24)[2]
    assert (metrics["charts/episodes"], metrics["info/lap"]) == (8, 8)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("broken", ["obs", "reward", *slow("huge", "start")])
def test_an_episode_that_a_nan_ends_is_reset_on_the_host_too(one_gradient_script, broken):
    obs, done, metrics = rollout(one_gradient_script, 4, broken=broken)
    assert obs.tolist() == [0, 1, 2, 0] and done.tolist() == [True, False, False, True]
    assert (metrics["charts/episodes"], metrics["charts/episodic_return"]) == (1, 3)


def test_a_factory_is_called_twice_and_never_with_the_hosts_options(one_script):
    host_envs.MADE.clear()
    one_script.make_env("host_envs:counted", {"workers": False, "masks": False, "fail_at": 99})
    assert host_envs.MADE == [{"fail_at": 99}] * 2


@pytest.mark.slow
def test_environments_share_workers_when_there_are_more_of_them(one_script, monkeypatch):
    monkeypatch.setattr("extra_envs.batches.MAX_WORKERS", 2)
    shared, local = (play(one_script, "none", 3, workers, count=7).info["info/cost"] for workers in (True, False))
    assert shared.tolist() == local.tolist() and set(local.tolist()) == {0, 0.25}

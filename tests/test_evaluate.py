"""evaluate.py and its videos, against result.json and against episodes whose outcome is known."""

import base64
import json
import re
import shutil
import subprocess
import sys
import zlib

import imageio_ffmpeg
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from nnx_rl import video
from nnx_rl.commands import evaluate
from nnx_rl.places import ROOT
from nnx_rl.robot_picture import BODY, draw_robot
from nnx_rl.scripts import load_script
from PIL import Image, ImageSequence

TINY = "--total-timesteps 128 --num-envs 4 --num-steps 16 --num-minibatches 1 --update-epochs 1 --hidden-size 8"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path, script = tmp_path_factory.mktemp("run"), load_script("ppo_nnx")
    flags = f"{TINY} --seed 5 --eval-episodes 16 --env-kwargs max_steps_in_episode 30"
    script.train(script.parse_args([*flags.split(), "--run-dir", str(path)]))
    return path


def figures(capsys, run, *flags):
    evaluate.main([str(run), "--episodes", "16", *map(str, flags)])
    return {name: float(x) for name, x in re.findall(r"\| (eval/\S+) \| (\S+) \|", capsys.readouterr().out)}


class Scripted(tuple):
    """A policy whose memory counts its steps. It takes action 0 for four steps, and then action 1."""

    def begin(self, count, key):
        return jnp.zeros(count)

    def act(self, memory, obs, age, key, greedy):
        return memory + 1, jnp.int32((memory >= 4) & (age == memory))[:, None]


class Idle(Scripted):
    def act(self, memory, obs, age, key, greedy):
        return memory, jnp.zeros((1, self[0]))


jax.tree_util.register_static(Scripted)
jax.tree_util.register_static(Idle)


def make_env(env_id, **options):
    return load_script("ppo_nnx").make_env(env_id, options)


def gif_frames(path):
    with Image.open(path) as gif:
        return [(np.array(x.convert("RGB")), x.info["duration"]) for x in ImageSequence.Iterator(gif)]


def test_repeats_the_runs_own_evaluation(run, capsys):
    result = {name: x for name, x in json.loads((run / "result.json").read_text()).items() if "eval/" in name}
    assert figures(capsys, run) == pytest.approx(result)
    assert figures(capsys, run, "--seed", 0) != pytest.approx(result)


def test_env_kwargs_are_merged_over_the_runs(run, capsys):
    # With no force and no gravity the pole stays up, so only the run's own time limit ends an episode.
    found = figures(capsys, run, "--env-kwargs", "gravity", 0.0, "force_mag", 0.0)
    assert (found["eval/episodic_length"], found["eval/episodic_return_std"]) == (30, 0)


def test_a_nan_is_an_error_and_not_a_score(run, capsys):
    for gravity, message in (("nan", "gravity"), ("inf", "or the observation.* in 16 of 16 episodes")):
        with pytest.raises(RuntimeError, match=message):
            figures(capsys, run, "--env-kwargs", "gravity", gravity)


def test_a_truncated_script_is_named(run, tmp_path):
    source = (run / "script.py").read_text()
    for name, end in {"broken": source.index("class Args") + 8, "short": source.index("def init(")}.items():
        (shutil.copytree(run, tmp_path / name) / "script.py").write_text(source[:end])
        with pytest.raises(ValueError, match="script.py is damaged"):
            evaluate.main([name, "--trust"])


def test_named_policy_greedy_and_sampled(run, capsys, tmp_path):
    """With zero weights the greedy action is always left, which fails in 8 to 11 steps. Coin flips last longer."""
    copy = shutil.copytree(run, tmp_path / "copy")
    with np.load(copy / "policies" / "latest.npz") as saved:
        np.savez(copy / "policies" / "zero.npz", **{name: 0 * x for name, x in saved.items()})
    assert 8 <= figures(capsys, copy, "--policy", "zero", "--greedy")["eval/episodic_length"] <= 11
    assert figures(capsys, copy, "--policy", "zero")["eval/episodic_length"] > 14


def test_uses_the_runs_copy_of_the_script(run, capsys, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    with open(copy / "script.py", "a") as file:
        file.write("\nevaluate = lambda env, policy, episodes, *_: {'eval/episodic_return': episodes}\n")
    assert figures(capsys, copy, "--trust") == {"eval/episodic_return": 16}


def test_env_kwargs_are_typed_as_in_the_scripts():
    words = ["a", "3", "b", "0.5", "c", "True", "d", "spring", "e", "1e3", "f", "-2"]
    expected = load_script("ppo_nnx").parse_args(["--env-kwargs", *words]).env_kwargs
    assert repr(evaluate.parse_pairs(words)) == repr(expected)
    assert expected == {"a": 3, "b": 0.5, "c": True, "d": "spring", "e": 1000, "f": -2}


def test_a_key_without_a_value_is_refused(run, capsys):
    with pytest.raises(SystemExit) as stop:
        evaluate.main([str(run), "--env-kwargs", "gravity"])
    assert stop.value.code == 2 and "--env-kwargs" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--episodes 0", "--episodes must be at least 1"),
        ("--seed -1", "--seed must be from 0"),
        ("--policy best", "no policy best. It has: 64, 128, latest"),
        ("--env-kwargs gravy 1", "gravy"),
        ("--video missing/a.gif", "cannot be written"),
        ("--video old.html", "must end in .gif or .mp4"),
        ("--video a.gif --video-steps 0", "--video-steps must be at least 1"),
    ],
)
def test_bad_input_changes_no_file(run, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old.html").write_text("old")
    with pytest.raises(ValueError, match=message):
        evaluate.main([str(run), *flags.split()])
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old.html": "old"}


@pytest.mark.slow
def test_bad_input_exits_with_2(tmp_path):
    done = subprocess.run([sys.executable, ROOT / "benchmark/evaluate.py", tmp_path], capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr == f"error: {tmp_path} holds no run: it has no script.py\n"


def test_gif_and_mp4_hold_the_same_frames(run, tmp_path, capsys):
    for name in ("a.gif", "a.mp4"):
        evaluate.main([str(run), "--episodes", "0", "--video", str(tmp_path / name), "--video-steps", "5"])
        assert capsys.readouterr().out.endswith("5 steps, return 5\n")
    reader = imageio_ffmpeg.read_frames(tmp_path / "a.mp4")
    meta, frames = next(reader), [np.frombuffer(frame, np.uint8).reshape(400, 600, 3) for frame in reader]
    assert (meta["fps"], len(frames)) == (50, 6)
    gif = gif_frames(tmp_path / "a.gif")
    assert sum(duration for _, duration in gif) == 6 * 20
    assert gif[-1][0].std() > 10 and abs(gif[-1][0] - frames[-1].astype(int)).mean() < 3


def test_episode_carries_memory_and_ends_on_the_final_state():
    moments = list(video.episode(make_env("CartPole-v1", max_steps_in_episode=7), Scripted(), 0, True))
    assert np.sign(np.diff([moment.state.x_dot for moment in moments])).tolist() == [-1] * 4 + [1] * 3


def test_a_video_ends_before_a_nan():
    assert len(list(video.episode(make_env("CartPole-v1", gravity=np.inf), Scripted(), 0, True))) == 1


def test_catch_ball_falls_a_row_each_frame(tmp_path):
    steps, _ = video.film(make_env("Catch-bsuite"), Scripted(), 0, True, 100, tmp_path / "a.gif")
    frames = [frame for frame, _ in gif_frames(tmp_path / "a.gif")]
    assert steps == 9 and frames[0].shape == (640, 320, 3)
    assert [frame.any((1, 2)).argmax() for frame in frames] == [64 * row for row in range(10)]


@pytest.mark.slow
def test_ssl_video_runs_in_real_time(tmp_path):
    env = make_env("ssl/Reach")
    video.film(env, Idle([2]), 0, True, 39, tmp_path / "a.gif")
    frames = gif_frames(tmp_path / "a.gif")
    assert sum(duration for _, duration in frames) == 1000  # 40 frames of 25 ms
    start = next(video.episode(env, Idle([2]), 0, True)).state
    assert abs(frames[0][0] - env.source[0].render(start).astype(int)).mean() < 1


@pytest.mark.slow
def test_brax_replay_holds_every_state(tmp_path):
    env = make_env("brax/inverted_pendulum", backend="spring")
    video.film(env, Idle([1]), 0, True, 3, tmp_path / "a.html")
    packed = re.search('var system = "(.*)"', (tmp_path / "a.html").read_text())[1]
    replay = json.loads(zlib.decompress(base64.b64decode(packed)))
    assert len(replay["states"]["x"]) == 4
    assert replay["opt"]["timestep"] == pytest.approx(0.02)  # a step is four physics substeps of 5 ms


@pytest.mark.slow
def test_a_robot_is_drawn_where_its_joints_put_it(tmp_path):
    env = make_env("brax/inverted_pendulum", backend="spring")
    assert video.film(env, Idle([1]), 0, True, 3, tmp_path / "a.gif")[0] == 3
    model = env.source[0].brax.sys.mj_model
    upright, leaning = (np.argwhere((draw_robot(model, [0, tilt]) == BODY).all(-1)) for tilt in (0, 1))
    assert upright[:, 0].min() < leaning[:, 0].min() - 20  # the pole's tip is lower
    assert leaning[leaning[:, 0].argmin(), 1] > upright[upright[:, 0].argmin(), 1] + 20  # and further right


def test_what_cannot_be_drawn_is_refused_before_playing(tmp_path):
    with pytest.raises(ValueError, match="cannot draw MemoryChain-bsuite"):
        video.film(make_env("MemoryChain-bsuite"), None, 0, True, 10, tmp_path / "a.gif")
    assert not list(tmp_path.iterdir())

"""Suites, the speed tool and the memory tasks."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import actor_lag
import craftax_curves
import jax
import jax.numpy as jnp
import pytest
import speed
from helpers import ROOT, kind, tiny_flags
from measuring import c_peers, start_up
from nnx_rl import records
from nnx_rl.commands import reproduce
from nnx_rl.estimates import mean_of
from nnx_rl.runs import Run
from nnx_rl.scripts import load_script
from nnx_rl.suites import SUITES, Task


def test_a_score_weights_the_last_twentieth_by_episodes():
    last = [{"charts/episodes": 1, "x": 10.0}, {"charts/episodes": 0}, {"charts/episodes": 3, "x": 2.0}]
    assert Run(Path(), {}, [{"charts/episodes": 1, "x": 99.0}] * 57 + last, None).final("x") == 4
    losses = [{name.replace("x", "losses/value_loss"): value for name, value in row.items()} for row in last]
    assert Run(Path(), {}, losses * 20, None).final("losses/value_loss") == 6


@pytest.mark.slow
def test_a_suite_trains_reports_a_miss_and_does_not_train_twice(monkeypatch, capsys):
    flags = "--total-timesteps 512 --num-envs 2"
    tasks = [Task("ppo_nnx", "toy_envs:clock", flags, at_least=6)]
    monkeypatch.setitem(SUITES, "quick", tasks)
    for trains in (True, False):
        with pytest.raises(SystemExit) as stop:
            reproduce.main(["quick", "--seeds", "1"])
        output = capsys.readouterr().out
        assert stop.value.code == 1 and "| 5 (5) |  | ≥ 6 | **miss** |" in output
        assert ("ppo_nnx.py --env-id" in output) == trains

    (copy,) = Path("runs").rglob("script.py")
    copy.write_text(copy.read_text() + "# a comment is no change\n")
    assert not reproduce.is_stale(tasks[0], Path("runs"), copy.parent)
    copy.write_text("older = True")
    for flags, words in ((["--no-train"], "Stale"), ([], "ppo_nnx.py --env-id")):
        with pytest.raises(SystemExit):
            reproduce.main(["quick", "--seeds", "1", *flags])
        assert words in (output := capsys.readouterr().out) and ("not yet run" in output) == bool(flags)
    assert len(list(Path("runs").rglob("result.json"))) == 2


@pytest.mark.slow
def test_every_suite_prints_commands_that_its_script_accepts(capsys):
    for suite, tasks in SUITES.items():
        reproduce.main([suite, "--commands", "--runs", "a folder; of runs"])
        commands = [shlex.split(line) for line in capsys.readouterr().out.splitlines()]
        run_dirs = {load_script(name).parse_args(flags).run_dir for _, name, *flags in commands}
        assert len(run_dirs) == 3 * len(tasks) and all("a folder; of runs/" in path for path in run_dirs)


def test_the_page_of_results_is_what_the_command_makes():
    assert (ROOT / "benchmark/results/README.md").read_text("utf-8") == records.page()
    for suite, tasks in SUITES.items():
        assert records.recorded(suite).keys() <= {task.name for task in tasks}


def test_every_recorded_score_passes_a_mark_that_is_just_under_it():
    """Within a sixth of the score, or else inside the interval of seeds that lie far apart."""
    for suite, tasks in SUITES.items():
        for task in tasks:
            if (result := records.recorded(suite).get(task.name)) and task.at_least is not None:
                mean, low, _ = mean_of(records.scores(result))
                assert records.verdict(task, result) == "pass", task.name
                assert task.at_least >= mean - abs(mean) / 6 or task.at_least >= low, task.name


def test_a_result_is_recorded_and_shown_with_every_commit_and_its_dirt(monkeypatch, tmp_path):
    monkeypatch.setattr(records, "RESULTS", tmp_path)
    monkeypatch.setitem(SUITES, "quick", [task := Task("ppo_nnx", "CartPole-v1", at_least=1)])
    rows = [{"global_step": 100, "charts/SPS": 10, "charts/episodic_return": 2}]
    commits = ["a" * 40, "b" * 40 + "-dirty"]
    runs = [Run(Path(), {"git_commit": x, "versions": {}, "devices": ["H100"]}, rows, {}) for x in commits]
    records.record("quick", {task.name: reproduce.summarise(task, runs)})
    assert "| 2 (2, 2) | 2 to 2 | ≥ 1 | pass |  | 1 x H100 | aaaaaaa, bbbbbbb-dirty |" in Path("README.md").read_text()
    assert json.loads(Path("quick.json").read_text())[task.name]["commit"] == ", ".join(commits)


@pytest.mark.slow
def test_the_actor_lag_figure_is_made(monkeypatch, capsys):
    flags = tiny_flags(load_script("impala_nnx"), "--env-id toy_envs:clock --lags 1 --seeds 2", updates=1)
    monkeypatch.setattr("sys.argv", ["actor_lag.py", *flags])
    actor_lag.main()
    assert "| V-trace | 5 (5 to 5) |" in capsys.readouterr().out and Path("runs/actor-lag/actor_lag.png").exists()


def test_the_speed_tool_counts_the_steps_of_an_update_and_times_each_part(one_script):
    flags = tiny_flags(one_script)
    speed.main([one_script.__file__, *flags, "--repeats", "3", "--json", "speed.json"])
    figures = json.loads(Path("speed.json").read_text())
    steps = 16 * 5 if kind(one_script) == "es" else 8 * 8
    assert figures["training_steps_per_second"] * figures["update_seconds"] == pytest.approx(steps)
    assert all(figures[name] > 0 for name in ("environment_steps_per_second", "compile_seconds", "compiled_memory_gib"))


@pytest.mark.slow
def test_the_speed_tool_times_the_step_fused_and_plain(one_script, monkeypatch):
    monkeypatch.setattr("measuring.step_speed.SECONDS", 0.01)
    speed.main([one_script.__file__, *tiny_flags(one_script), "--step", "--repeats", "1", "--json", "speed.json"])
    figures = json.loads(Path("speed.json").read_text())
    assert figures["fused_over_plain"] == figures["fused_steps_per_second"] / figures["plain_steps_per_second"] > 0


def test_the_speed_tool_reads_a_peer_in_c_and_refuses_other_work():
    Path("peer").write_text("#!/bin/sh\necho 'Time: 0.5s'; echo 'PPO steps: 75'\n")
    Path("peer").chmod(0o755)
    args = load_script("ppo_nnx").Args(**c_peers.RLTOOLS_WORK)
    assert c_peers.rltools(Path("peer").resolve(), args) == 75 * 4096 / 0.5
    with pytest.raises(ValueError, match="needs ppo_nnx with num_envs=4$"):
        c_peers.rltools(Path("peer").resolve(), replace(args, num_envs=8))
    with pytest.raises(ValueError, match="does not print SPS="):
        c_peers.craftax_c(Path("peer").resolve(), replace(args, env_id="craftax"))


def test_the_speed_tool_times_a_process_to_its_first_row_and_names_a_failure():
    rows = [{"global_step": 10 * n, "charts/SPS": 10 * n / (3 + 2 * n)} for n in (1, 2, 3)]
    text = "".join(json.dumps(row) + "\n" for row in rows)
    Path("good.py").write_text(f"import sys; open(sys.argv[-1] + '/metrics.jsonl', 'w').write({text!r})")
    Path("bad.py").write_text("raise SystemExit('no such flag')")
    figures = start_up.figures_of(start_up.Version(Path("good.py"), Path()), [], ["--seed", "2"], 2)
    assert figures["warm_steps_per_second"] == pytest.approx(5) and figures["changed_start_seconds"] > 0
    with pytest.raises(ValueError, match="has failed: no such flag"):
        start_up.figures_of(start_up.Version(Path("bad.py"), Path()), [], [], 2)
    with pytest.raises(ValueError, match="--against nowhere is not a commit"):
        start_up.at_commit("nowhere", Path("ppo_nnx.py"), Path("copy"))


def test_proof_of_memory_follows_its_rules(one_script):
    env = one_script.make_env("benchmark.memory_tasks:proof_of_memory")
    reset, step, starts = jax.jit(env.reset), jax.jit(env.step), set()
    for key in jax.random.split(jax.random.key(0), 60):
        (obs, state), labels, rewards, done = reset(key), [], [], False
        left, start, right = obs.tolist()
        starts.add((round(start, 1), right))
        while not done:  # always walk to the right
            labels.append(obs[2].item())
            obs, state, reward, _, done, extras = step(key, state, jnp.ones(1, int))
            rewards.append(reward.item())
        assert left == -right and labels == [right] * 3 + [0] * (len(labels) - 3) and extras["success"] == (right == 1)
        assert rewards == pytest.approx([0, 0] + [-0.1] * (4 - round(5 * start)) + [1.6 * right])
    assert starts == {(x, side) for x in (-0.4, -0.2, 0, 0.2, 0.4) for side in (-1, 1)}


def test_masked_cartpole_hides_both_velocities(one_script):
    env, key = one_script.make_env("nnx_rl.memory_tasks:masked_cartpole"), jax.random.key(0)
    assert (env.step(key, env.reset(key)[1], jnp.ones(1, int))[0] != 0).tolist() == [True, False, True, False]
    assert env.source[1].max_steps_in_episode == 200


@pytest.mark.slow
def test_minigrid_memory_shows_one_tile_and_one_colour_in_each_cell(one_script):
    env, key = one_script.make_env("nnx_rl.memory_tasks:minigrid_memory"), jax.random.key(0)
    assert env.reset(key)[0].sum() == 2 * 9 and env.choices == (6,) and env.extras == ("charts/success_rate",)


def test_the_hours_curves_are_drawn_from_the_recorded_runs(monkeypatch):
    monkeypatch.setattr("sys.argv", ["craftax_curves.py", "pictures"])
    craftax_curves.main()
    assert {path.name for path in Path("pictures").iterdir()} == {"craftax-hour.png", "craftax-hour-time.png"}

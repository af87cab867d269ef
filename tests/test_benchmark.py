"""Sweeps, suites, the speed tool and the memory tasks."""

import json
import shlex
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
import reproduce
from common import Run, load_script
from helpers import ROOT, assert_trees_close, finish, launch, rows, tiny_flags, train, weights
from suites import SUITES, Task
from sweep import sweep


def test_a_resumed_sweep_gives_each_seed_its_own_run(one_script):
    for flags in ("--stop-after-updates 2", "--eval-episodes 2"):
        sweep(one_script, one_script.parse_args(tiny_flags(one_script, f"--run-dir sweep --seed 5 {flags}")), 2)
    train(one_script, "alone", "--seed 6")
    for ours, theirs in zip(rows("sweep/seed-6"), rows("alone"), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-4)
    assert_trees_close(weights("sweep/seed-6"), weights("alone"), 1e-4)
    assert rows("sweep/seed-5") != rows("sweep/seed-6")
    assert json.loads(Path("sweep/seed-5/result.json").read_text())["eval/episodes"] == 2
    assert one_script.load_policy("sweep/seed-5")([100.0, 100.5]).shape == (2,)
    with pytest.raises(ValueError, match="2 seeds"):
        sweep(one_script, one_script.parse_args(tiny_flags(one_script, "--run-dir sweep --seed 5")), 3)


def test_a_score_weights_the_last_twentieth_by_episodes():
    last = [{"charts/episodes": 1, "x": 10.0}, {"charts/episodes": 0}, {"charts/episodes": 3, "x": 2.0}]
    assert Run(Path(), {}, [{"charts/episodes": 1, "x": 99.0}] * 57 + last, None).final("x") == 4


def test_a_suite_trains_reports_a_miss_and_does_not_train_twice(monkeypatch, capsys):
    flags = "--total-timesteps 512 --num-envs 2"
    tasks = [Task("ppo_nnx", "toy_envs:clock", flags, at_least=6)]
    monkeypatch.setitem(SUITES, "quick", tasks)
    for trains in (True, False):
        with pytest.raises(SystemExit) as stop:
            reproduce.main(["quick", "--seeds", "1"])
        output = capsys.readouterr().out
        assert stop.value.code == 1 and "| 5 (5) | ≥ 6 | **miss** |" in output
        assert ("python ppo_nnx.py" in output) == trains


def test_every_suite_prints_commands_that_its_script_accepts(capsys):
    for suite, tasks in SUITES.items():
        reproduce.main([suite, "--commands", "--runs", "a folder; of runs"])
        commands = [shlex.split(line) for line in capsys.readouterr().out.splitlines()]
        run_dirs = {load_script(name).parse_args(flags).run_dir for _, name, *flags in commands}
        assert len(run_dirs) == 3 * len(tasks) and all("a folder; of runs/" in path for path in run_dirs)


def test_the_docs_tables_are_those_of_the_recorded_results():
    pages = [path.read_text() for path in (ROOT / "docs").glob("*.md")]
    assert sum("<!-- end -->" in page for page in pages) == 4
    assert all(reproduce.with_tables(page) == page for page in pages)


def test_the_speed_tool_reports_parts_that_add_up(one_script):
    flags = tiny_flags(one_script)
    finish(launch(ROOT / "benchmark/speed.py", one_script.__file__, *flags, "--repeats", "1", "--json", "speed.json"))
    figures = json.loads(Path("speed.json").read_text())
    rates = figures["training_steps_per_second"], figures["environment_steps_per_second"]
    assert figures["training_over_environment"] == rates[0] / rates[1]
    if "acting_seconds" in figures:
        parts = sum(figures[f"{part}_seconds"] for part in ("environment", "acting", "learning"))
        assert parts == pytest.approx(figures["update_seconds"]) == 64 / rates[0]


def test_proof_of_memory_follows_its_rules(one_script):
    env = one_script.make_env("benchmark.memory_tasks:proof_of_memory")
    reset, step, starts = jax.jit(env.reset), jax.jit(env.step), set()
    for key in jax.random.split(jax.random.key(0), 60):
        (obs, state), labels, rewards, done = reset(key), [], [], False
        left, start, right = obs.tolist()
        starts.add((round(start, 1), right))
        while not done:  # always walk to the right
            labels.append(obs[2].item())
            obs, state, reward, _, done, (success,) = step(key, state, jnp.ones(1, int))
            rewards.append(reward.item())
        assert left == -right and labels == [right] * 3 + [0] * (len(labels) - 3) and success == (right == 1)
        assert rewards == pytest.approx([0, 0] + [-0.1] * (4 - round(5 * start)) + [1.6 * right])
    assert starts == {(x, side) for x in (-0.4, -0.2, 0, 0.2, 0.4) for side in (-1, 1)}


def test_masked_cartpole_hides_both_velocities(one_script):
    env, key = one_script.make_env("benchmark.memory_tasks:masked_cartpole"), jax.random.key(0)
    assert (env.step(key, env.reset(key)[1], jnp.ones(1, int))[0] != 0).tolist() == [True, False, True, False]
    assert env.source[1].max_steps_in_episode == 200


def test_minigrid_memory_shows_one_tile_and_one_colour_in_each_cell(one_script):
    env, key = one_script.make_env("benchmark.memory_tasks:minigrid_memory"), jax.random.key(0)
    assert env.reset(key)[0].sum() == 2 * 9 and env.choices == (6,) and env.extras == ("charts/success_rate",)

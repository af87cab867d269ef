"""sweep.py: seeds that resume, grow and fail by themselves, and grids."""

import json
import math
import os
import shlex
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from helpers import assert_trees_close, contents, failure, forked, kind, rows, slow, tiny_flags, train, weights
from nnx_rl import compiling, grids
from nnx_rl.commands import sweep
from nnx_rl.scripts import load_script


def run(script, flags, updates=4):
    sweep.main([script.__file__, *tiny_flags(script, flags, updates)])


def assert_same_run(ours, theirs):
    for our_row, their_row in zip(rows(ours), rows(theirs), strict=True):
        assert our_row == pytest.approx(their_row, rel=1e-3, abs=1e-4)
    assert_trees_close(weights(ours), weights(theirs), 1e-4)


@pytest.mark.slow
def test_a_sweep_resumes_and_takes_more_seeds_and_a_longer_budget(one_script, capsys):
    constant = "--no-anneal-lr" * hasattr(one_script.Args, "anneal_lr")
    run(one_script, f"--run-dir sweep --seeds 2 --seed 5 {constant} --stop-after-updates 2")
    before = contents("sweep")
    for run_dir in ("sweep", "sweep/seed-5"):
        assert "--init-from" in failure(one_script, capsys, ["--run-dir", run_dir], 2)
    assert contents("sweep") == before

    sweep.main([one_script.__file__, "--run-dir", "sweep", "--eval-episodes", "2"])
    assert json.loads(Path("sweep/seed-5/result.json").read_text())["eval/episodes"] == 2
    assert one_script.load_policy("sweep/seed-5")([100.0, 100.5]).shape == (2,)
    with pytest.raises(ValueError, match="2 seeds"):
        run(one_script, "--run-dir sweep --seeds 1")

    finished, steps = weights("sweep/seed-5"), rows("sweep/seed-5")[-1]["global_step"]
    for path in Path("sweep/seed-5/policies").glob("[0-9]*"):  # which the releases did not write
        path.unlink()
    run(one_script, "--run-dir sweep --seeds 3", updates=6)
    assert_trees_close(dict(np.load(f"sweep/seed-5/policies/{steps}.npz")), finished)
    for seed in (6, 7):
        train(one_script, f"alone-{seed}", f"--seed {seed} {constant}", updates=6)
        assert_same_run(f"sweep/seed-{seed}", f"alone-{seed}")
    assert rows("sweep/seed-5") != rows("sweep/seed-6")


@pytest.mark.slow
def test_a_seed_that_meets_many_nans_fails_alone(one_gradient_script, capsys):
    flags = "--env-id toy_envs:clock --env-kwargs nan_at 2 nan_above 0.86 --run-dir sweep --seeds 8"
    for _ in range(2):
        with pytest.raises(SystemExit, match="of the seeds failed"):
            run(one_gradient_script, flags)
    assert "is finished" in capsys.readouterr().out
    failed, finished = ({path.parent for path in Path().glob(f"*/*/{x}")} for x in ("failure.txt", "result.json"))
    assert failed and finished and len(failed ^ finished) == 8
    assert all("in the reward" in (path / "failure.txt").read_text() for path in failed)


@pytest.mark.slow
def test_a_grid_trains_every_combination_and_sums_them_up(one_script, capsys):
    run(one_script, "--run-dir grid --seeds 2 --grid learning-rate=0,1e-2 --grid norm_obs=false")
    output = capsys.readouterr().out
    assert sorted(os.listdir("grid")) == ["learning-rate=0,norm-obs=false", "learning-rate=1e-2,norm-obs=false"]
    for name, rate in zip(sorted(os.listdir("grid")), (0, 1e-2), strict=True):
        args = one_script.saved_args(Path("grid", name, "seed-2"))
        assert (args.learning_rate, args.norm_obs, args.seed) == (rate, False, 2) and f"| {name} | 2 | 0 | -" in output
    assert "update 4/4: return -" in output


def test_a_grid_prints_a_command_a_line_and_keeps_text_as_text(capsys):
    sweep.main(["ppo_nnx", "--commands", "--grid", "env-id=brax/ant,ssl/Shoot", "--grid", "exp-name=$(a),../b"])
    commands = [shlex.split(line) for line in capsys.readouterr().out.splitlines()]
    assert [command[6:9:2] for command in commands] == [
        [x, y] for x in ("brax/ant", "ssl/Shoot") for y in ("$(a)", "../b")
    ]
    assert len({command[-1] for command in commands}) == 4 and len({Path(x[-1]).parent for x in commands}) == 1
    assert not os.listdir()


@pytest.mark.parametrize(
    ("axis", "message"),
    [
        ("rate=1", "a flag of the script"),
        ("gamma", "and values"),
        ("cnn=maybe", "true"),
        ("gamma=0.9,2", "in the setting gamma=2: .* from 0 to 1"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_trains(axis, message):
    with pytest.raises(ValueError, match=message):
        sweep.main(["ppo_nnx", "--grid", axis])
    assert not os.listdir()


def test_a_grid_over_env_kwargs_adds_to_those_that_are_given(monkeypatch):
    seen = []
    monkeypatch.setattr(sweep, "sweep", lambda script, jobs, together: seen.append(jobs[0][0].env_kwargs) or [Path()])
    sweep.main(
        ["ppo_nnx", "--env-id", "toy_envs:clock", "--env-kwargs", "offset", "1", "--grid", "env-kwargs=die_at 2"]
    )
    assert seen == [{"offset": 1, "die_at": 2}]


@pytest.mark.slow
def test_no_initialiser_runs_under_vmap(one_script, monkeypatch):
    """There, the QR of an orthogonal one can hang on two cores."""
    batched, init = [], one_script.init
    monkeypatch.setattr(one_script, "init", lambda *x: batched.append("Batch" in type(x[2]).__name__) or init(*x))
    run(one_script, "--run-dir sweep --seeds 2 --stop-after-updates 0")
    assert batched == [False]


FLOATS = {
    "ppo": "learning-rate=1e-3,3e-2 gamma=0.5,0.9 max-grad-norm=0.1,9",
    "trxl": "learning-rate=1e-3,3e-2 clip-coef=0.01,0.3 trxl-gate-bias=0,2",
    "impala": "learning-rate=1e-3,3e-2 vtrace-lambda=0.5,1 rho-clip=0.5,2",
    "es": "learning-rate=1e-3,3e-2 sigma=0.05,0.5 weight-decay=0,1",
}


def counted_compilations(monkeypatch):
    seen, compiled = [], compiling.compiled
    monkeypatch.setattr(compiling, "compiled", lambda traced, **how: seen.append(traced) or compiled(traced, **how))
    return seen


@pytest.mark.parametrize("name", ["ppo_nnx", *slow("ppo_trxl_nnx", "impala_nnx", "es_nnx")])
def test_a_grid_of_floats_compiles_once_and_its_members_equal_their_lone_runs(name, monkeypatch, capsys):
    script = load_script(name)
    axes = FLOATS[kind(script)].split()
    seen = counted_compilations(monkeypatch)
    env = "--env-id toy_envs:bounded"  # with no offset, which would magnify the rounding of ES's first variance
    run(script, f"{env} --run-dir grid --seeds 2 --together 4 " + " ".join(f"--grid {axis}" for axis in axes))
    assert len(seen) == 2  # init and update, for both batches
    folders = sorted(Path("grid").iterdir())
    assert len({json.dumps(rows(folder / "seed-2")) for folder in folders}) == 8

    program, module, *flags = shlex.split(capsys.readouterr().out.splitlines()[-1])[1:]
    best = max(folders, key=lambda x: sum(rows(x / f"seed-{n}")[-1]["charts/episodic_return"] for n in (1, 2)))
    assert (program, module) == ("-m", name)
    script.main([*flags, "--seed", "2", "--run-dir", "best"])
    assert_same_run(best / "seed-2", "best")
    other = folders[-1 - folders.index(best)]  # which differs in every flag
    train(script, "other", f"{env} --" + other.name.replace(",", " --"))
    assert_same_run(other / "seed-1", "other")


@pytest.mark.slow
def test_a_grid_resumes_with_more_settings_and_is_split_if_it_does_not_fit(one_script, monkeypatch, capsys):
    run(one_script, "--run-dir grid --seeds 2 --grid learning-rate=1e-3,1e-2 --stop-after-updates 2")
    compiled = compiling.compiled

    def small_memory(traced, runs_once):
        fits = traced.fun_name != "update_all" or len(traced.out_info[0].key) <= 2
        one_script.require(fits, "these sizes need 9 GiB")
        return compiled(traced, runs_once)

    monkeypatch.setattr(compiling, "compiled", small_memory)
    run(one_script, "--run-dir grid --seeds 2 --grid learning-rate=1e-3,1e-2,3e-2")
    assert "split in two" in capsys.readouterr().out
    for rate in ("1e-2", "3e-2"):
        train(one_script, rate, f"--learning-rate {rate} --seed 2")
        assert_same_run(f"grid/learning-rate={rate}/seed-2", rate)


@pytest.mark.slow
def test_a_number_that_a_fork_needs_in_python_and_a_none_get_compilations_of_their_own(monkeypatch, capsys):
    script = forked(
        load_script("ppo_nnx"), "     metrics |= losses\n+    metrics['x'] = 1 if args.gamma > 0.7 else 0\n"
    )
    seen = counted_compilations(monkeypatch)
    run(script, "--run-dir grid --seeds 1 --grid gamma=0.5,0.9 --grid target-kl=None,0.1,0.2")
    assert len(seen) == 2 * 4 and "needs --gamma as a constant" in capsys.readouterr().out
    assert [rows(x)[0]["x"] for x in sorted(Path("grid").glob("*/seed-1"))] == [0, 0, 0, 1, 1, 1]


def test_draws_follow_their_ranges_and_more_of_them_keep_the_earlier_ones():
    script = load_script("ppo_nnx")
    ranges = [grids.Range("gamma=0.99,0.999", False), grids.Range("learning-rate=1e-5,1e-1", True)]
    ranges += [grids.Range("hidden-size=8,256", True), grids.Range("target-kl=0,1", False)]
    drawn = grids.settings(script, [], ranges, 500, seed=0)
    gamma, rate, size, _ = zip(*(flags[1::2] for flags in drawn.values()), strict=True)
    assert scipy.stats.kstest([float(x) for x in gamma], "uniform", (0.99, 0.009)).pvalue > 0.01
    assert scipy.stats.kstest([math.log10(float(x)) for x in rate], "uniform", (-5, 4)).pvalue > 0.01
    assert all(8 <= int(x) <= 256 for x in size) and len(set(gamma)) > 300
    assert [*grids.settings(script, [], ranges, 5, seed=0)] == [*drawn][:5]
    assert not drawn.keys() & grids.settings(script, [], ranges, 5, seed=1)
    assert len(grids.settings(script, ["cnn=true,false"], ranges, 5, seed=0)) == 10


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--uniform gamma=0.9", "two numbers"),
        ("--uniform gamma=1,0.9", "lower one first"),
        ("--uniform gamma=nan,1", "two numbers"),
        ("--log-uniform gamma=0,1", "positive"),
        ("--uniform cnn=0,1", "one number"),
        ("--uniform gamma=0,1 --grid gamma=1", "once"),
        ("--uniform gamma=0,1 --draws 1000000000", "from 1 to 1000"),
        ("--draws 3", "needs a range"),
        ("--together 0", "at least 1"),
    ],
)
def test_a_bad_search_is_refused_before_anything_trains(flags, message):
    with pytest.raises(ValueError, match=message):
        sweep.main(["ppo_nnx", *flags.split()])
    assert not os.listdir()


def test_the_best_setting_is_judged_by_evaluation_and_has_no_failed_seed():
    scores = [sweep.Scores(0, [9, 9], [1, 2]), sweep.Scores(0, [0, 0], [2, 3]), sweep.Scores(1, [99], [99])]
    assert sweep.best("ppo_nnx", [["a"], ["b c"], ["d"]], scores).endswith("2.5:\npython -m ppo_nnx 'b c'")

"""--init-from: what it takes, what it refuses, and what a run remembers of it."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import assert_trees_close, kind, tiny, tiny_flags, train, weights

FROZEN = "--seed 9 --learning-rate 0"


@pytest.fixture(scope="module")
def trained(one_script, tmp_path_factory):
    train(one_script, folder := tmp_path_factory.mktemp("trained"))
    return folder


@pytest.fixture(autouse=True)
def first(request, in_an_empty_folder):
    if "one_script" in request.fixturenames:
        shutil.copytree(request.getfixturevalue("trained"), "first")


def agent(arrays):
    return {name: x for name, x in arrays.items() if name.startswith("agent")}


def test_it_takes_the_policy_and_refuses_another_network(one_script):
    train(one_script, "next", f"--init-from first {FROZEN}")
    assert_trees_close(agent(weights("next")), agent(weights("first")))
    assert weights("next")["obs_stats.count"] > weights("first")["obs_stats.count"]
    with pytest.raises(one_script.UsageError, match="another network"):
        train(one_script, "other", "--init-from first --env-id Acrobot-v1")


def test_it_takes_a_snapshot(one_script):
    snapshot = min(Path("first/policies").glob("[0-9]*.npz"), key=lambda path: int(path.stem))
    train(one_script, "next", f"--init-from {snapshot} {FROZEN}")
    assert_trees_close(agent(weights("next")), agent(np.load(snapshot)))
    assert not all(np.array_equal(x, weights("first")[name]) for name, x in agent(weights("next")).items())


def test_a_run_that_stops_before_its_first_save_still_starts_from_it(one_script, monkeypatch):
    one_script.main(tiny_flags(one_script, f"--init-from first {FROZEN} --run-dir next --stop-after-updates 0"))
    monkeypatch.chdir("next")
    one_script.main(["--run-dir", "."])
    assert_trees_close(agent(weights(".")), agent(weights("../first")))
    assert one_script.read_config(".")["init_from"] == str(Path("../first").resolve())


SAME_SHAPES = {
    "ppo": [("--activation tanh", "--activation silu")],
    "trxl": [("--activation gelu", "--activation relu"), ("--trxl-positions none", "--trxl-positions absolute")],
    "impala": [("--activation tanh", "--activation relu")],
    "es": [("--action-repeat 1", "--action-repeat 2")],
}


@pytest.mark.slow
def test_a_flag_that_changes_what_the_weights_mean_is_refused_by_name(script):
    for theirs, ours in SAME_SHAPES[kind(script)]:
        args, env = tiny(script, f"{theirs} --run-dir first")
        policy = script.build(args, env)[0].eval_shape(jax.random.key(0)).policy
        Path("first").mkdir()
        script.write_file(Path("first/config.json"), json.dumps({"args": asdict(args)}).encode())
        script.write_arrays(Path("first/policies/latest.npz"), jax.tree.map(lambda x: np.zeros(x.shape), policy))
        with pytest.raises(script.UsageError, match=rf"trained with {theirs} \(not {ours.split()[1]}\), and"):
            train(script, "next", f"--init-from first {ours} {FROZEN}")
        shutil.rmtree("first")
    assert not Path("next").exists()


def test_a_flag_that_an_earlier_run_lacks_had_its_default_there(impala):
    args, env = tiny(impala, "--env-id Pendulum-v1")
    policy = impala.build(args, env)[0].eval_shape(jax.random.key(0)).policy
    earlier = {name: x for name, x in asdict(args).items() if name != "squash"}
    Path("earlier").mkdir()
    impala.write_file(Path("earlier/config.json"), json.dumps({"args": earlier}).encode())
    impala.write_arrays(Path("earlier/policies/latest.npz"), jax.tree.map(lambda x: np.zeros(x.shape), policy))
    with pytest.raises(impala.UsageError, match=r"trained with --squash True \(not False\)"):
        train(impala, "next", "--env-id Pendulum-v1 --init-from earlier --no-squash")

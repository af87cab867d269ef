"""The run directory: resuming, faults, and what can be read back."""

import errno
import json
import os
import random
import shutil
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from helpers import (
    assert_trees_close,
    checkpoint,
    contents,
    failure,
    finish,
    kind,
    launch,
    rows,
    timestep,
    tiny,
    tiny_flags,
    train,
    weights,
)
from nnx_rl import memory
from nnx_rl.upkeep import careful
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

SAVE_ALWAYS = "--checkpoint-minutes 0"


@pytest.fixture(scope="module")
def trained(one_script, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    train(one_script, folder / "whole")
    train(one_script, folder / "part", f"{SAVE_ALWAYS} --stop-after-updates 3")
    return folder


@pytest.fixture
def copies(trained):
    """`whole`, a run of four updates, and `part`, the same run stopped after three."""
    shutil.copytree(trained, ".", dirs_exist_ok=True)


def test_two_updates_and_two_more_equal_four_with_one_trace_each(script, monkeypatch):
    traces, update = [], script.update
    monkeypatch.setattr(script, "update", lambda *inputs: traces.append(1) or update(*inputs))
    whole = train(script, "whole", "--eval-episodes 3")
    assert "eval/episodic_return" not in train(script, "parts", "--eval-episodes 3 --stop-after-updates 2")
    assert len(rows("parts")) == 2 and not Path("parts/result.json").exists()
    parts = train(script, "parts", "--eval-episodes 3")
    assert rows("parts") == rows("whole") and len(rows("whole")) == 4 and len(traces) == 3
    assert_trees_close(checkpoint("parts", 4), checkpoint("whole", 4))
    assert parts == json.loads(Path("parts/result.json").read_text()) == whole | {"wall_time": parts["wall_time"]}
    assert whole["eval/episodes"] == 3 and {"eval/episodic_return", "eval/episodic_return_std"} < whole.keys()
    if kind(script) != "es":
        rates = [row["charts/learning_rate"] / script.Args().learning_rate for row in rows("parts")]
        assert rates == pytest.approx([1, 0.75, 0.5, 0.25])


def test_a_finished_run_is_left_alone(one_script, copies):
    before = contents("whole")
    assert train(one_script, "whole") == json.loads(Path("whole/result.json").read_text())
    assert contents("whole") == before
    assert sorted(os.listdir("whole/checkpoints")) == ["3.npz", "4.npz"]


def test_changed_hyperparameters_are_refused(one_script, copies):
    before = contents("part")
    with pytest.raises(one_script.UsageError, match=r"--seed 1 \(not 5\), --learning-rate .* \(not 0.5\)"):
        train(one_script, "part", "--learning-rate 0.5 --seed 5")
    assert contents("part") == before


def test_a_newer_format_is_refused(one_script, copies):
    config = Path("part/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"format_version": 99}))
    with pytest.raises(one_script.UsageError, match="format 99"):
        train(one_script, "part")


def test_a_damaged_checkpoint_falls_back_to_the_one_before(one_script, copies, capsys):
    os.truncate("part/checkpoints/3.npz", 2000)
    train(one_script, "part")
    assert "3.npz is damaged" in (output := capsys.readouterr().out) and "Resuming after update 2" in output
    assert rows("part") == rows("whole")
    assert_trees_close(weights("part"), weights("whole"))


def test_no_readable_checkpoint_is_an_error_that_destroys_nothing(one_script, copies):
    for path in contents("part/checkpoints"):
        path.write_bytes(b"")
    with pytest.raises(one_script.RunError, match="no checkpoint"):
        train(one_script, "part")
    assert len(rows("part")) == 3 and weights("part")


def test_an_unfinished_save_and_a_half_written_row_are_dropped(one_script, copies):
    shutil.copy("part/checkpoints/3.npz", "part/checkpoints/.partial")
    with open("part/metrics.jsonl", "a") as log:
        log.write('{"global_step": 1}\n{"global_st')
    train(one_script, "part")
    assert rows("part") == rows("whole")


def test_a_full_disk_loses_nothing(one_script, copies, monkeypatch):
    def full(_):
        if Path("part/checkpoints/.partial").exists():
            raise OSError(errno.ENOSPC, "No space left on device")

    before = weights("part")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", full)
        train(one_script, "part")
    assert_trees_close(weights("part"), before)
    train(one_script, "part")
    assert rows("part") == rows("whole")


def test_many_nans_end_the_run_and_keep_the_last_good_checkpoint(one_gradient_script, capsys):
    flags = f"--env-id toy_envs:clock --env-kwargs nan_at 12 max_steps_in_episode 99 {SAVE_ALWAYS} --run-dir run"
    message = failure(one_gradient_script, capsys, tiny_flags(one_gradient_script, flags), 1)
    assert "reward" in message and "in 16 of 24 episodes" in message and "step 192" in message
    assert sorted(os.listdir("run/checkpoints")) == ["1.npz", "2.npz"] and len(rows("run")) == 2
    assert all(np.isfinite(x).all() for x in weights("run").values())


def test_es_stops_when_every_member_is_nan(es):
    with pytest.raises(es.RunError, match="in the reward.* at update 1"):
        train(es, "run", "--env-id toy_envs:clock --env-kwargs nan_at 2")


def test_a_folder_with_other_files_is_never_used(one_script):
    Path("thesis.tex").write_text("mine")
    for run_dir in (".", "thesis.tex"):
        with pytest.raises(one_script.UsageError, match="holds other files"):
            train(one_script, run_dir)
    assert contents(".") == {Path("thesis.tex"): b"mine"}


def test_runs_never_share_a_directory(one_script):
    args = one_script.Args(exp_name="../up $(x)", fused_step="off")
    (first, env), (second, _) = one_script.set_up(args), one_script.set_up(args)
    run = one_script.Run(first, env)
    first, second = Path(first.run_dir), Path(second.run_dir)
    assert first != second and first.parent == second.parent == Path("runs").resolve()
    with run.lock(), pytest.raises(one_script.UsageError, match="another process is writing"):
        train(one_script, first)


@pytest.mark.slow
def test_a_new_process_acts_as_training_did_on_one_raw_observation(script):
    train(script, "run")  # on observations near 100
    args, env = tiny(script)
    policy = script.with_leaves(script.build(args, env)[0].eval_shape(jax.random.key(0)), checkpoint("run", 4)).policy
    policy = jax.device_put(policy)
    assert policy.obs_stats.mean.shape == (2,) and policy.obs_stats.mean.min() > 100
    episode, key, expected = [[100 + t, 100.5] for t in range(5)], jax.random.key(0), []
    memory, act = policy.begin(8, key), jax.jit(lambda *inputs: policy.act(*inputs, key, True))
    for age, obs in enumerate(episode):
        memory, action, *_ = act(memory, timestep(script, env, [obs] * 8, age))
        expected.append(env.decode(action[7]))
    code = f"""
import json, script
act = script.load_policy('.')
print(json.dumps([act(obs, first=obs[0] == 100).tolist() for obs in {episode} * 2]))"""
    os.chdir("run")
    np.testing.assert_allclose(json.loads(finish(launch("-c", code)).splitlines()[-1]), expected * 2, atol=1e-5)
    assert np.ptp(expected, axis=0).max() > 1e-4


def test_evaluation_plays_one_whole_episode_in_each_environment(one_script):
    log = train(one_script, "run", "--env-id toy_envs:clock --eval-episodes 300 --eval-interval 2")
    assert (log["eval/episodes"], log["eval/episodic_return"], log["eval/episodic_return_std"]) == (300, 5, 0)
    assert [row.get("eval/episodic_length") for row in rows("run")] == [None, 5, None, 5]


def test_the_run_directory_alone_resumes_whatever_the_preset_has_become(one_script, copies, monkeypatch):
    monkeypatch.setattr(one_script, "tuned_flags", lambda env_id: "--learning-rate 0.123")
    one_script.main(["--run-dir", "part"])
    assert rows("part") == rows("whole") and Path("part/result.json").exists()


def test_a_flag_that_is_given_is_compared_with_the_saved_one(one_script, copies, capsys):
    assert "--seed 1 (not 2)" in failure(one_script, capsys, ["--run-dir", "part", "--seed", "2"], 2)
    assert "--total-" in failure(one_script, capsys, tiny_flags(one_script, "--run-dir part", updates=2), 2)


@pytest.mark.slow
def test_an_extended_run_equals_one_that_had_the_long_budget(script, capsys):
    constant = "" if kind(script) == "es" else "--no-anneal-lr"
    train(script, "long", constant, updates=6)
    train(script, "extended", constant, updates=3)
    budget = ["--total-generations", "6"] if kind(script) == "es" else ["--total-timesteps", "384"]
    script.main(["--run-dir", "extended", *budget])
    assert "A schedule over it now spans the new one" in capsys.readouterr().out
    assert rows("extended") == rows("long") and json.loads(Path("extended/result.json").read_text())["updates"] == 6
    assert_trees_close(checkpoint("extended", 6), checkpoint("long", 6))
    (extension,) = script.read_config("extended")["extensions"]
    assert extension["to"] == 2 * extension["from"] == float(budget[1])


def test_a_run_without_its_checkpoints_is_refused_and_left_alone(one_script, copies, capsys):
    shutil.rmtree("part/checkpoints")
    before = contents("part")
    assert "--init-from" in failure(one_script, capsys, ["--run-dir", "part"], 2)
    assert contents("part") == before


def test_a_resume_with_another_network_changes_nothing(one_script, copies, capsys, monkeypatch):
    Path("part/script.py").write_text("# as it was trained")
    before, init = contents("part"), one_script.init
    longer = lambda *inputs: (state := init(*inputs))._replace(opt_state=(state.opt_state, np.ones(2)))
    monkeypatch.setattr(one_script, "init", longer)
    assert "--init-from" in failure(one_script, capsys, ["--run-dir", "part"], 1)
    assert contents("part") == before


def test_a_flag_that_the_run_does_not_know_counts_as_its_default(one_script, copies, capsys):
    config = json.loads(Path("part/config.json").read_text())
    del config["args"]["seed"], config["checksum"]
    Path("part/config.json").write_text(json.dumps(config))
    assert "--seed 1 (not 2)" in failure(one_script, capsys, ["--run-dir", "part", "--seed", "2"], 2)
    one_script.main(["--run-dir", "part"])
    assert rows("part") == rows("whole") and one_script.read_config("part")["args"]["seed"] == 1


def test_a_flipped_bit_in_a_checkpoint_is_found_or_harmless(one_script, copies):
    args, env = tiny(one_script, "--run-dir part")
    like = one_script.build(args, env)[0](jax.random.key(0))
    path, dice = Path("part/checkpoints/3.npz"), random.Random(0)

    def load():
        run = careful(one_script.Run)(args, env)
        return run.restore(like, [path]), run.progress

    whole, expected, refused = path.read_bytes(), load(), 0
    for _ in range(200):
        path.write_bytes(flip(whole, dice.randrange(len(whole)), dice))
        try:
            state, progress = load()
        except one_script.RunError:
            refused += 1
        else:  # such as a date in the archive's directory
            assert progress == expected[1]
            assert_trees_close(state, expected[0])
    assert refused > 100


def flip(content, at, dice):
    return content[:at] + bytes([content[at] ^ (1 << dice.randrange(8))]) + content[at + 1 :]


def test_a_flipped_bit_in_the_saved_arguments_is_refused(one_script, copies):
    whole, dice = Path("part/config.json").read_bytes(), random.Random(0)
    expected, start = one_script.saved_args("part"), whole.index(b'"args"')
    for _ in range(200):
        Path("part/config.json").write_bytes(flip(whole, dice.randrange(start, len(whole)), dice))
        try:
            assert one_script.saved_args("part") == expected
        except one_script.UsageError as error:
            assert "part" in str(error)


def test_damaged_files_are_mended_where_a_checkpoint_can_and_named_otherwise(one_script, copies, capsys):
    before = weights("whole")
    os.truncate("whole/policies/latest.npz", 100)
    with pytest.raises(one_script.UsageError, match="latest.npz is damaged"):
        one_script.load_policy("whole")
    os.truncate("whole/result.json", 0)
    os.truncate("whole/metrics.jsonl", os.path.getsize("whole/metrics.jsonl") - 9)
    assert train(one_script, "whole")["updates"] == 4 and "has lost 1 of its rows" in capsys.readouterr().out
    assert_trees_close(weights("whole"), before)
    Path("whole/config.json").write_text('{"format_version": 2}')
    assert "config.json is damaged" in failure(one_script, capsys, ["--run-dir", "whole"], 2)


@pytest.mark.slow
def test_brackets_and_a_quoted_tilde_in_a_path(one_script, copies, monkeypatch):
    monkeypatch.setenv("HOME", os.getcwd())
    train(one_script, "~/r[a]/lr[1]", "--stop-after-updates 2")
    one_script.main(["--run-dir", "~/r[a]/lr[1]"])
    assert rows("r[a]/lr[1]") == rows("whole") and one_script.load_policy("~/whole")([100.0, 100.0]).shape == (2,)
    assert train(one_script, "next", "--init-from ~/whole")["updates"] == 4


def test_a_long_japanese_name_fits_a_directory(one_script):
    Path(one_script.set_up(one_script.Args(exp_name="実験" * 50, fused_step="off"))[0].run_dir).mkdir(parents=True)
    assert "実験" in os.listdir("runs")[0]


def test_a_run_directory_under_a_file_is_refused(one_script, capsys):
    Path("file").touch()
    assert "cannot be written" in failure(one_script, capsys, tiny_flags(one_script, "--run-dir file/run"), 2)


def test_a_finished_run_is_read_without_writing(one_script, copies):
    os.remove("whole/.lock")
    assert train(one_script, "whole")["updates"] == 4 and not Path("whole/.lock").exists()


def test_a_file_system_without_locks_gets_a_warning(one_script, copies, monkeypatch, capsys):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(one_script.fcntl, "flock", unsupported)
    assert train(one_script, "part")["updates"] == 4 and "cannot be locked" in capsys.readouterr().out


def test_snapshots_come_at_the_chosen_interval_and_at_the_end(one_script):
    train(one_script, "run", "--snapshot-interval 3", updates=7)
    steps = [row["global_step"] for row in rows("run")]
    assert set(os.listdir("run/policies")) == {"latest.npz", *(f"{steps[n]}.npz" for n in (2, 5, 6))}


def test_evaluation_is_not_counted_as_training_time(one_script, monkeypatch):
    clock, late = time.monotonic, []
    monkeypatch.setattr(one_script.time, "monotonic", lambda: clock() + sum(late))
    figures = {"eval/episodic_return": 0, "eval/episodic_return_std": 0}
    monkeypatch.setattr(one_script, "evaluate", lambda *_: late.append(1e6) or figures)
    assert train(one_script, "run", "--eval-episodes 1 --eval-interval 1")["wall_time"] < 1e6 and len(late) == 5


@pytest.mark.slow
def test_a_loss_that_overflows_ends_the_run(gradient_script, capsys):
    flags = tiny_flags(gradient_script, "--env-id toy_envs:huge_reward --no-norm-reward")
    assert "overflow in losses/" in failure(gradient_script, capsys, flags, 1)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("clock", {"nan_at": 2}, "in the reward"),
        ("blinded", {}, "or the observation"),
        ("endless", {}, "200,000 steps"),
    ],
)
def test_a_fault_in_evaluation_is_named(one_script, name, options, message):
    args, env = tiny(one_script, "--env-id toy_envs:clock")
    policy = one_script.build(args, env)[0](jax.random.key(0)).policy
    with pytest.raises(one_script.RunError, match=message):
        one_script.evaluate(one_script.make_env(f"toy_envs:{name}", options), policy, 2, 0, False)


@pytest.mark.slow
def test_es_ends_with_a_message_if_an_episode_never_does(es, capsys):
    assert "200,000 steps" in failure(es, capsys, tiny_flags(es, "--env-id toy_envs:endless --pop-size 4"), 1)


def test_a_tracker_that_fails_is_a_warning(one_script, monkeypatch, capsys):
    class Broken:
        def log(self, *_, **__):
            raise BrokenPipeError

    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=lambda **_: Broken()))
    assert train(one_script, "run", "--track")["updates"] == 4
    assert capsys.readouterr().out.count("W&B has failed") == 1


def test_tensorboard_has_each_row_once(one_script, copies):
    os.remove("part/checkpoints/3.npz")
    train(one_script, "part")
    events = EventAccumulator("part").Reload().Scalars("charts/episodes")
    assert [(e.step, e.value) for e in events] == [(r["global_step"], r["charts/episodes"]) for r in rows("whole")]


@pytest.mark.slow
def test_wandb_gets_the_config_the_rows_and_the_policy_under_one_id(one_script, monkeypatch):
    from wandb.proto.wandb_internal_pb2 import Record

    for name in ("DATA", "CACHE", "CONFIG"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", os.getcwd())
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for stop in (2, 4):
        finish(
            launch(one_script.__file__, *tiny_flags(one_script, f"--track --run-dir run --stop-after-updates {stop}"))
        )
    records = [
        Record.FromString(x) for path in sorted(Path("run").glob("wandb/offline*/*.wandb")) for x in blocks(path)
    ]
    runs = [record.run for record in records if record.HasField("run")]
    assert {run.run_id for run in runs} == {one_script.read_config("run")["run_id"]}
    assert {"env_id", "exp_name"} < {item.key for item in runs[0].config.update}
    items = [item for record in records for item in record.history.item]
    steps = [int(item.value_json) for item in items if "global_step" in (item.key, *item.nested_key)]
    assert steps == [row["global_step"] for row in rows("run")]
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [0, 0]
    assert [record.artifact.type for record in records if record.HasField("artifact")] == ["model"]


def blocks(path):
    """The records of a W&B transaction log, which has LevelDB's framing after a 7-byte header."""
    data, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := 32768 - at % 32768) < 7:
            at += left
            continue
        size, part = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
        if part in (1, 4):  # whole, or the last piece
            yield record
            record = b""


@pytest.mark.parametrize(("start", "end"), [(b"", b"\r\n"), (b"\xef\xbb\xbf", b"")])
def test_a_log_that_an_editor_has_saved_keeps_its_rows(one_script, copies, start, end):
    log = Path("part/metrics.jsonl")
    log.write_bytes(start + b"\r\n".join(log.read_bytes().splitlines()) + end)
    train(one_script, "part")
    assert rows("part") == rows("whole")


def test_a_log_that_cannot_be_read_is_set_aside(one_script, copies):
    content = Path("part/metrics.jsonl").read_text().encode("utf-16")
    Path("part/metrics.jsonl").write_bytes(content)
    train(one_script, "part")
    assert [path.read_bytes() for path in Path("part").glob("damaged-metrics-*")] == [content]


@pytest.mark.slow
def test_a_budget_can_shrink_to_the_steps_that_are_done(one_script, copies):
    train(one_script, "part", "--stop-after-updates 4", updates=1000)
    assert train(one_script, "part")["updates"] == 4 and Path("part/result.json").exists()


def test_a_finished_runs_damaged_policy_is_written_again(one_script, copies):
    before = weights("whole")
    os.truncate("whole/policies/latest.npz", 100)
    train(one_script, "whole")
    assert_trees_close(weights("whole"), before)


def test_files_that_are_saved_again_with_sorted_keys_are_the_same_run(one_script, copies):
    config, log = Path("part/config.json"), Path("part/metrics.jsonl")
    config.write_text(json.dumps(json.loads(config.read_text()), sort_keys=True, indent=4) + "\n\n", "utf-8-sig")
    lines = [json.dumps(json.loads(line), sort_keys=True, separators=(",", ":")) for line in log.open()]
    log.write_text("\n".join(lines) + "\n\n", "utf-8-sig")
    one_script.main(["--run-dir", "part"])
    assert rows("part") == rows("whole") and not list(Path("part").glob("damaged-*"))


def test_auto_keeps_the_compute_type_that_the_run_recorded(one_script, copies):
    config = json.loads(Path("part/config.json").read_text()) | {"compute_dtype": "bfloat16"}  # as on a GPU
    Path("part/config.json").write_text(json.dumps(config))
    for typed, meant in {"auto": "bfloat16", "float32": "float32"}.items():
        assert tiny(one_script, f"--run-dir part --compute-dtype {typed}")[0].compute_dtype == meant


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/slurm/job/step", {"slurm/job/memory.max": "4096\n", "slurm/job/step/memory.max": "max\n"}),
        ("5:cpu:/other\n4:memory:/job\n0::/", {"memory/job/memory.limit_in_bytes": "4096\n"}),
    ],
)
def test_sizes_past_a_jobs_memory_limit_are_refused(one_script, monkeypatch, capsys, membership, limits):
    for name, text in {"membership": membership, **limits}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.setattr(memory, "MEMBERSHIP", Path("membership"))
    monkeypatch.setattr(memory, "GROUPS", Path())
    assert memory.available() == 4096
    assert "GiB, and this job has 0.0" in failure(one_script, capsys, tiny_flags(one_script), 2)


def test_an_empty_cache_variable_means_the_usual_place(one_script, monkeypatch):
    before = jax.config.jax_compilation_cache_dir
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    jax.config.update("jax_compilation_cache_dir", None)
    try:
        monkeypatch.setattr(one_script, "make_env", lambda *_: sys.exit(jax.config.jax_compilation_cache_dir))
        with pytest.raises(SystemExit, match=f"^{Path.home()}/.cache/nnx-rl$"):
            tiny(one_script)
    finally:
        jax.config.update("jax_compilation_cache_dir", before)


def test_a_resume_calls_no_unknown_function_that_a_config_names(one_script, copies, capsys):
    config = json.loads(Path("part/config.json").read_text()) | {"checksum": None}
    config["args"] |= {"env_id": "os:makedirs", "env_kwargs": {"name": "made"}}
    Path("part/config.json").write_text(json.dumps(config))
    assert "give it as --env-id" in failure(one_script, capsys, ["--run-dir", "part"], 2)
    assert not Path("made").exists()

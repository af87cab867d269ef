"""The guard: what its judge lets pass, what its samples show, and what a run does about a wrong kernel."""

import json
import threading
from pathlib import Path

import fused_step
import jax
import jax.numpy as jnp
import numpy as np
import planted
import pytest
from fused_step import environments, estimate, tap
from fused_step.comparison import Judge
from fused_step.faults import Origin, Report, read_report, write_report
from fused_step.guard import Guard
from helpers import assert_trees_close, failure, finish, forked, launch, rows, slow, tiny_flags, train, weights
from nnx_rl.commands import check_fused_step, evaluate, sweep
from nnx_rl.scripts import load_script
from test_processes import free_address

WARNING = "differs from the plain one by more than rounding"
LATE = "--env-id planted:late"


@pytest.fixture
def wrong_kernel(monkeypatch):
    """And `auto` takes it, though the step is tiny."""
    planted.plant(monkeypatch)
    monkeypatch.setattr(estimate, "MIN_OPERATIONS", 0)


def judged(step, inputs, outputs):
    """The judge and its fault, for a batch."""
    judge = Judge(step, jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), inputs))
    return judge, judge.fault_of(inputs, outputs)


def replayed(capsys, *words, status):
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        check_fused_step.main(["--replay", *map(str, words)])
        raise SystemExit(0)
    assert stop.value.code == status
    return capsys.readouterr().out


# ---- The judge ----


@pytest.mark.parametrize(
    ("change", "fields"),
    [
        (lambda x, n: (x * (1 + 2e-7), n), None),
        (lambda x, n: (x * 1.001, n), ["0"]),
        (lambda x, n: (x.at[3].set(jnp.nan), n), ["0"]),
        (lambda x, n: (x.at[4321].add(0.01), n), ["0"]),
        (lambda x, n: (x, n.at[5].add(1)), ["1"]),
    ],
)
def test_rounding_passes_and_one_wrong_step_in_thousands_does_not(change, fields):
    step = lambda x, n: (jnp.sin(100 * x), n + 1)  # which makes one ulp a hundred
    inputs = (jnp.linspace(1.1, 1.9, 5000), jnp.arange(5000))
    _, fault = judged(step, inputs, change(*step(*inputs)))
    assert (fault and fault.fields) == fields


def test_an_error_that_the_step_itself_amplifies_passes():
    x = np.linspace(1.1, 1.9, 1000, dtype="float32")
    judge, fault = judged(lambda x: jnp.sin(1000 * x), (x,), np.float32(np.sin(1000 * np.float64(x))))
    assert fault is None and judge.inexact_steps > 100 and judge.shaken_steps == 0


def test_a_threshold_that_rounding_crosses_passes_and_one_that_it_cannot_does_not():
    step = lambda x: jnp.int32(x * x > 2)
    x = np.float32([1.3, np.sqrt(2), 1.5])
    right = np.array(step(x))
    assert judged(step, (x,), right ^ np.int32([0, 1, 0]))[1] is None
    assert judged(step, (x,), right ^ np.int32([0, 1, 1]))[1].inputs == {"0": x[2]}


def test_so_it_is_with_a_random_draw_inside_loops_which_no_nudge_to_the_inputs_can_move():
    keys = jax.random.split(jax.random.key(0), 3)

    def draw(key):
        grow = lambda x: jax.lax.cond(x > 0, jnp.exp, jnp.cos, x)
        x = jax.lax.fori_loop(0, 1, lambda _, x: grow(x), jax.random.uniform(key))
        return jax.lax.while_loop(lambda x: x < 3, lambda x: x * 1.1, x)

    threshold = float(draw(keys[1]))
    step = lambda key: jnp.int32(draw(key) > threshold)
    right = np.array(jax.vmap(step)(keys))
    judge, fault = judged(step, (keys,), right ^ np.int32([0, 1, 0]))
    assert fault is None and judge.shaken_steps == 1
    assert judge.fault_of((keys,), right ^ np.int32([1, 0, 0])).fields == [""]


@pytest.mark.slow
def test_a_long_step_is_explained_by_a_few_of_its_operations_and_refuted_by_all(monkeypatch):
    monkeypatch.setattr("fused_step.comparison.FEW", 10)

    def step(key, kept):  # as a reset keeps its tally
        x = jax.random.uniform(key) + 1.1
        for _ in range(20):
            x = x * 1.001 + 0.001
        return 1000 * x % 1, kept

    keys = jax.random.split(jax.random.key(0), 40)
    kept = jnp.full(40, 0.3)
    rounded = np.array(jax.vmap(step)(keys, kept)[0]) + np.float32(1e-3)
    judge, fault = judged(step, (keys, kept), (rounded, kept))
    assert fault is None and judge.shaken_steps < 10 and list(judge.shaken) == [5]  # most shared their batches
    rounded[7] += 0.5
    assert judge.fault_of((keys, kept), (rounded, kept)).kernel["0"] == rounded[7] and 1 in judge.shaken


@pytest.mark.parametrize(
    ("step", "x", "wrong"),
    [
        (lambda x: jnp.arctan2(0.0 - (x - x), -x), 0.3, -np.pi),
        (lambda x: jnp.log(jnp.exp(x)), 100.5, np.inf),
        (lambda x: jnp.floor(x + 1), 2.0, 2.0),
    ],
)
def test_a_zero_s_sign_a_rewrite_and_a_count_are_not_rounding(step, x, wrong):
    assert judged(step, (np.float32([x]),), np.float32([wrong]))[1]


# ---- Samples ----


def tapped(step, args):
    kernel = environments.Kernel(step, Judge(step, args), "cpu")
    return kernel.tapped("a test")


def test_a_tap_keeps_the_inputs_and_outputs_of_active_rows_evenly_and_within_its_room():
    types = tuple(jax.ShapeDtypeStruct(shape, jnp.int32) for shape in [(), (3,)])
    fused, samples = tapped(lambda number, state: (state + number, number % 7 == 0), types)
    step = jax.jit(jax.vmap(fused.where))
    size = 2**14
    for first in range(0, 256 * size, size):
        numbers = np.arange(first, first + size, dtype="int32")
        result = step(numbers % 4 > 0, numbers, np.ones((size, 3), "int32"))
    jax.block_until_ready(result)
    (numbers, states), (after, sevens) = samples.take()
    assert len(set(numbers)) == len(numbers) == samples.capacity and samples.is_empty()
    assert (states == 1).all() and (after == 1 + numbers[:, None]).all() and (sevens == (numbers % 7 == 0)).all()
    assert {*(numbers % 4)} == {1, 2, 3}
    assert np.bincount(numbers // (32 * size)).min() > samples.capacity / 16  # in each eighth of the time
    assert np.bincount(numbers % size // (size // 8)).min() > samples.capacity / 16  # and of the batch


def test_two_runs_of_one_kernel_keep_their_samples_apart_and_a_program_outlives_its_tap():
    step = lambda x: x + 41
    (first, first_tap), (_, second_tap) = (tapped(step, (jax.ShapeDtypeStruct((), jnp.int32),)) for _ in range(2))
    program = jax.jit(jax.vmap(first)).lower(np.arange(3)).compile()
    assert program(np.arange(3)).tolist() == [41, 42, 43]
    assert first_tap.take().inputs[0].tolist() == [0, 1, 2] and second_tap.is_empty()
    text = first_tap.source.text
    del first, first_tap
    assert tapped(step, (jax.ShapeDtypeStruct((), jnp.int32),))[1].source.text == text  # so XLA's cache serves it
    assert program(np.arange(3)).tolist() == [41, 42, 43]


def test_only_a_call_that_waits_waits_for_a_check_and_a_check_that_breaks_is_a_fault(one_script, monkeypatch):
    env = fused_step.accelerate(one_script.make_env("planted:board"), "on", 4, print)
    may_go_on = threading.Event()

    def held(self, samples):
        assert may_go_on.wait(60)
        raise MemoryError("no room")

    monkeypatch.setattr(Judge, "fault_in", held)
    keys = jax.random.split(jax.random.key(0), 4)
    state = jax.jit(jax.vmap(lambda key: env.advance(key, env.start(key), env.no_action)))(keys)
    assert env.kernel_faults(jax.block_until_ready(state), False) == env.kernel_faults(state, False) == {}
    may_go_on.set()
    verdict = {"the fused step cannot be checked (MemoryError: no room)": True}
    assert env.kernel_faults(None, True) == env.kernel_faults(None, False) == verdict


# ---- Runs ----


@pytest.mark.slow
def test_a_fault_after_100_000_steps_is_caught_and_the_run_finishes_on_the_plain_step(wrong_kernel, capsys):
    script = load_script("ppo_nnx")
    flags = f"{LATE} --env-kwargs after 1600 max_steps_in_episode 9999 --num-envs 64 --num-steps 64"
    flags += " --update-epochs 1 --total-timesteps 163840"  # 40 updates, and the fault begins with the 26th
    seen = []
    args = script.parse_args([*tiny_flags(script, f"{flags} --fused-step auto"), "--run-dir", "run"])
    assert script.train(args, lambda row, state: seen.append(row["global_step"]))["updates"] == 40
    output = capsys.readouterr().out
    assert output.count(WARNING) == 1 and "Resuming after update 20." in output and seen.count(21 * 4096) == 2
    (file,) = Path("run").glob("kernel-fault-*.npz")
    config = script.read_config("run")
    assert config["kernel_faults"] == [file.name] and config["fused"] is False and str(file) in output
    assert read_report(file).fault.inputs["1.state.time"] * 64 > 100_000

    train(script, "plain", flags)
    assert rows("run") == [pytest.approx(row, rel=1e-3, abs=1e-4) for row in rows("plain")]
    assert "1.reward: the plain step gives" in replayed(capsys, file, status=1)


@pytest.mark.parametrize(("env_id", "method"), slow(("late", "step"), ("in_reset", "reset")))
def test_on_stops_at_a_fault_before_anything_is_saved(wrong_kernel, capsys, env_id, method):
    script = load_script("ppo_nnx")
    message = failure(script, capsys, tiny_flags(script, f"--env-id planted:{env_id} --fused-step on --run-dir a"), 1)
    assert f"the fused {method} {WARNING}" in message
    (file,) = Path("a").rglob("*.npz")
    assert f"--replay {file.resolve()}" in message
    assert f"A {method} of planted:{env_id}" in replayed(capsys, file, status=1)


@pytest.mark.slow
def test_a_fault_is_caught_in_a_generation_of_es(wrong_kernel, es, capsys):
    train(es, "run", f"{LATE} --fused-step auto")
    assert WARNING in capsys.readouterr().out
    train(es, "plain", LATE)
    assert rows("run") == rows("plain")


@pytest.mark.slow
def test_a_fault_is_caught_at_a_value_that_only_a_curriculum_reaches(wrong_kernel, capsys):
    diff = """\
-    envs = jax.vmap(env.start)(jax.random.split(env_key, args.num_envs))
+    envs = jax.vmap(env.start)(jax.random.split(env_key, args.num_envs), params={"level": jnp.zeros(args.num_envs)})
@@
-    envs = begin_rollout(env, state.actors.envs, args.num_steps, begin_key)
+    params = {"level": jnp.full(args.num_envs, state.updates / 2, jnp.float32)}
+    envs = begin_rollout(env, state.actors.envs._replace(params=params), args.num_steps, begin_key)
"""
    train(forked(load_script("ppo_nnx"), diff), "run", "--env-id planted:at_a_level --fused-step auto")
    output = capsys.readouterr().out
    assert WARNING in output and "Resuming after update 2." in output
    (file,) = Path("run").glob("kernel-fault-*.npz")
    assert read_report(file).fault.inputs["1.params.level"] == 1
    assert "still differs" in replayed(capsys, file, status=1)


@pytest.mark.slow
def test_a_fault_that_only_evaluation_reaches_is_caught_there(wrong_kernel, one_gradient_script, capsys):
    script = one_gradient_script
    flags = f"{LATE} --env-kwargs after 40 max_steps_in_episode 80"  # training takes 32 steps of each episode
    result = train(script, "run", f"{flags} --fused-step auto --eval-episodes 4")
    output = capsys.readouterr().out
    assert WARNING in output and "Resuming after update 4." in output

    train(script, "fused", f"{flags} --fused-step auto")
    evaluate.main(["fused", "--episodes", "4", "--env-kwargs", "after", "41"])
    output = capsys.readouterr().out
    assert WARNING in output and f"{result['eval/episodic_return']:.7g}" in output
    (file,) = Path("fused").glob("kernel-fault-*.npz")
    assert read_report(file).origin.env_kwargs == {"after": 41, "max_steps_in_episode": 80}
    with pytest.raises(RuntimeError, match=WARNING):
        evaluate.main(["fused", "--episodes", "4", "--env-kwargs", "after", "41", "--fused-step", "on"])


@pytest.mark.slow
def test_a_fault_is_caught_in_a_sweep(wrong_kernel, one_script, capsys):
    for mode in ("auto", "off"):
        flags = tiny_flags(one_script, f"{LATE} --fused-step {mode} --run-dir {mode}")
        sweep.main([one_script.__file__, "--seeds", "2", *flags])
        assert capsys.readouterr().out.count(WARNING) == (mode == "auto")
    assert one_script.read_config("auto")["kernel_faults"] and rows("auto/seed-2") == rows("off/seed-2")


@pytest.mark.slow
def test_processes_agree_on_a_fault_that_one_of_them_finds():
    Path("one.py").write_text(
        "import sys, jax\n"
        "from fused_step.guard import Guard\n"
        f"jax.distributed.initialize({free_address()!r}, 2, int(sys.argv[1]))\n"
        "guard = Guard(None, None, None)\n"
        "before = guard.faults(None, False)\n"
        "guard.found = 'wrong' if jax.process_index() else None\n"
        "print('verdicts', before, *guard.faults(None, False).values(), *guard.faults(None, True).values())\n"
    )
    for process in [launch("one.py", number) for number in range(2)]:
        assert "verdicts {} True True" in finish(process)


@pytest.mark.parametrize("name", slow("ppo_nnx", "es_nnx"))
def test_a_guard_that_passes_changes_no_bit_and_no_ended_episode_is_stepped(name, monkeypatch):
    script = load_script(name)
    checked = []
    fault_in = Judge.fault_in
    monkeypatch.setattr(Judge, "fault_in", lambda self, samples: checked.append(samples) or fault_in(self, samples))
    flags = "--env-id planted:board --fused-step on --eval-episodes 5"
    guarded = train(script, "guarded", flags)
    assert sum(len(samples.inputs[0]) for samples in checked) > 50

    checked.clear()
    monkeypatch.setattr(environments.Kernel, "tapped", lambda self, use: (self.fused, None))
    monkeypatch.setattr(Guard, "faults", lambda *_: {})
    bare = train(script, "bare", flags)
    assert not checked and rows("guarded") == rows("bare") and guarded | {"wall_time": 0} == bare | {"wall_time": 0}
    assert_trees_close(weights("guarded"), weights("bare"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "env_id", "seeds", "found"),
    [
        ("ppo_nnx", "in_reset", 2, "reset"),
        ("es_nnx", "late", 0, "step"),
        ("ppo_nnx", "board", 0, None),
    ],
)
def test_on_a_gpu_the_policy_plays_on_from_the_run_s_rows(wrong_kernel, monkeypatch, name, env_id, seeds, found):
    monkeypatch.setattr(environments, "has_taps", lambda: False)
    monkeypatch.setattr(tap.Tap, "__init__", lambda *_: pytest.fail("a GPU has no taps"))
    script = load_script(name)
    flags = tiny_flags(script, f"--env-id planted:{env_id} --fused-step auto --eval-episodes 2 --run-dir run")
    sweep.main([script.__file__, "--seeds", str(seeds), *flags]) if seeds else script.main(flags)
    assert [read_report(file).method for file in Path("run").glob("kernel-fault-*")] == ([found] if found else [])


# ---- The file ----


def a_fault(script, env_id="planted:board"):
    """The file of a step that the kernel takes rightly."""
    env = script.make_env("planted:board")
    keys = jax.random.split(jax.random.key(0), 1)
    args = (keys, jax.vmap(env.start)(keys), np.zeros((1, 1), "int32"))
    envs, outcome = jax.vmap(env.advance)(*args)
    _, fault = judged(env.advance, args, (envs, outcome._replace(done=~outcome.done)))
    return write_report(Path("sent"), Report(Origin(env_id, {}, 3), "step", fault))


def test_a_replay_says_when_the_kernel_is_right_and_refuses_what_a_stranger_may_send(one_script, capsys):
    file = a_fault(one_script)
    assert "now equals the plain step" in replayed(capsys, file, status=0)
    with np.load(file) as opened:
        arrays = dict(opened)
    about = json.loads(arrays["about"].item())
    naming = lambda env_id, **kwargs: {"about": json.dumps(about | {"env_id": env_id, "env_kwargs": kwargs})}
    for changes, message in [
        (naming("os:mkdir", path="made"), "pass --trust"),
        (naming("planted:late"), "does not fit planted:late as it is today, in 1.state.label"),
        ({"inputs/2": np.array([print], object)}, "cannot be read as a kernel fault"),
        ({"about": "[]"}, "cannot be read as a kernel fault"),
    ]:
        np.savez("sent/edited.npz", **arrays | changes)
        with pytest.raises(ValueError, match=message):
            check_fused_step.main(["--replay", "sent/edited.npz"])
    assert not Path("made").exists()

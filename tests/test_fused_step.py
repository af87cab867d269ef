"""The fused step on real environments, inside JAX's transformations, and from the scripts."""

import copy
import itertools
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import fused_step
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy_envs
from fused_step import estimate, selection
from fused_step.comparison import Judge
from helpers import assert_trees_close, failure, finish, launch, rows, slow, tiny_flags, train, weights
from measuring import kernels
from nnx_rl.commands import check_fused_step, evaluate, sweep

SMALL = [
    "CartPole-v1",
    "Acrobot-v1",
    "Pendulum-v1",
    "MountainCar-v0",
    "MountainCarContinuous-v0",
    "ssl/GoToPose",
    "ssl/ShootReal",
]
MINATAR = [f"{game}-MinAtar" for game in ("Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders")]


@pytest.mark.parametrize("env_id", [*SMALL[:3], *slow(*SMALL[3:], *MINATAR, "craftax-classic")])
def test_an_environment_equals_its_own_step(one_script, env_id):
    found = check_fused_step.check(one_script.make_env(env_id), "cpu", rows=8, steps=120, scene_steps=1000)
    assert not found.fault, found.fault.fields


@pytest.mark.slow
@pytest.mark.parametrize("target", ["warp", "rows"])
@pytest.mark.parametrize("env_id", ["ssl/ShootReal", "Asterix-MinAtar", "Seaquest-MinAtar"])
def test_the_other_targets_do_too(one_script, env_id, target):
    found = check_fused_step.check(one_script.make_env(env_id), target, rows=4, steps=60, scene_steps=1000)
    assert found.judge.inexact_steps == 0, found.fault


@pytest.mark.slow
@pytest.mark.parametrize("target", ["warp", "cpu"])
def test_craftax_equals_its_own_step_at_every_action_floor_and_achievement(one_script, target):
    found = check_fused_step.check(one_script.make_env("craftax"), target, rows=32, steps=400, scene_steps=2)
    assert found.judge.inexact_steps == 0, found.fault
    assert (found.actions, found.floors, found.achievements) == ({*range(43)}, {*range(9)}, {*range(67)})


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["positional", "spring", "generalized", "mjx", "playground"])
def test_each_physics_backend_equals_its_own_step_up_to_rounding(one_script, backend):
    name = ("playground/CartpoleBalance",) if backend == "playground" else ("brax/hopper", {"backend": backend})
    found = check_fused_step.check(one_script.make_env(*name), "cpu", rows=16, steps=100, scene_steps=50)
    assert not found.fault, found.fault.fields


def walk(key, state, action):
    state = state.at[action].add(jax.random.randint(key, (), 0, 9))
    return state, state.sum()


def start(key):
    return jax.random.randint(key, (300,), 0, 9)


def random_action(key):
    return jax.random.randint(key, (), 0, 300)


def test_it_works_alone_and_inside_scan_and_nested_vmap():
    def rollout(step, key):
        keys = jax.random.split(key, (5, 4))
        advance = lambda state, keys: jax.vmap(step, (0, 0, None))(keys, state, 7)
        return jax.lax.scan(advance, jax.vmap(start)(keys[0]), keys), step(key, start(key), 3)

    keys = jax.random.split(jax.random.key(0), 3)
    assert "custom_call" in jax.jit(jax.vmap(partial(rollout, fused_step.fuse(walk)))).lower(keys).as_text()
    assert_trees_close(*(jax.jit(jax.vmap(partial(rollout, step)))(keys) for step in (fused_step.fuse(walk), walk)))


def test_it_takes_keyword_arguments():
    key = jax.random.key(0)
    assert_trees_close(fused_step.fuse(walk)(key, action=3, state=start(key)), walk(key, start(key), 3))


@pytest.mark.parametrize("target", ["vectors", "rows", "warp"])
def test_rows_that_sit_out_keep_their_state_and_give_zeros(target):
    keys = jax.random.split(jax.random.key(0), 37)
    args = (keys, jax.vmap(start)(keys), jax.vmap(random_action)(keys))
    state, total = jax.vmap(walk)(*args)
    for active in (np.arange(37) % 3 == 1, np.zeros(37, bool)):
        expected = (jnp.where(active[:, None], state, args[1]), total * active)
        assert_trees_close(jax.vmap(fused_step.fuse(walk, target).where)(active, *args), expected)


@pytest.mark.parametrize("target", ["cpu", "warp"])
def test_replaced_rows_match_numpy(target):
    random = np.random.default_rng(0)
    make = lambda count: [random.random((2, count, 3, 30), "float32"), random.random((2, count, 7)) < 0.5]
    old, fresh, source = make(9), make(4), random.integers(-4, 4, (2, 9))
    result = jax.jit(jax.vmap(partial(fused_step.replace_rows, target=target)))(old, fresh, source)
    for batch, row in np.argwhere(source >= 0):
        for before, new in zip(old, fresh, strict=True):
            before[batch, row] = new[batch, source[batch, row]]
    assert_trees_close(result, old)


def test_the_fallback_unrolls_nested_loops_and_keeps_the_result():
    inner = jax.jit(lambda x: jax.lax.scan(lambda c, y: (c * y + 1, c), x, jnp.arange(3))[0])
    step = lambda x: {"x": jax.lax.scan(lambda c, _: (inner(c) + c, None), x, length=4)[0]}
    assert fused_step.unroll(step)(2) == step(2)
    assert ["while" in jax.jit(f).lower(2).as_text() for f in (step, fused_step.unroll(step))] == [True, False]


def chosen(env, mode="auto", rows=64):
    """Whether the kernel is taken, and the one line that says so."""
    lines = []
    result = fused_step.accelerate(env, mode, rows, lines.append)
    (line,) = lines
    assert "\n" not in line and "times" not in line and line.startswith("The fused step is used") == result.fused
    return result.fused, line


def paying(script, reward):
    return script.Env("toy", *toy_envs.variant(reward=lambda self, state, action: reward(state.label))())


@pytest.mark.parametrize(
    ("env_id", "takes"),
    [
        ("CartPole-v1", False),
        ("Breakout-MinAtar", True),
        *slow(*((x, True) for x in [MINATAR[0], *MINATAR[2:], "ssl/GoToPose"])),
    ],
)
def test_the_estimate_agrees_with_the_recorded_speeds(one_script, env_id, takes):
    env = one_script.make_env(env_id)
    work = Judge(env.advance, selection.step_types(env)).work
    assert [estimate.objection(work, rows) is None for rows in (4, 64, 4096)] == [takes] * 3


def test_auto_declines_matrix_products_and_empty_lanes(one_script, takes_tiny_steps):
    takes_tiny_steps(True)
    dense = paying(one_script, lambda x: (jnp.full(200, x) @ np.tri(200, dtype="float32")).sum())
    assert "mostly matrix products" in chosen(dense)[1]
    wide = paying(one_script, lambda x: jnp.sin(x * jnp.arange(50_000)).sum())
    assert "a batch of 1 would leave" in chosen(wide, rows=1)[1]


def test_the_choice_reads_no_clock_and_compiles_no_plain_step(one_script, monkeypatch):
    monkeypatch.setattr(Judge, "run", lambda *_: pytest.fail("training would wait for the plain step"))
    envs = [one_script.make_env(name) for name in ("Acrobot-v1", "CartPole-v1")]
    for tick in (1e-9, 1e3):
        monkeypatch.setattr(time, "perf_counter", itertools.count(0, tick).__next__)
        assert [chosen(env, rows=4)[0] for env in envs] == [True, False]


@pytest.mark.parametrize(
    ("proven", "reward", "words"),
    [
        (False, lambda x: x, "not used: it is not yet fully checked on a GPU"),
        (True, lambda x: x, "is used"),
        (True, lambda x: jnp.fft.fft(jnp.full(2, x))[0].real, "not used: it does not cover"),
    ],
)
def test_auto_on_a_gpu_takes_only_a_proven_kernel(one_script, monkeypatch, proven, reward, words):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(selection, "default_target", lambda: "cpu")
    monkeypatch.setattr(selection, "PROVEN_ON_A_GPU", proven)
    assert words in chosen(paying(one_script, reward))[1]


def test_the_plain_step_on_a_gpu_is_unrolled_and_keeps_an_ended_episode_as_it_was(one_script, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    env = paying(one_script, lambda x: jax.lax.scan(lambda x, _: (jnp.sin(x), None), x, length=3)[0])
    plain = fused_step.accelerate(env, "off", 4, pytest.fail)
    key = jax.random.key(0)
    envs = env.start(key)
    args = (True, key, envs._replace(state=envs.state.replace(time=jnp.int32(4))), env.no_action)
    assert ["while" in jax.jit(each.advance_if).lower(*args).as_text() for each in (env, plain)] == [True, False]
    after, outcome = plain.advance_if(*args)
    assert outcome.done and after.state.time == 4


def test_accelerate_changes_nothing_and_its_result_may_be_copied(one_script):
    env = one_script.make_env("toy_envs:clock")
    env.play = "compiled with the plain step"
    before = dict(vars(env))
    for mode in ("on", "off"):
        result = fused_step.accelerate(env, mode, 4, print, "absent")
        twin = copy.copy(result)
        twin.kernel_faults = None
        assert vars(env).keys() == before.keys() and all(vars(env)[name] is x for name, x in before.items())
        assert twin.fused is (mode == "on") and twin.id == env.id and not hasattr(twin, "play")
        assert result.kernel_faults(None, True) == {} and not Path("absent").exists()


def test_the_plain_environment_replaces_rows_as_the_script_does(one_script):
    env = one_script.make_env("toy_envs:pooled")
    random = np.random.default_rng(0)
    args = ({"x": random.random((130, 3))}, {"x": random.random((9, 3))}, random.integers(-9, 9, 130).clip(-1))
    plain = fused_step.accelerate(env, "off", 130, pytest.fail)
    assert_trees_close(jax.jit(plain.replace_rows)(*args), jax.jit(env.replace_rows)(*args))


def test_a_script_of_an_earlier_release_is_told_how_to_get_the_kernel():
    env = SimpleNamespace(fused=False)
    assert "nnx-rl sync_scripts" in chosen(env)[1] and vars(env) == {"fused": False}
    with pytest.raises(RuntimeError, match="nnx-rl sync_scripts"):
        fused_step.accelerate(env, "on", 4, print)


@pytest.fixture
def takes_tiny_steps(monkeypatch):
    return lambda takes: monkeypatch.setattr(estimate, "MIN_OPERATIONS", 0 if takes else 10**9)


@pytest.mark.slow
@pytest.mark.parametrize(("first", "later"), [(True, False), (False, True)])
def test_a_run_keeps_the_step_that_auto_first_chose_and_resumes_exactly(one_script, takes_tiny_steps, first, later):
    takes_tiny_steps(first)
    train(one_script, "whole", "--fused-step auto")
    train(one_script, "resumed", "--fused-step auto --stop-after-updates 2")
    takes_tiny_steps(later)
    train(one_script, "resumed", "--fused-step auto")
    assert one_script.read_config("resumed")["fused"] is first
    assert_trees_close(weights("resumed"), weights("whole"))


@pytest.mark.slow
def test_a_sweep_and_its_evaluation_take_the_kernel(script, takes_tiny_steps, capsys):
    takes_tiny_steps(True)
    for mode in ("auto", "off"):
        flags = tiny_flags(script, f"--eval-episodes 4 --fused-step {mode} --run-dir {mode}")
        sweep.main([script.__file__, "--seeds", "2", *flags])
        assert script.read_config(f"{mode}/seed-2")["fused"] is (mode == "auto")
    assert_trees_close(weights("auto/seed-2"), weights("off/seed-2"), 1e-4)
    for flags, fused in (([], True), (["--fused-step", "off"], False)):
        capsys.readouterr()
        evaluate.main(["auto/seed-2", "--episodes", "4", *flags])
        assert ("The fused step is used" in capsys.readouterr().out) is fused


@pytest.mark.slow
def test_without_a_compiler_a_run_goes_on_and_says_why(one_script, takes_tiny_steps, monkeypatch, capsys):
    takes_tiny_steps(True)
    train(one_script, "begun", "--fused-step auto --stop-after-updates 1")
    monkeypatch.setenv("CXX", "no-such-compiler")
    for run_dir in ("new", "begun"):
        capsys.readouterr()
        assert train(one_script, run_dir, "--fused-step auto")["updates"] == 4
        (line,) = [line for line in capsys.readouterr().out.splitlines() if "fused step" in line]
        assert "there is no no-such-compiler. Install g++" in line
        assert ("rounding changes" in line) == (run_dir == "begun")
    assert "no no-such-compiler" in failure(one_script, capsys, tiny_flags(one_script, "--fused-step on"), 2)


@pytest.mark.slow
def test_a_run_may_change_the_flag_and_equals_a_plain_one(script):
    train(script, "plain", "--fused-step off")
    train(script, "mixed", "--fused-step off --stop-after-updates 1")
    train(script, "mixed", "--fused-step on")
    assert script.read_config("mixed")["args"]["fused_step"] == "on"
    assert [script.read_config(name)["fused"] for name in ("plain", "mixed")] == [False, True]
    assert_trees_close(weights("mixed"), weights("plain"), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("env_id", ["toy_envs:pooled", "toy_envs:bounded"])
def test_two_devices_equal_the_plain_step_with_a_pool_of_worlds_or_fused_resets(one_gradient_script, env_id):
    for mode in ("on", "off"):
        flags = tiny_flags(one_gradient_script, f"--env-id {env_id} --fused-step {mode} --run-dir {mode}")
        finish(launch(one_gradient_script.__file__, *flags, devices=2))
        assert one_gradient_script.read_config(mode)["fused"] is (mode == "on")
    assert rows("on") == [pytest.approx(row, rel=1e-4, abs=1e-5) for row in rows("off")]
    assert any(row["charts/episodes"] for row in rows("on"))


def test_on_is_an_error_for_a_step_that_is_not_covered(one_script, capsys):
    flags = tiny_flags(one_script, "--env-id gymnasium/CartPole-v1 --fused-step on")
    assert "does not cover the operation pure_callback" in failure(one_script, capsys, flags, 2)


def test_kernels_and_bytes_are_counted_through_nested_loops():
    hlo = """
%inner (p: f32[]) -> f32[] {
  %a = (bf16[4,8]{1,0}, s8[1000]{0}) custom-call(%p), custom_call_target="__cublas$gemm"
  ROOT %b = pred[5]{0} copy(%a)
}
%outer (p: f32[]) -> f32[] {
  %c = f32[] while(%p), condition=%test, body=%inner, backend_config={"known_trip_count":{"n":"3"}}
}
ENTRY %main (p: f32[]) -> f32[] {
  %d = f32[2,2]{1,0} fusion(%p), kind=kLoop
  %e = f32[] bitcast(%d)
  %f = f32[] while(%e), condition=%test, body=%outer, backend_config={"known_trip_count":{"n":"7"}}
}
"""
    found = [(loop.times, [each[2:] for each in loop.launches]) for loop in kernels.loops(hlo)]
    assert found == [(1, [(16, 0)]), (7, []), (21, [(64, 1000), (5, 0)])]

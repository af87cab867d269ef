"""The fused step on real environments, inside JAX's transformations, and from the scripts."""

from functools import partial

import check_fused_step
import fused_step
import jax
import jax.numpy as jnp
import kernels
import numpy as np
import pytest
from fused_step import selection
from fused_step.launch import cpu_target
from helpers import assert_trees_close, failure, finish, launch, rows, tiny_flags, train, weights

SMALL = [
    "CartPole-v1",
    "Acrobot-v1",
    "Pendulum-v1",
    "MountainCar-v0",
    "MountainCarContinuous-v0",
    "ssl/GoToPose",
    "ssl/ShootReal",
]
MINATAR = [f"{game}-MinAtar" for game in ("Asterix", "Breakout", "Freeway", "SpaceInvaders")]


@pytest.mark.parametrize("env_id", [*SMALL, *MINATAR, "craftax-classic"])
def test_an_environment_equals_its_own_step(one_script, env_id):
    found = check_fused_step.check(one_script.make_env(env_id), "warp", rows=8, steps=120, scene_steps=1000)
    assert found.differing_steps == 0, found.differing_fields


def test_craftax_equals_its_own_step_at_every_action_floor_and_achievement(one_script):
    found = check_fused_step.check(one_script.make_env("craftax"), "warp", rows=32, steps=400, scene_steps=2)
    assert found.differing_steps == 0, found.differing_fields
    assert (found.actions, found.floors, found.achievements) == ({*range(43)}, {*range(9)}, {*range(67)})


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
    assert_trees_close(*(jax.jit(jax.vmap(partial(rollout, step)))(keys) for step in (fused_step.fuse(walk), walk)))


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


def test_the_start_up_comparison_catches_a_wrong_kernel_and_is_cached(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert "equal to it in 8,192 of 8,192" in fused_step.select("on", walk, start, random_action).note
    with monkeypatch.context() as patch:
        patch.setattr(selection, "compare", None)
        assert fused_step.select("on", walk, start, random_action).replace_rows
    monkeypatch.setitem(fused_step.source.EXPRESSIONS, "add", "{0} - {1}")
    with pytest.raises(RuntimeError, match="differs from the plain step"):
        fused_step.select("on", walk, start, random_action)


@pytest.mark.parametrize(
    ("proven", "step", "seconds", "words"),
    [
        (False, walk, 0.5, "not used: it has not yet been run on a real GPU"),
        (True, walk, 0.5, "is used: it is 2 times"),
        (True, walk, 2.0, "not used: it is 0.5 times"),
        (True, lambda key, state, action: (jnp.sort(state), 0), 0.5, "not used: it does not cover sort"),
    ],
)
def test_auto_on_a_gpu_takes_only_a_proven_and_faster_kernel(monkeypatch, tmp_path, proven, step, seconds, words):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(selection, "default_target", lambda: "cpu")
    monkeypatch.setattr(selection, "PROVEN_ON_A_GPU", proven)
    monkeypatch.setattr(selection, "compare", lambda *_: selection.Comparison(100, 0, [], 1.0, seconds))
    chosen = fused_step.select("auto", step, start, random_action)
    assert words in chosen.note and "\n" not in chosen.note and bool(chosen.replace_rows) == words.startswith("is used")


def test_a_missing_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match="there is no no-such-compiler"):
        cpu_target("// never built")


def test_a_run_may_change_the_flag_and_equals_a_plain_one(script):
    train(script, "plain", "--fused-step off")
    train(script, "mixed", "--fused-step off --stop-after-updates 1")
    train(script, "mixed", "--fused-step on")
    assert script.read_config("mixed")["args"]["fused_step"] == "on"
    assert_trees_close(weights("mixed"), weights("plain"), 1e-4)


def test_two_devices_with_a_pool_of_worlds_equal_the_plain_step(one_gradient_script):
    for mode in ("on", "off"):
        flags = tiny_flags(one_gradient_script, f"--env-id toy_envs:pooled --fused-step {mode} --run-dir {mode}")
        finish(launch(one_gradient_script.__file__, *flags, devices=2))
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

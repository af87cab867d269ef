"""The compiler's verifier, its dump and its errors, and steps that are awkward to schedule."""

import re
from pathlib import Path

import fused_step
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fused_step import build, kernel, lowering
from fused_step.emitters.text import OPERATORS
from fused_step.schedule import Put, Repeat
from helpers import assert_trees_close, slow
from jax import lax
from random_programs import swapped
from test_fused_rules import assert_same, draw


def source_for(function, *args):
    return kernel.lower(function, "vectors", args, {}).source.text


def step_source(env):
    key = jax.random.key(0)
    return source_for(env.advance, key, jax.eval_shape(env.start, key), env.no_action)


def test_swapped_cells_can_be_summed_also_in_a_while_loop():
    def function(a, i, j):
        looped = lax.while_loop(lambda c: c[0] < i % 5, lambda c: (c[0] + 1, swapped(c[1], c[0], j)), (0, a))[1]
        return swapped(a, i, j).sum(), looped, looped.sum()

    random = np.random.default_rng(0)
    assert_same(function, draw(random, "int32", 12), *random.integers(12, size=(2, 21), dtype="int32"))


def test_a_loop_of_two_trips_computes_its_last_results_once():
    def function(x):
        def trip(carry, _):
            for _ in range(300):  # too long to be unrolled
                carry = (carry[0] * 3 + 1, carry[0] - 1)
            return carry, None

        return lax.scan(trip, (x, x), length=2)[0]

    assert_same(function, np.arange(5, dtype="int32"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [("playground/PendulumSwingup",), ("brax/reacher", {"backend": "mjx"}), ("Snake-misc",)]
)
def test_an_environment_has_a_kernel(one_script, name):
    assert build.library(step_source(one_script.make_env(*name))).exists()


@pytest.mark.slow
def test_a_step_that_compares_all_pairs_stays_in_loops(one_script):
    assert step_source(one_script.make_env("jumanji/BinPack-v2")).count("\n") < 60_000


def first(statements, kind):
    return next(x for x in statements if isinstance(x, kind))


def use_before_definition(statements):
    statements.reverse()


def use_outside_its_loop(statements):
    put = first(statements, Put)
    put.cell = put.cell._replace(value=first(statements, Repeat).body[-1])


def definition_twice(statements):
    statements.insert(0, statements[0])


def operands_of_other_types(statements):
    first(statements, Repeat).body[-1].dtype = np.dtype("int32")


def write_of_another_type(statements):
    first(statements, Put).memory.dtype = np.dtype("int32")


def write_outside_its_memory(statements):
    first(statements, Put).memory.size = 0


def read_of_nothing(statements):
    statements[0].data.buffer = None


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (use_before_definition, "is used where it is not defined"),
        (use_outside_its_loop, "is used where it is not defined"),
        (definition_twice, "is defined twice"),
        (operands_of_other_types, "makes int32 of float32"),
        (write_of_another_type, "memory of another type"),
        (write_outside_its_memory, "outside its memory"),
        (read_of_nothing, "read before it is written"),
    ],
)
def test_the_verifier_stops_a_damaged_schedule_and_says_whose_fault_it_is(monkeypatch, tmp_path, damage, words):
    schedule = lowering.schedule

    def damaged(writes):
        statements = schedule(writes)
        damage(statements)
        return statements

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(lowering, "schedule", damaged)
    with pytest.raises(RuntimeError, match=f"fault in nnx-rl's kernel compiler, not in the environment.*{words}"):
        source_for(lambda s, x: [s + jnp.sin(x).sum()], jnp.ones(()), jnp.ones(300))


def test_source_that_does_not_compile_is_our_fault(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setitem(OPERATORS, "add", "plus")
    with pytest.raises(RuntimeError, match="fault in nnx-rl's kernel compiler.*rejects the kernel"):
        fused_step.fuse(lambda x: x + 1)(1.0)


def test_the_dump_has_the_graph_and_the_source_even_of_a_cached_kernel(monkeypatch, capsys):
    function = lambda x: jnp.sin(x).sum()
    source = source_for(function, jnp.ones(300))
    monkeypatch.setenv("FUSED_STEP_DUMP", "dumps/here")
    assert source_for(function, jnp.ones(300)) == source
    cc, graph = sorted(Path("dumps/here").iterdir())
    assert cc.read_text() == source and str(graph) in capsys.readouterr().err
    assert re.search(r"= add of (%\d+) for %\d+ < 300:\n.* = buffer2\[.*\n  \1: float32 = sin\(", graph.read_text())


def test_where_keeps_the_state_when_it_is_not_the_first_result():
    step = lambda key, state, action: (state.sum(), state + action)
    args = (jax.random.split(jax.random.key(0), 2), jnp.ones((2, 3)), jnp.ones((2, 3)))
    total, state = jax.vmap(fused_step.fuse(step).where)(jnp.array([True, False]), *args)
    assert total.tolist() == [3, 0] and state.tolist() == [[2] * 3, [1] * 3]


def test_where_does_not_guess_between_results_of_the_states_shape():
    step = lambda key, state, action: (state * 10, state + action)
    args = (jax.random.split(jax.random.key(0), 2), jnp.ones(2), jnp.ones(2))
    active = jnp.array([True, False])
    with pytest.raises(ValueError, match=r"cannot tell .* state=\(1, 0\) or state=\(1, 1\)"):
        jax.vmap(fused_step.fuse(step).where)(active, *args)
    with pytest.raises(ValueError, match="must name an argument and a result"):
        jax.vmap(fused_step.fuse(step, state=(0, 1)).where)(active, *args)
    obs, state = jax.vmap(fused_step.fuse(step, state=(1, 1)).where)(active, *args)
    assert obs.tolist() == [10, 0] and state.tolist() == [2, 1]


@pytest.mark.parametrize("target", ["vectors", *slow("warp")])
def test_a_step_prints_what_it_reaches_in_its_active_rows(target, capsys):
    def step(key, state):
        jax.debug.print("start {}", state)
        count = lambda k, total: (jax.debug.print("trip {k} {total}", k=k, total=total), total + state)[1]
        lax.cond(state > 2, lambda: jax.debug.print("large"), lambda: None)
        return jax.jit(lambda: lax.fori_loop(0, 2, count, jax.nn.relu(state)))()

    args = (jax.random.split(jax.random.key(0), 3), jnp.array([1, 5, 3]))
    states = jax.jit(jax.vmap(fused_step.fuse(step, target).where))(jnp.array([True, False, True]), *args)
    assert_trees_close(states, np.int32([3, 5, 9]))
    jax.effects_barrier()
    lines = ["large", "start 1", "start 3", "trip 0 1", "trip 0 3", "trip 1 2", "trip 1 6"]
    assert sorted(capsys.readouterr().out.splitlines()) == lines


@pytest.mark.slow
def test_layers_that_each_blend_a_window_of_the_last_do_not_double_the_kernel():
    def function(image, places):
        for place in places:
            window = lax.dynamic_slice(image, place, (7, 7))
            image = lax.dynamic_update_slice(image, window * 3 + 1, place)
        return image[:7, :7] + 1

    random = np.random.default_rng(0)
    image, places = draw(random, "int32", 30, 30), random.integers(9, size=(21, 16, 2), dtype="int32")
    assert source_for(lambda x, i: function(-x, i), image[0], places[0]).count("\n") < 40_000
    assert_same(lambda x, i: function(-x, i), image, places)

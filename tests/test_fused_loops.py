"""The kernels in an update: a rollout with its policy, and the sort of a shuffle."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import planted
import pytest
import test_fused_rules as rules
from fused_step import loops, sorting
from fused_step.guard import Guard
from helpers import assert_trees_close, rows, slow, train, weights
from nnx_rl import compiling

ROLLOUT = "--num-envs 4 --num-steps 64 --num-minibatches 2 --fused-step auto"


@pytest.fixture
def any_budget(monkeypatch):
    monkeypatch.setattr(compiling, "KERNELS_FROM", 0)


def rewritten(function):
    guard = Guard(None, None, None)
    return jax.jit(loops.with_kernels(function, guard, pytest.fail)), guard


def test_the_radix_sort_is_stable():
    random = np.random.default_rng(0)
    keys = random.choice(random.integers(0, 2**32, 100, np.uint32), (3, 1000))
    _, order = jax.vmap(sorting.radix_sort)(keys, np.tile(np.arange(1000, dtype="int32"), (3, 1)))
    np.testing.assert_array_equal(order, np.argsort(keys, kind="stable"))


def test_a_shuffle_in_a_loop_and_a_branch_is_the_same_without_xlas_sort():
    def epochs(key):
        shuffle = lambda key: jax.random.permutation(key, 2000)
        epoch = lambda count, key: (count + 1, jax.lax.cond(count != 1, shuffle, lambda _: jnp.arange(2000), key))
        return jax.lax.scan(epoch, 0, jax.random.split(key, 3))[1]

    faster, _ = rewritten(epochs)
    assert "stablehlo.sort" not in faster.lower(jax.random.key(1)).as_text()
    np.testing.assert_array_equal(faster(jax.random.key(1)), epochs(jax.random.key(1)))


@pytest.mark.parametrize("rows, inputs, outputs", [((130,), 53, 80), ((3, 67), 16, 3), ((128,), 97, 16)])
def test_a_layers_gradient_equals_its_sums_in_float64(rows, inputs, outputs):
    def gradient(x, upstream):
        loss = lambda weights, bias: ((x @ weights + bias) * upstream).sum()
        return jax.grad(loss, (0, 1))(jnp.zeros((inputs, outputs)), jnp.zeros(outputs))

    random = np.random.default_rng(0)
    x, upstream = (np.float32(random.normal(size=(*rows, size))) for size in (inputs, outputs))
    faster, _ = rewritten(gradient)
    assert faster.lower(x, upstream).as_text().count("stablehlo.custom_call") == 1 + (outputs % 16 == 0)
    flat = np.float64(upstream).reshape(-1, outputs)
    assert_trees_close(faster(x, upstream), (x.reshape(-1, inputs).T @ flat, flat.sum(0)), 1e-4)


def test_a_convolution_of_each_channel_by_itself_equals_xlas():
    def blur(maps, kernels):
        one_kernel = jax.vmap(lambda x: jax.scipy.signal.convolve(x, kernels[0], mode="same"))(maps)
        own_kernels = jax.vmap(jax.scipy.signal.convolve)(maps, kernels)
        layout = {"dimension_numbers": ("WHNC", "HIWO", "CNWH"), "feature_group_count": 4}
        unusual = (maps.T[:, :, None], kernels.T[:, None], (1, 1), [(2, -1), (0, 3)])
        return one_kernel, own_kernels, jax.lax.conv_general_dilated(*unusual, **layout)

    random = np.random.default_rng(0)
    maps, kernels = (np.float32(random.normal(size=shape)) for shape in [(4, 9, 7), (4, 3, 2)])
    faster, _ = rewritten(blur)
    assert "convolution" not in faster.lower(maps, kernels).as_text()
    assert_trees_close(faster(maps, kernels), jax.jit(blur)(maps, kernels), 1e-5)


@pytest.mark.parametrize("rows, inputs, width", [(5, 3, 43), *slow((1, 20, 8), (16, 17, 64))])
def test_a_network_in_one_row_equals_xla(rows, inputs, width):
    def network(x, first, second, last, choose):
        hidden = jnp.tanh(x @ first / 4)
        mixed = jnp.where(choose, jnp.exp(hidden), jnp.concatenate([hidden[:, 1:], hidden[:, :1]], 1)) @ second.T / 9
        return jax.nn.log_softmax(mixed @ last / 9), hidden.T @ hidden, mixed.sum(), x[:, ::-1] @ jnp.ones((inputs, 9))

    random = np.random.default_rng(0)
    shapes = [(rows, inputs), (inputs, width), (width, width), (width, 2)]
    batches = [np.float32(random.normal(size=(3, *shape))) for shape in shapes]
    rules.assert_same(network, *batches, np.array([True, False, True]), target="simd")


@pytest.mark.parametrize("case", slow(rules.floats, rules.integers, rules.indexing, rules.long_loops))
def test_the_other_rules_hold_in_that_target(case, optimised):
    rules.assert_same(*case(np.random.default_rng(0)), target="simd")


@pytest.mark.slow
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_a_run_with_its_rollout_in_a_kernel_equals_the_plain_one_and_resumes_exactly(
    one_gradient_script, any_budget, monkeypatch, env_id
):
    kernels = []
    build = loops.Rewriter.kernel
    monkeypatch.setattr(loops.Rewriter, "kernel", lambda *x: kernels.append(build(*x)) or kernels[-1])
    flags = f"--env-id {env_id} {ROLLOUT}"
    train(one_gradient_script, "kernel", flags, updates=8)
    train(one_gradient_script, "halves", f"{flags} --stop-after-updates 1", updates=8)
    train(one_gradient_script, "halves", flags, updates=8)
    assert rows("halves") == rows("kernel") and len(kernels) == 3 and all(kernels)
    train(one_gradient_script, "plain", f"{flags} --fused-step off", updates=8)
    assert len(kernels) == 3
    assert_trees_close(weights("kernel"), weights("plain"), 1e-4)


@pytest.mark.slow
def test_a_wrong_rollout_is_found_and_xla_takes_over(one_gradient_script, any_budget, monkeypatch, capsys):
    planted.plant(monkeypatch)
    flags = f"--env-id planted:late {ROLLOUT} --activation relu"
    train(one_gradient_script, "wrong", flags, updates=8)
    assert "the fused rollout differs from the plain one" in capsys.readouterr().out
    train(one_gradient_script, "plain", f"{flags} --fused-step off", updates=8)
    assert rows("wrong") == rows("plain")


@pytest.mark.slow
def test_without_a_compiler_the_update_is_left_to_xla(one_gradient_script, any_budget, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    train(one_gradient_script, "run", f"--env-id CartPole-v1 {ROLLOUT}", updates=8)
    assert "left to XLA: it needs a C++ compiler" in capsys.readouterr().out and Path("run/result.json").exists()

"""Layers that read packed bits: each is compared with XLA's product of the unpacked observation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fused_step import bit_products, loops
from fused_step.guard import Guard
from helpers import assert_trees_close, slow, train, weights
from nnx_rl import compiling

import ppo_nnx

CONVOLUTION = {"dimension_numbers": ("NHWC", "HWIO", "NHWC")}


def stored(random, rows=(3, 5), bits=392, floats=8):
    packed = np.packbits(random.random((*rows, bits)) < 0.2, axis=-1).view("int8")
    return [packed, np.float32(random.normal(size=(*rows, floats)))]


def compare(layer, shape, pieces, random):
    """The layer and its weights' gradient -> how many kernels they took, and whether anything was unpacked."""

    def both(weights, pieces):
        obs = ppo_nnx.TimeStep(pieces, None, None, None).obs
        result, pull_back = jax.vjp(lambda weights: layer(obs, weights), weights)
        return result, pull_back(jnp.cos(jnp.arange(result.size)).reshape(result.shape))

    weights = np.float32(random.normal(size=shape))
    faster = jax.jit(loops.with_kernels(both, Guard(None, None, None), pytest.fail))
    assert_trees_close(faster(weights, pieces), jax.jit(both)(weights, pieces), 1e-3)
    text = faster.lower(weights, pieces).as_text()
    return text.count("stablehlo.custom_call"), "bitcast_convert" in text


def dense(obs, weights):
    return obs @ weights


def convolution(obs, weights):
    return ppo_nnx.convolve(obs.reshape(-1, 10, 10, 4), weights, (1, 1), "VALID", **CONVOLUTION)


def cropped_tiles(obs, weights):
    rows = jnp.stack([obs[..., 3:108], obs[..., 203:308]], -2)
    return rows.reshape(15, -1, 21) @ weights + obs[..., np.array([399, 393])].sum()


def transposed(obs, weights):
    return jnp.einsum("bca,ijab->cij", weights, obs.reshape(3, 5, 50, 8))


@pytest.mark.parametrize(
    "layer, shape",
    [(cropped_tiles, (21, 16))]
    + slow((dense, (400, 7)), (dense, (400, 192)), (convolution, (3, 3, 4, 16)), (transposed, (8, 6, 50))),
)
def test_a_layer_on_bits_is_two_kernels_and_unpacks_nothing(layer, shape):
    random = np.random.default_rng(0)
    assert compare(layer, shape, stored(random), random) == (2, False)


@pytest.mark.slow
@pytest.mark.parametrize("rows, bits, floats", [((), 64, 0), ((1,), 72, 1), ((1100,), 128, 3)])
def test_any_number_of_rows_and_bytes(rows, bits, floats):
    random = np.random.default_rng(0)
    assert compare(dense, (bits + floats, 32), stored(random, rows, bits, floats), random) == (2, False)


@pytest.mark.parametrize(
    "change",
    [
        lambda obs: 2 * obs,
        lambda obs: obs[::-1],
        lambda obs: obs[1:],
        lambda obs: obs[:, np.array([4, 3, 2, 1, 0])],
        lambda obs: obs.swapaxes(0, 1),
        lambda obs: obs.reshape(2, 3000)[:, :400],
        lambda obs: jnp.concatenate([obs, obs]),
        lambda obs: jnp.take(obs, np.arange(1, 401), axis=-1, fill_value=5),
        lambda obs: obs[..., jnp.argsort(obs[0, 0])],
    ],
)
def test_what_is_no_rearrangement_within_each_row_is_left_to_xla(change):
    random = np.random.default_rng(0)
    assert compare(lambda obs, weights: change(obs) @ weights, (400, 4), stored(random), random) == (0, True)


def test_another_table_is_not_taken_for_the_bits():
    table = np.unpackbits(np.arange(256, dtype="uint8")[:, None], axis=1, bitorder="little")
    layer = lambda packed: jnp.float32(table)[packed.view("uint8")].reshape(15, -1) @ jnp.arange(392.0)
    packed, _ = stored(np.random.default_rng(0))
    faster = jax.jit(loops.with_kernels(layer, Guard(None, None, None), pytest.fail))
    np.testing.assert_array_equal(
        faster(packed), np.unpackbits(packed.view("uint8"), bitorder="little").reshape(15, -1) @ np.arange(392)
    )


def rearranged(random):
    """Some moves of an array [3, 5, ...], drawn at random."""
    draws = random.random((5, 2))
    order = random.integers(0, 10**6, 90)

    def move(x):
        for kind, share in draws:
            flat = x.reshape(3, 5, -1)
            cut = 1 + int(share * flat.shape[-1] / 4)
            x = [
                flat[..., cut:],
                jnp.concatenate([flat[..., cut:], flat[..., :cut], jnp.sin(flat[..., :2])], -1),
                jnp.stack([flat[..., :-cut], flat[..., cut:]], 2 + cut % 2),
                flat[..., order.reshape(9, 10) % flat.shape[-1]],
                jnp.concatenate([flat, flat[..., 1::3]], -1)[..., None],
            ][int(5 * kind)]
        return x.reshape(15, -1)

    return move


@pytest.mark.slow
def test_random_rearrangements_equal_xla():
    random = np.random.default_rng(0)
    kernels = 0
    for _ in range(8):
        move = rearranged(random)
        width = jax.eval_shape(move, jnp.zeros((3, 5, 400))).shape[1]
        kernels += compare(lambda obs, weights, move=move: move(obs) @ weights, (width, 5), stored(random), random)[0]
    assert kernels >= 8


@pytest.mark.slow
def test_a_run_on_bits_equals_the_plain_one(one_gradient_script, monkeypatch):
    kernels = []
    run = bit_products.run
    monkeypatch.setattr(compiling, "KERNELS_FROM", 0)
    monkeypatch.setattr(bit_products, "run", lambda *x, **sizes: kernels.append(x[0]) or run(*x, **sizes))
    flags = "--env-id Breakout-MinAtar --num-envs 8 --num-steps 32 --total-timesteps 512 --no-norm-obs"
    train(one_gradient_script, "bits", f"{flags} --fused-step auto", updates=2)
    assert set(kernels) == {bit_products.FORWARD, bit_products.BACKWARD}
    train(one_gradient_script, "plain", f"{flags} --fused-step off", updates=2)
    assert_trees_close(weights("bits"), weights("plain"), 1e-3)

"""Matrix products with zeros that the compiler knows of, and the NaN that those must still pass on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fused_step import kernel
from test_fused_rules import TARGETS, assert_same

ROWS = 40


def mostly_finite(random, *shape):
    """Half of the rows have one value that is infinite or NaN."""
    x = random.integers(-4, 5, (ROWS, *shape)).astype("float32")
    for row in x.reshape(ROWS, -1)[::2]:
        row[random.integers(row.size)] = random.choice([np.inf, -np.inf, np.nan])
    return x


def jacobian(limits, contacts, reach):
    """A row with one cell for each of 14 joints, and then rows for contacts, which reach some of them."""
    cells = [[limits[i] * float(i == j) for j in range(14)] for i in range(14)]
    cells += [[contacts[i, j] * float(j < reach) for j in range(14)] for i in range(len(contacts))]
    return jnp.array(cells)


def hessian(reach):
    def function(limits, contacts, weights):
        rows = jacobian(limits, contacts, reach)
        return (rows.T * weights) @ rows

    return function


def source_of(function, *batches):
    shapes = tuple(jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in batches)
    return kernel.lower(function, "vectors", shapes, {}).source.text.partition("part0")[2]


@pytest.mark.parametrize("target, reach", [("vectors", 4), *((target, 14) for target in TARGETS)])
def test_a_sparse_product_is_nan_exactly_where_the_dense_one_is(target, reach):
    random = np.random.default_rng(reach)
    batches = [random.permutation(mostly_finite(random, *shape)) for shape in ((14,), (8, 14), (22,))]
    assert_same(hessian(reach), *batches, target=target)
    if target == "vectors":
        assert ("matmul(" in source_of(hessian(reach), *batches)) == (reach == 14)


@pytest.mark.parametrize("target", TARGETS)
def test_a_dense_product_has_its_axes_in_order_and_tiles_that_overlap(target):
    def function(x, y):
        return jnp.einsum("akbl,lck->abc", x, y), 1 / (x.reshape(9, -1) @ y.reshape(-1, 7))

    random = np.random.default_rng(0)
    assert_same(function, mostly_finite(random, 3, 6, 3, 5), mostly_finite(random, 5, 7, 6), target=target)


@pytest.mark.parametrize("seed", range(3))
def test_poisons_that_are_joined_again_reach_the_same_values(seed):
    def function(x):
        random = np.random.default_rng(seed)
        values = list(x)
        for _ in range(150):
            a, b = (values[number] for number in random.integers(len(values), size=2))
            values.append([a + 0 * b, a - b, 0 * a + 0 * b + x[0], jnp.where(b > 0, 0 * a, 0)][random.integers(4)])
        return jnp.array(values[40::3])

    assert_same(function, mostly_finite(np.random.default_rng(seed), 30))


def test_a_factorisation_is_nan_if_a_product_with_zero_is():
    def function(x):
        return jax.lax.linalg.cholesky(9 * jnp.eye(4) + 0 * x, symmetrize_input=False)

    x = mostly_finite(np.random.default_rng(0), 4, 4)
    actual = jax.vmap(kernel.fuse(function))(x)
    spoilt = ~np.isfinite(np.tril(x)).all((1, 2))
    expected = np.where(spoilt[:, None, None] & np.tri(4, dtype=bool), np.nan, 3 * np.eye(4))
    np.testing.assert_array_equal(actual, expected)

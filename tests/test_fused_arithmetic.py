"""The kernel gives XLA's results where more than rounding is at stake: signed zeros, rewrites and whole numbers."""

import itertools

import fused_step
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import random_programs
from fused_step import build, kernel
from helpers import slow
from jax import lax
from jax.numpy import exp, log, sqrt

TARGETS = ["vectors", *slow("rows", "warp")]
TURN = np.float32([[0, -1, 0], [1, 0, 0], [0, 0, 1]])
AXIS = np.float32([0, 0, 1])


def triples(*values):
    """Two batches of vectors, in which each value meets each other one."""
    pairs = np.float32(list(itertools.product(values, repeat=2))).T
    return [np.stack([x, np.roll(x, 1), np.roll(x, 7)], 1) for x in pairs]


def differing(formulas, target, *batches, tolerance=1e-5):
    """The names of those that the kernel gets wrong. Each has inputs of its own, so that XLA shares nothing."""
    function = lambda inputs: {name: formula(*inputs[name]) for name, formula in formulas.items()}
    inputs = dict.fromkeys(formulas, batches)
    expected, actual = (jax.jit(jax.vmap(f))(inputs) for f in (function, fused_step.fuse(function, target)))
    is_close = lambda name: np.allclose(actual[name], expected[name], tolerance, tolerance, equal_nan=True)
    return [name for name in formulas if not is_close(name)]


ZEROS = {
    "0 - x": lambda x, y: 0.0 - x,
    "0 * x": lambda x, y: 0 * x,
    "x + 0": lambda x, y: x + 0.0,
    "x plus some zeros": lambda x, y: x + AXIS,
    "0 * an integer": lambda x, y: 0.0 * jnp.int32(x).clip(-3, 3),
    "a rotation": lambda x, y: TURN @ x,
    "a cross product": lambda x, y: jnp.cross(x, AXIS) * y,
    "a sum": lambda x, y: x.sum(),
    "a sum of one": lambda x, y: (x[:1] * 0).sum(),
    "a running sum": lambda x, y: jnp.cumsum(x),
    "a negated sum of products": lambda x, y: -(x * y + x),
    "a scatter": lambda x, y: x.at[jnp.int32(y[0])].multiply(0),
    "a loop": lambda x, y: lax.fori_loop(0, 99, lambda _, c: (0.0 - c[1], c[0] * AXIS), (x, y))[0],
    "a branch": lambda x, y: lax.cond(y[0] > 0, lambda: 0.0 - x, lambda: x * 0),
}
WAYS_TO_SHOW = {
    "arctan2": lambda zero: jnp.arctan2(zero, -1.0),
    "1 / x": lambda zero: 1 / zero,
    "copysign": lambda zero: jnp.where(jnp.isnan(zero), 0, jnp.copysign(1.0, zero)),
    "a power": lambda zero: zero**-5.0,
    "rsqrt": lax.rsqrt,
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("ways", [["arctan2"], pytest.param(list(WAYS_TO_SHOW)[1:], marks=pytest.mark.slow)])
def test_a_zero_has_xlas_sign_wherever_that_shows(target, ways, optimised):
    def shown(zero, way):
        return lambda x, y: abs(WAYS_TO_SHOW[way](ZEROS[zero](x, y)) + 1)  # which hides the result's own sign

    formulas = {f"{zero} through {way}": shown(zero, way) for zero in ZEROS for way in ways}
    assert differing(formulas, target, *triples(0, -0.0, 1, -1, -2, np.inf)) == []


def test_a_zero_that_a_reset_or_a_step_stores_has_its_sign_in_a_later_step(optimised):
    def restart(key, state):
        return {"dy": 0.0 - state["y"], "last": state["y"] * 0, "y": state["y"]}

    def step(key, state, action):
        return {"dy": state["last"], "last": 0.0 - action, "y": state["y"]}, jnp.arctan2(state["dy"], -1.0)

    def play(restart, step, y):
        key = jax.random.key(0)
        state = restart(key, {"dy": y, "last": y, "y": y})
        return lax.scan(lambda state, _: step(key, state, y), state, length=4)[1]

    y = np.float32([0, -0.0, 1, -1])
    expected = jax.vmap(lambda y: play(restart, step, y))(y)
    np.testing.assert_allclose(jax.vmap(lambda y: play(*map(fused_step.fuse, (restart, step)), y))(y), expected, 1e-6)


def test_products_with_zero_are_still_folded_where_no_sign_shows():
    def step(key, x):
        for _ in range(20):
            x = jnp.cross(x, AXIS) + x
        return x, 1 / (x @ x)

    def showing(key, x):
        return step(key, x)[0], 1 / x

    args = (jax.random.key(0), jnp.ones(3))
    folded, kept = (kernel.lower(f, "rows", args, {}).source.text.count(" * (0x0.0p+0f)") for f in (step, showing))
    assert folded < kept


def repeated(fixed, trip, first, length):
    return lax.scan(lambda carry, _: (trip(fixed, carry), None), first, length=length)[0]


REWRITTEN = {
    "a mask": lambda x, y: (x > 0) * (y / x),
    "a mask of infinity": lambda x, y: jnp.argmin(x + (y > 0) * jnp.inf),
    "a mask of one value": lambda x, y: (x[0] > 0) * y[0],
    "a mask that is broadcast": lambda x, y: (x[0] > 0) * y,
    "a mask that is sliced": lambda x, y: jnp.float32(x > 0)[0] * y[0],
    "a mask that was an integer": lambda x, y: jnp.int32(x > 0) * y,
    "a mask that is constant": lambda x, y: (AXIS > 0) * y,
    "a mask in a product of vectors": lambda x, y: (x > 0) @ y,
    "a mask in a branch": lambda x, y: lax.cond(x[0] > 1, jnp.multiply, jnp.add, jnp.float32(x > 0), y),
    "a mask from outside a loop": lambda x, y: repeated(jnp.float32(x > 0), lambda mask, c: mask * c, y, 2),
    "a mask whose product leaves a loop": lambda x, y: repeated(jnp.float32(x > 0), lambda mask, c: mask * y, x, 2),
    "a mask that no trip changes": lambda x, y: repeated(x, lambda x, c: (x > 0) * c, y, 2),
    "a mask in a loop of one trip": lambda x, y: repeated(jnp.float32(x > 0), lambda mask, c: mask * c, y, 1),
    "a mask that the rows share": lambda x, y: lax.fori_loop(0, 2, lambda k, c: (k > 5) * c, y[0]),
    "log(exp)": lambda x, y: log(exp(x)),
    "log(exp) of a slice": lambda x, y: log(exp(x)[0]),
    "exp / exp": lambda x, y: exp(x) / exp(y),
    "x / exp": lambda x, y: x / exp(y),
    "exp * exp": lambda x, y: exp(x) * exp(y),
    "a power of exp": lambda x, y: exp(x) ** 0.25,
    "log of a power": lambda x, y: log(x**y),
    "log of a root": lambda x, y: log(sqrt(x)),
    "x / a power": lambda x, y: x / y**x,
    "the root of a square": lambda x, y: sqrt(x * x),
    "the norm of one value": lambda x, y: jnp.linalg.norm(x[:1]),
    "the square of a root": lambda x, y: sqrt(exp(x / 100)) ** 2,
    "x / y / y": lambda x, y: x / y / y,
    "x / (y / x)": lambda x, y: x / (y / x),
    "two factors": lambda x, y: x * 1e30 * 1e-30,
    "two terms": lambda x, y: x + 1e20 - 1e20,
    "a difference and a term": lambda x, y: 1e20 - x - 1e20,
    "a barrier": lambda x, y: lax.optimization_barrier(x * 1e30) * 1e-30,
    "a sigmoid": lambda x, y: y / jax.nn.sigmoid(x),
}


@pytest.mark.parametrize("target", TARGETS)
def test_what_xla_rewrites_gives_its_result(target, optimised):
    assert differing(REWRITTEN, target, *triples(0, 1, -2, 3, 100, -100, 1e30, np.inf, np.nan)) == []


WHOLE = {
    "log2": lambda n: jnp.log2(n),
    "log10": lambda n: jnp.log10(n),
    "log3": lambda n: log(n) / log(3.0),
    "log2 of n + 1": lambda n: jnp.log1p(n) / log(2.0),
    "exp2": lambda n: jnp.exp2(n % 31),
    "2 ** n": lambda n: 2 ** (n % 31),
    "two factors": lambda n: n * 0.02 * 50,
    "a divisor and a factor": lambda n: n / 49 * 49,
    "two terms": lambda n: n + 0.1 + 0.9,
    "constants": lambda n: n + jnp.float32(41) / 41,
    "a root": lambda n: sqrt(n),
    "eighths of a turn": lambda n: jnp.arctan2(n % 3 - 1, n // 3 % 3 - 1) / (np.pi / 4),
}


@pytest.mark.parametrize("target", TARGETS)
def test_whole_numbers_are_cut_off_as_xla_does(target, optimised):
    formulas = {name: lambda n, f=f: jnp.int32(f(n)) for name, f in WHOLE.items()}
    n = np.float32([*range(1, 4000), *2.0 ** np.arange(12, 24), *10.0 ** np.arange(4, 8), *3.0 ** np.arange(8, 15)])
    assert differing(formulas, target, n, tolerance=0) == []


@pytest.mark.parametrize("target", ["vectors", *slow("rows")])
def test_exp_and_log_have_xlas_bits(target, optimised):
    x = np.random.default_rng(0).integers(2**32, size=50_000, dtype="uint32").view("float32")
    x = np.concatenate([x, np.linspace(-90, 90, 50_000, dtype="float32"), np.float32([0, -0.0, np.inf, -np.inf])])
    assert differing({"exp": exp, "log": log}, target, x, tolerance=0) == []


@pytest.mark.parametrize("group", [0, *slow(*range(1, 8))])
def test_random_programs_give_xlas_bits(group, monkeypatch):
    if group != 1:
        monkeypatch.setattr(build, "CXX_FLAGS", random_programs.QUICK_FLAGS)
    assert random_programs.failures_of_group(group) == []

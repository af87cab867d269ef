"""Each rule of the kernel compiler against JAX itself, on seeded random shapes, indices and programs."""

import itertools
from functools import partial

import fused_step
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fused_step import kernel
from fused_step.rules import RULES
from fused_step.rules.elementwise import FROM_LIBM
from helpers import slow
from jax import lax
from jax.ad_checkpoint import checkpoint_name

ROWS = 21  # which fills no vector
TARGETS = ["vectors", "warp", "rows"]
FLOATS = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 2.5, np.inf, -np.inf, np.nan, 3e9, -3e9]
INTEGERS = ["int32", "uint32", "int8", "uint8", "int16"]


def draw(random, dtype, *shape):
    """A batch in which a quarter of the values are awkward ones."""
    shape = (ROWS, *shape)
    if dtype == "bool":
        return random.random(shape) < 0.5
    if dtype == "float32":
        usual, awkward = random.normal(0, 2, shape), random.choice(FLOATS, shape)
    else:
        limits = np.iinfo(dtype)
        usual, awkward = random.integers(-9, 10, shape), random.choice([0, -1, 31, 32, limits.min, limits.max], shape)
    return np.where(random.random(shape) < 0.25, awkward, usual).astype(dtype)


def assert_same(function, *batches, target="vectors"):
    expected = jax.jit(jax.vmap(function))(*batches)
    actual = jax.jit(jax.vmap(fused_step.fuse(function, target)))(*batches)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert [(x.shape, x.dtype) for x in jax.tree.leaves(actual)] == [
        (x.shape, x.dtype) for x in jax.tree.leaves(expected)
    ]
    assert [name for name, rows in jax.jit(fused_step.differences)(expected, actual).items() if rows.any()] == []


def floats(random):
    names = {*FROM_LIBM, "round"} - {"atan2", "tan", "sin", "cos"}
    names |= {"abs", "sign", "neg", "is_finite", "rsqrt", "logistic", "square", "erf_inv"}
    pairs = ["add", "sub", "mul", "div", "rem", "max", "min", "atan2", "pow", "eq", "ne", "lt", "le", "gt", "ge"]

    def function(x, y):
        out = {name: getattr(lax, name)(x) for name in names} | {name: getattr(lax, name)(x, y) for name in pairs}
        out |= {name: getattr(lax, name)(jnp.where(abs(x) == 3e9, 1, x)) for name in ("tan", "sin", "cos", "exp2")}
        out |= {f"power {n}": x**n for n in (-2, 0, 1, 3, 4)} | {f"to {t}": x.astype(t) for t in [*INTEGERS, "bool"]}
        out["signs of zero"] = jnp.signbit(jnp.where(x == 0, jnp.array([lax.max(x, -x), lax.min(x, -x)]), 1))
        out["others"] = [jnp.round(x), lax.clamp(-1.0, x, y), x / 3, x / y[0], lax.bitcast_convert_type(x, "int32")]
        out["half"] = (x * 9000).astype("float16").astype("float32")
        out["search"] = [jnp.searchsorted(jnp.sort(y), x, side) for side in ("left", "right")]
        return out

    return function, draw(random, "float32", 20), draw(random, "float32", 20)


def integers(random):
    names = [
        "add",
        "sub",
        "mul",
        "div",
        "rem",
        "max",
        "min",
        "lt",
        "ge",
        "eq",
        "bitwise_and",
        "bitwise_or",
        "bitwise_xor",
    ]
    names += ["shift_left", "shift_right_logical", "shift_right_arithmetic"]

    def function(*pairs):
        out = {}
        for x, y in pairs:
            each = {name: getattr(lax, name)(x, y) for name in names} | {t: x.astype(t) for t in [*INTEGERS, "float32"]}
            small = x.clip(0, 9)  # whose known range lets operations fold
            folded = [small // 3, small % 4, small // 10, small * 100, small - 5, small == 10, lax.rem(small, y)]
            out[str(x.dtype)] = each | {"others": [-x, ~x, abs(x), jnp.sign(x), x // y, x % y, x**3, *folded]}
        return out

    return function, *((draw(random, dtype, 20), draw(random, dtype, 20)) for dtype in INTEGERS)


def moves(random):
    shape = random.integers(2, 6, 3).tolist()
    order = random.permutation(3).tolist()
    padding = [(*random.integers(-1, 3, 2).tolist(), int(random.integers(3))) for _ in shape]

    def function(x, y):
        return (
            [x.transpose(order), x.transpose(order).reshape(shape), lax.reshape(x, (x.size,), order), x[::-1, :, ::-1]],
            [x[1:, ::2, 1], jnp.tile(x, (2, 1, 3)), jnp.roll(x, 2, 1), lax.pad(x, y[0, 0, 0], padding), x[:0]],
            [
                jnp.concatenate([x, y[:0], y], 0),
                jnp.concatenate([x, y], 2),
                jnp.stack([x, y], 1),
                jnp.unstack(x, axis=2),
            ],
            [jnp.split(x, [1], 1), x[:1, None, :, :1] + y, lax.broadcasted_iota("float32", shape, 1), jnp.copy(x)],
            [lax.select_n(x, x, y, -y), lax.optimization_barrier(x), lax.stop_gradient(y), jnp.triu(x)],
        )

    return function, draw(random, "int32", *shape), draw(random, "int32", *shape)


def indexing(random):
    shape = random.integers(4, 8, 2).tolist()
    table = random.normal(size=9).astype("float32")

    def function(x, i, unsigned, large):
        out = [jnp.asarray(table)[i], lax.dynamic_slice(x, i[:2], (3, 2)), lax.dynamic_slice(x, unsigned, (1, 2))]
        out += [lax.dynamic_update_slice(x, -x[:2, :3], i[:2]), lax.dynamic_slice(large, i[:2], (7, 7))]
        out += [jnp.take_along_axis(x, i[:4].reshape(1, 4).repeat(shape[0], 0), 1)]
        out += [jax.vmap(lambda row, k: row.at[k].add(1))(x[:3], i[:3])]
        for mode in ("clip", "fill", "promise_in_bounds"):
            out += [x.at[i].get(mode=mode), x.at[:, i[:2]].get(mode=mode), x.at[i[:3], i[3:]].get(mode=mode)]
            out += [x.at[i[0]].set(x[0] + 1, mode=mode), x.at[i[0], i[1]].set(5, mode=mode)]
            for name in ("add", "subtract", "multiply", "min", "max"):
                out.append(getattr(x.at[i[:3], i[3:]], name)(x[0, :3], mode=mode))
        return out

    index = draw(random, "int32", 6)
    return function, draw(random, "int32", *shape), index, draw(random, "uint32", 2), draw(random, "float32", 32, 32)


def along_axes(random):
    shape = random.integers(2, 7, 2).tolist()
    length = int(random.integers(300, 700))

    def function(x, n, long, weights):
        out = [lax.sort([n % 3, x, n], 0, num_keys=2), jnp.argsort(x), n @ n.T, jnp.einsum("ab,ab->a", n, n)]
        for axis in (0, 1):
            out += [f(y, axis=axis) for f in (jnp.argmax, jnp.argmin, jnp.max, jnp.min) for y in (x, n)]
            out += [
                f(n, axis, back) for f in (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin) for back in (False, True)
            ]
            out += [n.sum(axis), n.prod(axis), (n > 0).all(axis), (n > 0).any(axis), lax.reduce_xor(n, [axis])]
        out += [long.sum(), long.max(), long.min(), (long | 1).prod(), (long != 7).all(), (long == 7).any()]
        out.append(jnp.stack([jnp.tile(long, 4), jnp.repeat(long, 4)], 1).cumsum(0))
        sums = jnp.cumsum(weights)
        return out, long.cumsum(), weights.sum(), weights.max(), lax.bitcast_convert_type(sums, "int32")

    weights = random.random((ROWS, length), "float32")
    return (
        function,
        draw(random, "float32", *shape),
        draw(random, "int32", *shape),
        draw(random, "int32", length),
        weights,
    )


def control_flow(random):
    def function(x, n):
        step = lambda carry, y: (carry * 3 + y, (carry, y[0]))
        scans = [lax.scan(step, x[0], x, reverse=reverse) for reverse in (False, True)]
        halve = lambda c: (c[0] // 2, c[2], c[1].at[c[0] % 3].add(x[1, c[0] % 3]))  # two of them change places
        looped = lax.while_loop(lambda c: c[0] > 0, halve, (n, x[0], x[2]))
        switched = lax.switch(n, [lambda: x, lambda: -x, lambda: x.at[0].set(1)])
        return scans, looped, switched, lax.cond(n > 0, jnp.sum, jnp.max, x), jax.nn.relu(1.0 * x)

    return function, draw(random, "int32", 5, 3), draw(random, "int32")


def random_numbers(random):
    shape = random.integers(1, 5, 2).tolist()

    def function(key, n):
        r = jax.random
        out = [r.split(key, shape), r.fold_in(key, n), r.key(n), r.clone(key), r.key_data(key), r.split(key, 3)[n % 3]]
        out += [r.bits(key, shape, dtype) for dtype in ("uint8", "uint16", "uint32")]
        out += [r.uniform(key, shape), r.normal(key, (40,)), r.randint(key, shape, -3, 1000), r.permutation(key, 7)]
        return out, r.choice(key, 4, p=jnp.array([0.1, 0.2, 0.3, 0.4])), r.bernoulli(r.key_data(key), 0.3)

    return function, jax.random.split(jax.random.key(random.integers(100)), ROWS), draw(random, "int32")


def long_axes(random):
    def function(x, n, places):
        out = [jnp.sort(x[0]), jnp.argsort(n, axis=1), lax.top_k(x[1], 5), lax.top_k(n[:, :9], 3), n @ n.T, n.T @ n]
        out += [f(y, axis=1) for f in (jnp.argmax, jnp.argmin, jnp.max) for y in (x, n, n > 5)]
        out += [f(n, 1, back) for f in (lax.cumsum, lax.cummax) for back in (False, True)]
        out += [(n[0, :, None] == n[1]).sum(1), jnp.tile(n[0], 5) @ jnp.tile(n[1], 5), n[:, :0].sum(1)]
        for mode in ("clip", "drop"):
            out += [n.T.at[places].add(n.T, mode=mode), x[0].at[places].max(x[1], mode=mode)]
            out += [n[0].astype("int8").at[places].add(100, mode=mode), (n[0] > 0).at[places].set(True, mode=mode)]
        out.append(jnp.cumsum(n[2])[30])  # one sum, which needs 31 cells
        board = jnp.zeros(100, int)
        for k in range(6):
            board = board.at[places[k]].add(k + board[places[k + 1]])
        return out, board, n[0].at[np.arange(40) % 7].add(n[1]), n.at[np.arange(9)[::-1], 3].set(n[0, :9])

    return function, draw(random, "float32", 2, 40), draw(random, "int32", 12, 40), draw(random, "int32", 40)


def long_loops(random):
    def function(x, n, board):
        def inner(carry, y):
            steps = lax.while_loop(lambda c: c[0] > 1, lambda c: (c[0] // 3, c[1] + 1), (abs(carry[0] + y), 0))[1]
            board = carry[1].at[y % 300].add(steps + carry[1][carry[0] % 300])
            return (carry[0] * 5 + steps, board), (steps, board[:20])

        def outer(carry, _):
            return lax.scan(inner, (carry[0], jnp.roll(carry[1], 1)), n, reverse=True)

        nested = lax.scan(outer, (n[0], board), length=70)
        summing = lax.while_loop(lambda c: c[0] < n[1] % 5, lambda c: (c[0] + 1, c[1] + c[1].sum()), (0, board))
        by_cell = jax.vmap(lambda k: lax.while_loop(lambda c: c > 3, lambda c: c // 2, k))(n[:5])
        decayed = lax.scan(lambda c, y: (0.5 * c + y, c), 0.0, x)
        rare = lax.cond(n[2] > 6, lambda: lax.fori_loop(0, 99, lambda k, c: c[::-1] + k, board), lambda: board)
        draws = lax.scan(lambda key, _: tuple(jax.random.split(key)), jax.random.key(n[3]), length=80)
        empty = lax.scan(lambda c, y: (c + y, c), n[0], n[:0])
        return nested[0], nested[1][0].sum(0), nested[1][1][-1, 0], summing, by_cell, decayed, rare, draws, empty

    return function, draw(random, "float32", 100), draw(random, "int32", 67), draw(random, "int32", 300)


def linear_algebra(random):
    def function(a, b, unsound):
        positive = a @ a.T + 4 * jnp.eye(4)
        shuffled = positive[::-1]  # which needs its pivots
        out = [jnp.linalg.cholesky(positive), jnp.linalg.cholesky(jnp.diag(unsound)), jnp.linalg.det(shuffled) / 1e3]
        out += [jnp.linalg.solve(shuffled, b), jnp.linalg.inv(shuffled), lax.linalg.lu(shuffled)[1:]]
        for left, lower, transposed, unit in itertools.product([False, True], repeat=4):
            options = {"left_side": left, "lower": lower, "transpose_a": transposed, "unit_diagonal": unit}
            out.append(lax.linalg.triangular_solve(positive / 8, b if left else b.T, **options))
        return out

    a, b = (random.uniform(-1, 1, (ROWS, 4, columns)).astype("float32") for columns in (4, 2))
    return function, a, b, random.uniform(-1, 4, (ROWS, 3)).astype("float32")


def wrappers(random):
    def function(x):
        through = [
            jax.checkpoint(jnp.sin),
            jax.grad(lambda y: (y * y).sum()),
            jax.custom_batching.sequential_vmap(jnp.cos),
        ]
        chosen = lax.platform_dependent(x, cuda=jnp.sin, cpu=jnp.cos, default=jnp.tanh)
        return [f(x) for f in through], chosen, jax.device_put(x), checkpoint_name(x, "x")

    return function, random.normal(size=(ROWS, 3)).astype("float32")


def distributions(random):
    def function(key, rate, alpha):
        r = jax.random
        out = [r.poisson(key, rate), r.gamma(key, alpha), r.beta(key, alpha[0], 2.0), r.dirichlet(key, alpha)]
        return out, r.truncated_normal(key, 0.0, alpha[0], (3,)), lax.lgamma(rate - 3.25)

    keys = jax.random.split(jax.random.key(random.integers(100)), ROWS)
    return function, keys, *(random.uniform(0.1, most, (ROWS, 3)).astype("float32") for most in (30, 3))


def halves(random):
    def function(h, g, x, y):
        steps = [jnp.nextafter(a, b) for a, b in ((h, g), (x, y), (x, jnp.inf))]
        bits = [jnp.where(jnp.isnan(z), 0, z).view(f"int{8 * z.itemsize}") for z in (h, -h, *steps)]
        small = jnp.round(jnp.nan_to_num(g).clip(-9, 9))
        return h, h * g + h, h / 3, bits, x.astype("float16"), small.sum(), small @ small, small.cumsum()

    with np.errstate(over="ignore"):
        g = draw(random, "float32", 12).astype("float16")
    h = random.integers(2**16, size=(ROWS, 12), dtype="uint16").view("float16")
    h[0, :6] = [0, -0.0, 6e-8, -6e-5, np.inf, np.nan]
    return function, h, g, draw(random, "float32", 12), draw(random, "float32", 12)


def convolutions(random):
    def function(image, weights, line):
        options = {"lhs_dilation": (2, 1), "rhs_dilation": (1, 2), "dimension_numbers": ("NHWC", "HWIO", "NCHW")}
        return (
            jax.scipy.signal.convolve(image[0, :, :, 0], np.float32([[0, 1, 0], [1, 1, 1], [0, 2, 0]]), mode="same"),
            lax.conv_general_dilated(image, weights, (2, 1), [(1, 2), (-1, 1)], feature_group_count=2, **options),
            lax.conv_general_dilated(image[..., :2], weights, (1, 3), [(0, 0)] * 2, batch_group_count=2, **options),
            jnp.convolve(line, line[:40], "valid"),
        )

    shapes = [(2, 6, 7, 4), (3, 2, 2, 6), (60,)]
    return function, *(random.integers(-9, 10, (ROWS, *shape)).astype("float32") for shape in shapes)


def large_constants(random):
    table = random.normal(size=(700, 100)).astype("float32")
    function = lambda i: (jnp.asarray(table)[i[0] * 70], jnp.asarray(table > 0)[i * 50, i])
    return function, draw(random, "int32", 3)


CASES = [floats, integers, moves, indexing, along_axes, control_flow, random_numbers]
CASES += [long_axes, long_loops, linear_algebra, wrappers, distributions, halves, convolutions, large_constants]
SLOW_CASES = [floats, integers, long_axes, distributions, halves, convolutions]


@pytest.mark.parametrize("case", [*slow(*SLOW_CASES), *(case for case in CASES if case not in SLOW_CASES)])
@pytest.mark.parametrize(("seed", "target"), [(0, "vectors"), *slow((1, "warp"), (2, "rows"))])
def test_rules_match_jax(case, seed, target, optimised):
    function, *batches = case(np.random.default_rng(seed))
    if (case, target) == (long_loops, "warp"):  # a CPU plays a warp's waiting slowly
        batches = [x[:1] for x in batches]
    assert_same(function, *batches, target=target)


def test_the_cases_use_every_rule(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    unused = set(RULES)

    def noting(name, rule, /, *args, **params):
        unused.discard(name)
        return rule(*args, **params)

    for name, rule in RULES.items():
        monkeypatch.setitem(RULES, name, partial(noting, name, rule))
    monkeypatch.setattr("fused_step.kernel.launch", lambda *args: [jnp.zeros(x.shape, x.dtype) for x in args[4]])
    for case in CASES:
        function, *batches = case(np.random.default_rng(0))
        jax.eval_shape(jax.vmap(fused_step.fuse(function)), *batches)
    assert not unused


def random_program(random):
    """Reads, writes and exchanges among a state's arrays, which the kernel must do in place."""
    moves = [
        lambda a, b, i: a.at[i[0], i[1], i[2]].set(b[i[3], i[2], i[1]]),
        lambda a, b, i: a.at[i[0]].set(a[i[0]].at[i[1], i[2]].add(i[3])),
        lambda a, b, i: a.at[i[0]].set(a[i[1]].at[i[2]].set(7)),
        lambda a, b, i: a.at[i[1]].set(b[i[0]].T),
        lambda a, b, i: a.at[:, i[0]].max(a[:, :, i[1]]),
        lambda a, b, i: jnp.where(i[0] > 0, a.at[1, i[1], i[2]].set(i[3]), a),
        lambda a, b, i: jnp.where(i[1] > 2, a, b),
        lambda a, b, i: lax.dynamic_update_slice(a, lax.dynamic_slice(a, i[:3], (1, 4, 5)) + 1, i[1:]),
        lambda a, b, i: a.at[0, 0, 0].set(b.sum()),
        lambda a, b, i: a.swapaxes(1, 2),
        lambda a, b, i: jnp.roll(a, 1, 2),
        lambda a, b, i: b,
    ]
    steps = [
        (moves[random.integers(len(moves))], *random.integers(2, size=2), random.permutation(6)[:4]) for _ in range(5)
    ]

    def program(state, index):
        state = list(state)
        for move, written, read, picks in steps:
            state[written] = move(state[written], state[read], index[picks])
        return tuple(state), state[0][index[0]] - state[1][0]

    return program


@pytest.mark.parametrize("target", ["vectors", *slow("warp")])
def test_a_map_that_is_padded_written_and_cropped_changes_in_place(target, monkeypatch, tmp_path):
    def step(maps, index):
        padded = jnp.pad(maps[index[0]], [(2, 3), (4, 0)], constant_values=-5)
        padded = lax.dynamic_update_slice(padded, lax.dynamic_slice(padded, index[1:3], (5, 5)).T + 1, index[2:])
        padded = padded.at[index[3], index[1]].add(7)
        return maps.at[index[0]].set(padded[2:-3, 4:]), padded[1:-4, 4:][index[1], index[2]]

    monkeypatch.setenv("FUSED_STEP_DUMP", str(tmp_path))
    random = np.random.default_rng(0)
    maps = random.integers(100, size=(20, 3, 30, 31), dtype="int32")
    index = np.column_stack([random.integers(-1, 4, 20), random.integers(-3, 38, (20, 3))]).astype("int32")
    assert_same(step, maps, index, target=target)
    assert f"< {30 * 31};" not in next(tmp_path.glob("*.cc")).read_text()  # no loop over a whole map


@pytest.mark.parametrize("share", [0.1, 1.0])
def test_a_long_loop_that_few_rows_need_runs_in_their_lanes_alone(share, monkeypatch, tmp_path):
    def spawn(maps, taken, level, wanted):
        free = (maps[level] % 3 == 0) & ~taken[level].T & (jnp.arange(32)[:, None] > level)
        place = jnp.searchsorted(jnp.cumsum(jnp.where(free, 0.5, 0.0).ravel()), 9.25)
        results = free.sum(), jnp.where(free, maps[level], -1).max(), (maps[level] == 99).any(), place
        return [jnp.where(wanted, x, 0) for x in results]

    monkeypatch.setenv("FUSED_STEP_DUMP", str(tmp_path))
    random = np.random.default_rng(0)
    maps = random.integers(900, size=(41, 3, 32, 32), dtype="int32")
    levels = random.integers(3, size=41, dtype="int32")
    assert_same(spawn, maps, random.random(maps.shape) < 0.5, levels, random.random(41) < share)
    assert next(tmp_path.glob("*.cc")).read_text().count("for (int only") == 4


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_update_their_state_in_place(seed):
    random = np.random.default_rng(seed)
    state = tuple(random.integers(100, size=(2, ROWS, 3, 10, 10), dtype="int32"))
    index = random.integers(-4, 12, (ROWS, 6), dtype="int32")
    assert_same(random_program(random), state, index, target=TARGETS[seed % 3])


def random_loops(random, depth=0):
    """Arithmetic on a vector and a matrix, with zeros, choices and loops that nest. It stays small, or becomes NaN."""
    zeros = np.float32(random.random((5, 5)) < 0.4)
    moves = [
        lambda v, m: (jnp.sin(zeros @ v), m),
        lambda v, m: (v, jnp.tanh(m * zeros + v[:, None] / 4)),
        lambda v, m: (jnp.where(jnp.isnan(v), 0.5, v), jnp.where(jnp.isfinite(m), m, 0.25)),
        lambda v, m: (jnp.maximum(v * zeros[0], m[1] - 1), m.T),
        lambda v, m: (v.at[1].set(0 * m[2, 3]), m.at[jnp.isnan(v).sum() % 5].set(v / 2)),
    ]
    steps = [moves[random.integers(len(moves))] for _ in range(3)]
    inner = random_loops(random, depth + 1) if depth < 3 else None
    kind = random.choice(["scan", "while", "cond"] if depth else ["scan"])
    length = 66 if depth == random.integers(2) else 2

    def program(v, m, n):
        v, m = steps[0](v, m)
        if inner and kind == "scan":
            (v, m), _ = lax.scan(lambda c, k: (inner(*c, n + k), None), (v, m), jnp.arange(length))
        elif inner and kind == "while":
            _, v, m = lax.while_loop(lambda c: c[0] > 0, lambda c: (c[0] - 1, *inner(*c[1:], n)), (n % 3, v, m))
        elif inner:
            v, m = lax.cond(n % 2 == 0, inner, lambda v, m, n: (v, m), v, m, n // 2)
        return steps[2](*steps[1](v, m))

    return program


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_programs_with_nested_loops_and_nan(seed):
    random = np.random.default_rng(seed)
    v, m = (random.uniform(-1, 1, (ROWS, *shape)).astype("float32") for shape in [(5,), (5, 5)])
    for x in (v, m):
        odd = random.random(x.shape) < 0.03
        x[odd] = random.choice([np.nan, np.inf, -np.inf], odd.sum())
    assert_same(random_loops(random), v, m, random.integers(9, size=ROWS, dtype="int32"), target=TARGETS[seed % 3])


@pytest.mark.parametrize("target", TARGETS)
def test_a_product_with_zero_is_nan_exactly_where_jax_makes_it_so(target):
    axis = np.float32([0, 0, 1])

    def function(x, y):
        turned = jnp.cross(jnp.cross(x, axis) + y * axis, y)
        return x * axis, turned, jnp.where(turned > 0, 1, 2), jnp.sqrt(x @ axis), 1 / (1 + 0 * x), (x * 0).max()

    random = np.random.default_rng(0)
    x, y = random.choice(np.float32([1, -2, 3, 0.5, 4, 0, np.inf, np.nan]), (2, 500, 3))
    assert_same(function, x, y, target=target)


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [
        *((name, -300, 300) for name in ("sin", "cos", "atan", "floor", "ceil")),
        *((name, -0.9999, 1) for name in ("sin", "tan", "asin", "acos", "expm1", "log1p", "tanh")),
        *((name, 1e-9, 1e9) for name in ("log", "log1p", "sqrt", "sin", "tanh")),
        ("exp", -87, 88.5),
    ],
)
def test_the_vector_maths_is_within_four_ulps_of_float64(name, low, high):
    x = (np.geomspace if low > 0 else np.linspace)(low, high, 20_001).astype("float32")
    expected = getattr(np, name)(np.float64(x))
    actual = jax.vmap(fused_step.fuse(getattr(lax, name), "vectors"))(x)
    assert (abs(actual - expected) / np.spacing(np.float32(abs(expected)))).max() <= 4


@pytest.mark.parametrize("target", TARGETS)
def test_a_scan_that_idles_once_its_flag_is_down_ends_early(target):
    def function(x):
        def halve(x):
            return x // 2, x.max() > 9

        step = lambda carry, _: (lax.cond(carry[1], halve, lambda x: (x, False), carry[0]), None)
        return lax.scan(step, (x, x[0] > 0), length=100)[0]

    x = draw(np.random.default_rng(0), "int32", 5)
    assert_same(function, x, target=target)
    assert ") break;" in kernel.lower(function, target, (x[0],), {}).source.text


@pytest.mark.parametrize("target", TARGETS)
def test_keys_in_memory_keep_both_words(target):
    def function(key, start):
        window = lax.dynamic_slice(jax.random.split(key, 2000), (start,), (100,))
        return jax.vmap(lambda k: jax.vmap(jax.random.bits)(jax.random.split(k, 20)))(window), window[::-1]

    assert_same(function, jax.random.split(jax.random.key(0), 3), np.int32([0, 700, 5000]), target=target)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (jnp.fft.fft, "complex64|fft"),
        (lambda x: jnp.linalg.eigh(x[:4].reshape(2, 2)), "operation eigh"),
        (lambda x: jnp.sort(jnp.tile(x, 6)), "sort of more than 1024"),
        (lambda x: jnp.linalg.cholesky(jnp.diag(x)), "cholesky of a matrix with more than 64 rows"),
        (lambda x: x.astype("bfloat16") * 2, "bfloat16"),
        (lambda x: jax.pure_callback(np.sin, x, x), "pure_callback"),
        (lambda x: x.at[0].apply(jnp.sin), "scatter that applies"),
        (lambda x: x.at[0].apply(lambda y: 1.0), "scatter that applies"),
        (lambda x: x.at[0].apply(lambda y: y), "scatter that applies"),
        (lambda x: lax.scan(lambda c, y: (c + jax.pure_callback(np.sin, y, y), c), 0.0, x), "pure_callback"),
        (lambda x: lax.while_loop(jnp.any, lambda y: jax.debug.print("") or y, x), "print inside while"),
        (lambda x: jnp.convolve(jnp.tile(x, 20), jnp.tile(x, 20)), "convolution of more than 4,194,304"),
        (lambda x: jax.random.uniform(jax.random.key(0, impl="rbg")), "key<rbg>"),
    ],
)
def test_what_is_not_covered_is_refused_by_name(function, words):
    with pytest.raises(fused_step.Unsupported, match=words):
        fused_step.fuse(function)(jnp.ones(200))


def test_the_other_random_stream_is_refused():
    with jax.threefry_partitionable(False), pytest.raises(fused_step.Unsupported, match="partitionable"):
        fused_step.fuse(lambda key: jax.random.uniform(key))(jax.random.key(0))

"""Random spaces: an action is always inside its space, an observation loses nothing, and masks are obeyed."""

import json
from pathlib import Path

import extra_envs
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy_envs
from extra_envs.nesting import nested
from gymnasium import spaces
from helpers import failure, kind, rows, tiny_flags, train
from nnx_rl.commands.check_env import random_action

LARGEST = float(np.finfo(np.float32).max)


def random_box(random):
    shape = [(), (1,), (3,), (2, 2)][random.integers(4)]
    dtype = [np.float32, np.int32, np.uint8][random.integers(3)]
    low = random.integers(0, 100, shape) - 100 * (dtype != np.uint8)
    high = low + random.integers(0, 100, shape)
    if dtype == np.float32:
        low = np.choose(random.integers(3, size=shape), [low * 1.5, -np.inf, -LARGEST])
        high = np.choose(random.integers(3, size=shape), [high + 50.25, np.inf, LARGEST])
    return spaces.Box(np.asarray(low, dtype), np.asarray(high, dtype), shape, dtype)


def random_discrete(random):
    return spaces.Discrete(random.integers(1, 6), start=random.integers(-3, 4))


def random_space(random, leaves, depth=2):
    branch = random.integers(3) if depth else 0
    inner = [random_space(random, leaves, depth - 1) for _ in range(random.integers(1, 4) * (branch > 0))]
    if branch == 1:
        return spaces.Dict(list(zip("zay", inner, strict=False)))
    return spaces.Tuple(inner) if branch == 2 else leaves[random.integers(len(leaves))](random)


def env_with(script, **methods):
    env, params = toy_envs.variant(**methods)()
    return script.Env("test", extra_envs.make_plain(env, params), params)


def acting_in(script, space):
    return env_with(script, action_space=lambda self, params: space)


def seeing(script, space):
    return env_with(script, observation_space=lambda *_: space, get_obs=lambda *_: small_sample(space))


def small_sample(space):
    if hasattr(space, "spaces"):
        return (
            {k: small_sample(x) for k, x in space.items()}
            if hasattr(space, "keys")
            else tuple(map(small_sample, space))
        )
    if hasattr(space, "n") or space.dtype != np.float32:
        return space.sample()
    return np.float32(np.clip(space.np_random.normal(0, 100, space.shape), space.low, space.high))


@pytest.mark.parametrize("seed", range(12))
def test_an_action_is_always_inside_its_space(one_script, seed):
    random = np.random.default_rng(seed)
    space = random_space(random, [random_box if seed % 3 else random_discrete])
    env = acting_in(one_script, space)
    actions = jax.vmap(lambda key: random_action(env, key, None))(jax.random.split(jax.random.key(seed), 20))
    scales = 1 if env.choices else np.float32(10.0 ** random.choice([0, 1, 9, 38], (20, 1)))
    decoded = jax.device_get(jax.jit(jax.vmap(env.decode))(actions * scales))
    for leaf, values in zip(jax.tree.leaves(env.action_space), jax.tree.leaves(decoded), strict=True):
        typed = values.astype(leaf.dtype)
        assert np.isfinite(values).all() and (typed == values).all()
        assert all(leaf.contains(np.asarray(x)) for x in typed)


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (spaces.Box(10, np.inf, ()), [10, 10, 10.3, 11, 1010]),
        (spaces.Box(-LARGEST, LARGEST, ()), [-1, 0, 0.3, 1, 1000]),
        (spaces.Box(0, 4, (), np.int32), [0, 2, 3, 4, 4]),
    ],
)
def test_the_whole_range_is_reached_from_a_sensible_start(one_script, space, expected):
    decoded = jax.vmap(acting_in(one_script, space).decode)(jnp.array([-1, 0, 0.3, 1, 1000])[:, None])
    assert decoded.tolist() == pytest.approx(expected)


def test_a_discrete_space_may_start_anywhere(one_script):
    space = spaces.Discrete(3, start=-1)
    assert jax.vmap(acting_in(one_script, space).decode)(jnp.arange(3)[:, None]).tolist() == [-1, 0, 1]
    assert (jax.vmap(seeing(one_script, space).encode)(jnp.arange(-1, 2)) == np.eye(3)).all()


def test_mixed_actions_are_refused(one_script):
    with pytest.raises(TypeError, match="all Discrete or all Box"):
        acting_in(one_script, spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, ())]))


@pytest.mark.parametrize("seed", range(8))
def test_an_observation_can_be_read_back_from_its_storage(one_script, seed):
    pixels = lambda random: spaces.Box(0, 255, (5, 4, 3), np.uint8)
    space = random_space(np.random.default_rng(seed), [random_box, random_discrete, pixels])
    space.seed(seed)
    env, obs = seeing(one_script, space), small_sample(space)
    stored = jax.jit(lambda obs: env.pack(env.encode(obs)))(getattr(env.source[0], "flat_obs", lambda x: x)(obs))
    flat, leaves = np.array(one_script.TimeStep(stored, 0, 0, 0).obs), one_script.leaves_by_name(nested(space))
    for name, expected in one_script.leaves_by_name(obs).items():
        start, shape = env.parts[name.replace(".", "/")]
        found = flat[start : start + int(np.prod(shape))].reshape(shape)
        if hasattr(leaves[name], "n"):
            assert found.sum() == 1 and found.argmax() + leaves[name].start == expected
        else:
            assert (np.round(255 * found) == expected).all() if len(shape) == 3 else (found == expected).all()
    assert sum(x.dtype == np.uint8 for x in stored) == sum(len(leaf.shape) == 3 for leaf in leaves.values())


@pytest.mark.slow
def test_a_mask_is_obeyed_everywhere_and_not_normalised(script):
    """An illegal action gives a NaN, which would end the run, the evaluation or an ES member."""
    train(script, "run", "--env-id toy_envs:masked --eval-episodes 64")
    assert json.loads(Path("run/result.json").read_text())["eval/episodes"] == 64
    if kind(script) == "es":
        assert {row["charts/nan_members"] for row in rows("run")} == {0}
    else:  # of one legal choice and two
        assert rows("run")[0]["losses/entropy"] == pytest.approx(np.log(2), abs=0.01)
    act = script.load_policy("run", greedy=False)
    for choice in range(3):
        mask = [choice == 0, choice > 0, *(np.arange(3) == choice)]
        assert act({"action_mask": mask, "clock": [0.0, 0.5]}) == (choice > 0, choice)
    normalized = script.normalize(script.open_run("run")[2].obs_stats, jnp.array([1.0, 0, 1, 1, 0, 4, 4]))
    assert normalized[:5].tolist() == [1, 0, 1, 1, 0] and (normalized[5:] != 4).all()


@pytest.mark.slow
def test_a_mask_that_allows_nothing_is_an_error(script, capsys):
    flags = tiny_flags(script, "--env-id toy_envs:masked --env-kwargs nan_at 2")
    assert "action_mask that allows nothing" in failure(script, capsys, flags, 1)


def test_a_flat_mask_follows_the_order_of_a_dict_of_actions(script):
    env = script.make_env("toy_envs:named")
    obs = env.encode({"action_mask": np.array([1, 0, 0, 0, 1], bool), "clock": np.zeros(2)})
    action = env.decode(env.branches.logits(jnp.zeros(env.num_outputs), obs).argmax(-1))
    assert env.source[0].nested_action(action) == {"turn": 0, "fire": 2}

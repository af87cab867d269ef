"""The ingredients of --recipe million and --recipe hour."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rlax
from flax import nnx
from helpers import initial_state, jitter, rows, tiny, train
from nnx_rl.commands import export
from numpy.testing import assert_allclose

KEY = jax.random.key(0)
VIEW = "--env-id toy_envs:garden --tile-dim 3 --tile-radius 2 --fourier-features 2 --egocentric --mirror --head-norm"
STEPS = np.array([[0, -1], [0, 1], [-1, 0], [1, 0]])  # of the moves, in rows and columns


def direction(step):
    return STEPS.tolist().index(list(step))


@pytest.mark.parametrize("flipped", [False, True])
@pytest.mark.slow
def test_a_turned_or_mirrored_world_gets_the_same_policy_turned_or_mirrored(trxl, flipped):
    agent = jitter(trxl.Agent(*tiny(trxl, VIEW), nnx.Rngs(0)))
    random = np.random.default_rng(0)

    def logits(tiles, facing, mirrored):
        wide = np.hstack([random.random((5, 1, 2)), tiles, random.random((5, 1, 2))])  # what is too far to be seen
        obs = np.float32(np.hstack([wide.ravel(), 0.3, np.eye(4)[facing]]))[None]
        return np.ravel(agent.distribution(agent.embed(obs, None, mirrored), obs, mirrored).distribution.logits)

    tiles = random.random((5, 5, 2))
    for facing in range(4):
        expected = logits(tiles, facing, False)
        assert np.ptp(expected[1:5]) > 0.01
        moved, steps = (tiles[:, ::-1], STEPS * [1, -1]) if flipped else (tiles, STEPS)
        for _ in range(4):
            moved, steps = np.rot90(moved), steps[:, ::-1] * [-1, 1]
            order = [0, *(1 + direction(step) for step in steps), 5]
            assert_allclose(logits(moved, direction(steps[facing]), flipped)[order], expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("env_id", ["craftax", "craftax-classic"])
def test_craftax_has_the_map_the_moves_and_the_facing_that_it_states(trxl, env_id):
    env = trxl.make_env(env_id)
    shape, facing = env.abilities.tile_map, env.abilities.facing
    _, start = jax.jit(env.reset)(KEY)
    step = jax.jit(env.step)
    for move in range(4):
        obs, state, *_ = step(KEY, start, jnp.array([1 + move]))
        assert obs[facing : facing + 4].tolist() == np.eye(4)[move].tolist()
        assert (state.player_position - start.player_position).tolist() in (STEPS[move].tolist(), [0, 0])
        ground = state.map[0] if env_id == "craftax" else state.map
        row, column = state.player_position.tolist()
        blocks = obs[: np.prod(shape)].reshape(shape)[..., : 37 if env_id == "craftax" else 17].argmax(-1)
        near = blocks[shape[0] // 2 - 3 :, shape[1] // 2 - 3 :][:7, :7]
        assert (near == ground[row - 3 : row + 4, column - 3 : column + 4]).all()


@pytest.mark.slow
def test_the_upper_clip_has_its_worked_value(trxl):
    args, env = tiny(trxl, "--env-id toy_envs:masked --no-norm-adv --clip-coef-up 0.5")
    state = initial_state(trxl, args, env)
    _, steps, _, records, _ = jax.jit(partial(trxl.rollout, args, env))(state, KEY)
    uniform = jax.tree.map(jnp.zeros_like, state.policy.agent)  # one legal choice in a branch, and two in the other
    ratio, advantage = jnp.tile(jnp.array([[2.0, 2, 0.5, 0.5], [1, -1, 1, -1]])[:, None], (1, 8, 2))
    batch = trxl.Batch(steps._replace(log_prob=jnp.log(0.5 / ratio), value=-advantage), advantage, records)
    grads, metrics = jax.jit(partial(trxl.gradients, uniform, args, state))(trxl.minibatch(args, batch, jnp.arange(8)))
    assert metrics["losses/policy_loss"] == pytest.approx(-(1.5 - 2 + 0.5 - 0.8) / 4)
    assert not trxl.not_finite(grads)


def test_muon_evens_out_a_hidden_matrix_and_leaves_the_rest_to_adam(trxl):
    random = np.random.default_rng(0)
    grads = {"hidden": jnp.float32(random.normal(size=(64, 96)) * np.geomspace(1, 0.1, 64)[:, None])}
    grads["output"] = jnp.float32(random.normal(size=(64, 3)))
    optimizer = trxl.optimizer(trxl.Args(optimizer="muon", max_grad_norm=None), 1.0)
    changes, _ = optimizer.update(grads, optimizer.init(grads), grads)
    spread = lambda x: np.linalg.cond(np.asarray(x))
    assert spread(changes["hidden"]) < 2 < 10 < spread(grads["hidden"])
    assert np.std(changes["hidden"]) == pytest.approx(0.2, rel=0.2)
    assert np.ptp(changes["output"] * np.sign(grads["output"])) < 1e-3


@pytest.mark.slow
def test_the_ingredients_learn_together_resume_and_export(trxl):
    flags = f"{VIEW} --optimizer muon --hidden-size 64 --learning-rate 3e-3 --clip-coef-up 1"
    train(trxl, "run", f"{flags} --stop-after-updates 50", updates=100)
    train(trxl, "run", flags, updates=100)
    assert rows("run")[-1]["charts/episodic_return"] > 0.9  # chance is a sixth
    assert max(row["losses/first_log_ratio"] for row in rows("run")) < 1e-4
    export.main(["run"])


def test_a_map_with_no_other_values_has_the_encoder_too(trxl):
    args, env = tiny(trxl, "--env-id Breakout-MinAtar --tile-dim 4 --fourier-features 1")
    tiles = trxl.Tiles(args, env, list(env.parts.values()), nnx.Rngs(0))
    assert tiles(jnp.ones((2, 3, env.obs_size))).shape == (2, 3, 10 * 10 * 4 + 8)


def test_the_novelty_bonus_has_its_worked_value(trxl):
    args, env = tiny(trxl, f"{VIEW} --novelty-coef 1")
    tiles = trxl.Tiles(args, env, list(env.parts.values()), nnx.Rngs(0))
    obs = np.zeros((4, 4, env.obs_size), "float32")  # a map [5, 7, 2], one value, and the facing
    obs[..., 34] = 1  # always underfoot
    obs[2, 1, 35] = 1  # underfoot in 1 step of 16, and 16 ** 0.75 is 8
    obs[0, 3, 70] = 0.3  # as rare
    obs[1, 1, [33, 36, 71]] = 1  # other tiles and the facing do not count
    expected = np.full((4, 4), -1.0)
    expected[2, 1] = expected[0, 3] = 7
    assert_allclose(tiles.novelty(jnp.asarray(obs)), expected, rtol=1e-6)


def test_the_tile_underfoot_is_the_maps_centre_and_no_other(trxl):
    args, env = tiny(trxl, "--env-id toy_envs:garden --tile-dim 2 --tile-radius 2 --novelty-coef 0")
    tiles = trxl.Tiles(args, env, list(env.parts.values()), nnx.Rngs(0))
    summaries = tiles(jnp.eye(env.obs_size)[:70])[:, -args.trxl_dim :]  # with one cell of the map set
    assert np.flatnonzero(abs(summaries - summaries[0]).max(1)).tolist() == [34, 35]


def test_the_bonus_joins_the_rewards_and_not_the_reported_return(trxl, monkeypatch):
    monkeypatch.setattr(trxl.Tiles, "novelty", lambda self, obs: jnp.ones(obs.shape[:2]))
    args, env = tiny(trxl, f"{VIEW} --novelty-coef 0 --gamma 0 --no-norm-reward")
    state = initial_state(trxl, args, env)
    update = jax.jit(lambda weight: trxl.update(replace(args, novelty_coef=weight), env, state)[1])
    without, with_bonus = update(0.0), update(3.0)
    assert with_bonus["charts/advantage_mean"] - without["charts/advantage_mean"] == pytest.approx(3, abs=1e-4)
    assert_allclose(with_bonus["charts/episodic_return"], without["charts/episodic_return"])


def test_each_discount_has_its_own_value_and_trace(trxl, monkeypatch):
    rates = "--gamma 0.5 --long-gamma 0.9 --gae-lambda 0.8"
    args, env = tiny(trxl, f"--env-id toy_envs:clock {rates} --no-bootstrap-timeouts")
    state = initial_state(trxl, args, env)
    learn = trxl.learn

    def tell_the_batch(args, state, batch, key):
        learner, metrics = learn(args, state, batch, key)
        return learner, metrics | {"batch": batch}

    monkeypatch.setattr(trxl, "learn", tell_the_batch)
    steps, advantage, _ = jax.jit(partial(trxl.update, args, env))(state)[1]["batch"]
    assert advantage.shape == (8, 8, 2) and steps.done[4].all()
    for i, gamma in enumerate([0.5, 0.9]):  # over the first episode of the first environment
        values = jnp.append(steps.value[:5, 0, i], 0)
        expected = rlax.truncated_generalized_advantage_estimation(steps.reward[:5, 0], jnp.full(5, gamma), 0.8, values)
        assert_allclose(advantage[:5, 0, i], expected, atol=1e-5)


def test_the_policy_follows_the_mean_of_two_advantages_and_the_critic_each(trxl):
    args, env = tiny(trxl, "--env-id toy_envs:clock --long-gamma 0.999 --no-norm-adv")
    state = initial_state(trxl, args, env)
    _, steps, _, records, _ = jax.jit(partial(trxl.rollout, args, env))(state, KEY)
    uniform = jax.tree.map(jnp.zeros_like, state.policy.agent)  # two equal logits, and values of 0
    advantage = jnp.tile(jnp.array([1.0, -4.0]), (8, 8, 1))
    steps = steps._replace(log_prob=jnp.full((8, 8), np.log(0.5)), value=jnp.zeros((8, 8, 2)))
    batch = trxl.minibatch(args, trxl.Batch(steps, advantage, records), jnp.arange(8))
    _, metrics = trxl.ppo_loss(uniform, args, state, batch)
    assert metrics["losses/policy_loss"] == pytest.approx(1.5)
    assert metrics["losses/value_loss"] == pytest.approx(0.5 * (1 + 16) / 2)


@pytest.mark.slow
@pytest.mark.parametrize(("long_gamma", "expected"), [(0, 1), (0.99, 4)])
def test_a_long_discount_waits_for_what_the_short_one_cannot_see(trxl, long_gamma, expected):
    flags = f"--env-id toy_envs:patience --gamma 0 --long-gamma {long_gamma} --learning-rate 1e-2 --ent-coef 0"
    train(trxl, "run", f"{flags} --stop-after-updates 30", updates=60)
    train(trxl, "run", flags, updates=60)
    assert rows("run")[-1]["charts/episodic_return"] == pytest.approx(expected, abs=0.2)
    export.main(["run"])

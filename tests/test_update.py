"""What one update computes and reports."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import arrays, assert_trees_close, initial_state, jitter, kind, rows, tiny, train, weights
from numpy.testing import assert_allclose

import ppo_nnx

ENVS = {}  # shared by the scripts, so that each is traced once


def first_rollout(script, args, env):
    state = initial_state(script, args, env)
    state = state._replace(policy=state.policy._replace(agent=jitter(state.policy.agent)))
    return state, jax.jit(partial(script.rollout, args, env))(state, jax.random.key(0))


@pytest.mark.parametrize(("flags", "terminated"), [("", False), ("--no-bootstrap-timeouts", True)])
def test_a_rollout_bootstraps_time_limits_unless_told_not_to(gradient_script, flags, terminated):
    args, env = tiny(gradient_script, f"--env-id toy_envs:clock {flags}")
    state, (_, steps, next_value, *_) = first_rollout(gradient_script, args, env)
    obs = steps.timestep.obs
    assert obs[:, 0, 0].tolist() == [0, 1, 2, 3, 4, 0, 1, 2] and ((np.arange(8) == 4) == steps.done.T).all()
    assert (steps.terminated == (steps.done & terminated)).all()
    final_obs = obs[4].at[:, 0].set(5)
    if kind(gradient_script) == "impala":
        assert (steps.next_timestep.obs[4] == final_obs).all()
    if kind(gradient_script) == "ppo" and not terminated:
        assert_allclose(next_value[4], state.policy.agent.value(final_obs), atol=1e-6)
        assert_allclose(next_value[:4], steps.value[1:5], atol=1e-6)


@pytest.mark.slow
def test_schedule_episodes_and_first_ratio_on_pendulum(gradient_script):
    """One environment with one action dimension. Its first episode ends in update 25."""
    flags = "--env-id Pendulum-v1 --num-envs 1 --num-minibatches 1 --learning-rate 1e-3 --total-timesteps 208"
    train(gradient_script, "run", flags + " --trxl-num-heads 1" * (kind(gradient_script) == "trxl"))
    log = rows("run")
    assert [row["global_step"] for row in log] == list(range(8, 209, 8))
    assert [row["charts/episodes"] for row in log] == [0] * 24 + [1, 0]
    assert ["charts/episodic_return" in row for row in log] == [False] * 24 + [True, False]
    assert log[24]["charts/episodic_length"] == 200 and -2000 < log[24]["charts/episodic_return"] < -500  # raw
    assert_allclose([row["charts/learning_rate"] for row in log], 1e-3 * (1 - np.arange(26) / 26), rtol=1e-5)
    if kind(gradient_script) != "impala":
        assert max(row["losses/first_log_ratio"] for row in log) < 1e-5


def test_the_spread_of_returns_is_that_of_the_episodes(gradient_script):
    args, env = tiny(gradient_script, "--env-id CartPole-v1 --num-steps 64 --total-timesteps 512")
    _, rollout = first_rollout(gradient_script, args, env)
    lengths = (rollout.steps.timestep.age + 1)[rollout.steps.done]
    assert rollout.metrics["charts/episodes"] == len(lengths) > 8
    for name in ("charts/episodic_return", "charts/episodic_length"):
        assert_allclose([rollout.metrics[name], rollout.metrics[f"{name}_std"]], [lengths.mean(), lengths.std()], 1e-5)


def test_a_policy_is_told_the_previous_action_and_reward_within_an_episode(ppo):
    _, (_, steps, *_) = first_rollout(ppo, *tiny(ppo))
    within = ~steps.done[:-1]
    assert (steps.timestep.prev_reward[1:] == steps.reward[:-1] * within).all() and not within.all()
    assert (steps.timestep.prev_action[1:] == steps.action[:-1] * within[..., None]).all()


def test_no_clipping_leaves_a_large_gradient_as_it_is(gradient_script):
    args, _ = tiny(gradient_script, "--max-grad-norm None")
    optimizer, grads = gradient_script.optimizer(args, 1.0), jnp.full(2, 1e6)
    opt_state = optimizer.update(grads, optimizer.init(grads), grads)[1]
    assert_allclose(gradient_script.optax.tree.get(opt_state, "mu"), 1e5, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("env_id", ["bounded", "masked"])
def test_it_trains_and_resumes_with_64_bit_jax(script, env_id):
    flags = f"--env-id toy_envs:{env_id} --eval-episodes 2"
    with jax.enable_x64():
        args, env = tiny(script, flags)
        state = jax.eval_shape(partial(script.init, args, env), jax.random.key(0))
        after, _ = jax.eval_shape(partial(script.update, args, env), state)
        assert jax.tree.leaves(after) == jax.tree.leaves(state)
        train(script, "run", f"{flags} --stop-after-updates 2")
        before = weights("run")
        assert train(script, "run", flags)["eval/episodic_length"] == 5
    assert any((x != before[name]).any() for name, x in weights("run").items() if name.startswith("agent"))


def test_polynomial_schedules(trxl):
    args, _ = tiny(trxl, "--anneal-steps 128 --anneal-power 2 --ent-anneal-power 1 --clip-anneal-steps 256")
    values = {
        name: [trxl.anneal(args, name, 5.0, 1.0, jnp.int32(u)) for u in range(4)] for name in ("lr", "ent", "clip")
    }
    assert values == {"lr": [5, 2, 1, 1], "ent": [5, 3, 1, 1], "clip": [5, 3.25, 2, 1.25]}


def test_the_ppo_loss_has_its_worked_value(ppo):
    flags = "--env-id toy_envs:clock --clip-vloss --no-norm-adv --clip-coef 0.2 --vf-coef 0.5 --ent-coef 0.1"
    args, env = tiny(ppo, flags)
    state, (_, steps, *rest) = first_rollout(ppo, args, env)
    uniform = jax.tree.map(jnp.zeros_like, state.policy.agent)  # two equal logits, and a value of 0
    ratio, advantage = jnp.tile(jnp.array([[2.0, 2, 0.5, 0.5], [1, -1, 1, -1]])[:, None], (1, 8, 2))
    steps = steps._replace(log_prob=jnp.log(0.5 / ratio), value=jnp.ones((8, 8)))
    batch = (
        ppo.Batch(steps, advantage)
        if kind(ppo) == "ppo"
        else ppo.minibatch(args, ppo.Batch(steps, advantage, rest[1]), jnp.arange(8))
    )
    loss, metrics = ppo.ppo_loss(uniform, args, state, batch)
    policy_loss, value_loss = -(1.2 - 2 + 0.5 - 0.8) / 4, 0.5 * (2**2 + 0.8**2) / 2
    assert loss == metrics["losses/total_loss"] == pytest.approx(policy_loss + 0.5 * value_loss - 0.1 * np.log(2))
    assert metrics["losses/clipfrac"] == 1 and metrics["losses/approx_kl"] == pytest.approx(0.25)


@pytest.mark.slow
def test_target_kl_drops_the_remaining_epochs(ppo):
    args, env = tiny(ppo, "--update-epochs 3 --target-kl 0")
    state, _ = jax.jit(partial(ppo.update, args, env))(initial_state(ppo, args, env))
    assert ppo.optax.tree.get(state.opt_state, "count") == args.num_minibatches


def test_the_seed_decides_everything(script):
    args, env = tiny(script)
    init, update = script.build(args, env)
    first, again, other = (update(init(jax.random.key(seed)))[0] for seed in (1, 1, 2))
    assert_trees_close(first, again)
    assert not np.array_equal(arrays(first.policy.agent)[-1], arrays(other.policy.agent)[-1])
    assert not np.array_equal(first.policy.obs_stats.mean, other.policy.obs_stats.mean)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_budget(gradient_script):
    def compiled_bytes(budget):
        init, update = gradient_script.build(*tiny(gradient_script, f"--total-timesteps {budget}"))
        memory = update.lower(init.eval_shape(jax.random.key(0))).compile().memory_analysis()
        return memory.argument_size_in_bytes, memory.output_size_in_bytes, memory.temp_size_in_bytes

    assert compiled_bytes("256") == compiled_bytes("1e9")


@pytest.mark.parametrize("values", [[np.nan, 0], [np.inf, 1], [np.inf, -np.inf]])
def test_only_nan_and_infinity_are_not_finite(one_script, values):
    bits = jnp.full(9, 255, jnp.uint8)
    assert one_script.not_finite((bits, jnp.array(values))) and not one_script.not_finite((bits, jnp.full(2, 3e38)))


def test_steps_count_past_two_billion(one_script):
    run = one_script.Run(*tiny(one_script))
    run.begin()
    run.progress.global_step = 2**31
    run.show = lambda row: None
    run.record(({}, one_script.Tally(jnp.full(2, 2**30, jnp.int32), {}, jnp.zeros(2), jnp.zeros(2))), None)
    run.read_report()
    assert run.row["global_step"] == 2**32


@pytest.mark.slow
@pytest.mark.parametrize("env_id", ["craftax-classic", "Breakout-MinAtar", "ssl/Reach", "brax/inverted_pendulum"])
def test_every_preset_traces_and_keeps_the_shape_of_its_state(script, env_id):
    if env_id not in ENVS:
        ENVS[env_id] = script.make_env(env_id)
    args, env = script.preset(env_id), ENVS[env_id]
    script.check(args, env)
    state = jax.eval_shape(partial(script.init, args, env), jax.random.key(0))
    after, metrics = jax.eval_shape(partial(script.update, args, env), state)
    assert jax.tree.leaves(after) == jax.tree.leaves(state) and metrics["charts/episodic_return"].shape == ()


def test_bfloat16_keeps_float32_weights_and_losses(gradient_script):
    args, env = tiny(gradient_script, "--compute-dtype bfloat16")
    state = jax.eval_shape(partial(gradient_script.init, args, env), jax.random.key(0))
    state, metrics = jax.eval_shape(partial(gradient_script.update, args, env), state)
    assert not any(x.dtype == jnp.bfloat16 for x in jax.tree.leaves((state, metrics)))


@pytest.mark.parametrize("seed", range(4))
def test_convolve_and_its_gradients_equal_xlas(seed):
    random = np.random.default_rng(seed)
    images = random.standard_normal((2, *random.integers(8, 14, 2), 3), np.float32)
    kernel = random.standard_normal((*random.integers(1, 6, 2), 3, 4), np.float32)
    window = {"strides": tuple(random.integers(1, 5, 2).tolist()), "padding": "VALID" if seed else "SAME"}

    def results(convolve):
        def loss(images, kernel):
            features = convolve(images, kernel, *window.values(), dimension_numbers=("NHWC", "HWIO", "NHWC"))
            return jnp.sin(features).sum(), features

        return jax.jit(jax.grad(loss, argnums=(0, 1), has_aux=True))(images, kernel)

    assert_trees_close(results(ppo_nnx.convolve), results(jax.lax.conv_general_dilated), 1e-4)

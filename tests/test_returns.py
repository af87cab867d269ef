"""GAE, V-trace and the running statistics, against worked numbers and rlax."""

import inspect
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rlax
from numpy.testing import assert_allclose

# Three steps. The episode ends at the second, whose final observation is worth 10; after the third comes 50.
VALUE, NEXT_VALUE, DONE = jnp.array([2.0, 3, 100]), jnp.array([3.0, 10, 50]), jnp.array([False, True, False])


def worked(terminated):
    return SimpleNamespace(reward=jnp.ones(3), value=VALUE, done=DONE, terminated=DONE & terminated)


def random_steps(seed):
    """Steps whose episodes end by termination, which is all that rlax knows, and values v[0..T]."""
    random = np.random.default_rng(seed)
    reward, values, done = random.normal(size=20), random.normal(size=21), random.random(20) < 0.2
    reward, values, done, ratio = map(jnp.array, (reward, values, done, random.lognormal(size=20)))
    return SimpleNamespace(reward=reward, value=values[:-1], done=done, terminated=done), values, ratio


def gae(script, steps, next_value, *rates):
    return script.gae(steps.reward, steps.value, next_value, steps.terminated, steps.done, *rates)


@pytest.mark.parametrize(("terminated", "expected"), [(False, [4.85, 7, -54]), (True, [0.8, -2, -54])])
def test_gae_bootstraps_a_time_limit_and_not_a_death(ppo, terminated, expected):
    assert_allclose(gae(ppo, worked(terminated), NEXT_VALUE, 0.9, 0.5), expected, rtol=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_gae_equals_rlax(ppo, seed):
    steps, values, _ = random_steps(seed)
    expected = rlax.truncated_generalized_advantage_estimation(steps.reward, 0.9 * ~steps.done, 0.7, values)
    assert_allclose(gae(ppo, steps, values[1:], 0.9, 0.7), expected, atol=1e-5)


def test_gae_can_be_pasted_elsewhere(ppo):
    pasted = {"jax": jax, "jnp": jnp, "Array": jax.Array}
    exec(inspect.getsource(ppo.gae), pasted)
    advantage = pasted["gae"](jnp.ones(3), VALUE, NEXT_VALUE, DONE, DONE, 0.9, 0.5)
    assert_allclose(advantage, [0.8, -2, -54], rtol=1e-6)


def test_vtrace_can_be_pasted_elsewhere(impala):
    pasted = {"jax": jax, "jnp": jnp, "Array": jax.Array}
    exec(inspect.getsource(impala.vtrace_errors), pasted)
    errors = pasted["vtrace_errors"](jnp.array([1.0, 2]), jnp.full(2, 0.5), jnp.array([3, 0.5]))
    assert_allclose(errors, [[1.5, 1], [1, 0]])


def test_vtrace_never_reads_the_next_episode(impala):
    def run(**changes):
        return impala.vtrace(
            impala.Args(gamma=0.9, **changes), worked(False), VALUE, NEXT_VALUE, jnp.array([2, 0.5, 1])
        )

    assert_allclose(run(vtrace_lambda=1.0), [[6.85, 6.5, 46], [4.85, 3.5, -54]], rtol=1e-6)
    assert_allclose(np.array(run(vtrace_lambda=0.5))[:, 0], [5.275, 4.85], rtol=1e-6)
    assert_allclose(np.array(run(vtrace_lambda=0.5, adv_mode="acme"))[:, 0], [5.275, 3.275], rtol=1e-6)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("mode", "trace"), [("acme", 0.7), ("official", 1.0)])
def test_vtrace_equals_rlax(impala, seed, mode, trace):
    steps, values, ratio = random_steps(seed)
    args = impala.Args(gamma=0.9, vtrace_lambda=trace, rho_clip=1.5, pg_rho_clip=2.0, adv_mode=mode)
    target, advantage = impala.vtrace(args, steps, values[:-1], values[1:], ratio)
    expected = rlax.vtrace_td_error_and_advantage(
        values[:-1], values[1:], steps.reward, 0.9 * ~steps.done, ratio, trace, 1.5, 2.0
    )
    assert_allclose(target - values[:-1], expected.errors, atol=1e-5)
    assert_allclose(advantage, expected.pg_advantage, atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_vtrace_on_policy_gives_the_returns_of_gae(impala, seed):
    steps, values, _ = random_steps(seed)
    target, _ = impala.vtrace(impala.Args(gamma=0.9, vtrace_lambda=0.7), steps, values[:-1], values[1:], jnp.ones(20))
    advantage = rlax.truncated_generalized_advantage_estimation(steps.reward, 0.9 * ~steps.done, 0.7, values)
    assert_allclose(target, values[:-1] + advantage, atol=1e-5)


def test_the_reward_normaliser_discounts_and_restarts(gradient_script):
    done = jnp.array([False, False, True, False])
    carried, returns = gradient_script.running_returns(jnp.zeros(()), jnp.ones(4), done, 0.5)
    assert returns.tolist() == [1, 1.5, 1.75, 1] and carried == 1


@pytest.mark.parametrize("seed", range(3))
def test_running_statistics_equal_those_of_all_the_data(one_script, seed):
    random = np.random.default_rng(seed)
    batches = [random.normal(100, [0.1, 5], (size, 2)) for size in (1, 7, 30)]
    stats = one_script.Stats.initial(2)
    for batch in batches:
        stats = stats.update(jnp.array(batch))
    assert_allclose(stats.mean, np.concatenate(batches).mean(0), rtol=1e-6)
    assert_allclose(stats.variance, np.concatenate(batches).var(0), rtol=1e-3)


def test_statistics_count_past_two_billion(one_script):
    stats = one_script.Stats.initial()
    stats = stats._replace(count=stats.count + 2.0**31).update(jnp.ones(131_072))
    assert stats.count == 2.0**31 + 131_072 and stats.mean == pytest.approx(131_072 / 2**31, rel=1e-3)

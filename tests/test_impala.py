"""IMPALA's loss, its stale actors, and its two observations."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import arrays, initial_state, jitter, tiny

KEY = jax.random.key(0)


def gradients(impala, flags, change=lambda steps: steps):
    args, env = tiny(impala, flags)
    state = initial_state(impala, args, env)
    steps = change(jax.jit(partial(impala.rollout, args, env))(state, KEY)[1])
    return jax.jit(lambda agent: impala.gradients(agent, args, state, steps, KEY))(jitter(state.policy.agent))


def test_no_gradient_flows_through_the_targets(impala):
    grads, _ = gradients(impala, "--env-id toy_envs:clock --vf-coef 0")
    assert not any(x.any() for x in arrays(grads.critic)) and all(x.any() for x in arrays(grads.actor))


@pytest.mark.parametrize(("die_at", "expected"), [(-1, [1, 2, 3, 4, 5, 1, 2, 3]), (5, [1, 2, 3, 4, 0, 1, 2, 3])])
def test_next_values_are_those_of_the_final_observation_at_a_time_limit(impala, die_at, expected):
    args, env = tiny(impala, f"--env-id toy_envs:clock --env-kwargs die_at {die_at}")
    steps = jax.jit(partial(impala.rollout, args, env))(initial_state(impala, args, env), KEY)[1]
    time = lambda timestep: timestep.obs[..., 0]
    assert impala.next_values(time, steps, time(steps.timestep))[:, 0].tolist() == expected  # a death's is never used


def test_saturated_actions_keep_the_loss_finite(impala):
    saturate = lambda steps: steps._replace(sample=jnp.sign(steps.sample) * 20)
    assert all(np.isfinite(x).all() for x in arrays(gradients(impala, "--env-id Pendulum-v1", saturate)))


def test_the_entropy_is_that_of_the_squashed_action(impala):
    actor = initial_state(impala, *tiny(impala, "--env-id Pendulum-v1")).policy.agent.actor
    actions = actor(jnp.zeros((200_000, 3)))
    density, edges = np.histogram(np.tanh(actions.sample(seed=KEY)), 100, (-1, 1), density=True)
    measured = -(density * np.log(density + 1e-12) * np.diff(edges)).sum()
    assert actor.entropy(actions, KEY).mean() == pytest.approx(measured, abs=0.01)


@pytest.mark.parametrize("lag", [0, 2])
def test_actors_use_the_weights_of_lag_updates_ago(impala, lag):
    args, env = tiny(impala, f"--actor-lag {lag} --no-norm-obs --learning-rate 0.02", updates=9)
    state, update, actors = initial_state(impala, args, env), jax.jit(partial(impala.update, args, env)), []
    rollout = jax.jit(partial(impala.rollout, args, env))
    for done in range(5):
        actors.append(state.policy.agent.actor)
        before, (state, _) = state, update(state)
        steps = rollout(before._replace(history=state.history), KEY)[1]
        log_probs = [actor(steps.timestep.obs).log_prob(steps.sample) for actor in actors]
        matching = [i for i, x in enumerate(log_probs) if np.allclose(x, steps.log_prob, atol=1e-4)]
        assert matching == [max(done - lag, 0)]


def test_the_actor_does_not_see_the_critics_observation(impala):
    args, env = tiny(impala, "--env-id toy_envs:mixed --policy-obs-key number --value-obs-key image")
    agent, obs = jitter(initial_state(impala, args, env).policy.agent), jnp.ones(env.obs_size)
    seen_by_actor = jax.grad(lambda x: agent.actor(x).entropy())(obs) != 0
    seen_by_critic = jax.grad(lambda x: agent.critic(x)[0])(obs) != 0
    assert seen_by_actor.tolist() == [False] * 48 + [True] * 2 == (~seen_by_critic).tolist()


def policy_gradient(impala, flags, ratio, reward):
    """Of one-step episodes with a critic of 0, so that the advantages are the rewards."""
    args, env = tiny(impala, f"--env-id Pendulum-v1 --vf-coef 0 --ent-coef 0 --pg-rho-clip 1e9 {flags}")
    state = initial_state(impala, args, env)
    steps = jax.jit(partial(impala.rollout, args, env))(state, KEY)[1]
    ended = jnp.ones_like(steps.done)
    agent = nnx.clone(state.policy.agent)
    log_prob = agent.actor(state.policy.observe(steps.timestep)).log_prob(steps.sample) - np.log(ratio)
    steps = steps._replace(log_prob=log_prob, reward=reward, terminated=ended, done=ended)
    agent.critic = jax.tree.map(jnp.zeros_like, agent.critic)
    grads, metrics = jax.jit(lambda agent: impala.gradients(agent, args, state, steps, KEY))(agent)
    return np.concatenate([x.ravel() for x in arrays(grads.actor)]), metrics["losses/policy_loss"]


@pytest.mark.parametrize(
    ("ratio", "reward", "loss", "learns"),
    [(1.1, 1, -1.1 * 1.1, True), (2, 1, -2 * 1.2, False), (2, -1, 2 * 2, True), (0.5, -1, 0.5 * 0.8, False)],
)
def test_a_clipped_ratio_stops_a_move_only_in_the_direction_that_it_has_gone(impala, ratio, reward, loss, learns):
    gradient, measured = policy_gradient(impala, "--actor-lag 0 --clip-coef 0.2", ratio, jnp.full((8, 8), 1.0 * reward))
    assert measured == pytest.approx(loss, rel=1e-4) and gradient.any() == learns


@pytest.mark.parametrize(("lag", "ratio"), [(0, 1), (3, 0.5)])
def test_the_clipped_loss_begins_an_update_with_the_papers_gradient(impala, lag, ratio):
    reward = jax.random.normal(KEY, (8, 8))
    clipped, _ = policy_gradient(impala, f"--actor-lag {lag} --clip-coef 0.2", ratio, reward)
    paper, _ = policy_gradient(impala, f"--actor-lag {lag}", ratio, reward)
    np.testing.assert_allclose(clipped, paper, atol=1e-6)
    assert abs(paper).max() > 1e-3


def test_normalised_advantages_lose_their_mean_and_scale(impala):
    reward = jax.random.normal(KEY, (8, 8))
    normalised, _ = policy_gradient(impala, "--norm-adv", 1, 7 * reward + 3)
    by_hand, _ = policy_gradient(impala, "", 1, (reward - reward.mean()) / reward.std())
    np.testing.assert_allclose(normalised, by_hand, atol=1e-5)


def test_one_deviation_for_all_states_without_a_tanh_is_a_plain_gaussian(impala):
    args, env = tiny(impala, "--env-id Pendulum-v1 --init-std 3 --no-squash")
    actor = initial_state(impala, args, env).policy.agent.actor
    actions = actor(jax.random.normal(KEY, (4, 3)))
    np.testing.assert_allclose(actions.stddev(), 3, rtol=1e-6)
    np.testing.assert_allclose(actor.entropy(actions, KEY), 0.5 * np.log(2 * np.pi * np.e * 9), rtol=1e-6)
    assert actor.squash(jnp.array([5.0])) == 5

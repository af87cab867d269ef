"""One device against four. test_processes.py runs this file in a process that has four."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from helpers import assert_trees_close, initial_state, jitter, kind, tiny

KEY = jax.random.key(0)


def on_four(script, function, spec):
    mesh = jax.sharding.Mesh(jax.devices(), (script.AXIS,))
    assert mesh.size == 4
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=(spec,), out_specs=jax.P(), check_vma=False))


def test_the_same_batch_gives_the_same_raw_gradient(gradient_script):
    script, (args, env) = gradient_script, tiny(gradient_script, "--env-id toy_envs:clock")
    state = initial_state(script, args, env)
    rollout = jax.jit(partial(script.rollout, args, env))(state, KEY)
    advantage, spec = jax.random.normal(KEY, (8, 8)) + jnp.arange(8), jax.P(None, script.AXIS)
    gradients = partial(script.gradients, jitter(state.policy.agent), args, state)
    if kind(script) == "impala":
        batch, gradients = rollout.steps, partial(gradients, key=KEY)
    elif kind(script) == "ppo":
        batch = script.Batch(rollout.steps, advantage)
    else:
        batch = script.minibatch(args, script.Batch(rollout.steps, advantage, rollout.records), jnp.arange(8))
        spec = jax.P(script.AXIS)
    assert_trees_close(on_four(script, gradients, spec)(batch), jax.jit(gradients)(batch), 1e-5)


def test_replicas_stay_equal_and_play_different_episodes(gradient_script):
    init, update = gradient_script.build(*tiny(gradient_script, "--env-id toy_envs:clock"))
    state, (metrics, tally) = update(update(init(KEY))[0])
    for leaf in jax.tree.leaves((state._replace(actors=None), metrics)):
        assert_trees_close([shard.data for shard in leaf.addressable_shards], [leaf.addressable_data(0)] * 4)
    assert len(np.unique(state.actors.envs.state.label)) == 8
    assert state.policy.obs_stats.count == 128 and metrics["charts/episodes"] == 16 and tally.steps.sum() == 64


def test_returns_are_weighted_by_episodes_over_devices(gradient_script):
    script, env = gradient_script, gradient_script.make_env("CartPole-v1")
    returns = jnp.array([[0.0], [10], [2], [0]])  # the mean on each device, of 0, 1, 3 and 0 episodes
    episodes = script.Stats(jnp.array([[0.0], [1], [3], [0]]), jnp.tile(returns, 2), jnp.zeros((4, 2)))
    metrics = on_four(script, partial(script.episode_metrics, env), jax.P(script.AXIS))(episodes)
    assert (metrics["charts/episodes"], metrics["charts/episodic_return"]) == (4, 4)
    assert np.isclose(metrics["charts/episodic_return_std"], np.std([10, 2, 2, 2]))


def test_a_generation_does_not_depend_on_the_device_count(es):
    for rank in (0, 2):
        args, env = tiny(es, f"--env-id toy_envs:bounded --noise-rank {rank} --warmup-steps 1")
        init, update = es.build(args, env)
        expected = jax.jit(partial(es.update, args, env))(jax.jit(partial(es.init, args, env))(KEY))
        state, (metrics, _) = update(init(KEY))
        assert_trees_close((state, metrics), expected, 1e-5)  # Adam's first moment is the raw gradient


def test_empty_arrays_keep_their_shapes(script):
    """jax 0.11.2 crashes when one enters shard_map."""
    init, update = script.build(*tiny(script, "--env-id toy_envs:hollow"))
    before = init(KEY)
    shapes = [leaf.shape for leaf in jax.tree.leaves(before)]
    assert [leaf.shape for leaf in jax.tree.leaves(update(before)[0])] == shapes

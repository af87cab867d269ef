"""Evolution strategies: ranks, the gradient estimate, the perturbed forward pass and a generation."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import arrays, assert_trees_close, initial_state, jitter, timestep, tiny
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from scipy.stats import rankdata

KEY = jax.random.key(0)


def generation(es, flags):
    args, env = tiny(es, f"--env-id toy_envs:clock {flags}")
    state = initial_state(es, args, env)
    return state, *jax.jit(partial(es.update, args, env))(state)


def test_nan_ranks_last_and_ties_share_a_rank(es):
    assert_allclose(es.centered_ranks(jnp.array([1, jnp.nan, 3, 2])), [-1 / 6, -1 / 2, 1 / 2, 1 / 6], rtol=1e-6)
    assert es.centered_ranks(jnp.full(4, 5.0)).tolist() == [0, 0, 0, 0]
    for fitness in np.random.default_rng(0).integers(0, 9, (20, 30)):
        assert_allclose(es.centered_ranks(jnp.float32(fitness)), (rankdata(fitness) - 1) / 29 - 0.5, atol=1e-6)


@pytest.mark.parametrize("rank", [0, 1, 4])
def test_the_estimate_points_along_the_gradient_of_a_quadratic(es, rank):
    args, layer = es.Args(noise_rank=rank), es.Linear(5, 4, nnx.Rngs(0))
    x, target = jax.random.normal(KEY, (9, 5)), jnp.arange(36.0).reshape(9, 4) / 9
    fitness = lambda layer: -((jax.vmap(layer)(x) - target) ** 2).sum()

    @jax.jit
    def estimate(keys):
        noise = jax.vmap(partial(es.sample_noise, args, layer))(keys)
        halves = [jax.vmap(lambda e, s=scale: fitness(es.perturb(layer, e, s)))(noise) for scale in (0.01, -0.01)]
        ranks = es.centered_ranks(jnp.concatenate(halves)).reshape(2, -1)
        return es.weighted_noise(layer, noise, ranks[0] - ranks[1])

    found, true = (ravel_pytree(g)[0] for g in (estimate(jax.random.split(KEY, 4000)), jax.grad(fitness)(layer)))
    assert found @ true / np.linalg.norm(found) / np.linalg.norm(true) > 0.98


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("network", ["mlp", "gru", "lstm", "snn"])
def test_the_fast_forward_pass_equals_perturbed_weights(es, network, rank):
    args, net = es.Args(noise_rank=rank), jitter(es.NETWORKS[network](3, 16, 2, nnx.Rngs(0)))
    noise, (weights, structure) = es.sample_noise(args, net, KEY), jax.tree.flatten(net)
    formed = [factors[0] if len(factors) == 1 else factors[0] @ factors[1] for factors in noise]
    explicit = structure.unflatten([w - 0.3 * e for w, e in zip(weights, formed, strict=True)])

    @jax.jit
    def run(net):
        return jax.lax.scan(lambda state, x: net(state, x)[:2], net.initial(KEY), 2 * jax.random.normal(KEY, (4, 3)))[1]

    assert_allclose(run(es.perturb(net, noise, -0.3)), run(explicit), atol=1e-5)
    assert not np.allclose(run(net), run(explicit), atol=1e-2)


@pytest.mark.parametrize("rank", [0, 1, 4])
def test_noise_has_unit_variance(es, rank):
    draw = partial(es.sample_noise, es.Args(noise_rank=rank), es.Linear(9, 9, nnx.Rngs(0), bias=False))
    (factors,) = jax.vmap(draw)(jax.random.split(KEY, 2000))
    assert np.var(factors[0] @ factors[1] if rank else factors[0]) == pytest.approx(1, abs=0.05)


def test_spiking_neurons_equal_a_numpy_simulation(es):
    size, net = 32, es.SNN(3, 32, 2, nnx.Rngs(0))
    w_in, w_h, w_out = (np.float64(layer.kernel[...]) for layer in (net.input, net.recurrent, net.readout))
    neurons, spiked = net.initial(KEY), 0
    v, (c, s, r) = np.float64(neurons.voltage), np.zeros((3, size))
    a_s, a_m, a_o = np.exp(-0.5 / np.array([5, 10, 10]))
    for x in 2 * np.random.default_rng(0).normal(size=(4, 3)):
        for _ in range(33):
            c = a_s * c + 2 * np.sqrt(2 / size) * s @ w_h
            v = a_m * v + (1 - a_m) * (c + np.sqrt(2 / 3) * x @ w_in)
            s = 1.0 * (v > 1)
            v[s > 0] = 0
            r, spiked = a_o * r + (1 - a_o) * s / 0.5, spiked + s.sum()
        neurons, outputs, _ = net(neurons, jnp.array(x))
        assert_allclose(outputs, 5 / np.sqrt(size) * r @ w_out, atol=1e-5)
        assert_allclose(neurons.voltage, v, atol=1e-4)
    assert spiked > 50


def test_a_generation_counts_every_live_step_and_no_other(es):
    before, after, metrics = generation(es, "--env-kwargs die_at 3 --warmup-steps 2 --weight-decay 0")
    assert (after.actors.tally.steps.sum(), metrics["charts/warmup_return"], metrics["charts/episodes"]) == (
        16 * 5,
        2,
        14,
    )
    assert_allclose([metrics["charts/episodic_return"], metrics["charts/eval_return"]], 3, rtol=1e-6)
    stats = after.policy.obs_stats
    assert_allclose([stats.count, stats.mean[0], stats.variance[0]], [48, 1, 2 / 3], rtol=1e-5)
    assert_trees_close(after.policy.agent, before.policy.agent)  # all tie, so nothing moves


def test_the_warm_up_goes_on_across_resets(es):
    _, after, metrics = generation(es, "--env-kwargs die_at 3 --warmup-steps 100")
    assert metrics["charts/warmup_return"] == metrics["charts/warmup_eval_return"] == 100
    assert after.actors.tally.steps.sum() == 16 * 103


def test_a_nan_member_is_counted_and_harms_nothing(es):
    _, after, metrics = generation(es, "--env-kwargs nan_at 2 nan_above 0.5")
    assert 0 < metrics["charts/nan_members"] < 16 and metrics["charts/episodic_return"] == 5
    assert after.policy.obs_stats.count == 5 * (16 - metrics["charts/nan_members"])
    assert after.policy.obs_stats.mean[1] < 0.5 and all(np.isfinite(x).all() for x in arrays(after))


def test_a_pair_shares_its_start_and_each_generation_has_new_ones(es, monkeypatch):
    starts, run_episodes = [], es.run_episodes

    def spy(*inputs, **options):
        members = run_episodes(*inputs, **options)
        jax.debug.callback(lambda labels: starts.append(np.array(labels)), members.envs.state.label)
        return members

    monkeypatch.setattr(es, "run_episodes", spy)
    args, env = tiny(es, "--env-id toy_envs:clock")
    update = jax.jit(partial(es.update, args, env))
    update(update(initial_state(es, args, env))[0])
    jax.effects_barrier()
    assert (starts[0][:7, 0] == starts[0][:7, 1]).all() and len(np.unique(starts)) == 2 * (7 + 2)


def test_an_action_is_held_for_its_repeats(es):
    args, env = tiny(es, "--env-id Pendulum-v1 --action-repeat 2")
    policy = initial_state(es, args, env).policy
    memory, actions = policy.begin(1, KEY), []
    for age in range(4):
        memory, action, _ = policy.act(memory, timestep(es, env, [[1.0 + age] * 3], age), KEY, True)
        actions.append(action.item())
    assert actions[0] == actions[1] != actions[2] == actions[3]


def test_a_fifth_network_needs_no_other_change(es, monkeypatch):
    class Affine(nnx.Module):
        def __init__(self, inputs, size, outputs, rngs):
            self.layer = es.Linear(inputs, outputs, rngs)

        def initial(self, key):
            return None

        def __call__(self, state, x):
            return None, self.layer(x), {"charts/mine": jnp.float32(7)}

    monkeypatch.setitem(es.NETWORKS, "affine", Affine)
    assert generation(es, "--network affine --noise-rank 1")[2]["charts/mine"] == pytest.approx(7)


def test_the_time_limit_grows_from_a_tenth_to_the_whole(es):
    args, env = tiny(es, "--env-id Pendulum-v1 --ramp-generations 2")
    state, update, lengths = initial_state(es, args, env), jax.jit(partial(es.update, args, env)), []
    for _ in range(4):
        state, metrics = update(state)
        lengths.append(metrics["charts/episodic_length"])
    assert lengths == [20, 64, 200, 200]  # 200 / sqrt(10) is 63.2
    assert es.evaluate(env, state.policy, 2, 0, True)["eval/episodic_length"] == 200


def test_a_ramp_is_refused_where_there_is_no_limit_to_vary(es):
    with pytest.raises(es.UsageError, match="--ramp-generations needs a max_steps_in_episode"):
        es.check(es.Args(ramp_generations=5), es.make_env("craftax-classic"))


def test_the_cpu_recipe_goes_on_top_of_a_networks_preset_and_under_typed_flags(es):
    args = es.parse_args(["--env-id", "brax/ant", "--recipe", "cpu", "--network", "snn", "--pop-size", "64"])
    assert (args.hidden_size, args.sigma, args.pop_size) == (32, 0.15, 64)
    assert es.parse_args(["--env-id", "brax/ant", "--recipe", "cpu"]).network == "lstm"

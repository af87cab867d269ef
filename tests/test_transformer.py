"""The tuned transformer against a slow, plain one, and what any memory module must do."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import initial_state, jitter, tiny
from numpy.testing import assert_allclose


def plain_layer(args, layer, inputs):
    """One layer's output for the last of `inputs` [S, D], straight from the paper's equations, in float64."""
    get = lambda parameter: np.float64(parameter[...])
    linear = lambda module, x: x @ get(module.kernel) + (0 if module.bias is None else get(module.bias))
    sigmoid = lambda x: 1 / (1 + np.exp(-x))

    def norm(module, x):
        return (x - x.mean()) / np.sqrt(x.var() + 1e-6) * get(module.scale) + get(module.bias)

    def gate(module, x, y):
        if not args.trxl_gating:
            return x + y
        y = np.maximum(y, 0)
        (w_r, w_z, w_g), (u_r, u_z) = (
            np.split(get(module.from_y.kernel), 3, 1),
            np.split(get(module.from_x.kernel), 2, 1),
        )
        r, z = sigmoid(y @ w_r + x @ u_r), sigmoid(y @ w_z + x @ u_z - get(module.bias))
        return (1 - z) * x + z * np.tanh(y @ w_g + (r * x) @ get(module.from_reset.kernel))

    x, attended = inputs[-1], []
    for head in range(args.trxl_num_heads):
        own = lambda vector, head=head: np.split(vector, args.trxl_num_heads)[head]
        query, scores, values = own(linear(layer.query, norm(layer.norm1, x))), [], []
        for distance, earlier in enumerate(inputs[::-1]):
            score = (query + get(layer.content_bias)[head, 0]) @ own(linear(layer.key, norm(layer.norm1, earlier)))
            if args.trxl_positions == "relative":
                position = own(linear(layer.position, plain_sinusoid(distance, len(x))))
                score += (query + get(layer.position_bias)[head, 0]) @ position
            scores.append(score / np.sqrt(len(query)))
            values.append(own(linear(layer.value, norm(layer.norm1, earlier))))
        attended.append(np.exp(scores) / np.exp(scores).sum() @ np.array(values))
    h = gate(layer.gate1, x, linear(layer.output, np.concatenate(attended)))
    z = linear(layer.dense1, norm(layer.norm2, h))
    gelu = 0.5 * z * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3)))
    return gate(layer.gate2, h, linear(layer.dense2, gelu))


def plain_sinusoid(position, size):
    angles = [position / 10_000 ** (2 * i / size) for i in range(size // 2)]
    return np.concatenate([np.sin(angles), np.cos(angles)])


def plain_transformer(args, memory, x, ages):
    """One environment's outputs [T, D], with no cache, no mask and no batching."""
    for layer in memory.layers:
        seen = [x[t - min(age, args.trxl_memory_length) : t + 1] for t, age in enumerate(ages)]
        x = np.array([plain_layer(args, layer, inputs) for inputs in seen])
    return x


def ages_of(*lengths):
    return np.concatenate([np.arange(length) for length in lengths])


@jax.jit
def act(memory, past, x, ages):
    """One rollout, step by step -> the records [B, M + T] and the outputs [B, T, D]."""

    def step(cache, inputs):
        cache, record, output = memory.step(cache, *inputs)
        return cache, (record, output)

    records, outputs = jax.lax.scan(step, memory.begin(past), (x.swapaxes(0, 1), ages.T))[1]
    return jnp.concatenate([past, records.swapaxes(0, 1)], axis=1), outputs.swapaxes(0, 1)


window = jax.jit(lambda memory, *inputs: memory.window(*inputs))


def make_memory(trxl, **changes):
    sizes = {"trxl_dim": 8, "trxl_num_layers": 2, "trxl_memory_length": 4}
    args = trxl.Args(**sizes | changes)
    return args, jitter(trxl.Memory(args, nnx.Rngs(0)))


@pytest.mark.parametrize(
    ("rollout", "grad_window", "changes"),
    [
        (22, 11, {}),
        (2, 1, {"trxl_num_heads": 1}),
        (4, 4, {"trxl_positions": "absolute", "trxl_attention_dim": 12}),
        (44, 4, {"trxl_positions": "none", "trxl_gating": False}),
    ],
)
def test_acting_and_learning_equal_the_plain_transformer(trxl, rollout, grad_window, changes):
    if not hasattr(trxl.Memory(trxl.Args(), nnx.Rngs(0)), "layers"):
        pytest.skip("this fork's memory is not the transformer")
    args, memory = make_memory(trxl, **changes)
    x, ages = np.random.default_rng(0).normal(size=(2, 44, 8)), np.array([ages_of(1, 3, 40), ages_of(40, 3, 1)])
    expected = np.array([plain_transformer(args, memory, *row) for row in zip(x, ages, strict=True)])
    past = memory.initial(2)
    for start in range(0, 44, rollout):
        steps = np.s_[:, start : start + rollout]
        records, acted = act(memory, past, x[steps], ages[steps])
        assert_allclose(acted, expected[steps], atol=1e-5, rtol=1e-5)
        for offset in range(0, rollout, grad_window):
            steps = np.s_[:, start + offset : start + offset + grad_window]
            learned = window(memory, records[:, offset : offset + 4], x[steps], ages[steps])
            assert_allclose(learned, expected[steps], atol=1e-5, rtol=1e-5)
        past = records[:, rollout:]


def test_absolute_positions_add_the_sinusoid_of_the_age(trxl):
    args, env = tiny(trxl, "--env-id CartPole-v1 --trxl-positions absolute")
    agent = trxl.Agent(args, env, nnx.Rngs(0))
    obs, ages = jnp.ones((3, 4)), np.array([0, 1, 37])
    embedded = agent.embed(obs, trxl.TimeStep(None, ages, None, None))
    assert_allclose(embedded - agent.encoder(obs), [plain_sinusoid(age, args.trxl_dim) for age in ages], atol=1e-5)


def test_memory_crosses_neither_a_reset_nor_environments(trxl):
    _, memory = make_memory(trxl)
    x, ages = np.random.default_rng(0).normal(size=(2, 8, 8)), np.array([ages_of(3, 5), ages_of(8)])
    other = x.copy()
    other[0, :3] += 1
    other[0, :3, 0] -= 5
    for run in (lambda *inputs: act(*inputs)[1], window):
        first, second = (np.asarray(run(memory, memory.initial(2), inputs, ages)) for inputs in (x, other))
        assert (first[0, :3] != second[0, :3]).all()
        assert (first[0, 3:] == second[0, 3:]).all() and (first[1] == second[1]).all()


def test_the_gradient_flows_back_within_a_window_and_an_episode(trxl):
    _, memory = make_memory(trxl)
    x, ages = np.float32(np.random.default_rng(0).normal(size=(2, 4, 8))), np.array([[5, 6, 7, 8], [5, 0, 1, 2]])
    gradient = jax.jit(jax.grad(lambda x: memory.window(jitter(memory.initial(2)), x, ages)[:, 2].sum()))(x)
    assert (gradient != 0).any(-1).tolist() == [[True, True, True, False], [False, True, True, False]]


def test_a_window_reads_the_records_from_before_it_and_no_earlier_observation(trxl):
    args, env = tiny(trxl, "--env-id toy_envs:clock --env-kwargs max_steps_in_episode 99")
    state = initial_state(trxl, args, env)
    _, steps, _, records, _ = jax.jit(partial(trxl.rollout, args, env))(state, jax.random.key(0))

    def second_window_loss(obs, records):
        batch = trxl.Batch(steps._replace(timestep=steps.timestep._replace(stored=obs)), steps.reward, records)
        windows = trxl.minibatch(args, batch, jnp.array([0]))
        return trxl.ppo_loss(state.policy.agent, args, state, jax.tree.map(lambda x: x[1:], windows))[0]

    by_obs, by_record = jax.jit(jax.grad(second_window_loss, (0, 1)))(steps.timestep.obs, records)
    length = records.shape[1] - 8  # so the records of steps 0 to 3 end at length + 4
    assert (by_obs[:, 0] != 0).any(-1).tolist() == [False] * 4 + [True] * 4
    assert np.flatnonzero(by_record[0].any((1, 2))).tolist() == list(range(4, length + 4))


@pytest.mark.parametrize("length", [4, 12])
def test_rollouts_join_up_and_evaluation_sees_what_training_saw(trxl, length):
    flags = f"--env-id toy_envs:clock --env-kwargs max_steps_in_episode 11 --trxl-memory-length {length}"
    args, env = tiny(trxl, f"{flags} --prev-action-reward")
    state = initial_state(trxl, args, env)
    policy = state.policy._replace(agent=jitter(state.policy.agent))
    state, rollout, parts = state._replace(policy=policy), jax.jit(partial(trxl.rollout, args, env)), []
    for key in jax.random.split(jax.random.key(0), 2):
        envs, steps, next_value, records, _ = rollout(state, key)
        state = state._replace(actors=state.actors._replace(envs=envs, past=records[:, args.num_steps :]))
        parts.append((steps, next_value))
    steps, next_value = jax.tree.map(lambda *x: jnp.concatenate(x), *parts)
    assert_allclose(next_value[7], steps.value[8], atol=1e-5)  # the bootstrap is the next rollout's first value

    cache, act = policy.begin(8, key), jax.jit(lambda *inputs: policy.act(*inputs, key, False))
    for t in range(11):
        timestep = jax.tree.map(lambda x, t=t: x[t], steps.timestep)
        cache, _, _, value, _ = act(cache, timestep)
        assert_allclose(value, steps.value[t], atol=1e-5)
    final = trxl.TimeStep(timestep.obs.at[:, 0].set(11), timestep.age + 1, steps.action[10], steps.reward[10])
    assert_allclose(next_value[10], act(cache, final).value, atol=1e-5)  # at the time limit, from the episode's memory

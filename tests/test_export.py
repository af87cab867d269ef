"""The ONNX export, against NumPy forward passes over the saved weights and against load_policy."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from gymnax.environments import spaces
from nnx_rl import onnx_graph
from nnx_rl.commands import export
from nnx_rl.places import ROOT
from nnx_rl.scripts import load_script


def toy(kind="branches"):
    """CartPole's dynamics behind other spaces."""
    actions = {
        "branches": spaces.Tuple([spaces.Discrete(2), spaces.Discrete(5), spaces.Discrete(3)]),
        "box": spaces.Box(np.array([0.0, -3.0]), np.array([6.5, 3.0]), (2,)),
        "whole": spaces.Box(np.array([0, -3]), np.array([6, 4]), (2,), np.int32),
    }

    class Toy(type(gymnax.make("CartPole-v1")[0])):
        def action_space(self, params=None):
            return actions[kind]

        def step_env(self, key, state, action, params):
            return super().step_env(key, state, jnp.int32(action[0] > 0), params)

    return Toy(), Toy().default_params


def make_run(path, name, env_id, **flags):
    """A run with random weights and statistics: unlike a barely trained one, its actions vary widely."""
    script = load_script(name)
    args = replace(script.preset(env_id), **flags)
    env = script.make_env(env_id, args.env_kwargs)
    like = jax.eval_shape(partial(script.init, args, env), jax.random.key(0)).policy
    random, leaves = np.random.default_rng(0), {}
    for leaf, x in script.leaves_by_name(like).items():
        spread = 1.5 / np.sqrt(np.prod(x.shape[:-1])) if x.ndim > 1 else 0.1
        values = random.uniform(0.1, 2, x.shape) if "variance" in leaf else random.normal(0, spread, x.shape)
        leaves[leaf] = values.astype(x.dtype)
    script.Run(replace(args, run_dir=str(path)), env).begin()
    script.write_arrays(path / "policies" / "latest.npz", script.with_leaves(like, leaves))
    return script, env, leaves


def exported(path, obs):
    export.main([str(path), "--trust"])
    return onnxruntime.InferenceSession(path / "policies" / "latest.onnx").run(["action"], {"obs": obs})[0]


def observations(count, size, spread=1.0):
    return np.random.default_rng(1).normal(0, spread, (count, size)).astype(np.float32)


def es_outputs(leaves, obs):
    get = lambda part: next(x for name, x in leaves.items() if part in name).astype(float)
    x = np.clip((obs - get("mean")) / np.sqrt(get("variance") + 1e-8), -10, 10)
    return np.tanh(x @ get("hidden.kernel") + get("hidden.bias")) @ get("readout.kernel") + get("readout.bias")


def test_normalisation_scaling_and_clipping_match_numpy(tmp_path):
    _, _, leaves = make_run(tmp_path, "es_nnx", f"{__name__}:toy", env_kwargs={"kind": "box"})
    obs = observations(300, 4, spread=8)
    outputs = es_outputs(leaves, obs)
    assert (abs(outputs) > 1).any() and (abs(outputs) < 1).any() and abs(obs).max() > 20
    np.testing.assert_allclose(exported(tmp_path, obs), [3.25, 0] + [3.25, 3] * outputs.clip(-1, 1), atol=1e-5)


def test_an_integer_box_is_rounded_as_numpy_rounds_it(tmp_path):
    _, _, leaves = make_run(tmp_path, "es_nnx", f"{__name__}:toy", env_kwargs={"kind": "whole"})
    obs = observations(300, 4, spread=3)
    expected = np.round([3, 0.5] + [3.5, 4] * es_outputs(leaves, obs)).clip([0, -3], [6, 4])
    assert len(np.unique(expected)) > 7
    np.testing.assert_array_equal(exported(tmp_path, obs), expected.astype(np.int32), strict=True)


@pytest.mark.parametrize("function", [jnp.round, jax.lax.round, jnp.floor, jnp.ceil, lambda x: jnp.int32(x * 1e9)])
def test_halves_and_overflows_round_as_in_jax(function):
    trials = {"x": np.arange(-3, 3.1, 0.25, np.float32)[None]}
    _, model = export.translate(lambda inputs: {"y": function(inputs["x"])}, trials)
    np.testing.assert_allclose(export.run(model, trials)["y"], jax.jit(function)(trials["x"]), rtol=1e-7)


def test_only_a_value_at_a_half_may_be_rounded_either_way():
    trials = {"x": np.float32([[2.500001], [2.6]])}
    graph, model = export.translate(lambda inputs: {"action": jnp.round(inputs["x"])}, trials)
    found = export.trial_differences(SimpleNamespace(choices=()), graph, model, trials, {"action": [[2], [2]]})
    assert found.tolist() == [0, 0.5]


def test_uneven_branches_match_numpy(tmp_path):
    _, _, leaves = make_run(tmp_path, "es_nnx", f"{__name__}:toy")
    obs = observations(300, 4)
    logits = es_outputs(leaves, obs).reshape(-1, 3, 5)
    expected = np.stack([logits[:, branch, :size].argmax(-1) for branch, size in enumerate((2, 5, 3))], -1)
    assert (expected != logits.argmax(-1)).any()  # so the padding must be masked
    np.testing.assert_array_equal(exported(tmp_path, obs), expected)


@pytest.mark.parametrize(
    ("name", "env_id", "flags"),
    [
        ("ppo_nnx", "CartPole-v1", {"activation": "gelu"}),
        ("ppo_nnx", "Breakout-MinAtar", {"cnn": True}),
        ("ppo_nnx", "ssl/Shoot", {}),
        ("impala_nnx", f"{__name__}:toy", {"activation": "relu"}),
        ("impala_nnx", "Pendulum-v1", {"activation": "silu", "norm_obs": True}),
    ],
)
def test_matches_load_policy(tmp_path, name, env_id, flags):
    script, env, _ = make_run(tmp_path, name, env_id, **flags)
    obs, act = observations(37, env.obs_size), script.load_policy(tmp_path)
    expected, actions = np.array([act(x) for x in obs]), exported(tmp_path, obs)
    assert len(np.unique(expected, axis=0)) > 1
    assert (actions.shape, actions.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actions, expected, atol=1e-5 * max(1, abs(expected).max()))


def test_bfloat16_run_is_exported_in_float32(tmp_path):
    obs, actions = observations(1, 3), []
    for dtype in ("bfloat16", "float32"):
        make_run(tmp_path / dtype, "ppo_nnx", "Pendulum-v1", compute_dtype=dtype)
        actions.append(exported(tmp_path / dtype, obs))
    np.testing.assert_array_equal(*actions)


def fork(tmp_path, layer):
    source, old = (ROOT / "es_nnx.py").read_text(), "jnp.tanh(self.hidden(x))"
    assert old in source
    (tmp_path / "fork.py").write_text(source.replace(old, layer))
    return tmp_path / "fork.py"


def test_fork_with_other_layers(tmp_path):
    layer = "nnx.elu(jax.nn.standardize(self.hidden(x)))[::-1] * nnx.softplus(x[2])"
    script, _, _ = make_run(tmp_path / "run", fork(tmp_path, layer), "Pendulum-v1")
    obs, act = observations(20, 3), script.load_policy(tmp_path / "run")
    np.testing.assert_allclose(exported(tmp_path / "run", obs), [act(x) for x in obs], atol=2e-5)


def test_names_an_operation_it_cannot_translate(tmp_path):
    make_run(tmp_path / "run", fork(tmp_path, "jax.lax.sort(self.hidden(x))"), "CartPole-v1")
    with pytest.raises(ValueError, match="uses JAX's sort"):
        export.main([str(tmp_path / "run"), "--trust"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("es_nnx", {"network": "gru"}),
        ("es_nnx", {"network": "snn"}),
        ("es_nnx", {"action_repeat": 2}),
        ("es_nnx", {"network": "lstm"}),
        ("ppo_trxl_nnx", {"trxl_num_layers": 2, "trxl_memory_length": 5, "prev_action_reward": True}),
        ("ppo_trxl_nnx", {"trxl_positions": "absolute", "trxl_gating": False}),
    ],
)
def test_memory_is_an_input_and_an_output_and_matches_load_policy(tmp_path, monkeypatch, name, flags):
    script, _, _ = make_run(tmp_path, name, "Pendulum-v1", hidden_size=16, **flags)
    monkeypatch.setattr(jax.random, "uniform", lambda key, shape, *_, **__: jnp.full(shape, 0.5))  # the first voltages
    export.main([str(tmp_path)])
    session, act = onnxruntime.InferenceSession(tmp_path / "policies/latest.onnx"), script.load_policy(tmp_path)
    shapes = {x.name: x.shape[1:] for x in session.get_inputs()}
    assert ("reward" in shapes) == ("prev_action_reward" in flags)
    memory, actions, expected = np.zeros((1, *shapes["memory"]), np.float32), [], []
    for step, obs in enumerate(observations(40, 3)):
        inputs = {"obs": obs[None], "memory": memory, "reward": obs[:1] * (step > 0)}
        action, memory = session.run(["action", "next_memory"], {name: inputs[name] for name in shapes})
        actions.append(action[0])
        expected.append(act(obs, first=step == 0, reward=obs[0]))
    assert len(np.unique(expected)) > 3
    np.testing.assert_allclose(actions, expected, atol=1e-4)


def test_a_mask_is_obeyed(tmp_path):
    _, env, _ = make_run(tmp_path, "ppo_nnx", "toy_envs:masked", norm_obs=True)
    obs, legal = observations(60, env.obs_size), np.random.default_rng(0).integers([2, 3], size=(60, 2))
    obs[:, env.mask.start :][:, :5] = np.hstack([np.eye(2)[legal[:, 0]], np.eye(3)[legal[:, 1]]])
    np.testing.assert_array_equal(exported(tmp_path, obs), legal)


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_a_mismatch_keeps_the_old_file(tmp_path, monkeypatch, env_id):
    make_run(tmp_path, "es_nnx", env_id)
    (output := tmp_path / "old.onnx").write_text("old")
    monkeypatch.setitem(onnx_graph.ELEMENTWISE, "tanh", "Softsign")
    with pytest.raises(ValueError, match="ONNX and JAX differ"):
        export.main([str(tmp_path), "--output", str(output)])
    assert output.read_text() == "old"


def test_a_tie_may_fall_either_way(monkeypatch):
    class Tied(tuple):
        def begin(self, count, key):
            return None

        def act(self, memory, obs, age, key, greedy):
            return None, jnp.stack([1e-7 * obs, 1e-7 * abs(obs) / 2], -1).argmax(-1)

    jax.tree_util.register_static(Tied)
    monkeypatch.setitem(onnx_graph.ELEMENTWISE, "abs", "Identity")  # these change many choices,
    monkeypatch.setitem(onnx_graph.ELEMENTWISE, "div", "Mul")  # but no score by more than 1e-6
    env = SimpleNamespace(obs_size=1, choices=(2,), decode=lambda x: x[0], source=(None, None))
    vars(env).update(id="tied", parts={"": (0, (1,))})
    _, difference = export.to_onnx(env, Tied())
    assert 0 < difference < 1e-6


def test_output_cannot_replace_the_weights(tmp_path):
    with pytest.raises(ValueError, match="must end in .onnx"):
        export.main([str(tmp_path), "--output", str(tmp_path / "policies" / "latest.npz")])

"""Export a run's policy, acting greedily, to ONNX.

    python benchmark/export.py runs/mine --output policy.onnx
    python benchmark/export.py runs/shoot --raw --output shoot.onnx
    python benchmark/export.py runs/go1 --output go1.onnx --scene go1.mjb

The model maps `obs`, float32 [batch, what the actor sees], to `action` in the environment's own units. Observation
normalisation, action scaling, clipping and an SSL task's interlock are inside it. A policy that remembers also takes
`memory`, zeros at an episode's start, and gives `next_memory`. It is written only if onnxruntime agrees with JAX.
This executes the run's own script.py. One that is neither nnx-rl's nor has trained on this machine needs --trust.
"""

import json
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
from jax import Array

from nnx_rl import export_ssl, trust
from nnx_rl.acting import actors_parts
from nnx_rl.cli import new_parser, replacing, user_path
from nnx_rl.onnx_graph import MEMORY, Graph, Tensor
from nnx_rl.scripts import act, open_policy, rebuild

TOLERANCE = 1e-5
# Memory and raw features add rounding, and have thresholds that it can cross, such as a neuron's.
LOOSE_TOLERANCE = 1e-4
LOOSE_QUANTILE = 0.98
Arrays = dict[str, Any]


def first_past(env: Any, policy: Any) -> Arrays:
    """What a policy knows, as a batch of one, before an episode's first step."""
    action = np.zeros((1, len(env.choices) or env.num_outputs), np.int32 if env.choices else np.float32)
    return {"memory": policy.begin(1, jax.random.key(0)), "age": np.zeros(1, np.int32), "action": action}


def decide(env: Any, policy: Any, past: Arrays, obs: Array, reward: Array) -> tuple[Arrays, Array]:
    """The next past, and the action in the environment's units. The branches of a multi-discrete one are stacked."""
    known = past["memory"], obs[None], past["age"], past["action"], reward[None]
    memory, action = act(policy, *known, jax.random.key(0), True)
    decoded = env.decode(action[0])
    if isinstance(decoded, dict | tuple):
        decoded = jnp.concatenate([jnp.ravel(x) for x in jax.tree.leaves(decoded)])
    return {"memory": memory, "age": past["age"] + 1, "action": action}, decoded


def remembers(env: Any, policy: Any) -> bool:
    past = first_past(env, policy)
    graph = Graph({"obs": (env.obs_size,)})
    traced = jax.make_jaxpr(lambda *args: decide(env, policy, *args)[1])(
        past, np.zeros(env.obs_size, "f"), np.float32(0)
    )
    unknown = jax.tree.map(lambda _: MEMORY, past) | {"age": np.ones(1, np.int32)}  # at age 0 no policy has a past
    inputs = jax.tree.leaves(unknown, is_leaf=lambda x: x is MEMORY)
    return graph.translate(traced, [*inputs, graph.inputs["obs"], MEMORY]) == [MEMORY]


def flatten(past: Arrays) -> Array:
    return jnp.concatenate([jnp.float32(x).ravel() for x in jax.tree.leaves(past)])


def unflatten(memory: Array, first: Arrays) -> Arrays:
    """Zeros, which have an age of 0, stand for the first past."""
    leaves, structure = jax.tree.flatten(first)
    pieces = jnp.split(memory, np.cumsum([x.size for x in leaves])[:-1])
    shaped = [x.reshape(like.shape).astype(like.dtype) for x, like in zip(pieces, leaves, strict=True)]
    past = jax.tree.unflatten(structure, shaped)
    return jax.tree.map(partial(jnp.where, past["age"][0] == 0), first, past)


def trial_observations(env: Any, policy: Any, count: int = 512) -> np.ndarray:
    """Random observations, spread as in training if the policy knows how that was. Some values are far out."""
    random = np.random.default_rng(0)
    obs = random.standard_normal((count, env.obs_size)) * random.uniform(0, 1.5, (count, 1))
    if (stats := getattr(policy, "obs_stats", None)) is not None:
        obs[np.arange(0, count, 8), random.integers(env.obs_size, size=count // 8)] *= 30  # beyond the clip
        obs = np.asarray(stats.mean) + np.sqrt(stats.variance) * obs
    if mask := getattr(env, "mask", None):
        starts = getattr(env.branches, "mask_starts", mask.start + np.cumsum([0, *env.choices[:-1]]))
        for start, size in zip(starts, env.choices, strict=True):
            obs[:, start : start + size] = (random.random((count, size)) < 0.5) | (np.arange(size) == size - 1)
    if facing := getattr(getattr(env, "abilities", None), "facing", None):  # several directions at once would tie moves
        obs[:, facing : facing + 4] = np.eye(4)[random.integers(4, size=count)]
    return obs.astype(np.float32)


def trial_memories(function: Callable, trials: Arrays, size: int, episodes: int = 2) -> np.ndarray:
    """The memory before each trial, if the trials are the steps of a few episodes."""

    def step(memory: Array, inputs: Arrays) -> tuple[Array, Array]:
        return function(inputs | {"memory": memory})["next_memory"], memory

    steps = jax.tree.map(lambda x: x.reshape(episodes, -1, *x.shape[1:]), trials)
    _, memories = jax.jit(jax.vmap(partial(jax.lax.scan, step, jnp.zeros(size))))(steps)
    return np.reshape(memories, (-1, size))


def run(model: onnx.ModelProto, inputs: Arrays) -> Arrays:
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    results = session.run(None, {x.name: np.asarray(inputs[x.name]) for x in model.graph.input})
    return {x.name: result for x, result in zip(model.graph.output, results, strict=True)}


def translate(function: Callable, trials: Arrays) -> tuple[Graph, onnx.ModelProto]:
    example = {name: x[0] for name, x in trials.items()}
    graph = Graph({name: x.shape for name, x in example.items()})
    traced, types = jax.make_jaxpr(function, return_shape=True)(example)
    results = graph.translate(traced, [graph.inputs[name] for name in sorted(example)])
    for result in results:
        if not isinstance(result, Tensor):
            raise ValueError(f"this policy cannot be exported: {getattr(result, 'reason', 'it ignores observations')}")
    model = graph.model({name: (x, types[name].dtype) for name, x in zip(sorted(types), results, strict=True)})
    onnx.checker.check_model(model, full_check=True)
    return graph, model


def nearly_halfway(graph: Graph, trials: Arrays) -> np.ndarray:
    """Whether a trial rounds a value so near to a half that either whole number is right."""
    outputs = {f"unrounded_{index}": (x, np.float32) for index, x in enumerate(graph.rounded)}
    values = np.hstack([x.reshape(len(x), -1) for x in run(graph.model(outputs), trials).values()])
    return (np.abs(values % 1 - 0.5) <= TOLERANCE * np.maximum(1, np.abs(values).max(0))).any(1)


def trial_differences(env: Any, graph: Graph, model: onnx.ModelProto, trials: Arrays, expected: Arrays) -> np.ndarray:
    """The largest in each trial, as a share of each output's size."""
    found = []
    for name, actual in run(model, trials).items():
        wanted = np.reshape(expected[name], (len(actual), -1))
        difference = np.abs(actual.reshape(wanted.shape) - wanted)
        if name == "action" and difference.any() and graph.rounded:
            difference = np.where(nearly_halfway(graph, trials)[:, None] & (difference <= 1), 0, difference)
        if not (env.choices and name == "action"):
            difference = difference / np.maximum(1, np.abs(wanted).max(0))
        elif difference.any() and graph.scores:  # rounding may settle a tie either way
            scores = run(graph.model({"scores": (graph.scores, np.float32)}), trials)["scores"]
            scores = scores.reshape(len(actual), len(env.choices), -1)
            chosen = np.take_along_axis(scores, wanted[..., None], -1)[..., 0]
            difference = np.where(difference > 0, scores.max(-1) - chosen, 0)
        found.append(difference.max(1))
    return np.max(found, axis=0)


def places_of(parts: dict[str, Any]) -> np.ndarray:
    return np.concatenate([start + np.arange(math.prod(shape)) for start, shape in parts.values()])


def among(rest: Any, places: np.ndarray, values: Array) -> Array:
    """A whole observation, with these values at these places."""
    if len(places) == len(rest):
        return values
    sources = len(places) + np.arange(len(rest))
    sources[places] = np.arange(len(places))
    return jnp.concatenate([values, rest])[sources]


def metadata(env: Any, parts: dict[str, Any]) -> dict[str, str]:
    """Each value is JSON. `observation` has the size of each piece of `obs`, in order."""
    sizes = {name or "obs": math.prod(shape) for name, (_, shape) in parts.items()}
    described = env.source[0].description() if hasattr(env.source[0], "mj_model") else {}
    if sum(described.get("observation", {}).values()) != sum(sizes.values()):  # the actor reads another entry
        described["observation"] = sizes
    return {name: json.dumps(value) for name, value in ({"task": env.id} | described).items()}


def to_onnx(
    env: Any, policy: Any, raw: bool = False, parts: dict[str, Any] | None = None
) -> tuple[onnx.ModelProto, float]:
    """The checked model of these parts of the observation, and its difference from JAX, which is given all of it."""
    parts = parts or env.parts
    places = places_of(parts)
    policy = jax.device_put(policy)
    first = first_past(env, policy)
    has_memory = remembers(env, policy)
    whole = trial_observations(env, policy)
    trials = export_ssl.trial_frames(env) if raw else {"obs": whole[:, places]}
    zeros = np.zeros(env.obs_size, np.float32)

    def function(inputs: Arrays, age: Any = 1, rest: Any = zeros) -> Arrays:
        obs = export_ssl.observation(env, inputs) if raw else among(rest, places, inputs["obs"])
        past = unflatten(inputs["memory"], first) if has_memory else first | {"age": jnp.full(1, age, jnp.int32)}
        past, action = decide(env, policy, past, obs, inputs.get("reward", jnp.float32(0)))
        outputs = export_ssl.outputs(env, inputs, action) if raw else {"action": export_ssl.sent(env, obs, action)}
        return outputs | {"next_memory": flatten(past)} if has_memory else outputs

    count = len(next(iter(trials.values())))
    with jax.default_matmul_precision("highest"):  # a GPU rounds float32 products by default
        if has_memory:
            trials["reward"] = np.random.default_rng(0).standard_normal(count, np.float32)
            trials["memory"] = trial_memories(function, trials, flatten(first).size)
        expected = jax.jit(jax.vmap(function))(trials, np.arange(count), whole[:count])
    graph, model = translate(function, trials)
    differences = trial_differences(env, graph, model, trials, expected)
    quantile, tolerance = (LOOSE_QUANTILE, LOOSE_TOLERANCE) if raw or has_memory else (1, TOLERANCE)
    if not (difference := float(np.quantile(differences, quantile))) <= tolerance:
        raise ValueError(f"ONNX and JAX differ by {difference:.2g}, over {tolerance}, so nothing was written")
    onnx.helper.set_model_props(model, export_ssl.metadata(env, trials) if raw else metadata(env, parts))
    return model, difference


def scene_of(env: Any) -> Any:
    source = env.source[0]
    model = source.mj_model() if hasattr(source, "mj_model") else None
    if model is None:
        raise ValueError(f"--scene is for playground/ or a robot of your own with a MuJoCo model, and not {env.id}")
    return model


def main(argv: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("run_dir", type=user_path)
    parser.add_argument("--policy", default="latest", metavar="NAME", help="policies/NAME.npz; default latest")
    parser.add_argument("--output", type=user_path, metavar="FILE", help="default RUN_DIR/policies/NAME[-raw].onnx")
    parser.add_argument("--raw", action="store_true", help="for ssl/: from tracking data to the league's command")
    parser.add_argument("--scene", type=user_path, metavar="FILE", help="also write a robot's model for C MuJoCo, .mjb")
    parser.add_argument("--trust", action="store_true", help=trust.HELP)
    options = parser.parse_args(argv)
    output = options.output or options.run_dir / "policies" / f"{options.policy}{'-raw' * options.raw}.onnx"
    if output.suffix != ".onnx":
        raise ValueError(f"--output must end in .onnx, not {output}")
    if options.scene and options.scene.suffix != ".mjb":
        raise ValueError(f"--scene must end in .mjb, not {options.scene}")
    script, args, env, policy = open_policy(options.run_dir, options.policy, options.trust)
    parts = actors_parts(args, env)
    scene = scene_of(env) if options.scene else None
    if getattr(args, "compute_dtype", "float32") != "float32":
        policy = rebuild(script, replace(args, compute_dtype="float32"), env, policy)
    with replacing(output) as file:
        model, difference = to_onnx(env, policy, options.raw, parts)
        file.write_bytes(model.SerializeToString())
    if scene:
        with replacing(options.scene) as file:
            import_module("mujoco").mj_saveModel(scene, str(file))
    print(f"Wrote {output}. Its difference from JAX is {difference:.2g}.")
    for value in (*model.graph.input, *model.graph.output):
        tensor = value.type.tensor_type
        shape = ", ".join(axis.dim_param or str(axis.dim_value) for axis in tensor.shape.dim)
        print(f"{value.name}: {onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)} [{shape}]")
    start = 0
    for name, (_, shape) in parts.items():
        if name and not options.raw:
            print(f"obs[:, {start}:{start + math.prod(shape)}] is {name} {list(shape)}")
        start += math.prod(shape)

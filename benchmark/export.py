"""Export a run's feed-forward policy, acting greedily, to ONNX.

    python benchmark/export.py runs/mine --output policy.onnx

The model maps `obs`, float32 [batch, observation size], to `action` in the environment's own units. Observation
normalisation, action scaling and clipping are inside it. It is written only if onnxruntime agrees with JAX.
This runs the run's own script.py, so the run must be one you trust.
"""

import argparse
import math
import sys
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import common
import jax
import jax.numpy as jnp
import numpy as np
from common import run_tool, user_path
from evaluate import open_policy, rebuild, replacing

try:
    import onnx
    import onnxruntime
except ModuleNotFoundError as error:
    print(f"error: export.py needs {error.name}, of the `benchmark` extra: pip install '.[benchmark]'", file=sys.stderr)
    sys.exit(2)

TOLERANCE = 1e-5
ELEMENTWISE = {
    **{name: name.title() for name in ("abs", "add", "and", "cos", "div", "erf", "exp", "log", "max", "min", "mul")},
    **{name: name.title() for name in ("neg", "not", "or", "pow", "sign", "sin", "sqrt", "sub", "tanh")},
    **{"eq": "Equal", "ge": "GreaterOrEqual", "gt": "Greater", "le": "LessOrEqual", "lt": "Less"},
    **{"copy": "Identity", "logistic": "Sigmoid", "stop_gradient": "Identity"},
}
REDUCTIONS = {"reduce_max": "ReduceMax", "reduce_min": "ReduceMin", "reduce_sum": "ReduceSum"}
JOINS = {"concatenate", "stack"}
MOVES = {"broadcast_in_dim", "dynamic_slice", "reshape", "rev", "slice", "split", "squeeze", "transpose", "unstack"}
CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


class Tensor(NamedTuple):
    """A value that depends on the observation. In ONNX it has a batch axis in front of this shape."""

    name: str
    shape: tuple[int, ...]


class Unknown(NamedTuple):
    """A value that cannot be exported. That is an error only if the action depends on it."""

    reason: str


MEMORY = Unknown("it remembers earlier steps (it is recurrent, or repeats actions). Use the script's load_policy")


class Graph:
    """Translates the jaxpr for one observation to ONNX nodes for a batch. All else is computed now, as constants."""

    def __init__(self, obs_size: int):
        self.obs = Tensor("obs", (obs_size,))
        self.nodes: list[onnx.NodeProto] = []
        self.scores: Tensor | None = None  # what the last argmax chose from

    def node(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node and name its result. An input is a name or a constant."""
        constant = lambda x: self.node("Constant", value=onnx.numpy_helper.from_array(np.asarray(x)))
        names = [x if isinstance(x, str) else constant(x) for x in inputs]
        self.nodes.append(onnx.helper.make_node(op, names, [f"{op}_{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def shaped(self, x: Any, shape: tuple[int, ...]) -> Any:
        if not isinstance(x, Tensor):
            return x
        return x.name if x.shape == shape else self.node("Reshape", x.name, np.array([0, *shape], np.int64))

    def translate(self, closed: Any, inputs: list[Any]) -> list[Any]:
        jaxpr = closed.jaxpr
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *inputs], strict=True))

        def read(var: Any) -> Any:
            return np.asarray(var.val, var.aval.dtype) if hasattr(var, "val") else values[var]  # a literal, or not

        for equation in jaxpr.eqns:
            values.update(zip(equation.outvars, self.apply(equation, [*map(read, equation.invars)]), strict=True))
        return [*map(read, jaxpr.outvars)]

    def apply(self, equation: Any, inputs: list[Any]) -> list[Any]:
        name, count = equation.primitive.name, len(equation.outvars)
        varying = [isinstance(x, Tensor | Unknown) for x in inputs]
        if name in CALLS:
            return self.translate(equation.params[CALLS[name]], inputs)
        if not any(varying):
            return jax.tree.leaves(equation.primitive.bind(*inputs, **equation.params))
        if name == "select_n" and not varying[0] and len(choice := np.unique(inputs[0])) == 1:
            return [inputs[1 + int(choice[0])]]  # so ES's held action, which is never chosen, is not memory
        if unknown := [x for x in inputs if isinstance(x, Unknown)]:
            return [MEMORY if MEMORY in unknown else unknown[0]] * count
        if name in JOINS and all(varying) or name in MOVES and not any(varying[1:]):
            return self.move(equation, inputs)
        if result := self.compute(equation, inputs):
            return [Tensor(result, equation.outvars[0].aval.shape)]
        return [Unknown(f"it uses JAX's {name} in a way that export.py does not translate")] * count

    def move(self, equation: Any, inputs: list[Any]) -> list[Tensor]:
        """An operation that only rearranges values: run it on their positions to see where each goes."""
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        starts = np.cumsum([0, *(math.prod(x.shape) for x in tensors)])
        positions = [np.arange(*starts[i : i + 2], dtype=np.int32).reshape(x.shape) for i, x in enumerate(tensors)]
        flat = self.node("Concat", *(self.shaped(x, (math.prod(x.shape),)) for x in tensors), axis=1)
        results = []
        for moved in jax.tree.leaves(equation.primitive.bind(*positions, *inputs[len(tensors) :], **equation.params)):
            if len(tensors) == 1 and np.array_equal(np.ravel(moved), positions[0].ravel()):
                results.append(Tensor(self.shaped(tensors[0], moved.shape), moved.shape))
            else:
                results.append(Tensor(self.node("Gather", flat, moved, axis=1), moved.shape))
        return results

    def compute(self, equation: Any, inputs: list[Any]) -> str | None:
        """The nodes of an arithmetic operation, or None if there is no rule for it."""
        name, params, result, node = equation.primitive.name, equation.params, equation.outvars[0].aval, self.node
        x, one = inputs[0], np.ones((), result.dtype)
        cast = partial(node, "Cast", to=onnx.helper.np_dtype_to_tensor_dtype(result.dtype))
        if name in REDUCTIONS:
            return node(REDUCTIONS[name], x.name, np.array(params["axes"], np.int64) + 1, keepdims=0)
        if name == "argmax":
            self.scores = x
            return cast(node("ArgMax", x.name, axis=int(params["axes"][0]) + 1, keepdims=0))
        if name in ("dot_general", "conv_general_dilated"):
            return None if isinstance(inputs[1], Tensor) else self.layer(name, x, np.asarray(inputs[1]), params, result)
        # Elementwise from here on. JAX lets a scalar meet an array, so line the batch axes up.
        x, *rest = (self.shaped(x, np.shape(x) or (1,) * result.ndim) for x in inputs)
        match name:
            case "convert_element_type":
                return cast(x)
            case "select_n" if equation.invars[0].aval.dtype == bool:
                return node("Where", x, rest[1], rest[0])
            case "integer_pow":
                return node("Pow", x, one * params["y"])
            case "square":
                return node("Mul", x, x)
            case "rsqrt":
                return node("Reciprocal", node("Sqrt", x))
            case "log1p":
                return node("Log", node("Add", x, one))
            case "expm1":
                return node("Sub", node("Exp", x), one)
            case "ne":
                return node("Not", node("Equal", x, *rest))
        return node(ELEMENTWISE[name], x, *rest) if name in ELEMENTWISE else None

    def layer(self, name: str, x: Tensor, kernel: np.ndarray, params: dict[str, Any], result: Any) -> str | None:
        """A dense layer or a convolution, laid out as Flax does it."""
        axes, node = params["dimension_numbers"], self.node
        if name == "dot_general":
            plain = kernel.ndim == 2 and axes == (((len(x.shape) - 1,), (0,)), ((), ()))
            return node("MatMul", x.name, kernel) if plain else None
        if axes != ((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2)) or params["lhs_dilation"] != (1, 1):
            return None
        images = node("Transpose", node("Reshape", x.name, np.array([-1, *x.shape[1:]], np.int64)), perm=[0, 3, 1, 2])
        window = {"strides": params["window_strides"], "dilations": params["rhs_dilation"]}
        pads, group = np.transpose(params["padding"]).ravel().tolist(), params["feature_group_count"]
        features = node("Conv", images, kernel.transpose(3, 2, 0, 1), pads=pads, group=group, **window)
        return node("Reshape", node("Transpose", features, perm=[0, 2, 3, 1]), np.array([-1, *result.shape], np.int64))

    def model(self, output: Tensor, dtype: Any) -> onnx.ModelProto:
        """The nodes that the output needs, as a model."""
        helper, nodes, needed = onnx.helper, [], {"action"}
        for node in reversed([*self.nodes, helper.make_node("Identity", [output.name], ["action"])]):
            if node.output[0] in needed:
                nodes.append(node)
                needed.update(node.input)
        obs = helper.make_tensor_value_info("obs", onnx.TensorProto.FLOAT, ["batch", *self.obs.shape])
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        action = helper.make_tensor_value_info("action", kind, ["batch", *output.shape])
        graph = helper.make_graph(nodes[::-1], "policy", [obs], [action])
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)


def greedy_actions(env: Any, policy: Any, memory: Any, obs: jax.Array, age: jax.Array, key: jax.Array) -> jax.Array:
    """A batch of actions in the environment's units. The branches of a multi-discrete one form the last axis."""
    no_action = np.zeros((len(obs), len(env.choices) or env.num_outputs), np.int32 if env.choices else np.float32)
    _, action = common.act(policy, memory, obs, age, no_action, np.zeros(len(obs), np.float32), key, True)
    actions = jax.vmap(env.decode)(action)
    return jnp.stack(actions, -1) if isinstance(actions, tuple) else actions


def run(model: onnx.ModelProto, obs: np.ndarray) -> np.ndarray:
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return session.run(None, {"obs": obs})[0]


def trial_observations(env: Any, policy: Any, count: int = 512) -> np.ndarray:
    """Random observations, spread as in training if the policy knows how that was. Some values are far out."""
    random = np.random.default_rng(0)
    obs = random.standard_normal((count, env.obs_size)) * random.uniform(0, 1.5, (count, 1))
    if (stats := getattr(policy, "obs_stats", None)) is not None:
        obs[np.arange(0, count, 8), random.integers(env.obs_size, size=count // 8)] *= 30  # beyond the clip
        obs = stats.mean + np.sqrt(stats.variance) * obs
    return obs.astype(np.float32)


def to_onnx(env: Any, policy: Any) -> tuple[onnx.ModelProto, float]:
    """The checked model, and its largest difference from JAX."""
    graph, key, act = Graph(env.obs_size), jax.random.key(0), partial(greedy_actions, env)
    obs, age = trial_observations(env, policy), np.ones(1, np.int32)  # at age 0 no policy has a past to use
    memory = jax.eval_shape(partial(policy.begin, 1), key)
    traced = jax.make_jaxpr(lambda p, m, x, *rest: act(p, m, x[None], *rest)[0])(policy, memory, obs[0], age, key)
    inputs = [*jax.tree.leaves(policy), *[MEMORY] * len(jax.tree.leaves(memory)), graph.obs, age, key]
    (action,) = graph.translate(traced, inputs)
    if not isinstance(action, Tensor):
        raise ValueError(f"this policy cannot be exported: {getattr(action, 'reason', 'it ignores observations')}")
    model = graph.model(action, traced.out_avals[0].dtype)
    onnx.checker.check_model(model, full_check=True)

    with jax.default_matmul_precision("highest"):  # a GPU rounds float32 products by default
        memory, ages = policy.begin(len(obs), key), np.arange(len(obs), dtype=np.int32)
        expected = np.asarray(jax.jit(act)(policy, memory, obs, ages, key))
    difference = np.abs(run(model, obs) - expected) / (1 if env.choices else np.maximum(1, np.abs(expected).max(0)))
    if env.choices and difference.any() and graph.scores:  # rounding may settle a tie either way
        scores = run(graph.model(graph.scores, np.float32), obs).reshape(len(obs), len(env.choices), -1)
        chosen = np.take_along_axis(scores, expected.reshape(len(obs), -1, 1), -1)[..., 0]
        difference = np.where(difference.reshape(chosen.shape) > 0, scores.max(-1) - chosen, 0)
    if not difference.max() <= TOLERANCE:
        raise ValueError(f"ONNX and JAX differ by {difference.max():.2g}, over {TOLERANCE}, so nothing was written")
    return model, float(difference.max())


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run_dir", type=user_path)
    parser.add_argument("--policy", default="latest", metavar="NAME", help="policies/NAME.npz; default latest")
    parser.add_argument("--output", type=user_path, metavar="FILE", help="default RUN_DIR/policies/NAME.onnx")
    options = parser.parse_args(argv)
    output = options.output or options.run_dir / "policies" / f"{options.policy}.onnx"
    if output.suffix != ".onnx":
        raise ValueError(f"--output must end in .onnx, not {output}")
    script, args, env, policy = open_policy(options.run_dir, options.policy)
    if getattr(args, "compute_dtype", "float32") != "float32":
        policy = rebuild(script, replace(args, compute_dtype="float32"), env, options.run_dir, options.policy)
    with replacing(output) as file:
        model, difference = to_onnx(env, policy)
        file.write_bytes(model.SerializeToString())
    print(f"Wrote {output}. Its largest difference from JAX is {difference:.2g}.")
    for value in (*model.graph.input, *model.graph.output):
        tensor = value.type.tensor_type
        shape = ", ".join(axis.dim_param or str(axis.dim_value) for axis in tensor.shape.dim)
        print(f"{value.name}: {onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)} [{shape}]")
    for name, (start, shape) in env.parts.items():
        if name:
            print(f"obs[:, {start}:{start + math.prod(shape)}] is {name} {list(shape)}")


if __name__ == "__main__":
    run_tool(main)

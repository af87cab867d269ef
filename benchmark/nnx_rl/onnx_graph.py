"""Translate the jaxpr of one example to an ONNX graph for a batch. export.py is its command line."""

import math
import string
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import onnx

ELEMENTWISE = {
    **{name: name.title() for name in ("abs", "add", "and", "cos", "div", "erf", "exp", "log", "max", "min", "mul")},
    **{name: name.title() for name in ("neg", "not", "or", "pow", "sign", "sin", "sqrt", "sub", "tan", "tanh")},
    **{"eq": "Equal", "ge": "GreaterOrEqual", "gt": "Greater", "le": "LessOrEqual", "lt": "Less"},
    **{"copy": "Identity", "logistic": "Sigmoid", "stop_gradient": "Identity", "xor": "Xor"},
    **{"ceil": "Ceil", "floor": "Floor"},
}
REDUCTIONS = {"reduce_max": "ReduceMax", "reduce_min": "ReduceMin", "reduce_sum": "ReduceSum"}
JOINS = {"concatenate", "stack"}
MOVES = {"broadcast_in_dim", "dynamic_slice", "reshape", "rev", "slice", "split", "squeeze", "transpose", "unstack"}
MOVES |= {"gather", "tile"}
INT32_RANGE = np.array([-(2**31), 2**31 - 128], np.float32)  # as far as a float32 can say it
CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


class Tensor(NamedTuple):
    """A value that depends on the inputs. In ONNX it has a batch axis in front of this shape."""

    name: str
    shape: tuple[int, ...]


class Unknown(NamedTuple):
    """A value that cannot be exported. That is an error only if the action depends on it."""

    reason: str


MEMORY = Unknown("it remembers earlier steps")


class Graph:
    """What does not depend on the inputs, which are float32, is computed now and becomes a constant."""

    def __init__(self, shapes: dict[str, tuple[int, ...]]):
        self.inputs = {name: Tensor(name, shape) for name, shape in shapes.items()}
        self.nodes: list[onnx.NodeProto] = []
        self.scores: Tensor | None = None  # what the last argmax chose from
        self.rounded: list[Tensor] = []  # what is rounded to whole numbers, before that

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

    def flat(self, x: Any) -> str:
        """As [batch, size], even if it is a constant."""
        if isinstance(x, Tensor):
            return self.shaped(x, (math.prod(x.shape),))
        batch = self.node("Shape", next(iter(self.inputs)), end=1)
        return self.node("Expand", np.reshape(x, (1, -1)), self.node("Concat", batch, np.ones(1, np.int64), axis=0))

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
        if name == "cond" and equation.params.get("branches_platforms"):  # of `platform_dependent`: the default is last
            return self.translate(equation.params["branches"][-1], inputs[1:])
        if not any(varying):
            return jax.tree.leaves(equation.primitive.bind(*inputs, **equation.params))
        if name == "select_n" and not varying[0] and len(choice := np.unique(inputs[0])) == 1:
            return [inputs[1 + int(choice[0])]]  # so ES's held action, which is never chosen, is not memory
        if unknown := [x for x in inputs if isinstance(x, Unknown)]:
            return [MEMORY if MEMORY in unknown else unknown[0]] * count
        if name == "scan":
            return self.scan(equation, inputs)
        if name in JOINS or name in MOVES and not any(varying[1:]):
            return self.move(equation, inputs, inputs if name in JOINS else inputs[:1])
        if result := self.compute(equation, inputs):
            return [Tensor(result, equation.outvars[0].aval.shape)]
        return [Unknown(f"it uses JAX's {name} in a way that export.py does not translate")] * count

    def scan(self, equation: Any, inputs: list[Any]) -> list[Any]:
        """Unrolled, if it only carries values from step to step."""
        body = equation.params["jaxpr"]
        count = len(equation.outvars)
        same = lambda outer, inner: [var.aval.shape for var in outer] == [aval.shape for aval in inner]
        if not (same(equation.invars, body.in_avals) and same(equation.outvars, body.out_avals)):
            return [Unknown("it uses JAX's scan over an array, which export.py does not translate")] * count
        carry = inputs[-count:]
        for _ in range(equation.params["length"]):
            carry = self.translate(body, inputs[:-count] + carry)
        return carry

    def move(self, equation: Any, inputs: list[Any], tensors: list[Any]) -> list[Any]:
        """An operation that only rearranges values: run it on their positions to see where each goes."""
        starts = np.cumsum([0, *(math.prod(x.shape) for x in tensors)])
        positions = [np.arange(*starts[i : i + 2], dtype=np.int32).reshape(x.shape) for i, x in enumerate(tensors)]
        flat = self.node("Concat", *map(self.flat, tensors), axis=1)
        results: list[Any] = []
        for moved in jax.tree.leaves(equation.primitive.bind(*positions, *inputs[len(tensors) :], **equation.params)):
            if np.any(np.asarray(moved) < 0):
                results.append(Unknown("it reads an array out of range"))
            elif len(tensors) == 1 and np.array_equal(np.ravel(moved), positions[0].ravel()):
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
        if name == "dot_general":
            return self.product(inputs[0], inputs[1], params["dimension_numbers"])
        if name == "conv_general_dilated":
            return None if isinstance(inputs[1], Tensor) else self.convolution(x, np.asarray(inputs[1]), params, result)
        if name == "gather":
            return self.gather(x, inputs[1], params)
        if name == "dynamic_slice":
            cells = node("GatherElements", self.flat(x), self.window(x.shape, result.shape, inputs[1:]), axis=1)
            return node("Reshape", cells, np.array([0, *result.shape], np.int64))
        if name == "dynamic_update_slice":
            window = self.window(x.shape, inputs[1].shape, inputs[2:])
            cells = node("ScatterElements", self.flat(x), window, self.flat(inputs[1]), axis=1)
            return node("Reshape", cells, np.array([0, *result.shape], np.int64))
        # Elementwise from here on. JAX lets a scalar meet an array, so line the batch axes up.
        x, *rest = (self.shaped(x, np.shape(x) or (1,) * result.ndim) for x in inputs)
        match name:
            case "convert_element_type" if result.dtype == np.int32 and equation.invars[0].aval.dtype == np.float32:
                return cast(node("Clip", x, *INT32_RANGE))  # JAX saturates, and ONNX leaves an overflow undefined
            case "convert_element_type":
                return cast(x)
            case "select_n" if result.dtype == bool:  # which onnxruntime's Where does not take
                return node("Or", node("And", x, rest[1]), node("And", node("Not", x), rest[0]))
            case "select_n" if equation.invars[0].aval.dtype == bool:
                return node("Where", x, rest[1], rest[0])
            case "round":
                self.rounded.append(inputs[0])
                if params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
                    return node("Round", x)
                return node("Mul", node("Sign", x), node("Floor", node("Add", node("Abs", x), one / 2)))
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
            case "rem":
                return node("Mod", x, *rest, fmod=1)
            case "atan2":
                angle = node("Atan", node("Div", x, node("Where", node("Equal", *rest, 0 * one), 1e-30 * one, *rest)))
                half_turn = node("Where", node("Less", x, 0 * one), -np.pi * one, np.pi * one)
                return node("Where", node("Less", *rest, 0 * one), node("Add", angle, half_turn), angle)
            case "ne":
                return node("Not", node("Equal", x, *rest))
        return node(ELEMENTWISE[name], x, *rest) if name in ELEMENTWISE else None

    def window(self, shape: tuple[int, ...], sizes: tuple[int, ...], starts: list[Any]) -> str:
        """The flat positions [batch, cells] of a window, moved into range as JAX does."""
        positions = self.flat(np.ravel_multi_index(tuple(np.indices(sizes)), shape).astype(np.int32))
        for axis, start in enumerate(starts):
            first = self.node("Clip", self.flat(start), np.int32(0), np.int32(shape[axis] - sizes[axis]))
            positions = self.node("Add", positions, self.node("Mul", first, np.int32(math.prod(shape[axis + 1 :]))))
        return positions

    def gather(self, x: Any, indices: Any, params: dict[str, Any]) -> str | None:
        """As in `x[i, j]`, where computed indices choose along the first axes."""
        axes, count = params["dimension_numbers"], indices.shape[-1]
        first = tuple(range(count))
        last = tuple(range(len(indices.shape) - 1, len(indices.shape) - 1 + len(x.shape) - count))
        is_plain = axes.start_index_map == axes.collapsed_slice_dims == first and axes.offset_dims == last
        is_whole = tuple(params["slice_sizes"][count:]) == x.shape[count:] and params["mode"].name != "FILL_OR_DROP"
        if not (is_plain and is_whole and isinstance(indices, Tensor)):
            return None
        inside = self.node("Min", self.node("Max", indices.name, np.int32(0)), np.array(x.shape[:count], np.int32) - 1)
        wide = self.node("Cast", inside, to=onnx.TensorProto.INT64)
        return self.node("GatherND", self.shaped(x, x.shape), wide, batch_dims=int(isinstance(x, Tensor)))

    def product(self, x: Any, y: Any, axes: Any) -> str:
        (x_summed, y_summed), (x_batch, y_batch) = axes
        if not isinstance(y, Tensor) and y.ndim == 2 and axes == (((len(x.shape) - 1,), (0,)), ((), ())):
            return self.node("MatMul", x.name, y)
        left = string.ascii_lowercase[: len(x.shape)]
        shared = dict(zip([*y_summed, *y_batch], [*x_summed, *x_batch], strict=True))
        right = "".join(left[shared[d]] if d in shared else chr(ord("m") + d) for d in range(len(y.shape)))
        free = [letter for letter in left + right if (letter in left) != (letter in right)]
        terms = ["z" * isinstance(each, Tensor) + letters for each, letters in ((x, left), (y, right))]
        equation = f"{','.join(terms)}->z{''.join([*(left[d] for d in x_batch), *free])}"
        return self.node("Einsum", self.shaped(x, x.shape), self.shaped(y, y.shape), equation=equation)

    def convolution(self, x: Tensor, kernel: np.ndarray, params: dict[str, Any], result: Any) -> str | None:
        """Laid out as Flax does it."""
        axes, node = params["dimension_numbers"], self.node
        if axes != ((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2)) or params["lhs_dilation"] != (1, 1):
            return None
        images = node("Transpose", node("Reshape", x.name, np.array([-1, *x.shape[1:]], np.int64)), perm=[0, 3, 1, 2])
        window = {"strides": params["window_strides"], "dilations": params["rhs_dilation"]}
        pads, group = np.transpose(params["padding"]).ravel().tolist(), params["feature_group_count"]
        features = node("Conv", images, kernel.transpose(3, 2, 0, 1), pads=pads, group=group, **window)
        return node("Reshape", node("Transpose", features, perm=[0, 2, 3, 1]), np.array([-1, *result.shape], np.int64))

    def model(self, outputs: dict[str, tuple[Tensor, Any]]) -> onnx.ModelProto:
        """The nodes and inputs that the outputs need, as a model. Each output comes with its dtype."""
        helper = onnx.helper
        nodes = []
        needed = set(outputs)
        named = [helper.make_node("Identity", [x.name], [name]) for name, (x, _) in outputs.items()]
        for node in reversed(self.nodes + named):
            if node.output[0] in needed:
                nodes.append(node)
                needed.update(node.input)

        def declare(name: str, x: Tensor, dtype: Any) -> onnx.ValueInfoProto:
            kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            return helper.make_tensor_value_info(name, kind, ["batch", *x.shape])

        inputs = [declare(name, x, np.float32) for name, x in self.inputs.items() if name in needed]
        graph = helper.make_graph(nodes[::-1], "policy", inputs, [declare(name, *x) for name, x in outputs.items()])
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)

"""`fuse`: trace a step, and run a batch of it as one kernel."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fused_step.emitters.text import Source
from fused_step.inlining import is_key, type_of
from fused_step.launch import Target, default_target, launch
from fused_step.lowering import source_of
from fused_step.prints import Line, has_prints, show, without_prints
from fused_step.scalars import HALF, UINT
from fused_step.states import Pair, leaf_numbers, parts_of, possible_states, wiring_of


class Program(NamedTuple):
    source: Source
    outputs: list[jax.ShapeDtypeStruct]  # of one row; the last is scratch memory
    in_place: dict[int, int]  # from an output to the input whose memory it takes over
    result: Any  # the step's, as shapes
    lines: list[Line]  # that it prints, as shapes. Their arrays follow the result's among the outputs
    states: list[Pair]  # the arguments and results that may be its state


def unwrapped(x: Any) -> jax.Array:
    return jax.random.key_data(x) if is_key(x.dtype) else x


def wrapped(like: Any, x: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(x, impl="threefry2x32") if is_key(like.dtype) else x


def packed(x: jax.Array) -> jax.Array:
    """As a kernel takes it: a key as its words, and a float16 as its bits."""
    return jax.lax.bitcast_convert_type(x, jnp.uint16) if x.dtype == HALF else unwrapped(x)


def unpacked(like: Any, x: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(x, HALF) if like.dtype == HALF else wrapped(like, x)


def shapes_of(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def lower(
    step: Callable, target: Target, args: tuple, kwargs: dict[str, Any], state: tuple[int, int] | None = None
) -> Program:
    """The arguments are the shapes of one row."""
    leaves, structure = jax.tree.flatten((args, kwargs))
    traced: dict[str, Any] = {"lines": []}

    def on_plain_arrays(*inputs: jax.Array) -> list[jax.Array]:
        positional, named = jax.tree.unflatten(structure, map(unpacked, leaves, inputs))
        result = jax.tree.map(jnp.asarray, step(*positional, **named))
        traced["result"] = shapes_of(result)
        return [packed(x) for x in jax.tree.leaves(result)]

    def returning_lines(printing: Any, *inputs: jax.Array) -> list[jax.Array]:
        results, lines = without_prints(printing, *inputs)
        traced["lines"] = shapes_of(lines)
        return [*results, *map(packed, jax.tree.leaves(lines))]

    types = [jax.eval_shape(packed, x) if is_key(x.dtype) or x.dtype == HALF else x for x in leaves if type_of(x)]
    jaxpr = jax.make_jaxpr(on_plain_arrays)(*types)
    if any(map(has_prints, jaxpr.eqns)):
        jaxpr = jax.make_jaxpr(partial(returning_lines, jaxpr))(*types)
    outputs = [jax.ShapeDtypeStruct(*type_of(x)) for x in jaxpr.out_avals]
    states = possible_states(args, kwargs, traced["result"], state)
    wiring = wiring_of(args, kwargs, traced["result"], states)
    source = source_of(jaxpr, wiring, target, str(jax.config.values["jax_threefry_partitionable"]))
    scratch = jax.ShapeDtypeStruct((source.scratch_words,), UINT)
    return Program(source, [*outputs, scratch], wiring.in_place, traced["result"], traced["lines"], states)


def state_outputs(program: Program) -> range:
    if len(program.states) > 1:
        choices = " or ".join(f"state={tuple(pair)}" for pair in program.states)
        raise ValueError(
            f"`where` cannot tell which argument and which result are the state. Give `fuse` their numbers: {choices}"
        )
    return leaf_numbers(parts_of(program.result), program.states[0].result) if program.states else range(0)


def over_rows(function: Callable[..., Sequence[jax.Array]]) -> Callable:
    """A function of arrays with a leading axis of rows, for which `vmap` only makes more rows."""
    mapped = jax.custom_batching.custom_vmap(lambda *arrays: list(function(*arrays)))

    @mapped.def_vmap
    def more_rows(size: int, batched: Sequence[bool], *arrays: jax.Array) -> tuple[list[jax.Array], list[bool]]:
        full = [x if has else jnp.broadcast_to(x, (size, *x.shape)) for x, has in zip(arrays, batched, strict=True)]
        results = mapped(*(jax.lax.collapse(x, 0, 2) for x in full))
        return [x.reshape(size, len(x) // size, *x.shape[1:]) for x in results], [True] * len(results)

    return mapped


def run_rows(program: Program, target: Target, active: jax.Array, *inputs: jax.Array) -> Sequence[jax.Array]:
    outputs = [jax.ShapeDtypeStruct((len(active), *x.shape), x.dtype) for x in program.outputs]
    return launch(program.source, target, active, inputs, outputs, program.in_place)[:-1]


class Fused:
    """A step as one kernel under `vmap`."""

    def __init__(self, step: Callable, target: Target | None, state: tuple[int, int] | None = None):
        self.target = target

        def program(target: Target, structure: Any, types: tuple) -> Program:
            args, kwargs = jax.tree.unflatten(structure, types)
            return lower(step, target, args, kwargs, state)

        self.program = cache(program)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.where(True, *args, **kwargs)

    def where(self, active: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The step if `active`. Other rows are free: they keep their state, and their other results are zeros."""
        target = self.target or default_target()
        leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, (args, kwargs)))
        types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=jax.typeof(x).weak_type) for x in leaves)
        program = self.program(target, structure, types)
        kept = range(len(program.outputs)) if active is True else state_outputs(program)
        batch = over_rows(partial(run_rows, program, target))
        outputs = [x[0] for x in batch(jnp.asarray(active, bool)[None], *(packed(x)[None] for x in leaves))]
        outputs = [x if number in kept else jnp.where(active, x, jnp.zeros_like(x)) for number, x in enumerate(outputs)]
        likes, result_structure = jax.tree.flatten((program.result, program.lines))
        result, lines = jax.tree.unflatten(result_structure, map(unpacked, likes, outputs))
        show(lines)
        return result


def fuse(step: Callable, target: Target | None = None, state: tuple[int, int] | None = None) -> Fused:
    """`step` with the same signature, as one kernel under `vmap`. Its first call raises Unsupported, if it must.

    A result that is just like an argument, as a state is, takes that argument's memory where JAX allows it.
    `state` gives the numbers of the argument and the result that are the state, for `where`, if types do not tell.
    """
    return Fused(step, target, state)

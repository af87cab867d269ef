"""`fuse`: trace a step, and run a batch of it as one kernel."""

import itertools
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fused_step.emitters.text import Source
from fused_step.interpreter import is_key, type_of
from fused_step.launch import Target, default_target, launch
from fused_step.lowering import source_of
from fused_step.scalars import HALF, UINT, require


class Program(NamedTuple):
    source: Source
    outputs: list[jax.ShapeDtypeStruct]  # of one row; the last is scratch memory
    in_place: dict[int, int]  # from an output to the input whose memory it takes over
    result: Any  # the step's, as shapes


def unwrapped(x: Any) -> jax.Array:
    return jax.random.key_data(x) if is_key(x.dtype) else x


def wrapped(like: Any, x: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(x, impl="threefry2x32") if is_key(like.dtype) else x


def carried_over(args: tuple, result: Any) -> dict[int, int]:
    """From the result's leaves to the arguments', where a part of the result is just like an argument: a state."""
    form = lambda tree: (jax.tree.structure(tree), [(x.shape, x.dtype) for x in jax.tree.leaves(tree)])
    starts = lambda trees: itertools.accumulate((len(jax.tree.leaves(tree)) for tree in trees), initial=0)
    parts = result if type(result) is tuple else (result,)
    free = dict(zip(starts(args), map(form, args), strict=False))
    pairs: dict[int, int] = {}
    for first_output, part in zip(starts(parts), parts, strict=False):
        if (first := next((start for start, each in free.items() if each == form(part)), None)) is not None:
            pairs |= {first_output + k: first + k for k in range(len(free.pop(first)[1]))}
    return pairs


def lower(step: Callable, target: Target, args: tuple, kwargs: dict[str, Any]) -> Program:
    """The arguments are the shapes of one row."""
    leaves, structure = jax.tree.flatten((args, kwargs))
    traced: dict[str, Any] = {}

    def on_plain_arrays(*inputs: jax.Array) -> list[jax.Array]:
        positional, named = jax.tree.unflatten(structure, map(wrapped, leaves, inputs))
        result = jax.tree.map(jnp.asarray, step(*positional, **named))
        traced["result"] = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), result)
        return [unwrapped(x) for x in jax.tree.leaves(result)]

    types = [jax.eval_shape(unwrapped, x) if is_key(x.dtype) else x for x in leaves if type_of(x)]
    jaxpr = jax.make_jaxpr(on_plain_arrays)(*types)
    outputs = [jax.ShapeDtypeStruct(*type_of(x)) for x in jaxpr.out_avals]
    require(HALF not in [x.dtype for x in types + outputs], "float16 in its arguments or results")
    in_place = carried_over((*args, *(kwargs[name] for name in sorted(kwargs))), traced["result"])
    source = source_of(jaxpr, in_place, target, str(jax.config.values["jax_threefry_partitionable"]))
    return Program(source, [*outputs, jax.ShapeDtypeStruct((source.scratch_words,), UINT)], in_place, traced["result"])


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

    def __init__(self, step: Callable, target: Target | None):
        self.target = target
        self.program = cache(
            lambda target, structure, types: lower(step, target, *jax.tree.unflatten(structure, types))
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.where(True, *args, **kwargs)

    def where(self, active: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The step if `active`. Other rows are free: their first result is their state, and the rest are zeros."""
        target = self.target or default_target()
        leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, (args, kwargs)))
        types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=jax.typeof(x).weak_type) for x in leaves)
        program = self.program(target, structure, types)
        batch = over_rows(partial(run_rows, program, target))
        outputs = [x[0] for x in batch(jnp.asarray(active, bool)[None], *(unwrapped(x)[None] for x in leaves))]
        state = program.result[0] if type(program.result) is tuple and program.result else program.result
        state_size = len(jax.tree.leaves(state))
        for number, x in enumerate(outputs):
            if active is not True and not (number < state_size and number in program.in_place):
                outputs[number] = jnp.where(active, x, jnp.zeros_like(x))
        likes, result_structure = jax.tree.flatten(program.result)
        return jax.tree.unflatten(result_structure, map(wrapped, likes, outputs))


def fuse(step: Callable, target: Target | None = None) -> Fused:
    """`step` with the same signature, as one kernel under `vmap`. Its first call raises Unsupported, if it must.

    A result that is just like an argument, as a state is, takes that argument's memory where JAX allows it.
    """
    return Fused(step, target)

"""`fuse`: trace a step, find what it writes, and run a batch of it as one kernel."""

import itertools
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fused_step.arrays import SMALL, Array, aligned, argument
from fused_step.interpreter import is_key, run, type_of
from fused_step.launch import Kernel, Target, default_target, launch
from fused_step.rules import require
from fused_step.scalars import HALF, UINT, new_graph, op, ravel
from fused_step.source import Store, Writer, row_pointer

WARP_FROM = 256  # loop steps from which a row gets a warp, and not one thread


class Program(NamedTuple):
    kernel: Kernel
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


def all_cells(output: int, x: Array, offset: int = 0) -> list[Store]:
    if x.pieces and x.size > SMALL:  # a loop to each piece saves asking at each cell which piece it is in
        offsets = itertools.accumulate((piece.size for piece in x.pieces), initial=offset)
        return [store for piece, at in zip(x.pieces, offsets, strict=False) for store in all_cells(output, piece, at)]
    return [Store(output, op("add", ravel(index, x.shape), offset), x.at(index)) for index in x.indices()]


def changed_cells(output: int, x: Array, number: int, before: Array) -> list[Store]:
    """The stores that turn input `number` into x."""
    if x.origin and x.size > SMALL and aligned(before, x):
        stores = [Store(output, ravel(index, x.shape), x.at(index)) for index in x.origin.changed]
    else:
        stores = all_cells(output, x)
    is_there = lambda value, address: value.op == "load" and value.data == number and value.args[0] is address
    return [store for store in stores if not is_there(store.value, store.address)]


def lower(step: Callable, args: tuple) -> Program:
    """`args` are the shapes of one row."""
    leaves, structure = jax.tree.flatten(args)
    traced: dict[str, Any] = {}

    def on_plain_arrays(*inputs: jax.Array) -> list[jax.Array]:
        result = step(*jax.tree.unflatten(structure, map(wrapped, leaves, inputs)))
        result = jax.tree.map(jnp.asarray, result)
        traced["result"] = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), result)
        return [unwrapped(x) for x in jax.tree.leaves(result)]

    types = [type_of(x) and jax.eval_shape(unwrapped, x) for x in leaves]
    jaxpr = jax.make_jaxpr(on_plain_arrays)(*types)
    outputs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in jaxpr.out_avals]
    require(HALF not in [x.dtype for x in types + outputs], "float16 in its arguments or results")
    in_place = carried_over(args, traced["result"])
    writer = Writer()
    with new_graph():
        inputs = [argument(number, x.shape, x.dtype) for number, x in enumerate(types)]
        stores = []
        for output, x in enumerate(run(jaxpr, inputs)):
            number = in_place.get(output)
            stores += all_cells(output, x) if number is None else changed_cells(output, x, number, inputs[number])
        statements = writer.step(stores, in_place)
    outputs.append(jax.ShapeDtypeStruct((writer.scratch_words,), UINT))
    names = [*(f"in{k}" for k in range(len(types))), *(f"out{k}" for k in range(len(outputs) - 1)), "scratch"]
    pointers = map(row_pointer, names, types + outputs, itertools.count(1))
    lanes = 32 if writer.loop_steps >= WARP_FROM else 1
    kernel = Kernel("\n".join([*pointers, statements]), lanes, writer.declarations())
    return Program(kernel, outputs, in_place, traced["result"])


def over_rows(function: Callable[..., Sequence[jax.Array]]) -> Callable:
    """A function of arrays with a leading axis of rows, for which `vmap` only makes more rows."""
    mapped = jax.custom_batching.custom_vmap(lambda *arrays: list(function(*arrays)))

    @mapped.def_vmap
    def more_rows(size: int, batched: Sequence[bool], *arrays: jax.Array) -> tuple[list[jax.Array], list[bool]]:
        full = [x if has else jnp.broadcast_to(x, (size, *x.shape)) for x, has in zip(arrays, batched, strict=True)]
        results = mapped(*(jax.lax.collapse(x, 0, 2) for x in full))
        return [x.reshape(size, len(x) // size, *x.shape[1:]) for x in results], [True] * len(results)

    return mapped


def run_rows(program: Program, target: Target, *inputs: jax.Array) -> Sequence[jax.Array]:
    rows = len(inputs[0])
    outputs = [jax.ShapeDtypeStruct((rows, *x.shape), x.dtype) for x in program.outputs]
    return launch(program.kernel, target, rows, inputs, outputs, program.in_place)[:-1]


def fuse(step: Callable, target: Target | None = None) -> Callable:
    """`step` with the same signature, as one kernel under `vmap`. Its first call raises Unsupported, if it must.

    A result that is just like an argument, as a state is, takes that argument's memory where JAX allows it.
    """

    @cache
    def program_for(structure: Any, types: tuple[jax.ShapeDtypeStruct, ...]) -> Program:
        return lower(step, jax.tree.unflatten(structure, types))

    def fused(*args: Any) -> Any:
        leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, args))
        types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=jax.typeof(x).weak_type) for x in leaves)
        program = program_for(structure, types)
        batch = over_rows(partial(run_rows, program, target or default_target()))
        results = batch(*(unwrapped(x)[None] for x in leaves))
        likes, result_structure = jax.tree.flatten(program.result)
        return jax.tree.unflatten(
            result_structure, [wrapped(like, x[0]) for like, x in zip(likes, results, strict=True)]
        )

    return fused

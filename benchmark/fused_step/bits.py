"""Follow an observation that is stored as bits through an update, so that a layer can read it without unpacking."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

BITS_OF_A_BYTE = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)


class Bytes(NamedTuple):
    """An array of the numbers, from 0 to 255, that these bytes [..., B] hold, in their order."""

    packed: jax.Array


class View(NamedTuple):
    """An array that, read in order, takes the same `places` from each row of the bits with the floats after them."""

    packed: jax.Array  # [..., B]
    floats: tuple[jax.Array, ...]
    places: np.ndarray

    @property
    def rows(self) -> int:
        return math.prod(self.packed.shape[:-1])

    @property
    def bits(self) -> int:
        return 8 * self.packed.shape[-1]

    def float_rows(self) -> jax.Array:
        return jnp.hstack([jnp.zeros((self.rows, 0)), *(x.reshape(self.rows, -1) for x in self.floats)])

    def row_axes(self, shape: Sequence[int]) -> int | None:
        """How many leading axes number the rows. None if an axis has parts of several."""
        return next((count for count in range(len(shape)) if math.prod(shape[:count]) == self.rows), None)


def is_unpacking(equation: Any) -> bool:
    if equation.primitive.name != "bitcast_convert_type":
        return False
    packed = equation.invars[0].aval
    return packed.dtype == np.int8 and equation.outvars[0].aval.dtype == np.uint8 and packed.ndim > 0 < packed.size


def keeps_the_order(equation: Any) -> bool:
    """Whether its result, read in order, has its operand's values."""
    name = equation.primitive.name
    params = equation.params
    if name not in ("convert_element_type", "broadcast_in_dim", "reshape", "squeeze"):
        return False
    before = equation.invars[0].aval
    after = equation.outvars[0].aval
    if name == "convert_element_type":
        return after.dtype == before.dtype or (before.dtype, after.dtype) == (np.uint8, np.int32)
    if name == "broadcast_in_dim":
        return after.size == before.size and [*params["broadcast_dimensions"]] == sorted(params["broadcast_dimensions"])
    return name == "squeeze" or params["dimensions"] is None


class Tracker:
    """What is known of the values of one trace."""

    def __init__(self) -> None:
        self.facts: dict[int, tuple[Any, Bytes | View | Callable]] = {}  # a value is kept so that its id stays its own

    def fact(self, value: Any) -> Any:
        """A constant's is a function that computes it."""
        if not isinstance(value, jax.core.Tracer):
            return lambda: value
        return self.facts.get(id(value), (None, None))[1]

    def view(self, value: Any) -> View | None:
        return fact if isinstance(fact := self.fact(value), View) else None

    def constant(self, value: Any) -> np.ndarray | None:
        with jax.core.eval_context():
            return np.asarray(fact()) if callable(fact := self.fact(value)) else None

    def note(self, equation: Any, operands: list, results: Sequence[Any]) -> Sequence[Any]:
        """Record what the results are -> the same, or an equal one that needs no unpacking."""
        if len(results) != 1 or equation.effects:
            return results
        (result,) = results
        fact = self.infer(equation, operands)
        if isinstance(fact, View) and fact.places.size and fact.places.min() >= fact.bits:
            return [fact.float_rows()[:, fact.places - fact.bits].reshape(result.shape)]
        if fact is not None:
            self.facts[id(result)] = result, fact
        return results

    def infer(self, equation: Any, operands: list) -> Bytes | View | Callable | None:
        name = equation.primitive.name
        facts = [*map(self.fact, operands)]
        if all(map(callable, facts)):
            params = equation.primitive.get_bind_params(equation.params)
            compute = lambda: jax.tree.leaves(equation.primitive.bind(*(fact() for fact in facts), **params))[0]
            return cache(compute)
        if is_unpacking(equation):
            return Bytes(operands[0])
        if keeps_the_order(equation):
            return facts[0]
        if name == "gather" and isinstance(facts[1], Bytes):
            return self.unpacked(equation, operands[0], facts[1])
        if name in ("concatenate", "stack"):
            return self.joined(equation, operands)
        if name in ("slice", "gather") and isinstance(facts[0], View):
            return self.selected(equation, facts[0], operands)
        return None

    def unpacked(self, equation: Any, table: Any, numbers: Bytes) -> View | None:
        indices = equation.invars[1].aval
        lookup = jax.lax.GatherDimensionNumbers((indices.ndim - 1,), (0,), (0,))
        if equation.params["dimension_numbers"] != lookup or equation.params["slice_sizes"] != (1, 8):
            return None
        if table.dtype != np.float32 or not np.array_equal(self.constant(table), BITS_OF_A_BYTE):  # type: ignore[arg-type]
            return None
        return View(numbers.packed, (), np.arange(8 * numbers.packed.shape[-1]))

    def joined(self, equation: Any, operands: list) -> View | None:
        """An operand that is no view joins the floats."""
        views = [view for view in map(self.view, operands) if view]
        sources = {(id(view.packed), *map(id, view.floats)) for view in views}
        if len(sources) != 1:
            return None
        first = views[0]
        axes = first.row_axes(next(x.shape for x in operands if self.view(x)))
        axis = equation.params.get("dimension", equation.params.get("axis"))
        if axes is None or axis < axes:
            return None
        floats = first.floats
        pieces = []
        for operand in operands:
            if view := self.view(operand):
                places = view.places
            else:
                end = first.bits + sum(x.size for x in floats) // first.rows
                places = end + np.arange(operand.size // first.rows)
                floats += (operand,)
            pieces.append(places.reshape(operand.shape[axes:]))
        join: Any = getattr(np, equation.primitive.name)
        return View(first.packed, floats, join(pieces, axis - axes).ravel())

    def selected(self, equation: Any, view: View, operands: list) -> View | None:
        """A slice, or a gather at constant indices, that keeps every row."""
        params = equation.params
        shape = operands[0].shape
        axes = view.row_axes(shape)
        if axes is None or equation.outvars[0].aval.shape[:axes] != shape[:axes]:
            return None
        places = view.places.reshape(*[1] * axes, *shape[axes:])
        if equation.primitive.name == "slice":
            strides = params["strides"] or [1] * len(shape)
            slices = map(slice, params["start_indices"], params["limit_indices"], strides)
            return view._replace(places=places[tuple(slices)].ravel())
        numbers = params["dimension_numbers"]
        other_axes = numbers.collapsed_slice_dims + numbers.start_index_map
        keeps_rows = numbers.offset_dims[:axes] == tuple(range(axes)) and min(other_axes, default=axes) >= axes
        if not keeps_rows or numbers.operand_batching_dims or (indices := self.constant(operands[1])) is None:
            return None
        sizes = (*[1] * axes, *params["slice_sizes"][axes:])
        with jax.core.eval_context():
            taken = np.asarray(jax.lax.gather(places, indices, numbers, sizes, mode=params["mode"], fill_value=-1))
        return view._replace(places=taken.ravel()) if (taken >= 0).all() else None

"""Which of a function's results are a state, and go back into it as arguments."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from fused_step.inlining import is_key


class Pair(NamedTuple):
    """A result that is just like an argument, each by its number."""

    argument: int
    result: int


class Wiring(NamedTuple):
    """The same, between single arrays."""

    in_place: dict[int, int]  # from an output to the input whose memory it takes over
    fed_back: list[tuple[int, int]]  # an output, and an input that it may be in the next step
    is_step: bool  # it is `(key, state, ...) -> (state, ...)`, so that nothing else comes between two calls


def parts_of(result: Any) -> tuple:
    return result if type(result) is tuple else (result,)


def form(tree: Any) -> tuple:
    return jax.tree.structure(tree), [(x.shape, x.dtype) for x in jax.tree.leaves(tree)]


def leaf_numbers(trees: Sequence[Any], number: int) -> range:
    """Of one of these trees, among the leaves of all."""
    first = len(jax.tree.leaves(trees[:number]))
    return range(first, first + len(jax.tree.leaves(trees[number])))


def alike(arguments: Sequence[Any], results: Sequence[Any]) -> list[Pair]:
    numbers = itertools.product(range(len(arguments)), range(len(results)))
    return [Pair(a, r) for a, r in numbers if jax.tree.leaves(results[r]) and form(arguments[a]) == form(results[r])]


def begins_with_key(arguments: Sequence[Any]) -> bool:
    if len(arguments) < 2 or not hasattr(arguments[0], "dtype"):
        return False
    return is_key(arguments[0].dtype) or (arguments[0].shape, arguments[0].dtype) == ((2,), "uint32")


def possible_states(args: tuple, kwargs: dict[str, Any], result: Any, given: tuple[int, int] | None) -> list[Pair]:
    """There is one, unless the function has no state or its types leave a doubt. Named arguments count last."""
    names = sorted(kwargs)
    arguments = [*args, *(kwargs[name] for name in names)]
    pairs = alike(arguments, parts_of(result))
    if given is not None:
        if given not in pairs:
            raise ValueError(f"state={given} must name an argument and a result of the same structure and types")
        return [Pair(*given)]
    if "state" in kwargs:
        return [pair for pair in pairs if pair.argument == len(args) + names.index("state")] or pairs
    return [pair for pair in pairs if pair.argument == 1 and begins_with_key(args)] or pairs


def wiring_of(args: tuple, kwargs: dict[str, Any], result: Any, states: Sequence[Pair]) -> Wiring:
    arguments = [*args, *(kwargs[name] for name in sorted(kwargs))]
    results = parts_of(result)
    in_place: dict[int, int] = {}
    fed_back: list[tuple[int, int]] = []
    for pair in dict.fromkeys([*states, *alike(arguments, results)]):
        leaves = list(zip(leaf_numbers(results, pair.result), leaf_numbers(arguments, pair.argument), strict=True))
        fed_back += leaves
        if leaves[0][0] not in in_place and leaves[0][1] not in in_place.values():
            in_place.update(leaves)
    return Wiring(in_place, fed_back, begins_with_key(args) and len(results) > 1 and bool(states))

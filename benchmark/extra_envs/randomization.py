"""A robot whose model is drawn again for each episode, by a `randomization_fn` as brax and Playground write them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from extra_envs.layers import changed, rewrapped
from extra_envs.options import UsageError

HOMES = ("_mjx_model", "sys")  # of the model, in Playground and in brax


def by_name(tree: Any) -> dict[str, Any]:
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(tree)}


class Randomizer:
    """`function(model, keys)` gives a batch of models and its `in_axes`. An episode keeps the fields that vary."""

    def __init__(self, function: Callable, stack: list[Any]):
        self.function = function
        self.stack = stack  # from the outermost wrapper to the robot
        homes = [name for name in HOMES if name in vars(stack[-1])]
        if not homes:
            raise UsageError(f"a robot with a randomization_fn must keep its model in {' or '.join(HOMES)}")
        self.home = homes[0]
        self.model = getattr(stack[-1], self.home)
        jax.eval_shape(self.draw, jax.random.key(0))

    def draw(self, key: Array) -> dict[str, Array]:
        made = self.function(self.model, key[None])
        if not isinstance(made, tuple) or len(made) != 2:
            raise UsageError("randomization_fn must return a batch of models and its in_axes")
        batch, axes = map(by_name, made)
        fields = {}
        for name, usual in by_name(self.model).items():
            if name not in axes:
                if batch[name] is not usual:
                    raise UsageError(f"randomization_fn changes {name}, which its in_axes does not name")
                continue
            needed = jnp.expand_dims(usual, axes[name]).shape
            if (found := jnp.shape(batch[name])) != needed:
                raise UsageError(f"randomization_fn changes the shape of {name}: one key gives {found}, not {needed}")
            fields[name] = jnp.squeeze(batch[name], axes[name]).astype(jnp.result_type(usual))
        return fields

    def robot_with(self, fields: dict[str, Array]) -> Any:
        """A copy, with its wrappers."""
        robot = changed(self.stack[-1], **{self.home: self.model.tree_replace(fields)})
        return rewrapped(self.stack, robot)[0]

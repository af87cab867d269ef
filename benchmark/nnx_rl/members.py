"""One compiled program for the members of a sweep, which differ in their seeds and in some numbers."""

from collections import defaultdict
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from nnx_rl.seeds import seed_class, stacked

Numbers = dict[str, Any]  # arguments that the program takes as inputs, by name


def floats_that_differ(script: Any, settings: list[Any]) -> list[str]:
    """Those that may become inputs. Whole numbers give shapes, and the host reads the budget and the bookkeeping."""
    names = [name for name in asdict(settings[0]) if name != script.BUDGET and not script.MAY_CHANGE.fullmatch(name)]
    values = {name: {getattr(x, name) for x in settings if isinstance(getattr(x, name), float)} for name in names}
    return [name for name in names if len(values[name]) > 1]


def alike(settings: list[Any], inputs: list[str]) -> list[list[Any]]:
    """Groups of the settings that differ only in these inputs. A None is no number, so it stands apart."""
    groups = defaultdict(list)
    for args in settings:
        masked = {name: float for name in inputs if isinstance(getattr(args, name), float)}
        groups[repr(replace(args, run_dir=None, **masked))].append(args)
    return list(groups.values())


class Program:
    """`init` and `update` of a script, with some of its arguments as inputs."""

    def __init__(self, script: Any, args: Any, env: Any, inputs: list[str]):
        self.script = script
        self.args = args
        self.env = env
        self.inputs = inputs
        self.run = seed_class(script)(args, env)
        self.init = jax.jit(lambda given: script.init(replace(args, **given[0]), env, given[1]))
        self.update = jax.jit(lambda state, numbers: script.reported_update(replace(args, **numbers), env, state))
        self.compiled_init: Any = None
        self.steps: dict[int, Any] = {}  # by the number of members

    def numbers(self, args: Any) -> Numbers:
        return {name: np.float32(getattr(args, name)) for name in self.inputs}

    def traces(self) -> bool:
        """False if Python needs an input's value, as in an `if`, or if the state would keep it."""
        key = jax.random.key(0)
        numbers = self.numbers(self.args)
        expected = jax.eval_shape(partial(self.script.init, self.args, self.env), key)
        try:
            state = self.init.eval_shape((numbers, key))
            after, _ = self.update.eval_shape(state, numbers)
            return len({jax.tree.structure(tree) for tree in (expected, state, after)}) == 1
        except Exception:  # any other fault shows again when the value is a constant
            return False

    def initial_state(self, args: Any) -> Any:
        """One member's: under vmap, the QR of an orthogonal initialiser can hang on a CPU."""
        given = self.numbers(args), jax.random.key(args.seed)
        self.compiled_init = self.compiled_init or self.run.compiled(self.init, given)
        return self.compiled_init(given)

    def step(self, members: list[Any], states: Any) -> Any:
        """`states -> states, reports` for members with these arguments."""

        def update_all(given: tuple[Any, Numbers]) -> tuple[Any, Numbers, Any]:
            states, reports = jax.vmap(self.update)(*given)
            return states, given[1], reports

        numbers = stacked([self.numbers(args) for args in members])
        if len(members) not in self.steps:
            options = self.script.XLA_OPTIONS.get(jax.default_backend())
            jitted = jax.jit(update_all, donate_argnums=0, compiler_options=options)
            self.steps[len(members)] = self.run.compiled(jitted, (states, numbers))

        def step(states: Any) -> tuple[Any, Any]:
            nonlocal numbers  # they are donated with the states, so they come back with them
            states, numbers, reports = self.steps[len(members)]((states, numbers))
            return states, reports

        return step


def programs(script: Any, settings: list[Any], env: Any) -> list[tuple[Program, list[Any]]]:
    """As few as can train these settings, which differ only in floats."""
    names = floats_that_differ(script, settings)
    program = Program(script, settings[0], env, names)
    if not names or program.traces():
        return [(program, settings)]
    inputs = [name for name in names if Program(script, settings[0], env, [name]).traces()]
    inputs = inputs if inputs != names else []
    fixed = ", ".join(script.flag(name) for name in names if name not in inputs)
    script.say(f"The script needs {fixed} as a constant, so each value is compiled by itself.")
    return [(Program(script, group[0], env, inputs), group) for group in alike(settings, inputs)]

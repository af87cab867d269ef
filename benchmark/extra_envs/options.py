"""--env-kwargs: which of them a factory is given, and which are set as the environment's parameters."""

import ast
import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

NUMBERS = re.compile(r"[(\[][-+.,\de ()\[\]]*")  # an option such as (0.5, 2)
HOST_OPTIONS = ("workers", "masks", "find_channels")


class UsageError(ValueError):
    """The id or an option is at fault, and not the environment."""


class Called(NamedTuple):
    """A call of a factory."""

    factory: Callable
    given: dict[str, Any]
    made: Any

    def is_gymnax(self) -> bool:
        return isinstance(self.made, tuple) and len(self.made) == 2


def with_numbers(options: dict[str, Any]) -> dict[str, Any]:
    return {
        name: ast.literal_eval(x) if isinstance(x, str) and NUMBERS.fullmatch(x) else x for name, x in options.items()
    }


def call(factory: Callable, options: dict[str, Any]) -> Called:
    """With the options that it takes. Those of the host reach its **keywords only if it is not for the host."""
    takes = inspect.signature(factory).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in takes.values())
    given = {name: x for name, x in options.items() if name in takes or (takes_any and name not in HOST_OPTIONS)}
    called = Called(factory, given, factory(**given))
    if called.is_gymnax() and takes_any and len(given) < len(options):
        return Called(factory, options, factory(**options))
    return called


def set_parameters(called: Called, options: dict[str, Any]) -> Any:
    """The parameters that a factory made, with the options that it did not take."""
    params = called.made[1]
    takes = inspect.signature(called.factory).parameters
    defaults = {name: parameter.default for name, parameter in takes.items()} | getattr(params, "__dict__", {})
    for name, value in options.items():
        if name not in defaults and name not in called.given:
            raise UsageError(f"--env-kwargs {name} is unknown. There are: {', '.join(defaults)}")
        if isinstance(value, str) and isinstance(defaults.get(name), int | float):
            raise UsageError(f"--env-kwargs {name} takes a value like {defaults[name]}, not {value!r}")
        if name not in called.given:
            params = params.replace(**{name: value})
    return params

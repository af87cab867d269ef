"""Import a library without the parts that training does not use."""

import contextlib
import sys
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType
from typing import Any

OWN_PROCESS = False  # a script runs as a command, so no other code will want what is left out for good


class Deferred(ModuleType):
    """Stands in for a module, which its first use imports."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        forget_stand_ins()
        return getattr(import_module(self.__name__), name)


def forget_stand_ins() -> None:
    for name, module in list(sys.modules.items()):
        if type(module) is Deferred:
            del sys.modules[name]


@contextlib.contextmanager
def deferring(*names: str) -> Iterator[None]:
    """In this block, importing these modules costs nothing. A package is named before its modules."""
    for name in names if not any(name in sys.modules for name in names) else ():
        sys.modules[name] = Deferred(name)
        package, _, last = name.rpartition(".")
        if package in names:
            setattr(sys.modules[package], last, sys.modules[name])
    try:
        yield
    finally:
        forget_stand_ins()

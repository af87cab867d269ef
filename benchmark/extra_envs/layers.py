"""Looking into wrappers, and putting one on, without changing the user's own objects."""

from collections.abc import Callable
from typing import Any


class Wrapper:
    """Whatever a subclass does not define is the wrapped environment's."""

    def __init__(self, wrapped: Any):
        self.wrapped = wrapped

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "wrapped"), name)


def inside(env: Any, is_env: Callable[[Any], bool]) -> dict[str, Any]:
    """The environments that this one holds, by the name of their attribute."""
    return {name: x for name, x in getattr(env, "__dict__", {}).items() if is_env(x)}


def layers(env: Any, is_env: Callable[[Any], bool]) -> list[Any]:
    """From the outermost wrapper to the environment itself."""
    found = [env]
    while inner := [x for x in inside(found[-1], is_env).values() if not any(x is seen for seen in found)]:
        found.append(inner[0])
    return found


def changed(env: Any, /, **attributes: Any) -> Any:
    """A shallow copy. copy.copy would recurse without end in a wrapper's __getattr__."""
    twin = object.__new__(type(env))
    vars(twin).update(vars(env) | attributes)
    return twin


def around(wrapper: Any, old: Any, new: Any) -> Any:
    """A copy of a wrapper that holds another environment."""
    return changed(wrapper, **{name: new for name, x in vars(wrapper).items() if x is old})


def rewrapped(stack: list[Any], innermost: Any) -> list[Any]:
    """Copies of a stack's wrappers around another environment, from the outermost in."""
    copies = [innermost]
    for wrapper, inner in zip(stack[-2::-1], stack[:0:-1], strict=True):
        copies.insert(0, around(wrapper, inner, copies[0]))
    return copies

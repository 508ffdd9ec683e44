"""A function that a recipe was given as an object, in the place of its `module:name`."""

import functools
import sys
from collections.abc import Callable
from typing import Any, Self


class LiveFunction(str):
    """The function's name, as reports and lineage show it, with the function itself attached.

    Two lambdas have one name, so only those of the same object are equal.
    """

    target: Callable[..., Any]

    def __new__(cls, target: Callable[..., Any]) -> Self:
        named: Any = target
        while isinstance(named, functools.partial):
            named = named.func
        if not hasattr(named, "__qualname__"):  # an object with __call__
            named = type(named)
        self = super().__new__(cls, f"{named.__module__}:{named.__qualname__}")
        self.target = target
        return self

    @property
    def is_importable(self) -> bool:
        """Whether another process that imports its name would get the same function."""
        module, _, path = self.partition(":")
        found: Any = sys.modules.get(module)
        for name in path.split("."):
            found = getattr(found, name, None)
        return module != "__main__" and found is self.target

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LiveFunction) and other.target is self.target

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return id(self.target)

    def __repr__(self) -> str:
        return f"<{self} at {id(self.target):#x}>"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Travel by name where that works: a worker imports it from the recipe's stored code."""
        return (str, (str(self),)) if self.is_importable else (LiveFunction, (self.target,))

"""Let a recipe hold a Python function where its YAML would have the text `module:name`."""

import functools
import sys
from collections.abc import Callable
from typing import Any, Self


class LiveFunction(str):
    """A function's `module:name`, as reports and lineage show it, with the function as `target`.

    Two lambdas may have the same name, so instances are equal only if their target is the same.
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

    # A copy of a recipe must not copy the function, which may hold a whole data set.
    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the name if a worker can import it from the recipe's stored code."""
        if self.is_importable:
            return str, (str(self),)
        return LiveFunction, (self.target,)

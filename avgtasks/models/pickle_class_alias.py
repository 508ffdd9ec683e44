"""Making a pickled model, which has classes of its own, look to an evaluator as today's would.

Python tells classes apart by identity. Without this, `isinstance(layer, Block)` would find no
layer, and `task is Task.TAGGING` would be false inside the model.
"""

import copy
import enum
import functools
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from torch import nn
from torch.utils import _pytree as pytree


def alias_classes(model: nn.Module, bundled: Mapping[str, ModuleType]) -> None:
    """Change a loaded model in place. Call this while today's modules are imported."""

    @functools.cache
    def passing_for_todays(kind: type) -> type:
        todays = _namesake(kind, sys.modules) if kind.__module__ in bundled else None
        if todays is None:
            return kind
        # isinstance asks an object's `__class__` too. The code that runs stays the pickle's.
        members = {
            "__class__": property(lambda _: todays),
            "__module__": kind.__module__,
            "forward": _translating(kind, bundled),
        }
        return type(kind.__name__, (kind,), members)

    for layer in model.modules():
        own: type = type(layer)
        if (kind := passing_for_todays(own)) is not own:
            layer.__class__ = kind


def _translating(kind: Any, bundled: Mapping[str, ModuleType]) -> Callable[..., Any]:
    """A class's `forward`, given its own enums and objects in place of today's."""

    def as_bundled(value: Any) -> Any:
        own = _namesake(type(value), bundled)
        if own is None or isinstance(value, nn.Module | tuple):
            return value
        if isinstance(value, enum.Enum):
            return getattr(own, value.name, value)
        twin = copy.copy(value)
        object.__setattr__(twin, "__class__", own)
        return twin

    @functools.wraps(kind.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if any(_namesake(type(leaf), bundled) for leaf in pytree.tree_leaves((args, kwargs))):
            args, kwargs = pytree.tree_map(as_bundled, (args, kwargs))
        return kind.forward(self, *args, **kwargs)

    return forward


def _namesake(kind: type, modules: Mapping[str, ModuleType]) -> type | None:
    """Another class of the same name in these modules, if there is one."""
    found: Any = modules.get(kind.__module__)
    for name in kind.__qualname__.split("."):
        found = getattr(found, name, None)
    return found if isinstance(found, type) and found is not kind else None

"""Making a pickled model's classes pass for the recipe's current classes of the same names.

A pickled model is loaded with the modules that were bundled with it, and Python tells classes apart
by identity. Without this, an evaluator's `isinstance(layer, Block)` would find no layer, and `task
is Task.TAGGING` would be false inside the model.
"""

import copy
import enum
import functools
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from torch import nn

from avgtasks.models.torch_private import tree_leaves, tree_map


def alias_classes(model: nn.Module, bundled: Mapping[str, ModuleType]) -> None:
    """Alias a loaded model's classes in place. The recipe's modules must be imported."""

    @functools.cache
    def alias_of(kind: type) -> type:
        current = _class_of_same_name(kind, sys.modules) if kind.__module__ in bundled else None
        if current is None:
            return kind
        # isinstance asks an object's `__class__` too. The code that runs stays the pickle's.
        members = {
            "__class__": property(lambda _: current),
            "__module__": kind.__module__,
            "forward": _converting_forward(kind, bundled),
        }
        return type(kind.__name__, (kind,), members)

    for layer in model.modules():
        own: type = type(layer)
        if (kind := alias_of(own)) is not own:
            layer.__class__ = kind


def _converting_forward(kind: Any, bundled: Mapping[str, ModuleType]) -> Callable[..., Any]:
    """Return a class's `forward`, wrapped so that its arguments are of the bundled classes."""

    def as_bundled(value: Any) -> Any:
        own = _class_of_same_name(type(value), bundled)
        if own is None or isinstance(value, nn.Module | tuple):
            return value
        if isinstance(value, enum.Enum):
            return getattr(own, value.name, value)
        converted = copy.copy(value)
        object.__setattr__(converted, "__class__", own)
        return converted

    @functools.wraps(kind.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if any(_class_of_same_name(type(leaf), bundled) for leaf in tree_leaves((args, kwargs))):
            args, kwargs = tree_map(as_bundled, (args, kwargs))
        return kind.forward(self, *args, **kwargs)

    return forward


def _class_of_same_name(kind: type, modules: Mapping[str, ModuleType]) -> type | None:
    """Return another class of the same name from these modules, if there is one."""
    found: Any = modules.get(kind.__module__)
    for name in kind.__qualname__.split("."):
        found = getattr(found, name, None)
    return found if isinstance(found, type) and found is not kind else None

"""Average PyTorch checkpoints, then evaluate, register and promote the result."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from avgtasks.errors import AvgtasksError, InputError

if TYPE_CHECKING:
    from avgtasks.api.average import average
    from avgtasks.api.stores import load_weights
    from avgtasks.orchestration.triggers import trigger
    from avgtasks.recipe import Recipe

__all__ = ["AvgtasksError", "InputError", "Recipe", "average", "load_weights", "trigger"]

# Imported on first use, so that importing the package costs neither torch nor a server's client.
_HOMES = {
    "Recipe": "recipe",
    "average": "api.average",
    "load_weights": "api.stores",
    "trigger": "orchestration.triggers",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'avgtasks' has no attribute {name!r}")
    return getattr(import_module(f"avgtasks.{_HOMES[name]}"), name)

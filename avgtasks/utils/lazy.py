"""Import torch only when it is first used. That takes seconds, and most averages never need it.

A module that takes torch from here must not use it while it is being imported, so it starts with
`from __future__ import annotations`.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

__all__ = ["is_imported", "torch"]


def is_imported() -> bool:
    """Whether anything has imported torch. If not, no value can be a tensor."""
    return "torch" in sys.modules


class _LazyTorch:
    """A stand-in for the module, which imports it when any of its attributes is read."""

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("torch"), name)


if TYPE_CHECKING:
    import torch
else:
    torch = _LazyTorch()

"""Reaching every tensor that a model holds, also those that `Module.to` does not know of."""

import logging
from collections import deque
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

# These are pickled by name, and lead to the whole process.
_NOT_THE_MODELS = (type, FunctionType, MethodType, ModuleType, logging.Logger)


def held_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Each tensor once, under its first name, such as `encoder.weight` or `masks.0`."""
    found: dict[str, torch.Tensor] = {}
    _Walk(found.setdefault).visit(model, "")
    return found


def move_tensors(model: nn.Module, device_of: Callable[[str], torch.device]) -> None:
    """Move each tensor, with its gradient, to the device for its name. Shared ones stay shared."""
    _Walk(lambda name, tensor: _moved(tensor, device_of(name))).visit(model, "")
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase):
            layer.flatten_parameters()


def joined(prefix: str, name: object) -> str:
    return ".".join(part for part in (prefix, str(name)) if part)


def _moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if tensor.device == device:
        return tensor
    moved = tensor.detach().to(device)
    if isinstance(tensor, nn.Parameter):
        moved = nn.Parameter(moved, tensor.requires_grad)
    if tensor.is_leaf and tensor.grad is not None:
        moved.grad = tensor.grad.to(device)
    return moved


class _Walk:
    """Replaces the tensors in layers, containers and plain objects by what `change` returns."""

    def __init__(self, change: Callable[[str, torch.Tensor], torch.Tensor]) -> None:
        self._change = change
        # What became of each object. Keeping the object keeps its id from being reused.
        self._visited: dict[int, tuple[Any, Any]] = {}

    def visit(self, value: Any, name: str) -> Any:
        if value is None or isinstance(value, (str, int, float, *_NOT_THE_MODELS)):
            return value
        if id(value) not in self._visited:
            self._visited[id(value)] = value, value
            self._visited[id(value)] = value, self._replacement(value, name)
        return self._visited[id(value)][1]

    def _replacement(self, value: Any, name: str) -> Any:
        if isinstance(value, torch.Tensor):
            return self._change(name, value)
        if isinstance(value, tuple | set | frozenset):
            items = [self.visit(item, joined(name, index)) for index, item in enumerate(value)]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            return getattr(value, "_make", type(value))(items)
        if isinstance(value, nn.Module):
            # These come first, so that a weight gets the name that it has in the state dict.
            for registered in (value._parameters, value._buffers, value._modules):
                self.visit(registered, name)
        if isinstance(value, dict | list | deque):
            self._visit_items(value, name)
        if isinstance(attributes := getattr(value, "__dict__", None), dict):
            self._visit_items(attributes, name)
        return value

    def _visit_items(self, container: Any, name: str) -> None:
        items = container.items() if isinstance(container, dict) else enumerate(container)
        for key, old in list(items):
            if (new := self.visit(old, joined(name, key))) is not old:
                container[key] = new

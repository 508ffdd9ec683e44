"""Calling a model on a batch, in whichever form a data loader gives it."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

_USUAL_INPUT_KEYS = ("x", "input", "inputs", "image", "images", "features")


def required_inputs(model: nn.Module) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    by_position = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [p.name for p in by_position if p.default is p.empty]


def call(model: nn.Module, batch: Any, device: torch.device) -> Any:
    """Run the model on a tensor, on the inputs at the head of a tuple, or on a dict."""
    parameters = inspect.signature(model.forward).parameters.values()
    required, batch = required_inputs(model), to_device(batch, device)
    if isinstance(batch, tuple | list) and not hasattr(batch, "to"):  # not a PackedSequence
        if isinstance(batch[0], Mapping) and len(required) <= 1:
            return call(model, batch[0], device)
        return model(*batch[: len(required) or 1])
    if not isinstance(batch, Mapping):
        return model(batch)
    if all(name in batch for name in required):
        takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
        known = {p.name for p in parameters}
        return model(**{key: value for key, value in batch.items() if takes_any or key in known})
    inputs = [key for key in batch if key in _USUAL_INPUT_KEYS]
    try:
        return model(batch)
    except (TypeError, AttributeError):  # it wants a tensor
        if len(inputs) != 1:
            raise
        return model(batch[inputs[0]])


def to_device(value: Any, device: torch.device) -> Any:
    if isinstance(value, Mapping):
        return {key: to_device(item, device) for key, item in value.items()}
    if hasattr(value, "to"):
        return value.to(device)
    if not isinstance(value, tuple | list):
        return value
    items = [to_device(item, device) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else items

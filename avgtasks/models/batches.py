"""Calling a model on a batch, in whichever form a data loader gives it."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from avgtasks.models.calls import Call

_USUAL_INPUT_KEYS = ("x", "input", "inputs", "image", "images", "features")


def required_inputs(model: nn.Module) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    by_position = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [p.name for p in by_position if p.default is p.empty]


def readings(model: nn.Module, batch: Any, device: torch.device) -> list[Call]:
    """The calls that a tensor, a tuple or a dict may stand for, the likeliest first."""
    parameters = inspect.signature(model.forward).parameters.values()
    required, batch = required_inputs(model), to_device(batch, device)
    if isinstance(batch, tuple | list) and not hasattr(batch, "to"):  # not a PackedSequence
        if isinstance(batch[0], Mapping) and len(required) <= 1:
            return readings(model, batch[0], device)
        return [Call(tuple(batch[: len(required) or 1]), {})]
    if not isinstance(batch, Mapping):
        return [Call((batch,), {})]
    if all(name in batch for name in required):
        takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
        known = {p.name for p in parameters}
        return [Call((), {key: item for key, item in batch.items() if takes_any or key in known})]
    inputs = [item for key, item in batch.items() if key in _USUAL_INPUT_KEYS]
    whole = Call((batch,), {})
    return [whole, Call((inputs[0],), {})] if len(inputs) == 1 else [whole]


def first_accepted(calls: list[Call], answer: Callable[[Call], Any]) -> tuple[Call, Any]:
    """The first of a batch's readings that a model takes, and its answer."""
    for call in calls[:-1]:
        with suppress(TypeError, AttributeError):  # it wants a tensor, not the dict
            return call, answer(call)
    return calls[-1], answer(calls[-1])


def to_device(value: Any, device: torch.device) -> Any:
    if isinstance(value, Mapping):
        return {key: to_device(item, device) for key, item in value.items()}
    if hasattr(value, "to"):
        return value.to(device)
    if not isinstance(value, tuple | list):
        return value
    items = [to_device(item, device) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else items

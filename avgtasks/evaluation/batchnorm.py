"""Re-estimating BatchNorm's running statistics for averaged weights."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from avgtasks.errors import InputError
from avgtasks.evaluation.scoring import running
from avgtasks.evaluation.user_code import blamed, resolve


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
    inputs = [
        key for key in batch if key in ("x", "input", "inputs", "image", "images", "features")
    ]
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


def refresh(model: nn.Module, batches: str, device: torch.device) -> set[str]:
    """Update the statistics in place, with dropout off. Returns the keys that changed."""
    layers = {
        name: layer
        for name, layer in model.named_modules(remove_duplicate=False)
        if isinstance(layer, _BatchNorm) and layer.track_running_stats
    }
    if not layers:
        raise InputError("The model has no BatchNorm layer. Remove average.refresh_batchnorm.")
    momentums = {layer: layer.momentum for layer in layers.values()}
    counters = {layer: layer.get_buffer("num_batches_tracked").clone() for layer in momentums}
    seen = dict.fromkeys(momentums, 0)

    def weigh(layer: Any, inputs: Any) -> None:
        # A short last batch counts for less. The first batch replaces the old statistics.
        size = inputs[0].numel() // inputs[0].shape[1]
        seen[layer] += size
        layer.momentum = size / seen[layer]

    hooks = [layer.train().register_forward_pre_hook(weigh) for layer in momentums]
    try:
        with blamed(f"Refreshing BatchNorm from {batches}"), running(model):
            for batch in resolve(batches)():
                call(model, batch, device)
    finally:
        for hook, (layer, momentum) in zip(hooks, momentums.items(), strict=True):
            hook.remove()
            layer.eval().momentum = momentum
            layer.get_buffer("num_batches_tracked").copy_(counters[layer])
    if not any(seen.values()):
        raise InputError(f"{batches} gave no batches. Return an iterable of training batches.")
    return {
        f"{name}.{statistic}".lstrip(".")
        for name, layer in layers.items()
        for statistic in ("running_mean", "running_var")
        if seen[layer]
    }

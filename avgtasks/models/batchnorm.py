"""Re-estimating BatchNorm's running statistics for averaged weights."""

from typing import Any

import torch
from torch import nn

from avgtasks.errors import InputError
from avgtasks.models.calls import first_accepted, possible_calls
from avgtasks.models.running import running
from avgtasks.models.torch_private import BatchNorm
from avgtasks.models.user_code import UserCode


def refresh(model: nn.Module, code: UserCode, batches: str, device: torch.device) -> set[str]:
    """Recompute the running statistics in place, and return the keys that changed.

    `batches` names the recipe's function that gives training batches. Dropout stays off.
    """
    layers = {
        name: layer
        for name, layer in model.named_modules(remove_duplicate=False)
        if isinstance(layer, BatchNorm) and layer.track_running_stats
    }
    if not layers:
        raise InputError("The model has no BatchNorm layer. Remove average.refresh_batchnorm.")
    momentums = {layer: layer.momentum for layer in layers.values()}
    counters = {layer: layer.get_buffer("num_batches_tracked").clone() for layer in momentums}
    elements_seen = dict.fromkeys(momentums, 0)

    def set_momentum(layer: Any, inputs: Any) -> None:
        # This makes each statistic a mean over all elements: the first batch replaces the old
        # value, and a short last batch counts for less.
        size = inputs[0].numel() // inputs[0].shape[1]  # the elements of one channel
        elements_seen[layer] += size
        layer.momentum = size / elements_seen[layer]

    hooks = [layer.train().register_forward_pre_hook(set_momentum) for layer in momentums]
    try:
        with running(code, device, f"Refreshing BatchNorm from {batches}"), torch.no_grad():
            for batch in code.resolve(batches)():
                first_accepted(possible_calls(model, batch, device), lambda call: call.on(model))
    finally:
        for hook, (layer, momentum) in zip(hooks, momentums.items(), strict=True):
            hook.remove()
            layer.eval().momentum = momentum
            layer.get_buffer("num_batches_tracked").copy_(counters[layer])
    if not any(elements_seen.values()):
        raise InputError(f"{batches} gave no batches. Return an iterable of training batches.")
    return {
        f"{name}.{statistic}".lstrip(".")
        for name, layer in layers.items()
        for statistic in ("running_mean", "running_var")
        if elements_seen[layer]
    }

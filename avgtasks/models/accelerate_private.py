"""Reading and changing a model that accelerate has spread over devices, through its hooks.

An offloaded layer has only meta tensors. Its hook fetches the values for each call, so whatever is
written into the layer itself is lost. accelerate has no public way around that, so this module uses
the hooks' own attributes. tests/units/test_private_names.py fails when one is gone.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from avgtasks.models.huggingface import library
from avgtasks.models.transformers_private import declared_ties


def hooks_of(model: nn.Module) -> Iterator[tuple[str, nn.Module, Any]]:
    """Yield the name of each hooked layer, the layer and its hook, once for each hook."""
    for name, layer in model.named_modules():
        pending = [vars(layer)["_hf_hook"]] if "_hf_hook" in vars(layer) else []
        while pending:
            hook = pending.pop()
            pending += getattr(hook, "hooks", ())  # a SequentialHook holds several
            yield name, layer, hook


def offloads(hook: Any) -> bool:
    """Whether a hook keeps its layer's weights elsewhere between calls."""
    return bool(getattr(hook, "offload", False))


def execution_device(hook: Any) -> int | str | torch.device | None:
    """Return the device on which a hook runs its layer, if it names one."""
    return getattr(hook, "execution_device", None)


def weight_stores(hook: Any) -> list[Any]:
    """Return the mappings in which a hook keeps weights. One that it lacks is None."""
    return [getattr(hook, name, None) for name in ("weights_map", "tied_params_map")]


def is_offloaded(model: nn.Module) -> bool:
    return any(offloads(hook) for _, _, hook in hooks_of(model))


@contextmanager
def onloaded(model: nn.Module) -> Iterator[None]:
    """Give offloaded layers real tensors to read or write. Do not call the model meanwhile.

    From then on the hooks keep the values in host memory. Files on disk are never changed.
    """
    _onload(model, copy=False)
    try:
        yield
    finally:
        for layer, hook, names in _offloaded_layers(model):
            hook.weights_map = {name: _get_tensor(layer, name).detach() for name in names}
            # This cache goes by the addresses of the old values.
            hook.tied_params_map, hook.tied_params_names = None, set()
            for name in names:
                tensor = _get_tensor(layer, name)
                _set_tensor(layer, name, _wrapped_like(tensor, tensor.detach().to("meta")))


def remove_hooks(model: nn.Module, *, copy: bool = False) -> None:
    """Give offloaded layers their values, or copies of them, and take every hook away."""
    _onload(model, copy)
    hooked = list(hooks_of(model))
    for _, _, hook in hooked:
        hook.offload = False  # or removing it would put the old values back
    for _, layer, _ in hooked:
        library("accelerate").hooks.remove_hook_from_module(layer)
        # accelerate leaves the layer's own method behind as an attribute.
        if getattr(vars(layer).get("forward"), "__func__", None) is type(layer).forward:
            del layer.forward


def _offloaded_layers(model: nn.Module) -> Iterator[tuple[nn.Module, Any, list[str]]]:
    """Yield each offloaded layer, its hook, and the names of the tensors that the hook fetches."""
    for _, layer, hook in hooks_of(model):
        if offloads(hook):
            tensors = library("accelerate").utils.named_module_tensors(
                layer, hook.offload_buffers, hook.place_submodules, remove_non_persistent=True
            )
            yield layer, hook, [name for name, _ in tensors]


def _onload(model: nn.Module, copy: bool) -> None:
    """Replace the meta tensors of offloaded layers by their values, keeping tied ones tied."""
    if not is_offloaded(model):
        return
    # Tied weights share a meta tensor until the first call, and then only their stored value.
    # The originals are kept, so that no id or address is reused meanwhile.
    originals: list[torch.Tensor] = [*model.parameters(), *model.buffers()]
    by_placeholder: dict[int, torch.Tensor] = {}
    by_memory = {_memory_of(tensor): tensor for tensor in originals if not tensor.is_meta}
    for layer, hook, names in _offloaded_layers(model):
        for name in names:
            if not (placeholder := _get_tensor(layer, name)).is_meta:
                continue
            if id(placeholder) not in by_placeholder:
                originals.append(stored := hook.weights_map[name])
                if _memory_of(stored) not in by_memory:
                    value = stored.detach().to("cpu", placeholder.dtype, copy=copy)
                    by_memory[_memory_of(stored)] = _wrapped_like(placeholder, value)
                by_placeholder[id(placeholder)] = by_memory[_memory_of(stored)]
            _set_tensor(layer, name, by_placeholder[id(placeholder)])
    _restore_declared_ties(model)


def _restore_declared_ties(model: nn.Module) -> None:
    """Tie the equal weights that a transformers model lists as tied. On disk they were parted."""
    for layer in model.modules():
        if not (ties := declared_ties(layer)):
            continue
        parameters = dict(layer.named_parameters())
        for name, source in ties.items():
            if name not in parameters or source not in parameters:
                continue
            one, other = parameters[name], parameters[source]
            if one.is_cpu and other.is_cpu and torch.equal(one, other):
                _set_tensor(layer, name, other)


def _memory_of(tensor: torch.Tensor) -> object:
    """Return a key that is equal for tensors that view the same memory in the same way."""
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _wrapped_like(old: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Return `value`, as a parameter if `old` is one."""
    return nn.Parameter(value, old.requires_grad) if isinstance(old, nn.Parameter) else value


def _get_tensor(layer: nn.Module, name: str) -> torch.Tensor:
    owner, _, attribute = name.rpartition(".")
    tensor: torch.Tensor = getattr(layer.get_submodule(owner), attribute)
    return tensor


def _set_tensor(layer: nn.Module, name: str, tensor: torch.Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(layer.get_submodule(owner), attribute, tensor)

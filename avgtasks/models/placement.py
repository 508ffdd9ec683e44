"""Moving a model's tensors to one device, or spreading them over several by a device map.

That includes the tensors that `Module.to` does not know of, such as those in a plain attribute.
"""

import copy
import logging
from collections import deque
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from avgtasks.errors import InputError, listing
from avgtasks.models import accelerate_private
from avgtasks.models.huggingface import library
from avgtasks.models.running import CPU, free_memory
from avgtasks.models.torch_private import buffers_of, children_of, parameters_of
from avgtasks.models.transformers_private import inputs_not_to_move, no_split_classes

# The device of each layer, by its name, as in Hugging Face's `device_map`. For a model that moves
# its own activations between devices, the names are those of its tensors instead.
DeviceMap = dict[str, int | str | torch.device]
STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
# These are no part of a model: they are pickled by name, and lead to the whole process.
_NOT_WALKED = (type, FunctionType, MethodType, ModuleType, logging.Logger)


def device_map_of(model: nn.Module) -> DeviceMap | None:
    """Return the map by which a model is already spread, or None if it is not spread."""
    if layers := _declared_map(model) or _map_of_hooks(model):
        return _complete_map(model, layers, lambda tensor: str(tensor.device))
    if len({parameter.device for parameter in model.parameters()}) > 1:
        return {name: str(tensor.device) for name, tensor in held_tensors(model).items()}
    return None


def place(model: nn.Module, device: torch.device, device_map: DeviceMap | None = None) -> nn.Module:
    """Move a model to the device, or spread it by a map. One that is spread stays as it is.

    What the map does not name goes to `device`. Layers that it maps to "disk" wait in host memory.
    """
    if device_map_of(model):
        return model
    require_values(model)
    if not device_map:
        return model.to(device)
    layers = dict(model.named_modules(remove_duplicate=False))
    if layers.keys().isdisjoint(device_map):  # it names tensors, so no hooks are wanted
        move_tensors(model, lambda name: _as_device(device_map.get(name, device)))
        return model
    names = layers.keys() | model.state_dict().keys()
    known = {name: where for name, where in device_map.items() if name in names}
    return _dispatch(model, device, _complete_map(model, known, lambda _: str(device)))


def map_for(model: nn.Module, device: torch.device, strategy: str | None) -> DeviceMap | None:
    """Return the map by which a strategy spreads a model, or None if it just goes to `device`."""
    if strategy is not None and strategy not in STRATEGIES:
        raise InputError(f"device_map is {strategy!r}. Use one of: {listing(STRATEGIES)}.")
    if strategy is None or device.type == "cpu":
        return None
    free_memory()  # the strategies go by what is free on each GPU
    accelerate = library("accelerate").utils
    no_split = {"no_split_module_classes": no_split_classes(model)}
    max_memory = None
    if strategy != "sequential":
        low_zero = strategy == "balanced_low_0"
        max_memory = accelerate.get_balanced_memory(model, low_zero=low_zero, **no_split)
    return dict(accelerate.infer_auto_device_map(model, max_memory=max_memory, **no_split))


def gather(model: nn.Module) -> nn.Module:
    """Bring every tensor of a model to the CPU, so that it can be exported."""
    accelerate_private.remove_hooks(model)
    require_values(model)
    for layer in model.modules():
        vars(layer).pop("hf_device_map", None)
    register_device_tensors(model)
    return move_whole(model.cpu(), CPU)


def register_device_tensors(model: nn.Module) -> None:
    """Make a buffer of each tensor on a GPU that a layer holds in a plain attribute.

    A server moves a pickled model with `Module.to`, which would leave such a tensor on the CPU.
    """
    for layer in model.modules():
        for name, value in list(vars(layer).items()):
            if type(value) is torch.Tensor and not value.is_cpu:
                delattr(layer, name)
                layer.register_buffer(name, value, persistent=False)


def move_whole(model: nn.Module, device: torch.device) -> nn.Module:
    """Move every tensor of a model to one device, and have it run there alone."""
    for layer in model.modules():
        if isinstance(layer, nn.DataParallel):
            layer.device_ids = []  # as on a machine without GPUs, where it only calls its module
    move_tensors(model.to(device), lambda _: device)
    return model


def cpu_copy(model: nn.Module) -> nn.Module:
    """Return a copy of a model with its weights on the CPU and no hooks of accelerate's."""
    # `deepcopy` uses what it finds in here, so nothing is copied on a GPU, or copied twice.
    copies: dict[int, Any] = {}
    for tensor in (*model.parameters(), *model.buffers()):
        if not tensor.is_meta:
            value = tensor.detach().to(CPU, copy=True)
            is_parameter = isinstance(tensor, nn.Parameter)
            copies[id(tensor)] = (
                nn.Parameter(value, tensor.requires_grad) if is_parameter else value
            )
    for _, _, hook in accelerate_private.hooks_of(model):
        for store in accelerate_private.weight_stores(hook):
            copies[id(store)] = store
    duplicate = copy.deepcopy(model, copies)
    accelerate_private.remove_hooks(duplicate, copy=True)
    return duplicate


def require_values(model: nn.Module) -> None:
    """Raise if a weight is on the meta device, where writing to it does nothing."""
    tensors = (*model.named_parameters(), *model.named_buffers())
    if empty := [name for name, tensor in tensors if tensor.is_meta]:
        raise InputError(
            f"The model has {listing(empty)} on the meta device, with no values and no hook to "
            "fetch them. Have model.factory build it on a real device, or with a device_map."
        )


def _declared_map(model: nn.Module) -> DeviceMap:
    """Return the `hf_device_map` of the model, or those of the models that it wraps."""
    return {
        _joined(prefix, name): where
        for prefix, layer in model.named_modules()
        for name, where in (vars(layer).get("hf_device_map") or {}).items()
    }


def _map_of_hooks(model: nn.Module) -> DeviceMap:
    """Return the map of a model that has hooks and declares none, as after `cpu_offload`."""
    hooks = [(name, hook) for name, _, hook in accelerate_private.hooks_of(model)]
    offloaded: DeviceMap = {
        name: "disk" for name, hook in hooks if accelerate_private.offloads(hook)
    }
    devices = {name: accelerate_private.execution_device(hook) for name, hook in hooks}
    return offloaded or {name: str(_as_device(d)) for name, d in devices.items() if d is not None}


def _complete_map(
    layer: nn.Module, given: DeviceMap, default: Callable[[torch.Tensor], str], name: str = ""
) -> DeviceMap:
    """Return the map, with an entry from `default` for each layer or weight that it lacks."""
    if name in given:
        return given
    tensors = [*layer.parameters(), *layer.buffers()]
    if name and not any(key.startswith(f"{name}.") for key in given):
        return given | {name: default(tensors[0])} if tensors else given
    for key, tensor in (*layer.named_parameters(name, False), *layer.named_buffers(name, False)):
        given = given | {key: given.get(key, default(tensor))}
    for key, child in layer.named_children():
        given = _complete_map(child, given, default, _joined(name, key))
    return given


def _dispatch(model: nn.Module, device: torch.device, device_map: DeviceMap) -> nn.Module:
    """Spread a model with accelerate, whose hooks carry the activations between devices."""

    def entry_for(name: str) -> int | str | torch.device:
        while name and name not in device_map:
            name = name.rpartition(".")[0]
        return device_map.get(name, device)

    # accelerate tells offloading by these two words, and would take a torch.device for a GPU.
    device_map = {k: "cpu" if str(v) == "cpu" else v for k, v in device_map.items()}
    move_tensors(model, lambda name: _as_device(entry_for(name)))
    gpus = [where for where in device_map.values() if where not in ("cpu", "disk")]
    # Offloaded layers run on the main device.
    without_gpus = str(device) if "disk" in device_map.values() else "cpu"
    state = model.state_dict()
    library("accelerate").dispatch_model(
        model,
        device_map,
        main_device=gpus[0] if gpus else without_gpus,
        state_dict={key: state[key] for key in state if entry_for(key) in ("cpu", "disk")},
        offload_index={},
        skip_keys=inputs_not_to_move(model),
        # Inputs arrive on `device`, so a model that is wholly on another one needs hooks too.
        force_hooks=any(_as_device(where) != device for where in device_map.values()),
    )
    return model


def _as_device(where: int | str | torch.device) -> torch.device:
    if isinstance(where, int):
        return torch.device("cuda", where)
    return CPU if where == "disk" else torch.device(where)


def held_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return each tensor once, under its first name, such as `encoder.weight` or `masks.0`."""
    found: dict[str, torch.Tensor] = {}
    _TensorWalk(found.setdefault).visit(model, "")
    return found


def move_tensors(model: nn.Module, device_of: Callable[[str], torch.device]) -> None:
    """Move each tensor, with its gradient, to the device for its name. Shared ones stay shared."""
    _TensorWalk(lambda name, tensor: _moved(tensor, device_of(name))).visit(model, "")
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase):
            layer.flatten_parameters()


def _joined(prefix: str, name: object) -> str:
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


class _TensorWalk:
    """A walk that replaces each tensor in layers, containers and objects by `change`'s result."""

    def __init__(self, change: Callable[[str, torch.Tensor], torch.Tensor]) -> None:
        self._change = change
        # What became of each object. Keeping the object keeps its id from being reused.
        self._visited: dict[int, tuple[Any, Any]] = {}

    def visit(self, value: Any, name: str) -> Any:
        if value is None or isinstance(value, (str, int, float, *_NOT_WALKED)):
            return value
        if id(value) not in self._visited:
            self._visited[id(value)] = value, value
            self._visited[id(value)] = value, self._replacement(value, name)
        return self._visited[id(value)][1]

    def _replacement(self, value: Any, name: str) -> Any:
        if isinstance(value, torch.Tensor):
            return self._change(name, value)
        if isinstance(value, tuple | set | frozenset):
            items = [self.visit(item, _joined(name, index)) for index, item in enumerate(value)]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            rebuild = getattr(value, "_make", type(value))  # a named tuple has `_make`
            return rebuild(items)
        if isinstance(value, nn.Module):
            # These come first, so that a weight gets the name that it has in the state dict.
            for registered in (parameters_of(value), buffers_of(value), children_of(value)):
                self.visit(registered, name)
        if isinstance(value, dict | list | deque):
            self._visit_items(value, name)
        if isinstance(attributes := getattr(value, "__dict__", None), dict):
            self._visit_items(attributes, name)
        return value

    def _visit_items(self, container: Any, name: str) -> None:
        items = container.items() if isinstance(container, dict) else enumerate(container)
        for key, old in list(items):
            if (new := self.visit(old, _joined(name, key))) is not old:
                container[key] = new

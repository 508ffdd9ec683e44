"""Telling whether a model is still as it was built, apart from the values of its weights."""

import hashlib
from collections.abc import Mapping
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from avgtasks.models.calls import is_transformed

# How far to look into a layer's attributes. They may have cycles, or lead to a whole data set.
_DEPTH = 5


def snapshot(model: nn.Module) -> object:
    """Return a value that changes with a model's layers, modes, hooks, attributes or buffers.

    The values of the tensors in its state dict do not count.
    """
    saved = model.state_dict(keep_vars=True).values()
    weights = {id(value) for value in saved if isinstance(value, torch.Tensor)}
    return [(id(layer), _describe(vars(layer), weights, _DEPTH)) for layer in model.modules()]


def _describe(value: Any, weights: set[int], depth: int) -> object:
    """Return a comparable description of a value. The tensors in `weights` count only by id."""
    if isinstance(value, torch.Tensor):
        content = id(value) if id(value) in weights else _hash_of_tensor(value)
        return content, value.dtype, value.shape, value.device, value.requires_grad
    if isinstance(value, np.ndarray):
        return hashlib.sha256(value.tobytes()).digest()
    if value is None or isinstance(value, str | bytes | int | float):
        return repr(value)
    if not depth or isinstance(value, nn.Module | type | FunctionType | ModuleType):
        return id(value)
    if isinstance(value, Mapping):
        return [(id(key), _describe(item, weights, depth - 1)) for key, item in value.items()]
    if isinstance(value, list | tuple | set):
        return [_describe(item, weights, depth - 1) for item in value]
    return id(value), _describe(getattr(value, "__dict__", None), weights, depth - 1)


def _hash_of_tensor(tensor: torch.Tensor) -> object:
    """Return the hash of a tensor's bytes, or its id if it has no plain bytes to read."""
    is_dense = tensor.layout == torch.strided and not tensor.is_quantized
    if tensor.is_meta or is_transformed(tensor) or not is_dense:
        return id(tensor)
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    flat.view(tensor.shape).copy_(tensor.detach())
    return hashlib.sha256(flat.view(torch.uint8).numpy().data).digest()

"""Keeping one model at a time in memory."""

import ctypes
import gc

import torch
from torch import nn

# Below this, building a model again costs more than keeping it beside another.
_SMALL_BYTES = 32 * 2**20


def takes_room(model: nn.Module) -> bool:
    """Whether a model is large, or on a GPU."""
    tensors = [*model.parameters(), *model.buffers()]
    size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
    return size > _SMALL_BYTES or any(tensor.is_cuda for tensor in tensors)


def free_memory() -> None:
    """Free the models that nothing refers to. Their cycles would otherwise keep them for long."""
    gc.collect()
    torch.cuda.empty_cache()
    # glibc keeps freed blocks of up to 32 MiB, which is most of a model's tensors.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)

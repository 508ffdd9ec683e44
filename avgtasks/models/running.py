"""The conditions under which a recipe's code and its models run: device, seeds and memory."""

import ctypes
import gc
import random
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import nn

from avgtasks.errors import OutOfMemoryError
from avgtasks.models.user_code import UserCode, blamed

CPU = torch.device("cpu")
# Below this size, building a model again costs more than keeping it beside another.
_SMALL_BYTES = 32 * 2**20
_DETAIL_CHARACTERS = 200


@contextmanager
def running(code: UserCode, device: torch.device, what: str) -> Iterator[None]:
    """Run the recipe's code with seeded generators, and with `.cuda()` meaning `device`.

    A failure inside becomes an error whose message starts with `what`.
    """
    on_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    with code.active(), blamed(what), on_device, reseeded(device):
        try:
            yield
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise _out_of_memory(what, device, error) from None


def _out_of_memory(what: str, device: torch.device, error: BaseException) -> OutOfMemoryError:
    where = device if isinstance(error, torch.OutOfMemoryError) else "this machine"
    detail = f" ({str(error).splitlines()[0][:_DETAIL_CHARACTERS]})" if str(error) else ""
    return OutOfMemoryError(
        f"{what} ran out of memory on {where}{detail}. Use smaller batches or a larger machine, "
        "set average.device: cpu, or spread the model over several GPUs with a device_map."
    )


@contextmanager
def reseeded(device: torch.device) -> Iterator[None]:
    """Give every candidate the same random numbers, and leave the caller's own alone."""
    with _restoring_rng_state(device):
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(0)
        yield


@contextmanager
def _restoring_rng_state(device: torch.device) -> Iterator[None]:
    """Restore the random generators on leaving, so that what follows draws the same numbers."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def is_bulky(model: nn.Module) -> bool:
    """Whether a model is large, or on a GPU."""
    tensors = [*model.parameters(), *model.buffers()]
    size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
    return size > _SMALL_BYTES or any(tensor.is_cuda for tensor in tensors)


def free_memory() -> None:
    """Free the models that nothing refers to, which their reference cycles would keep for long."""
    gc.collect()
    torch.cuda.empty_cache()
    # glibc keeps freed blocks of up to 32 MiB, which is most of a model's tensors.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)

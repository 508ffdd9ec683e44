"""The adapter between live torch tensors and the torch-free descriptions of formats/."""

from __future__ import annotations

import functools

from avgtasks.formats import dtypes
from avgtasks.formats.boxes import slabs
from avgtasks.formats.byte_ranges import ByteRange, Checksums
from avgtasks.formats.dtypes import Dtype
from avgtasks.formats.tensors import StoredTensor, strided
from avgtasks.storage.atomic import Write
from avgtasks.storage.source import MemorySource
from avgtasks.utils.lazy import torch

_LOAD_ELEMENTS = 2**24


def to_torch(dtype: Dtype) -> torch.dtype:
    """torch's own object for one of our dtypes."""
    found: torch.dtype = getattr(torch, dtype.name)
    return found


@functools.cache
def from_torch(dtype: torch.dtype) -> Dtype:
    """Our dtype for one of torch's."""
    return dtypes.named(str(dtype).removeprefix("torch."))


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The whole storage behind a CPU tensor, without a copy."""
    raw = torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())
    return raw.numpy().data


def load(stored: StoredTensor, checksums: Checksums | None = None) -> torch.Tensor:
    """Read a whole tensor into a new, contiguous one on the CPU."""
    tensor = torch.empty(stored.shape, dtype=to_torch(stored.dtype), device="cpu")
    memory, itemsize = bytes_of(tensor), stored.dtype.itemsize
    for box in slabs(stored.shape, _LOAD_ELEMENTS):
        start = (box.start or 0) * itemsize
        stored.fill(box, memory[start : start + box.elements * itemsize], checksums)
    return tensor


def writer_into(target: torch.Tensor, dtype: Dtype) -> Write:
    """A writer that copies row-major bytes of `dtype` into a tensor of any dtype and strides."""
    target, source_dtype = target.detach(), to_torch(dtype)

    def write(offset: int, data: memoryview) -> None:
        # The caller's mode does not reach this thread, and its tensors may need that one.
        with torch.inference_mode():
            values = torch.frombuffer(data, dtype=source_dtype)
            _copy_run(target, offset // dtype.itemsize, values)

    return write


def _copy_run(target: torch.Tensor, start: int, values: torch.Tensor) -> None:
    """Do `target.flatten()[start:][:len(values)] = values`, where flatten might make a copy."""
    if target.is_contiguous():
        target = target.view(-1)
    if target.dim() == 1:
        target[start : start + len(values)].copy_(values)
        return
    # A run is the end of one row, then whole rows, then the start of another.
    row_elements = target.numel() // len(target)
    while len(values):
        row, inside = divmod(start, row_elements)
        if inside or len(values) < row_elements:
            count = min(len(values), row_elements - inside)
            _copy_run(target[row], inside, values[:count])
        else:
            rows = target[row : row + len(values) // row_elements]
            count = rows.numel()
            rows.copy_(values[:count].view(rows.shape))
        start, values = start + count, values[count:]


class InMemory:
    """Presents live tensors as stored ones, keeping their ties. `name` appears in messages."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._by_address: dict[int, ByteRange] = {}

    def __call__(self, tensor: torch.Tensor) -> StoredTensor:
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
        address = tensor.untyped_storage().data_ptr()
        if address not in self._by_address:
            source = MemorySource(bytes_of(tensor), self.name)
            self._by_address[address] = ByteRange(source, 0, source.size)
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        return strided(self._by_address[address], from_torch(tensor.dtype), *layout)

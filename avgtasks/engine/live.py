"""The adapter between live torch tensors and the torch-free descriptions of formats/."""

import functools

import torch

from avgtasks.formats import dtypes
from avgtasks.formats.boxes import slabs
from avgtasks.formats.byte_ranges import ByteRange, Checksums
from avgtasks.formats.dtypes import Dtype
from avgtasks.formats.tensors import StoredTensor, strided
from avgtasks.storage.source import MemorySource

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

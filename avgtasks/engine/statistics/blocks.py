"""A tensor's values in blocks that are the same however the tensor is stored."""

from collections.abc import Iterator

import torch

from avgtasks.engine.live import bytes_of, to_torch
from avgtasks.formats.boxes import slabs
from avgtasks.formats.tensors import StoredTensor

# Inner products are summed block by block, so their last bits depend on this number.
BLOCK_ELEMENTS = 2**16


def blocks(
    tensor: StoredTensor, dtype: torch.dtype, elements: int = BLOCK_ELEMENTS
) -> Iterator[torch.Tensor]:
    """The values in row-major order, as reals of this dtype. Each block overwrites the last."""
    stored = to_torch(tensor.dtype).to_real()
    count = min(elements, tensor.elements) * tensor.dtype.itemsize // stored.itemsize
    raw = torch.empty(count, dtype=stored, device="cpu")
    values = torch.empty(count, dtype=dtype, device="cpu")
    for size in _fill_repeatedly(tensor, bytes_of(raw), elements):
        filled = size // stored.itemsize
        yield values[:filled].copy_(raw[:filled])


def _fill_repeatedly(tensor: StoredTensor, buffer: memoryview, elements: int) -> Iterator[int]:
    """Read the next block into the buffer, and give its size in bytes."""
    if tensor.unbroken:
        for box in slabs((tensor.elements,), elements):
            size = box.elements * tensor.dtype.itemsize
            tensor.fill(box, buffer[:size])
            yield size
        return
    size = 0
    for piece in tensor.pieces():
        while piece:
            part, piece = piece[: len(buffer) - size], piece[len(buffer) - size :]
            buffer[size : size + len(part)] = part
            size += len(part)
            if size == len(buffer):
                yield size
                size = 0
    if size:
        yield size

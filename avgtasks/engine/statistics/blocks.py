"""A tensor's values in blocks that are the same however the tensor is stored."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from avgtasks.engine.values import convert
from avgtasks.formats.boxes import slabs
from avgtasks.formats.tensors import StoredTensor

# Inner products are summed block by block, so their last bits depend on this number.
BLOCK_ELEMENTS = 2**16


def blocks(
    tensor: StoredTensor, dtype: "type[np.floating[Any]]", elements: int = BLOCK_ELEMENTS
) -> Iterator[npt.NDArray[Any]]:
    """The values in row-major order, as reals of this dtype. Each block overwrites the last."""
    stored = tensor.dtype
    raw = np.empty(min(elements, tensor.elements) * stored.itemsize, np.uint8).data
    values = np.empty(len(raw) // stored.real_size, dtype)
    for size in _fill_repeatedly(tensor, raw, elements):
        filled = values[: size // stored.real_size]
        convert(raw[:size], stored, filled)
        yield filled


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

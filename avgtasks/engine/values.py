"""Small questions about the values of stored tensors."""

from collections.abc import Sequence

import torch

from avgtasks.engine.digests import Fingerprint
from avgtasks.engine.live import bytes_of, to_torch
from avgtasks.formats.boxes import Box, dot, slabs
from avgtasks.formats.tensors import StoredTensor

_SAMPLE_ELEMENTS = 2**11
_WIDEST_SAMPLE = 2**16  # in elements of the storage, from the first that is read to the last


def read_box(tensor: StoredTensor, box: Box) -> torch.Tensor:
    """Read a box as flat fp64 values, with zeros for those that would drown all the others."""
    raw = torch.empty(box.elements, dtype=to_torch(tensor.dtype), device="cpu")
    tensor.fill(box, bytes_of(raw))
    values = raw.double()
    return values.where(values.abs() < 1e30, 0)


def sample(tensor: StoredTensor) -> torch.Tensor | None:
    """The first few thousand values; None if there are none, or if they lie far apart."""
    box = next(slabs(tensor.shape, _SAMPLE_ELEMENTS), None)
    if box is None or not box.elements:
        return None
    if not tensor.views:  # it is computed, not stored
        return read_box(tensor, box)
    reach = dot(tuple(size - 1 for size in box.shape), tensor.views[0].strides)
    return read_box(tensor, box) if reach <= _WIDEST_SAMPLE else None


def are_identical(tensors: Sequence[StoredTensor]) -> bool:
    """Whether the tensors have the same dtype, shape and bytes. Stored CRCs save reading them."""
    distinct = {tensor.identity(): tensor for tensor in tensors}.values()
    first, *others = (Fingerprint({"": tensor}) for tensor in distinct)
    return all(first.matches(other, trust_crcs=True) for other in others)


def is_constant(tensor: StoredTensor) -> bool:
    """Whether all elements are equal."""
    seen: set[float] = set()
    for piece in tensor.pieces():
        values = torch.frombuffer(piece, dtype=to_torch(tensor.dtype))
        seen.add(values[0].item())
        if len(seen) > 1 or not (values == values[0]).all():
            return False
    return True


def is_binary(tensor: StoredTensor) -> bool:
    """Whether every element is 0 or 1."""
    for piece in tensor.pieces():
        values = torch.frombuffer(piece, dtype=to_torch(tensor.dtype))
        if not ((values == 0) | (values == 1)).all():
            return False
    return True

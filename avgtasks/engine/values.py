"""Reading and comparing the values of stored tensors, without torch where possible."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from avgtasks.engine import kernel
from avgtasks.engine.digests import Fingerprint
from avgtasks.formats.boxes import Box, dot, slabs
from avgtasks.formats.dtypes import Dtype
from avgtasks.formats.tensors import StoredTensor
from avgtasks.utils.lazy import torch

Floats = npt.NDArray[np.float64]
_SAMPLE_ELEMENTS = 2**11
# A strided sample is skipped if it spans more stored elements than this, as it would be slow.
_WIDEST_SAMPLE = 2**16
# Larger values are an attention mask's stand-ins for infinity, and would drown all the others.
_LARGEST_USEFUL_VALUE = 1e30


def convert(data: memoryview, dtype: Dtype, target: npt.NDArray[Any]) -> None:
    """Convert stored elements into an fp32 or fp64 array. A complex number takes two places."""
    if kernel.VARIANT and kernel.takes(dtype):
        kernel.widen(data, dtype, target.data)
    elif dtype.is_floating_point or dtype.is_complex:
        reals = torch.frombuffer(data, dtype=getattr(torch, dtype.name).to_real())
        torch.from_numpy(target).copy_(reals)
    else:
        target[:] = np.frombuffer(data, dtype.name)


def as_floats(data: memoryview, dtype: Dtype) -> Floats:
    """Return stored elements as a new array of fp64."""
    values = np.empty(len(data) // dtype.real_size)
    if len(values):
        convert(data, dtype, values)
    return values


def read_floats(tensor: StoredTensor, box: Box) -> Floats:
    """Read a box as flat fp64 values."""
    data = np.empty(box.elements * tensor.dtype.itemsize, np.uint8).data
    tensor.fill(box, data)
    return as_floats(data, tensor.dtype)


def read_box(tensor: StoredTensor, box: Box) -> Floats:
    """Read a box as flat fp64 values, with zeros in place of huge values and NaNs."""
    values = read_floats(tensor, box)
    if not -_LARGEST_USEFUL_VALUE < values.min() <= values.max() < _LARGEST_USEFUL_VALUE:
        values[~(np.abs(values) < _LARGEST_USEFUL_VALUE)] = 0
    return values


def only_value(tensor: StoredTensor) -> float:
    """Return the value of a tensor that has one element."""
    return float(as_floats(next(tensor.pieces()), tensor.dtype)[0])


def sample(tensor: StoredTensor) -> Floats | None:
    """Return the first few thousand values, or None if there are none or they lie far apart."""
    box = next(slabs(tensor.shape, _SAMPLE_ELEMENTS), None)
    if box is None or not box.elements:
        return None
    if not tensor.views:  # it is computed, not stored
        return read_box(tensor, box)
    reach = dot(tuple(size - 1 for size in box.shape), tensor.views[0].strides)
    return read_box(tensor, box) if reach <= _WIDEST_SAMPLE else None


def are_identical(tensors: Sequence[StoredTensor], *, trust_crcs: bool = True) -> bool:
    """Whether the tensors have the same dtype, shape and bytes.

    With `trust_crcs`, equal CRCs in their files are proof enough, and nothing is read.
    """
    distinct = {tensor.identity(): tensor for tensor in tensors}.values()
    first, *others = (Fingerprint({"": tensor}) for tensor in distinct)
    return all(first.matches(other, trust_crcs=trust_crcs) for other in others)


def is_constant(tensor: StoredTensor) -> bool:
    """Whether all elements are equal."""
    seen: set[float] = set()
    for piece in tensor.pieces():
        values = as_floats(piece, tensor.dtype)
        seen.add(values[0])
        if len(seen) > 1 or not (values == values[0]).all():
            return False
    return True


def is_binary(tensor: StoredTensor) -> bool:
    """Whether every element is 0 or 1."""
    for piece in tensor.pieces():
        values = as_floats(piece, tensor.dtype)
        if not ((values == 0) | (values == 1)).all():
            return False
    return True

"""What happens to one chunk of elements. Sum in a fixed order, divide once, round once."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from avgtasks.engine import fused
from avgtasks.engine.lane import Buffer, Lane
from avgtasks.engine.live import from_torch
from avgtasks.errors import InputError, MismatchError, NonFiniteError


class Chunk(ABC):
    """The same elements of each input, oldest first, and then of a merge's base."""

    elements: int
    dtypes: Sequence[torch.dtype]
    dtype: torch.dtype
    coefficients: Sequence[float]

    @abstractmethod
    def fill(self, index: int, buffer: memoryview, *, again: bool = False) -> None:
        """Read one input's elements into a buffer.

        `again` is for bytes that have been checked and hashed already.
        """

    @abstractmethod
    def read(self, index: int, *, again: bool = False) -> Buffer:
        """Read one input's elements into the lane's next buffer."""

    @abstractmethod
    def locate(self, index: int, element: int) -> tuple[str, str]:
        """The input's name and the element's key."""


def mean(chunk: Chunk, lane: Lane, force_float32: bool) -> memoryview:
    """The weighted mean of a chunk, as bytes of its dtype that the lane will reuse."""
    # A complex number is averaged as a pair of reals.
    count = 2 * chunk.elements if chunk.dtype.is_complex else chunk.elements
    dtype, inputs = chunk.dtype.to_real(), len(chunk.dtypes)
    weighted = any(coefficient != 1 for coefficient in chunk.coefficients)
    plain = not weighted and set(chunk.dtypes) == {dtype} and inputs <= fused.MOST_INPUTS
    stack = lane.stack if plain and fused.is_exact(dtype) else None
    if stack and (finite := stack.mean(chunk.fill, inputs, count, dtype)):
        return finite
    wide = _needs_float64(chunk, weighted, force_float32)
    total = lane.total.tensor(torch.float64 if wide else torch.float32, count)
    _accumulate(chunk, lane, total, 1.0, again=stack is not None)
    if not math.isfinite(total.sum()):  # far cheaper than asking each element
        _settle_non_finite(chunk, lane, total)
    result = lane.result.tensor(dtype, count)
    result.copy_(rounded_to_odd(total) if wide and dtype.itemsize < 4 else total)
    largest = torch.finfo(dtype).max
    narrows = any(torch.finfo(given).max > largest for given in set(chunk.dtypes))
    if narrows and max(abs(bound.item()) for bound in torch.aminmax(total)) > largest:
        _check_fits(chunk, total, result)
    return lane.download(dtype, count)


def _needs_float64(chunk: Chunk, weighted: bool, force_float32: bool) -> bool:
    """Whether the sum is taken in fp64, rather than in fp32."""
    widest = max(given.to_real().itemsize for given in chunk.dtypes)
    if widest == 8:
        return True
    if force_float32:
        return False
    # Weighted sums in fp32 are too coarse to return equal inputs unchanged in fp32.
    return widest == 4 or (weighted and chunk.dtype.to_real().itemsize > 2)


def _accumulate(chunk: Chunk, lane: Lane, total: torch.Tensor, scale: float, again: bool) -> None:
    """Set `total` to the weighted mean times `scale`."""
    count = len(total)
    for index, coefficient in enumerate(chunk.coefficients):
        host = chunk.read(index, again=again)
        values = lane.upload(host, chunk.dtypes[index].to_real(), count)
        term = lane.term.tensor(total.dtype, count) if index else total
        term.copy_(values)
        # A fused multiply-add would round differently in a vector's tail, and on another device.
        if coefficient * scale != 1:
            term.mul_(coefficient * scale)
        if index:
            total.add_(term)
    # CUDA would multiply by the reciprocal of a Python number.
    total.div_(
        torch.full((), math.fsum(chunk.coefficients), dtype=total.dtype, device=total.device)
    )


def shared_infinities(chunk: Chunk, lane: Lane, total: torch.Tensor) -> torch.Tensor:
    """Like `total`: the infinities that every input has, and 0 elsewhere. Raises for any other."""
    count, masks = len(total), None
    for index, dtype in enumerate(chunk.dtypes):
        host = chunk.read(index, again=True)
        values = lane.upload(host, dtype.to_real(), count).to(total.dtype)
        if values.isnan().any():
            raise _non_finite(chunk, index, values.isnan(), "NaN")
        infinities = torch.where(values.isinf(), values, 0)
        if masks is None:
            masks = infinities
        differs = infinities != masks
        if differs.any():
            what = "an infinity that the other inputs lack"
            only_here = differs & (infinities != 0)
            if only_here.any():
                raise _non_finite(chunk, index, only_here, what)
            raise _non_finite(chunk, 0, differs, what)
    assert masks is not None
    return masks


def _settle_non_finite(chunk: Chunk, lane: Lane, total: torch.Tensor) -> None:
    """Keep shared infinities, redo sums that overflowed, and refuse everything else."""
    masks = shared_infinities(chunk, lane, total)
    scale = 2.0 ** -len(chunk.dtypes).bit_length()  # a power of two changes no digit
    scaled = torch.empty_like(total)
    _accumulate(chunk, lane, scaled, scale, again=True)
    largest = torch.finfo(total.dtype).max
    rescued = torch.where(masks != 0, masks, scaled.div_(scale).clamp_(-largest, largest))
    total.copy_(torch.where(total.isfinite(), total, rescued))


def first_marked(chunk: Chunk, mask: torch.Tensor) -> int:
    """The first element that a mask marks. A complex element has two places in it."""
    return int(mask.nonzero()[0]) * chunk.elements // len(mask)


def _non_finite(chunk: Chunk, index: int, where: torch.Tensor, what: str) -> NonFiniteError:
    return NonFiniteError.of(*chunk.locate(index, first_marked(chunk, where)), what)


def rounded_to_odd(values: torch.Tensor) -> torch.Tensor:
    """Narrow fp64 to fp32 with a sticky last bit.

    torch narrows to 16 bits by way of fp32; after this, that rounds once and not twice.
    """
    narrow = values.float()
    back, bits = narrow.double(), narrow.view(torch.int32)
    bits -= (back.abs() > values.abs()).int()
    bits |= (back != values).int()
    return narrow


def _check_fits(chunk: Chunk, total: torch.Tensor, result: torch.Tensor) -> None:
    """Raise if narrowing made a finite value infinite."""
    lost = total.isfinite() & ~result.to(total.dtype).isfinite()
    if lost.any():
        name, key = chunk.locate(-1, first_marked(chunk, lost))
        raise InputError(
            f"{name}: the average of {key!r} is too large for {from_torch(result.dtype).name}. "
            "Use a dtype with a wider range, or --dtype same."
        )


def _bytes(chunk: Chunk, index: int) -> memoryview:
    return chunk.read(index).bytes[: chunk.elements * chunk.dtype.itemsize]


def newest(chunk: Chunk) -> memoryview:
    """The newest input's bytes."""
    # The others are read as well, so that their checksums and digests are complete.
    last = len(chunk.dtypes) - 1
    for index in range(last):
        chunk.read(index)
    return _bytes(chunk, last)


def equal(chunk: Chunk) -> memoryview:
    """The bytes that every input has. Raises if they differ."""
    first = np.array(_bytes(chunk, 0))
    for index in range(1, len(chunk.dtypes)):
        differs = np.asarray(_bytes(chunk, index)) != first
        if differs.any():
            element = int(differs.argmax()) // chunk.dtype.itemsize
            name, key = chunk.locate(index, element)
            raise MismatchError(
                f"{key!r} is {from_torch(chunk.dtype).name}, and differs between "
                f"{chunk.locate(0, element)[0]} and {name}. Say what to do with it: "
                "--integers newest or --integers floor (in a recipe, average.integers)."
            )
    return first.data


def floor(chunk: Chunk) -> memoryview:
    """The exact weighted mean of integers, rounded down."""
    fractions = [Fraction(repr(coefficient)) for coefficient in chunk.coefficients]
    common = math.lcm(*(fraction.denominator for fraction in fractions))
    counts = [int(fraction * common) for fraction in fractions]
    exact: Any = np.int64 if chunk.dtype.itemsize <= 4 and sum(counts) < 2**30 else object
    kind = np.dtype(from_torch(chunk.dtype).name)
    total = np.zeros(chunk.elements, exact)
    for index, times in enumerate(counts):
        total += np.frombuffer(_bytes(chunk, index), kind).astype(exact) * times
    return (total // sum(counts)).astype(kind).view(np.uint8).data

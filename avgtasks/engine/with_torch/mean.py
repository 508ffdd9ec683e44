"""The mean of one chunk. Sum in a fixed order, divide once, round once."""

import math

import torch

from avgtasks.engine.chunks import Chunk
from avgtasks.engine.live import to_torch
from avgtasks.engine.with_torch.lane import Lane
from avgtasks.errors import InputError, NonFiniteError


def mean(chunk: Chunk, lane: Lane, is_wide: bool) -> memoryview:
    """The weighted mean, summed in fp64 or in fp32, as bytes that the lane will reuse."""
    # A complex number is averaged as a pair of reals.
    count = 2 * chunk.elements if chunk.dtype.is_complex else chunk.elements
    dtype = to_torch(chunk.dtype).to_real()
    total = lane.total.tensor(torch.float64 if is_wide else torch.float32, count)
    _accumulate(chunk, lane, total, 1.0)
    if not math.isfinite(total.sum()):  # far cheaper than asking each element
        _settle_non_finite(chunk, lane, total)
    result = lane.result.tensor(dtype, count)
    result.copy_(rounded_to_odd(total) if is_wide and dtype.itemsize < 4 else total)
    largest = torch.finfo(dtype).max
    narrows = any(torch.finfo(to_torch(given)).max > largest for given in set(chunk.dtypes))
    if narrows and max(abs(bound.item()) for bound in torch.aminmax(total)) > largest:
        _check_fits(chunk, total, result)
    return lane.download(dtype, count)


def _accumulate(chunk: Chunk, lane: Lane, total: torch.Tensor, scale: float) -> None:
    """Set `total` to the weighted mean times `scale`."""
    count = len(total)
    for index, coefficient in enumerate(chunk.coefficients):
        values = lane.read(chunk, index)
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
    masks = None
    for index in range(len(chunk.dtypes)):
        values = lane.read(chunk, index).to(total.dtype)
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
    _accumulate(chunk, lane, scaled, scale)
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
            f"{name}: the average of {key!r} is too large for {chunk.dtype.name}. "
            "Use a dtype with a wider range, or --dtype same."
        )

"""The arithmetic in torch: for CUDA, for chunks that the C kernel declines, and without a kernel.

It gives the same bits as the kernel. Each step is one rounded operation on each element, in a fixed
order. There is no fused multiply-add and no sum across elements, so the chunk size, the threads and
the device do not change the result.

This module imports torch, so `worker` imports it only when it is needed.
"""

import itertools
import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from avgtasks.engine.chunks import Chunk
from avgtasks.engine.jobs import MIXERS, STEP, Cutoff, Draw, Formula
from avgtasks.engine.live import from_torch, to_torch
from avgtasks.errors import InputError, NonFiniteError, TooLargeError

_WIDEST_ELEMENT = 16  # bytes, those of complex128
_PINNED_BUFFERS = 3  # so that one can be read into while others are still being copied


class TensorBuffer:
    """Bytes that are seen both as a memoryview and as tensors of any dtype."""

    def __init__(self, elements: int, device: torch.device, *, pinned: bool = False) -> None:
        size = elements * _WIDEST_ELEMENT  # pages that are never touched cost nothing
        self._raw = torch.empty(size, dtype=torch.uint8, device=device, pin_memory=pinned)
        self._last: tuple[torch.dtype, int, torch.Tensor] | None = None
        if device.type == "cpu":
            self.bytes: memoryview = self._raw.numpy().data

    def tensor(self, dtype: torch.dtype, count: int) -> torch.Tensor:
        """Return the first `count` elements, without a copy."""
        if self._last is None or self._last[:2] != (dtype, count):
            self._last = dtype, count, self._raw[: count * dtype.itemsize].view(dtype)
        return self._last[2]


class DeviceBuffers:
    """One thread's reused buffers. On the CPU, `upload` and `download` copy nothing."""

    def __init__(self, device: torch.device, elements: int) -> None:
        self.device = device
        self.total, self.term, self.result = (TensorBuffer(elements, device) for _ in range(3))
        self._elements = elements
        self._spares: dict[str, TensorBuffer] = {}
        self._multiples: dict[int, torch.Tensor] = {}
        self._allocate(elements)

    def spare(self, purpose: str) -> TensorBuffer:
        """Return a further buffer on the device, which is made when it is first asked for."""
        if purpose not in self._spares:
            self._spares[purpose] = TensorBuffer(self._elements, self.device)
        return self._spares[purpose]

    def multiples(self, step: int) -> torch.Tensor:
        """Return 0, step, 2 * step, ... in wrapping int32, enough for a complex chunk."""
        if step not in self._multiples:
            counts = torch.arange(2 * self._elements, dtype=torch.int32, device=self.device)
            self._multiples[step] = counts.mul_(step)
        return self._multiples[step]

    def _allocate(self, elements: int) -> None:
        self._incoming = TensorBuffer(elements, self.device)

    def active(self) -> AbstractContextManager[Any]:
        """Return the context in which work on these buffers must be done."""
        return nullcontext()

    def read(self, chunk: Chunk, index: int) -> torch.Tensor:
        """Read one operand's elements as reals on the device. The next read overwrites them."""
        host, dtype = self.incoming(), chunk.dtypes[index]
        chunk.fill(index, host.bytes)
        count = chunk.elements * dtype.itemsize // dtype.real_size
        return self.upload(host, to_torch(dtype).to_real(), count)

    def incoming(self) -> TensorBuffer:
        """Return a buffer in host memory that the next input may be read into."""
        return self._incoming

    def upload(self, host: TensorBuffer, dtype: torch.dtype, count: int) -> torch.Tensor:
        """Return what was read into `host`, as a tensor on the device."""
        return host.tensor(dtype, count)

    def download(self, dtype: torch.dtype, count: int) -> memoryview:
        """Return the start of `result`, as bytes in host memory."""
        return self.result.bytes[: count * dtype.itemsize]


class CudaBuffers(DeviceBuffers):
    """Buffers with their own CUDA stream, so an input is read while the last one is copied."""

    def _allocate(self, elements: int) -> None:
        super()._allocate(elements)
        cpu = torch.device("cpu")
        self._stream = torch.cuda.Stream(self.device)
        self._outgoing = TensorBuffer(elements, cpu, pinned=True)
        self._copied = {
            TensorBuffer(elements, cpu, pinned=True): torch.cuda.Event()
            for _ in range(_PINNED_BUFFERS)
        }
        self._ring = itertools.cycle(self._copied)
        # The buffers may reuse memory that work on the default stream still writes.
        self._stream.wait_stream(torch.cuda.current_stream(self.device))

    def active(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self._stream)

    def incoming(self) -> TensorBuffer:
        host = next(self._ring)
        self._copied[host].synchronize()
        return host

    def upload(self, host: TensorBuffer, dtype: torch.dtype, count: int) -> torch.Tensor:
        tensor = self._incoming.tensor(dtype, count)
        tensor.copy_(host.tensor(dtype, count), non_blocking=True)
        self._copied[host].record(self._stream)
        return tensor

    def download(self, dtype: torch.dtype, count: int) -> memoryview:
        result = self.result.tensor(dtype, count)
        self._outgoing.tensor(dtype, count).copy_(result, non_blocking=True)
        self._stream.synchronize()
        return self._outgoing.bytes[: count * dtype.itemsize]


def buffers_on(device: torch.device, elements: int) -> DeviceBuffers:
    """Return buffers for the calling thread. A GPU becomes that thread's current device."""
    if device.type != "cuda":
        return DeviceBuffers(device, elements)
    # A new thread starts on GPU 0, and leaving `torch.cuda.stream` selects the earlier device
    # again, which opens a context there. Pinned memory also goes to the current device first.
    torch.cuda.set_device(device)
    return CudaBuffers(device, elements)


def mean(chunk: Chunk, buffers: DeviceBuffers, is_wide: bool) -> memoryview:
    """Return the weighted mean, summed in fp64 or in fp32, as bytes that the next chunk reuses."""
    # A complex number is averaged as a pair of reals.
    count = 2 * chunk.elements if chunk.dtype.is_complex else chunk.elements
    dtype = to_torch(chunk.dtype).to_real()
    total = buffers.total.tensor(torch.float64 if is_wide else torch.float32, count)
    _accumulate(chunk, buffers, total, 1.0)
    if not math.isfinite(total.sum()):  # far cheaper than asking each element
        _repair_non_finite(chunk, buffers, total)
    result = buffers.result.tensor(dtype, count)
    result.copy_(_rounded_to_odd(total) if is_wide and dtype.itemsize < 4 else total)
    largest = torch.finfo(dtype).max
    may_overflow = any(torch.finfo(to_torch(given)).max > largest for given in set(chunk.dtypes))
    if may_overflow and max(abs(bound.item()) for bound in torch.aminmax(total)) > largest:
        _check_fits(chunk, total, result)
    return buffers.download(dtype, count)


def _accumulate(chunk: Chunk, buffers: DeviceBuffers, total: torch.Tensor, scale: float) -> None:
    """Set `total` to the weighted mean times `scale`."""
    count = len(total)
    for index, coefficient in enumerate(chunk.coefficients):
        values = buffers.read(chunk, index)
        term = buffers.term.tensor(total.dtype, count) if index else total
        term.copy_(values)
        # A fused multiply-add would round differently in a vector's tail, and on another device.
        if coefficient * scale != 1:
            term.mul_(coefficient * scale)
        if index:
            total.add_(term)
    # The divisor is a tensor, since CUDA would multiply by the reciprocal of a Python number.
    total.div_(
        torch.full((), math.fsum(chunk.coefficients), dtype=total.dtype, device=total.device)
    )


def _shared_infinities(chunk: Chunk, buffers: DeviceBuffers, total: torch.Tensor) -> torch.Tensor:
    """Return a tensor like `total`, with the infinities that all inputs share and 0 elsewhere.

    Attention masks hold such infinities. Raises for a NaN, or for any other infinity.
    """
    masks = None
    for index in range(len(chunk.dtypes)):
        values = buffers.read(chunk, index).to(total.dtype)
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


def _repair_non_finite(chunk: Chunk, buffers: DeviceBuffers, total: torch.Tensor) -> None:
    """Keep shared infinities, redo sums that overflowed, and refuse everything else."""
    masks = _shared_infinities(chunk, buffers, total)
    scale = 2.0 ** -len(chunk.dtypes).bit_length()  # a power of two changes no digit
    scaled = torch.empty_like(total)
    _accumulate(chunk, buffers, scaled, scale)
    largest = torch.finfo(total.dtype).max
    rescued = torch.where(masks != 0, masks, scaled.div_(scale).clamp_(-largest, largest))
    total.copy_(torch.where(total.isfinite(), total, rescued))


def _first_marked(chunk: Chunk, mask: torch.Tensor) -> int:
    """Return the first element that a mask marks. A complex element has two places in the mask."""
    return int(mask.nonzero()[0]) * chunk.elements // len(mask)


def _non_finite(chunk: Chunk, index: int, where: torch.Tensor, what: str) -> NonFiniteError:
    return NonFiniteError.of(*chunk.locate(index, _first_marked(chunk, where)), what)


def _rounded_to_odd(values: torch.Tensor) -> torch.Tensor:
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
        name, key = chunk.locate(-1, _first_marked(chunk, lost))
        raise InputError(
            f"{name}: the average of {key!r} is too large for {chunk.dtype.name}. "
            "Use a dtype with a wider range, or --dtype same."
        )


def merged(chunk: Chunk, buffers: DeviceBuffers, formula: Formula) -> memoryview:
    """Return a formula's result for a chunk, as bytes that the next chunk reuses.

    The chunk's last operand is the base.
    """
    reals = 2 if chunk.dtype.is_complex else 1
    count, dtype = reals * chunk.elements, to_torch(chunk.dtype).to_real()
    total = _MergeSum(buffers, formula, count).of(chunk, reals * chunk.start)
    result = buffers.result.tensor(dtype, count)
    largest = torch.finfo(dtype).max
    is_in_range = -largest <= total.amin().item() and total.amax().item() <= largest
    if not is_in_range:
        masks = _shared_infinities(chunk, buffers, total)
        total.copy_(torch.where(masks != 0, masks, total))
    result.copy_(_rounded_to_odd(total) if formula.wide and dtype.itemsize < 4 else total)
    if not is_in_range:
        # Some 8-bit dtypes have no infinity to overflow to.
        beyond = total.abs() > largest * (1 + torch.finfo(dtype).eps / 2)
        lost = (beyond | ~result.to(total.dtype).isfinite()) & (masks == 0)
        if lost.any():
            raise TooLargeError(
                f"The merge of {chunk.locate(0, _first_marked(chunk, lost))[1]!r} is too large for "
                f"{from_torch(dtype).name}. Use a smaller scale or smaller weights, or a dtype "
                "with a wider range."
            )
    return buffers.download(dtype, count)


class _MergeSum:
    """The unrounded result of a formula.

    Elements are dropped by multiplying with 0, which lets any NaN or overflow reach the final
    check.
    """

    def __init__(self, buffers: DeviceBuffers, formula: Formula, count: int) -> None:
        self._buffers, self._formula, self._count = buffers, formula, count
        self._dtype = torch.float64 if formula.wide else torch.float32

    def _buffer(self, purpose: str, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self._buffers.spare(purpose).tensor(dtype or self._dtype, self._count)

    def _read(self, chunk: Chunk, index: int, purpose: str) -> torch.Tensor:
        return self._buffer(purpose).copy_(self._buffers.read(chunk, index))

    def of(self, chunk: Chunk, start: int) -> torch.Tensor:
        """Compute the result for a chunk whose first real has the index `start`."""
        formula = self._formula
        base = self._read(chunk, len(formula.weights), "base")
        total = self._buffer("total")
        for index, weight in enumerate(formula.weights):
            term = self._read(chunk, index, "term" if index else "total").sub_(base)
            if formula.thinning:
                term.mul_(self._kept(term, formula.thinning[index], start))
            if weight != 1:
                term.mul_(weight)
            if index:
                total.add_(term)
            if formula.elects:
                self._tally(term, weight, is_first=not index)
        if formula.elects:
            total = self._elected(total)
        if formula.base_factor != 1:
            base.mul_(formula.base_factor)
        # Adding 0 makes every zero +0, and taking that from the base keeps even a -0 there.
        return base.sub_(total.mul_(-formula.scale).add_(0.0))

    def _kept(self, term: torch.Tensor, rule: Cutoff | Draw, start: int) -> torch.Tensor:
        """Return 1 where a difference is kept, and 0 elsewhere."""
        kept = self._buffer("scratch")
        if isinstance(rule, Draw):
            return kept.copy_(self._draws(rule.key, start).lt_(rule.bound))
        split = min(max(rule.end - start, 0), self._count)
        torch.abs(term, out=kept)
        kept[:split].ge_(rule.magnitude)
        kept[split:].gt_(rule.magnitude)
        return kept

    def _draws(self, key: int, start: int) -> torch.Tensor:
        """Return the random number of each element, as `Draw` defines it."""
        hashes, shifted = self._buffer("hashes", torch.int32), self._buffer("scratch", torch.int32)
        steps = self._buffers.multiples(_signed(STEP))[: self._count]
        torch.add(steps, _signed(start * STEP + key), out=hashes)
        for shift, mixer in zip((16, 15), MIXERS, strict=True):
            # torch shifts the sign in, and has no arithmetic on unsigned numbers.
            torch.bitwise_right_shift(hashes, shift, out=shifted)
            hashes.bitwise_xor_(shifted.bitwise_and_(2 ** (32 - shift) - 1)).mul_(_signed(mixer))
        return hashes

    def _tally(self, term: torch.Tensor, weight: float, *, is_first: bool) -> None:
        """Add a term, and its signed weight, to the sums that are kept for its sign."""
        for side, clamp in (("plus", torch.clamp_min), ("minus", torch.clamp_max)):
            part = clamp(term, 0, out=self._buffer(side if is_first else "scratch"))
            if not is_first:
                self._buffer(side).add_(part)
            if self._formula.divides:
                weights = self._buffer(f"{side} weights")
                signs = torch.sign(part, out=weights if is_first else part)
                if weight != 1:
                    signs.mul_(weight)
                if not is_first:
                    weights.add_(signs)

    def _elected(self, total: torch.Tensor) -> torch.Tensor:
        """Return the sum, or the mean, of the terms that have the total's sign."""
        is_minus = torch.lt(total, 0, out=self._buffer("scratch"))
        is_plus = total.ge_(0)
        elected = self._buffer("plus").mul_(is_plus).add_(self._buffer("minus").mul_(is_minus))
        if self._formula.divides:
            divisor = self._buffer("plus weights").mul_(is_plus)
            divisor.sub_(self._buffer("minus weights").mul_(is_minus))
            # Where no term has that sign, the sum is 0, and any divisor but 0 will do.
            elected.div_(divisor.clamp_min_(min(filter(None, self._formula.weights))))
        return elected


def _signed(value: int) -> int:
    """Return the int32 that has the low 32 bits of a number."""
    return (value + 2**31) % 2**32 - 2**31

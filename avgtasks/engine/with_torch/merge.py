"""A merge's formula, applied to one chunk.

Each step is one rounded operation on each element, in a fixed order. There is no fused
multiply-add and no sum across elements, so chunks, threads and devices change no bit. Elements are
dropped by multiplying with 0, which lets any NaN or overflow reach the check at the end.
"""

import torch

from avgtasks.engine.chunks import Chunk
from avgtasks.engine.formulas import MIXERS, STEP, Cutoff, Draw, Formula
from avgtasks.engine.live import from_torch, to_torch
from avgtasks.engine.with_torch.lane import Lane
from avgtasks.engine.with_torch.mean import first_marked, rounded_to_odd, shared_infinities
from avgtasks.errors import TooLargeError


def merged(chunk: Chunk, lane: Lane, formula: Formula) -> memoryview:
    """A chunk's result, as bytes of its dtype that the lane will reuse.

    The chunk's last operand is the base.
    """
    reals = 2 if chunk.dtype.is_complex else 1
    count, dtype = reals * chunk.elements, to_torch(chunk.dtype).to_real()
    total = _Sum(lane, formula, count).of(chunk, reals * chunk.start)
    result = lane.result.tensor(dtype, count)
    largest = torch.finfo(dtype).max
    is_usual = -largest <= total.amin().item() and total.amax().item() <= largest
    if not is_usual:
        masks = shared_infinities(chunk, lane, total)
        total.copy_(torch.where(masks != 0, masks, total))
    result.copy_(rounded_to_odd(total) if formula.wide and dtype.itemsize < 4 else total)
    if not is_usual:
        # Some 8-bit dtypes have no infinity to overflow to.
        beyond = total.abs() > largest * (1 + torch.finfo(dtype).eps / 2)
        lost = (beyond | ~result.to(total.dtype).isfinite()) & (masks == 0)
        if lost.any():
            raise TooLargeError(
                f"The merge of {chunk.locate(0, first_marked(chunk, lost))[1]!r} is too large for "
                f"{from_torch(dtype).name}. Use a smaller scale or smaller weights, or a dtype "
                "with a wider range."
            )
    return lane.download(dtype, count)


class _Sum:
    """The unrounded result of a formula, in a lane's buffers."""

    def __init__(self, lane: Lane, formula: Formula, count: int) -> None:
        self._lane, self._formula, self._count = lane, formula, count
        self._dtype = torch.float64 if formula.wide else torch.float32

    def _buffer(self, purpose: str, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self._lane.spare(purpose).tensor(dtype or self._dtype, self._count)

    def _read(self, chunk: Chunk, index: int, purpose: str) -> torch.Tensor:
        return self._buffer(purpose).copy_(self._lane.read(chunk, index))

    def of(self, chunk: Chunk, start: int) -> torch.Tensor:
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
        """1 where a difference is kept, and 0 elsewhere."""
        kept = self._buffer("scratch")
        if isinstance(rule, Draw):
            return kept.copy_(self._draws(rule.key, start).lt_(rule.bound))
        split = min(max(rule.end - start, 0), self._count)
        torch.abs(term, out=kept)
        kept[:split].ge_(rule.magnitude)
        kept[split:].gt_(rule.magnitude)
        return kept

    def _draws(self, key: int, start: int) -> torch.Tensor:
        """The random number of each element, as `Draw` defines it."""
        hashes, shifted = self._buffer("hashes", torch.int32), self._buffer("scratch", torch.int32)
        steps = self._lane.multiples(_signed(STEP))[: self._count]
        torch.add(steps, _signed(start * STEP + key), out=hashes)
        for shift, mixer in zip((16, 15), MIXERS, strict=True):
            # torch shifts the sign in, and has no arithmetic on unsigned numbers.
            torch.bitwise_right_shift(hashes, shift, out=shifted)
            hashes.bitwise_xor_(shifted.bitwise_and_(2 ** (32 - shift) - 1)).mul_(_signed(mixer))
        return hashes

    def _tally(self, term: torch.Tensor, weight: float, *, is_first: bool) -> None:
        """Add a term to the sum of its sign, and its weight to that sign's, with the sign."""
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
        """The sum, or the mean, of the terms that have the total's sign."""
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
    """The int32 with the low 32 bits of a number."""
    return (value + 2**31) % 2**32 - 2**31

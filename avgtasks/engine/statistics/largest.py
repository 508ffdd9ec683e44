"""The k-th largest magnitude of a difference, found exactly and in bounded memory.

The bits of a float that is not negative sort as the float does. Each pass counts the next few bits
of those that are still in question, until few enough are left to hold.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from avgtasks.engine.formulas import Cutoff
from avgtasks.engine.statistics.blocks import blocks
from avgtasks.formats.tensors import StoredTensor

ALL = Cutoff(0.0, 0)  # a zero adds nothing, whether it is kept or not
MOST_HELD = 2**18
_BITS_A_PASS = 15
_READ_ELEMENTS = 2**17


class Histogram(NamedTuple):
    """How many magnitudes are in each bin that has any, from the highest bin down."""

    bins: Any
    counts: Any
    # A bin is the bits without this many of the lowest.
    shift: int


class Differences:
    """The magnitudes of a tensor less its base, in fp64 if `wide` and else in fp32."""

    def __init__(self, tensor: StoredTensor, base: StoredTensor, wide: bool) -> None:
        self._tensor, self._base = tensor, base
        self._dtype = np.float64 if wide else np.float32
        self._size = 8 if wide else 4
        self._all_bits = 8 * self._size - 1
        self.count = tensor.elements * (2 if tensor.dtype.is_complex else 1)

    def cutoff(self, kept: int, first: Callable[[], Histogram]) -> Cutoff:
        """What keeps this many; of equals, the first. `first` gives the result of `histogram()`."""
        if kept >= self.count:
            return ALL
        # In question are the `count` magnitudes in one bin, of which `kept` are still to keep.
        chosen, shift, count = 0, self._all_bits, self.count
        while count > MOST_HELD and shift:
            found = first() if shift == self._all_bits else self._refined(chosen, shift)
            reached = np.cumsum(found.counts)
            at = int(np.searchsorted(reached, kept))
            chosen, shift, count = int(found.bins[at]), found.shift, int(found.counts[at])
            kept -= int(reached[at]) - count
        if shift:
            return self._among_few(chosen, shift, kept)
        return self._among_equals(chosen, kept) if chosen else ALL

    def histogram(self) -> Histogram:
        """The counts of the highest bits of every magnitude."""
        shift = self._all_bits - _BITS_A_PASS
        counts = np.zeros(2**_BITS_A_PASS, np.int64)
        for bits in self._bits():
            counts += np.bincount(np.right_shift(bits, shift, out=bits), minlength=len(counts))
        return _sparse(counts, 0, shift)

    def _refined(self, chosen: int, shift: int) -> Histogram:
        """The counts of the next bits of the magnitudes in one bin."""
        finer = max(shift - _BITS_A_PASS, 0)
        counts, first = np.zeros(2 ** (shift - finer), np.int64), chosen << (shift - finer)
        extremes: set[int] = set()
        for _, bits in self._in_bin(chosen, shift):
            counts += np.bincount((bits >> finer) - first, minlength=len(counts))
            extremes = {min(int(bits.min()), *extremes, 2**63), max(int(bits.max()), *extremes, 0)}
        if len(extremes) == 1:  # all equal, as in a frozen layer: further passes would tell nothing
            return _sparse(counts.sum(keepdims=True), extremes.pop(), 0)
        return _sparse(counts, first, finer)

    def _among_few(self, chosen: int, shift: int, kept: int) -> Cutoff:
        indexes, bits = map(np.concatenate, zip(*self._in_bin(chosen, shift), strict=True))
        threshold = np.partition(bits, -kept)[-kept]
        equals_kept = kept - int(np.count_nonzero(bits > threshold))
        return self._cutoff(int(threshold), int(indexes[bits == threshold][equals_kept - 1]))

    def _among_equals(self, bits: int, kept: int) -> Cutoff:
        for indexes, _ in self._in_bin(bits, 0):
            if kept <= len(indexes):
                break
            kept -= len(indexes)
        return self._cutoff(bits, int(indexes[kept - 1]))

    def _cutoff(self, bits: int, last: int) -> Cutoff:
        return Cutoff(float(np.array(bits, f"i{self._size}").view(f"f{self._size}")), last + 1)

    def _in_bin(self, chosen: int, shift: int) -> Iterator[tuple[Any, Any]]:
        """The indexes and the bits of the magnitudes in one bin, for each block that has some."""
        start = 0
        for bits in self._bits():
            places = np.flatnonzero(bits >> shift == chosen)
            if len(places):
                yield places + start, bits[places]
            start += len(bits)

    def _bits(self) -> Iterator[Any]:
        """Each block's magnitudes, as integers. A mask's -inf less -inf counts as 0."""
        both = (blocks(t, self._dtype, _READ_ELEMENTS) for t in (self._tensor, self._base))
        for values, base in zip(*both, strict=True):
            with np.errstate(invalid="ignore", over="ignore"):
                np.abs(np.subtract(values, base, out=values), out=values)
            if not np.isfinite(values.max()):
                np.nan_to_num(values, copy=False)
            yield values.view(f"i{self._size}")


def _sparse(counts: Any, first_bin: int, shift: int) -> Histogram:
    used = np.flatnonzero(counts)[::-1]
    return Histogram(used + first_bin, counts[used], shift)

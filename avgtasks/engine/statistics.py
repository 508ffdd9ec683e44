"""What merge methods need to know about whole tensors: TIES's cutoffs, and cosines.

Tensors are streamed, so memory does not grow with their size. The results do not depend on how a
tensor is stored, or on the processor.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, TypeVar

import numpy as np

from avgtasks.engine import kernel
from avgtasks.engine.jobs import Cutoff
from avgtasks.engine.values import Floats, convert, read_floats
from avgtasks.formats.boxes import slabs
from avgtasks.formats.dtypes import Dtype
from avgtasks.formats.tensors import StoredTensor

T = TypeVar("T")
IndexPair = tuple[int, int]

# Inner products are summed block by block, so their last bits depend on this number.
_BLOCK_ELEMENTS = 2**16
# Between these magnitudes, a block's products neither overflow nor vanish.
_SMALLEST, _LARGEST = 2.0**-300, 2.0**300

# Up to this many inputs, each pair's cosine is exact, and serves every mix of a search.
_MOST_PAIRED = 16

# The cutoff that keeps every difference. A zero adds nothing, whether it is kept or not.
_KEEP_ALL = Cutoff(0.0, 0)
# These bound the memory that finding a cutoff takes: the magnitudes that are held at once, the
# bits that one histogram counts, the elements of one read, and all the histograms that are kept.
MOST_HELD = 2**18
_BITS_A_PASS = 15
_READ_ELEMENTS = 2**17
_HISTOGRAM_BYTES = 16 * 2**20


class Statistics:
    """A cache of what was found out about opened checkpoints, for any plan that is made of them.

    Results belong to tensors, not to a plan, so other settings and other subsets of the inputs
    reuse them. It keeps those checkpoints open. Threads may share it.
    """

    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}
        self._histograms: dict[Hashable, _Histogram] = {}
        self._histogram_bytes = 0

    def remember(self, key: Hashable, find: Callable[[], T]) -> T:
        """Return the result of `find`, which is called only if the key is new."""
        if key not in self._known:
            self._known[key] = find()
        found: T = self._known[key]
        return found

    def cutoff(
        self, tensor: StoredTensor, base: StoredTensor, density: float, wide: bool
    ) -> Cutoff:
        """Return the cutoff that keeps the largest `density` of the differences from the base."""
        pair = tensor.identity(), base.identity(), wide
        if pair[0] == pair[1]:
            return _KEEP_ALL
        differences = _Differences(tensor, base, wide)
        kept = max(1, math.floor(density * differences.count))

        def histogram() -> _Histogram:
            """Return the first pass's counts, which serve any density and are kept if they fit."""
            found = self._histograms.get(pair) or differences.histogram()
            if pair not in self._histograms and self._histogram_bytes < _HISTOGRAM_BYTES:
                self._histograms[pair] = found
                self._histogram_bytes += found.bins.nbytes + found.counts.nbytes
            return found

        return self.remember(("cutoff", pair, kept), lambda: differences.cutoff(kept, histogram))

    def cosines(
        self, tensors: Sequence[StoredTensor], origin: StoredTensor | None = None
    ) -> list[float | None]:
        """Return the cosine of each pair of tensors less the origin, or None where one is zero."""
        start = origin.identity() if origin else None
        keys = {
            (i, j): ("product", frozenset((tensors[i].identity(), tensors[j].identity())), start)
            for i, j in itertools.combinations_with_replacement(range(len(tensors)), 2)
        }
        if missing := [pair for pair, key in keys.items() if key not in self._known]:
            found = _inner_products(tensors, origin, missing)
            self._known.update({keys[pair]: value for pair, value in found.items()})
        known = {pair: self._known[key] for pair, key in keys.items()}
        return [
            _cosine(known[i, j], known[i, i] * known[j, j])
            for i, j in itertools.combinations(range(len(tensors)), 2)
        ]

    def mean_cosine(self, tensors: Sequence[StoredTensor], origin: StoredTensor) -> float:
        """Return the mean of `cosines`, in which a pair with a zero counts as 0."""
        pairs = math.comb(len(tensors), 2)
        if len(tensors) <= _MOST_PAIRED:
            return math.fsum(cosine or 0 for cosine in self.cosines(tensors, origin)) / pairs
        key = "cosines", origin.identity(), *(tensor.identity() for tensor in tensors)
        return self.remember(key, lambda: _sum_of_cosines(tensors, origin)) / pairs


def _sum_of_cosines(tensors: Sequence[StoredTensor], origin: StoredTensor) -> float:
    """Return the sum of all pairs' cosines, in a time that is linear in the number of tensors."""
    squares = [_inner_products([tensor], origin, [(0, 0)])[0, 0] for tensor in tensors]
    nonzero = [pair for pair in zip(tensors, squares, strict=True) if pair[1]]
    # The square of a sum of unit vectors has each one's own square, and each cosine twice.
    return (_square_of_summed_units(nonzero, origin) - len(nonzero)) / 2


def _square_of_summed_units(
    tensors: Sequence[tuple[StoredTensor, Fraction]], origin: StoredTensor
) -> float:
    """Scale each tensor less the origin to length 1, add them, and return the sum's square.

    Each tensor comes with the square of that difference.
    """
    lengths = [_square_root(square) for _, square in tensors]
    squares = []
    for box in slabs(origin.shape, _BLOCK_ELEMENTS):
        start = read_floats(origin, box)
        total = np.zeros_like(start)
        for (tensor, _), (length, exponent) in zip(tensors, lengths, strict=True):
            with np.errstate(invalid="ignore", over="ignore"):
                difference = read_floats(tensor, box) - start
            difference[~np.isfinite(difference)] = 0
            total += np.ldexp(difference, -exponent) / length
        squares.append(float((total * total).sum()))
    return math.fsum(squares)


def _square_root(square: Fraction) -> tuple[float, int]:
    """Return a root as a number and a power of two, since it may be beyond a float's range."""
    exponent = (square.numerator.bit_length() - square.denominator.bit_length()) // 2
    return math.sqrt(square / Fraction(4) ** exponent), exponent


def _cosine(product: Fraction, squares: Fraction) -> float | None:
    if not squares:
        return None
    size = math.sqrt(min(float(product * product / squares), 1.0))
    return size if product >= 0 else -size


class _Histogram(NamedTuple):
    """How many magnitudes are in each bin that has any, from the highest bin down."""

    bins: Any
    counts: Any
    # A magnitude's bin is its bits, shifted right by this many.
    shift: int


class _Differences:
    """The magnitudes of a tensor less its base, in fp64 if `wide` and else in fp32.

    The k-th largest is found exactly, by radix selection. The bits of a float that is not negative
    sort as the float does. So each pass counts the next few bits of the magnitudes that are still
    in question, until few enough are left to hold in memory.
    """

    def __init__(self, tensor: StoredTensor, base: StoredTensor, wide: bool) -> None:
        self._tensor, self._base = tensor, base
        self._size = 8 if wide else 4
        self._all_bits = 8 * self._size - 1  # without the sign
        self.count = tensor.elements * (2 if tensor.dtype.is_complex else 1)
        is_native = kernel.VARIANT and kernel.takes(tensor.dtype, base.dtype)
        kind = kernel.Magnitudes if is_native else _Magnitudes
        self._magnitudes = kind(tensor.dtype, base.dtype, wide)

    def cutoff(self, kept: int, first: Callable[[], _Histogram]) -> Cutoff:
        """Return the cutoff that keeps this many magnitudes; of equal ones, the earliest.

        `first` returns the result of `histogram()`, which the caller may have kept.
        """
        if kept >= self.count:
            return _KEEP_ALL
        # The cutoff lies among the `count` magnitudes in bin `chosen`, of which `kept` are to stay.
        chosen, shift, count = 0, self._all_bits, self.count
        while count > MOST_HELD and shift:
            found = first() if shift == self._all_bits else self._refined(chosen, shift)
            reached = np.cumsum(found.counts)
            at = int(np.searchsorted(reached, kept))
            chosen, shift, count = int(found.bins[at]), found.shift, int(found.counts[at])
            kept -= int(reached[at]) - count
        if shift:
            return self._among_few(chosen, shift, kept)
        return self._among_equals(chosen, kept) if chosen else _KEEP_ALL

    def histogram(self) -> _Histogram:
        """Count the highest bits of every magnitude."""
        shift = self._all_bits - _BITS_A_PASS
        counts = np.zeros(2**_BITS_A_PASS, np.int64)
        for data, base in self._stored_blocks():
            self._magnitudes.count(data, base, shift, counts)
        return _sparse(counts, 0, shift)

    def _refined(self, chosen: int, shift: int) -> _Histogram:
        """Count the next bits of the magnitudes in one bin."""
        finer = max(shift - _BITS_A_PASS, 0)
        counts, first = np.zeros(2 ** (shift - finer), np.int64), chosen << (shift - finer)
        extremes: set[int] = set()
        for _, bits in self._in_bin(chosen, shift):
            counts += np.bincount((bits >> finer) - first, minlength=len(counts))
            extremes |= {int(bits.min()), int(bits.max())}
            extremes = {min(extremes), max(extremes)}
        if len(extremes) == 1:  # all equal, as in a frozen layer: further passes would tell nothing
            return _sparse(counts.sum(keepdims=True), extremes.pop(), 0)
        return _sparse(counts, first, finer)

    def _among_few(self, chosen: int, shift: int, kept: int) -> Cutoff:
        """Return the cutoff within a bin that is small enough to hold in memory."""
        blocks = list(self._in_bin(chosen, shift))
        if len(blocks) == 1:  # as for each of many small tensors, where a copy would add up
            indexes, bits = blocks[0]
        else:
            indexes, bits = map(np.concatenate, zip(*blocks, strict=True))
        threshold = np.partition(bits, -kept)[-kept]
        equals_kept = kept - int(np.count_nonzero(bits > threshold))
        return self._cutoff(int(threshold), int(indexes[bits == threshold][equals_kept - 1]))

    def _among_equals(self, bits: int, kept: int) -> Cutoff:
        """Return the cutoff within a bin whose magnitudes are all the same."""
        for indexes, _ in self._in_bin(bits, 0):
            if kept <= len(indexes):
                break
            kept -= len(indexes)
        return self._cutoff(bits, int(indexes[kept - 1]))

    def _cutoff(self, bits: int, last: int) -> Cutoff:
        return Cutoff(float(np.array(bits, f"i{self._size}").view(f"f{self._size}")), last + 1)

    def _in_bin(self, chosen: int, shift: int) -> Iterator[tuple[Any, Any]]:
        """Yield the indexes and the bits of the magnitudes in one bin, block by block."""
        start = 0
        for data, base in self._stored_blocks():
            places, bits = self._magnitudes.in_bin(data, base, shift, chosen)
            if len(places):
                yield places + start if start else places, bits
            start += len(data) // self._tensor.dtype.real_size

    def _stored_blocks(self) -> Iterator[tuple[memoryview, memoryview]]:
        of_tensor = _byte_blocks(self._tensor, _READ_ELEMENTS)
        of_base = _byte_blocks(self._base, _READ_ELEMENTS)
        return zip(of_tensor, of_base, strict=True)


class _Magnitudes:
    """What `kernel.Magnitudes` does, for any dtype and without the kernel."""

    def __init__(self, dtype: Dtype, base_dtype: Dtype, is_wide: bool) -> None:
        self._dtypes, self._size = (dtype, base_dtype), 8 if is_wide else 4

    def count(self, data: memoryview, base: memoryview, shift: int, counts: Any) -> None:
        counts += np.bincount(self._bits(data, base) >> shift, minlength=len(counts))

    def in_bin(
        self, data: memoryview, base: memoryview, shift: int, chosen: int
    ) -> tuple[Any, Any]:
        bits = self._bits(data, base)
        places = np.flatnonzero(bits >> shift == chosen)
        return places, bits[places]

    def _bits(self, data: memoryview, base: memoryview) -> Any:
        """Return the magnitudes as integers. A mask's -inf less -inf counts as 0."""
        values, start = np.empty((2, len(data) // self._dtypes[0].real_size), f"f{self._size}")
        convert(data, self._dtypes[0], values)
        convert(base, self._dtypes[1], start)
        with np.errstate(invalid="ignore", over="ignore"):
            np.abs(np.subtract(values, start, out=values), out=values)
        if not np.isfinite(values.max()):
            np.nan_to_num(values, copy=False)
        return values.view(f"i{self._size}")


def _sparse(counts: Any, first_bin: int, shift: int) -> _Histogram:
    """Return the histogram of these counts, without its empty bins."""
    used = np.flatnonzero(counts)[::-1]
    return _Histogram(used + first_bin, counts[used], shift)


def _inner_products(
    tensors: Sequence[StoredTensor], origin: StoredTensor | None, pairs: Sequence[IndexPair]
) -> dict[IndexPair, Fraction]:
    """Return the inner product of each pair of positions, with the origin subtracted from both.

    Each block is summed pairwise in fp64, and the blocks' sums are added exactly. What is not
    finite counts as 0: it is a mask, or else the merge itself will refuse it.
    """
    used = sorted({position for pair in pairs for position in pair})
    totals = dict.fromkeys(pairs, Fraction(0))
    scratch = None
    for values in _from_origin([tensors[position] for position in used], origin):
        scaled = dict(zip(used, map(_in_safe_range, values), strict=True))
        for i, j in pairs:
            (a, a_factor), (b, b_factor) = scaled[i], scaled[j]
            # A BLAS dot would sum in an order that depends on the processor.
            scratch = np.multiply(a, b, out=None if scratch is None else scratch[: len(a)])
            totals[i, j] += Fraction(float(scratch.sum())) * a_factor * b_factor
    return totals


def _from_origin(
    tensors: Sequence[StoredTensor], origin: StoredTensor | None
) -> Iterator[Sequence[Floats]]:
    """Yield the same block of each tensor, less the origin's."""
    rows = zip(*(_blocks(tensor) for tensor in tensors), strict=True)
    if origin is None:
        yield from rows
        return
    for row, start in zip(rows, _blocks(origin), strict=True):
        with np.errstate(invalid="ignore", over="ignore"):
            differences = [np.subtract(values, start, out=values) for values in row]
        yield differences


def _in_safe_range(values: Floats) -> tuple[Any, Fraction | int]:
    """Return a block's finite values, scaled if need be, and the power of two that undoes that."""
    largest = max(values.max(), -values.min())
    if not math.isfinite(largest):
        largest = np.abs(np.nan_to_num(values, copy=False, posinf=0, neginf=0)).max()
    if not largest or _SMALLEST < largest < _LARGEST:
        return values, 1
    exponent = math.frexp(largest)[1]
    return np.ldexp(values, -exponent), Fraction(2) ** exponent


def _blocks(tensor: StoredTensor) -> Iterator[Floats]:
    """Yield the values in row-major order, as reals. Each block overwrites the last."""
    stored = tensor.dtype
    values = np.empty(min(_BLOCK_ELEMENTS, tensor.elements) * stored.itemsize // stored.real_size)
    for data in _byte_blocks(tensor, _BLOCK_ELEMENTS):
        filled = values[: len(data) // stored.real_size]
        convert(data, stored, filled)
        yield filled


def _byte_blocks(tensor: StoredTensor, elements: int) -> Iterator[memoryview]:
    """Yield the bytes in row-major order, so many elements at a time. Each overwrites the last.

    The blocks are the same however the tensor is stored.
    """
    buffer = np.empty(min(elements, tensor.elements) * tensor.dtype.itemsize, np.uint8).data
    if tensor.unbroken:
        for box in slabs((tensor.elements,), elements):
            block = buffer[: box.elements * tensor.dtype.itemsize]
            tensor.fill(box, block)
            yield block
        return
    size = 0
    for piece in tensor.pieces():
        while piece:
            part, piece = piece[: len(buffer) - size], piece[len(buffer) - size :]
            buffer[size : size + len(part)] = part
            size += len(part)
            if size == len(buffer):
                yield buffer
                size = 0
    if size:
        yield buffer[:size]

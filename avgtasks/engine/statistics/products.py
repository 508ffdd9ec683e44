"""Inner products in fp64: pairwise sums within fixed blocks, and an exact sum of the blocks."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from avgtasks.engine.statistics.blocks import blocks
from avgtasks.engine.values import Floats
from avgtasks.formats.tensors import StoredTensor

Pair = tuple[int, int]
# Between these magnitudes, a block's products neither overflow nor vanish.
_SMALLEST, _LARGEST = 2.0**-300, 2.0**300


def inner_products(
    tensors: Sequence[StoredTensor], origin: StoredTensor | None, pairs: Sequence[Pair]
) -> dict[Pair, Fraction]:
    """The inner product of each pair of positions, once the origin is taken from both.

    What is not finite counts as 0: it is a mask, or else the merge itself will refuse it.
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
    """The same block of each tensor, less the origin's."""
    rows = zip(*(blocks(tensor, np.float64) for tensor in tensors), strict=True)
    if origin is None:
        yield from rows
        return
    for row, start in zip(rows, blocks(origin, np.float64), strict=True):
        with np.errstate(invalid="ignore", over="ignore"):
            differences = [np.subtract(values, start, out=values) for values in row]
        yield differences


def _in_safe_range(values: Floats) -> tuple[Any, Fraction | int]:
    """A block's finite values as an array, and the power of two that it was divided by."""
    largest = max(values.max(), -values.min())
    if not math.isfinite(largest):
        largest = np.abs(np.nan_to_num(values, copy=False, posinf=0, neginf=0)).max()
    if not largest or _SMALLEST < largest < _LARGEST:
        return values, 1
    exponent = math.frexp(largest)[1]
    return np.ldexp(values, -exponent), Fraction(2) ** exponent

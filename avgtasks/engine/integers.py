"""The rules for a chunk that has no mean. Each gives bytes that the next chunk may overwrite."""

import functools
import math
from fractions import Fraction
from typing import Any

import numpy as np

from avgtasks.engine.chunks import Buffers, Chunk
from avgtasks.errors import MismatchError

# A weight is divided up to four times on its way to a coefficient.
_ROUNDING_ERROR = 1e-15
# Fractions with denominators up to this lie further apart than that, so at most one of them fits.
_LARGEST_DENOMINATOR = 10**7


def _read(chunk: Chunk, index: int, buffers: Buffers) -> memoryview:
    buffer = buffers.get("result", chunk.elements * chunk.dtype.itemsize)
    chunk.fill(index, buffer)
    return buffer


def newest(chunk: Chunk, buffers: Buffers) -> memoryview:
    """The newest input's bytes."""
    # The others are read as well, so that their checksums and digests are complete.
    last = len(chunk.dtypes) - 1
    for index in range(last):
        _read(chunk, index, buffers)
    return _read(chunk, last, buffers)


def equal(chunk: Chunk, buffers: Buffers) -> memoryview:
    """The bytes that every input has. Raises if they differ."""
    first = np.array(_read(chunk, 0, buffers))
    for index in range(1, len(chunk.dtypes)):
        differs = np.asarray(_read(chunk, index, buffers)) != first
        if differs.any():
            element = int(differs.argmax()) // chunk.dtype.itemsize
            name, key = chunk.locate(index, element)
            raise MismatchError(
                f"{key!r} is {chunk.dtype.name}, and differs between "
                f"{chunk.locate(0, element)[0]} and {name}. Say what to do with it: "
                "--integers newest or --integers floor (in a recipe, average.integers)."
            )
    return first.data


def floor(chunk: Chunk, buffers: Buffers) -> memoryview:
    """The exact weighted mean of integers, rounded down."""
    counts = _as_integers(chunk.coefficients)
    exact: Any = np.int64 if chunk.dtype.itemsize <= 4 and sum(counts) < 2**30 else object
    kind = np.dtype(chunk.dtype.name)
    total = np.zeros(chunk.elements, exact)
    for index, times in enumerate(counts):
        total += np.frombuffer(_read(chunk, index, buffers), kind).astype(exact) * times
    return (total // sum(counts)).astype(kind).view(np.uint8).data


@functools.lru_cache(maxsize=8)
def _as_integers(coefficients: tuple[float, ...]) -> list[int]:
    """Return whole numbers in the proportions of the weights that these coefficients came from."""
    fractions = [_unrounded(coefficient) for coefficient in coefficients]
    common = math.lcm(*(fraction.denominator for fraction in fractions))
    return [int(fraction * common) for fraction in fractions]


def _unrounded(coefficient: float) -> Fraction:
    """Return the fraction that a coefficient was rounded from.

    Coefficients are weights divided by the largest, so the weights 1 and 3 give 0.333... and 1.
    """
    simple = Fraction(coefficient).limit_denominator(_LARGEST_DENOMINATOR)
    is_rounded_from_it = math.isclose(simple, coefficient, rel_tol=_ROUNDING_ERROR)
    return simple if is_rounded_from_it else Fraction(repr(coefficient))

"""The C kernel, for finite fp16, bf16, fp32 and fp64 on the CPU. It is absent without a compiler.

Whatever it declines, torch computes, with the same bits.
"""

import math
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np

from avgtasks.engine.chunks import Buffers, Chunk
from avgtasks.engine.jobs import Cutoff, Draw, Formula
from avgtasks.formats import dtypes
from avgtasks.formats.dtypes import Dtype

Variant = Literal["AVX2", "portable"]
# The best variant for this processor; None if the kernel was not built, or does not load.
VARIANT: Variant | None = None
with suppress(ImportError):
    from avgtasks.engine.kernel import _native

    VARIANT = "AVX2" if _native.HAS_AVX2 else "portable"

# The numbers by which the C code knows each dtype, and each kind of thinning.
_KINDS = {dtypes.FLOAT16: 0, dtypes.BFLOAT16: 1, dtypes.FLOAT32: 2, dtypes.FLOAT64: 3}
_CUTOFF, _DRAW = 1, 2


class _Settings(NamedTuple):
    is_wide: bool
    # For a mean, the sum of the coefficients. For a sign election, the smallest allowed divisor.
    divisor: float
    scale: float = 1.0
    base_factor: float = 1.0
    elects: bool = False
    divides: bool = False


def describe() -> str:
    """Return what does the arithmetic on this machine, for `avgtasks --version`."""
    if VARIANT:
        return f"the C kernel ({VARIANT})"
    return "torch, which is slower. For the C kernel, install again with a C compiler at hand"


def takes(*kinds: Dtype) -> bool:
    """Whether the kernel knows all these dtypes."""
    return all(kind in _KINDS for kind in kinds)


def widen(data: memoryview, dtype: Dtype, target: memoryview) -> None:
    """Convert stored elements into an array of as many fp32 or fp64 values."""
    source, is_wide = (data, _KINDS[dtype]), target.itemsize == 8
    _native.widen(VARIANT == "AVX2", len(target), source, target, is_wide)


class Magnitudes:
    """The magnitudes of an input less its base, a block of stored elements at a time.

    A magnitude's bin is its bits, shifted right by `shift`.
    """

    def __init__(self, dtype: Dtype, base_dtype: Dtype, is_wide: bool) -> None:
        self._size, self._is_wide = dtype.itemsize, is_wide
        self._kind, self._base_kind = _KINDS[dtype], _KINDS[base_dtype]

    def count(self, data: memoryview, base: memoryview, shift: int, counts: Any) -> None:
        """Add to an array of int64 how many are in each bin."""
        self._scan(data, base, shift, counts.data, 0, None, None)

    def in_bin(
        self, data: memoryview, base: memoryview, shift: int, chosen: int
    ) -> tuple[Any, Any]:
        """Return the indexes and the bits of those in one bin."""
        indexes = np.empty(len(data) // self._size, np.int64)
        bits = np.empty(len(indexes), np.int64 if self._is_wide else np.int32)
        found = self._scan(data, base, shift, None, chosen, indexes.data, bits.data)
        return indexes[:found].copy(), bits[:found].copy()

    def _scan(self, data: memoryview, base: memoryview, *rest: Any) -> int:
        arrays = (data, self._kind), (base, self._base_kind)
        count = len(data) // self._size
        return _native.scan(VARIANT == "AVX2", count, *arrays, self._is_wide, *rest)


class Kernel:
    """The C kernel for one thread. Each method returns None for a chunk that it declines."""

    def __init__(self, variant: Variant, buffers: Buffers) -> None:
        self._avx2, self._buffers = variant == "AVX2", buffers

    def mean(self, chunk: Chunk, is_wide: bool) -> memoryview | None:
        """Return the weighted mean, as bytes that the next chunk overwrites."""
        settings = _Settings(is_wide, math.fsum(chunk.coefficients))
        return self._combine(chunk, [(weight,) for weight in chunk.coefficients], None, settings)

    def merged(self, chunk: Chunk, formula: Formula) -> memoryview | None:
        """Return the formula's result, as bytes that the next chunk overwrites."""
        rules = [_thinning(rule) for rule in formula.thinning] or [()] * len(formula.weights)
        factors = [(weight, *rule) for weight, rule in zip(formula.weights, rules, strict=True)]
        least = min(filter(None, formula.weights), default=1.0)
        settings = _Settings(
            formula.wide, least, formula.scale, formula.base_factor, formula.elects, formula.divides
        )
        base = self._read(chunk, len(factors), "base")
        return self._combine(chunk, factors, base, settings)

    def _read(self, chunk: Chunk, index: int, purpose: object) -> tuple[memoryview, int]:
        dtype = chunk.dtypes[index]
        buffer = self._buffers.get(purpose, chunk.elements * dtype.itemsize)
        chunk.fill(index, buffer)
        return buffer, _KINDS[dtype]

    def _combine(
        self,
        chunk: Chunk,
        factors: list[tuple[Any, ...]],
        base: tuple[memoryview, int] | None,
        settings: _Settings,
    ) -> memoryview | None:
        """Read and add the inputs a few at a time, so memory does not grow with their number."""
        count, step, carried = chunk.elements, _native.MOST_TERMS, None
        result = self._buffers.get("result", count * chunk.dtype.itemsize)
        if len(factors) > step:
            sums = math.ceil(count / _native.BLOCK) * _native.BLOCK
            sums *= _native.ELECTION_SUMS if settings.elects else 1
            carried = self._buffers.get("sums", sums * (8 if settings.is_wide else 4))
        for first in range(0, len(factors), step):
            terms = [
                (self._read(chunk, first + row, row), *factor)
                for row, factor in enumerate(factors[first : first + step])
            ]
            is_first, is_last = first == 0, first + step >= len(factors)
            target = (result, _KINDS[chunk.dtype]) if is_last else None
            if not _native.combine(
                self._avx2, count, chunk.start, terms, is_first, base, carried, target, settings
            ):
                return None
        return result


def _thinning(rule: Cutoff | Draw) -> tuple[Any, ...]:
    """Return the last fields of a Term in _native.c: its thinning, magnitude, limit and key."""
    if isinstance(rule, Cutoff):
        return _CUTOFF, rule.magnitude, rule.end, 0
    return _DRAW, 0.0, rule.bound, rule.key

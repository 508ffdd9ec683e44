"""Computing chunks on one thread: with the C kernel, with torch, or by a rule for integers."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np

from avgtasks.engine import kernel
from avgtasks.engine.chunks import Buffers, Chunk
from avgtasks.engine.jobs import Formula
from avgtasks.errors import MismatchError
from avgtasks.utils import lazy
from avgtasks.utils.lazy import torch

if TYPE_CHECKING:
    from avgtasks.engine.with_torch import DeviceBuffers

# A coefficient is a weight after a few float64 divisions, each of which may be off by 1e-16.
_ROUNDING_ERROR = 1e-15
# Fractions with denominators up to this lie further apart than that, so at most one of them fits.
_LARGEST_DENOMINATOR = 10**7


class Worker:
    """One thread's arithmetic, for chunks of up to `elements` elements.

    The contexts that it enters are put on `stack`, which the caller closes.
    """

    def __init__(
        self,
        stack: ExitStack,
        gpu: torch.device | None,
        variant: kernel.Variant | None,
        elements: int,
    ) -> None:
        self._stack, self._gpu, self._elements = stack, gpu, elements
        self._buffers = Buffers()
        self._kernel = kernel.Kernel(variant, self._buffers) if variant and not gpu else None
        if lazy.is_imported():  # then reading an input or writing a result may use torch
            stack.enter_context(_one_torch_thread())

    def compute(self, chunk: Chunk, formula: Formula | None, force_float32: bool) -> memoryview:
        """Return a chunk's result, as bytes that the next chunk overwrites."""
        if formula:
            return self._merged(chunk, formula)
        if chunk.job.rule == "mean":
            return self._mean(chunk, _needs_float64(chunk, force_float32))
        return _INTEGER_RULES[chunk.job.rule](chunk, self._buffers)

    def _mean(self, chunk: Chunk, is_wide: bool) -> memoryview:
        if (native := self._kernel_for(chunk)) and (result := native.mean(chunk, is_wide)):
            return result
        from avgtasks.engine.with_torch import mean

        return mean(chunk, self._torch_buffers, is_wide)

    def _merged(self, chunk: Chunk, formula: Formula) -> memoryview:
        if (native := self._kernel_for(chunk)) and (result := native.merged(chunk, formula)):
            return result
        from avgtasks.engine.with_torch import merged

        return merged(chunk, self._torch_buffers, formula)

    def _kernel_for(self, chunk: Chunk) -> kernel.Kernel | None:
        return self._kernel if kernel.takes(chunk.dtype, *chunk.dtypes) else None

    @functools.cached_property
    def _torch_buffers(self) -> DeviceBuffers:
        from avgtasks.engine.with_torch import buffers_on

        self._stack.enter_context(_one_torch_thread())
        buffers = buffers_on(self._gpu or torch.device("cpu"), self._elements)
        self._stack.enter_context(buffers.active())
        return buffers


def _needs_float64(chunk: Chunk, force_float32: bool) -> bool:
    """Whether a mean is summed in fp64, rather than in fp32."""
    widest = max(dtype.real_size for dtype in chunk.dtypes)
    if widest == 8:
        return True
    if force_float32:
        return False
    # Weighted sums in fp32 are too coarse to return equal inputs unchanged in fp32.
    is_weighted = any(coefficient != 1 for coefficient in chunk.coefficients)
    return widest == 4 or (is_weighted and chunk.dtype.real_size > 2)


def _read(chunk: Chunk, index: int, buffers: Buffers) -> memoryview:
    buffer = buffers.get("result", chunk.elements * chunk.dtype.itemsize)
    chunk.fill(index, buffer)
    return buffer


def _take_newest(chunk: Chunk, buffers: Buffers) -> memoryview:
    """Return the newest input's bytes."""
    # The others are read as well, so that their checksums and digests are complete.
    last = len(chunk.dtypes) - 1
    for index in range(last):
        _read(chunk, index, buffers)
    return _read(chunk, last, buffers)


def _require_equal(chunk: Chunk, buffers: Buffers) -> memoryview:
    """Return the bytes that every input has. Raises if they differ."""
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


def _floored_mean(chunk: Chunk, buffers: Buffers) -> memoryview:
    """Return the exact weighted mean of integers, rounded down."""
    counts = _as_integers(chunk.coefficients)
    # 32-bit values times counts of 30 bits cannot overflow int64. Python's integers never do.
    fits_int64 = chunk.dtype.itemsize <= 4 and sum(counts) < 2**30
    exact: Any = np.int64 if fits_int64 else object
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


_INTEGER_RULES = {"equal": _require_equal, "floor": _floored_mean, "newest": _take_newest}


class _ThreadCount:
    """A limit of one torch thread inside each of ours, which is lifted after the last has ended.

    Setting torch's count in one thread also sets it for threads that start later, so it must be put
    back.
    """

    def __init__(self) -> None:
        self._lock, self._users, self._before = threading.Lock(), 0, 1

    @contextmanager
    def one(self) -> Iterator[None]:
        with self._lock:
            count = torch.get_num_threads()  # also settles this thread's count, before it is set
            if not self._users:
                self._before = count
            self._users += 1
            torch.set_num_threads(1)
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    torch.set_num_threads(self._before)


_one_torch_thread = _ThreadCount().one

"""Choosing what computes each chunk on one thread: the C kernel, torch, or a rule for integers."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from typing import TYPE_CHECKING

from avgtasks.engine import integers, kernel
from avgtasks.engine.chunks import Buffers, Chunk
from avgtasks.engine.formulas import Formula
from avgtasks.engine.with_torch.threads import one_torch_thread
from avgtasks.utils import lazy
from avgtasks.utils.lazy import torch

if TYPE_CHECKING:
    from avgtasks.engine.with_torch.lane import Lane

_RULES = {"equal": integers.equal, "floor": integers.floor, "newest": integers.newest}


class Worker:
    """One thread's arithmetic, for chunks of up to `elements`. `stack` ends what it starts."""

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
        if lazy.is_imported():  # then reading an input or writing a result may use it
            stack.enter_context(one_torch_thread())

    def compute(self, chunk: Chunk, formula: Formula | None, force_float32: bool) -> memoryview:
        """A chunk's result, as bytes that the next chunk overwrites."""
        if formula:
            return self._merged(chunk, formula)
        if chunk.job.rule == "mean":
            return self._mean(chunk, _needs_float64(chunk, force_float32))
        return _RULES[chunk.job.rule](chunk, self._buffers)

    def _mean(self, chunk: Chunk, is_wide: bool) -> memoryview:
        if (able := self._kernel_for(chunk)) and (result := able.mean(chunk, is_wide)):
            return result
        from avgtasks.engine.with_torch.mean import mean

        return mean(chunk, self._lane, is_wide)

    def _merged(self, chunk: Chunk, formula: Formula) -> memoryview:
        if (able := self._kernel_for(chunk)) and (result := able.merged(chunk, formula)):
            return result
        from avgtasks.engine.with_torch.merge import merged

        return merged(chunk, self._lane, formula)

    def _kernel_for(self, chunk: Chunk) -> kernel.Kernel | None:
        return self._kernel if kernel.takes(chunk.dtype, *chunk.dtypes) else None

    @functools.cached_property
    def _lane(self) -> Lane:
        from avgtasks.engine.with_torch.lane import lane_on

        self._stack.enter_context(one_torch_thread())
        lane = lane_on(self._gpu or torch.device("cpu"), self._elements)
        self._stack.enter_context(lane.active())
        return lane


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

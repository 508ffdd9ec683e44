"""Replacing a checkpoint's tensors with others, such as weights that have a LoRA update added."""

from __future__ import annotations

import dataclasses
import itertools
import threading
from collections.abc import Iterator, Mapping

from avgtasks.engine import live
from avgtasks.engine.lora.adapter import Adapter
from avgtasks.engine.lora_keys import FactorPair
from avgtasks.formats import dtypes
from avgtasks.formats.boxes import Box
from avgtasks.formats.byte_ranges import Checksums
from avgtasks.formats.checkpoint import Checkpoint, Weight
from avgtasks.formats.dtypes import Dtype
from avgtasks.formats.folders import with_parts
from avgtasks.formats.tensors import StoredTensor
from avgtasks.storage.source import Source
from avgtasks.utils.lazy import torch

# The layout of fp64. With its implicit leading bit, it holds integers of 53 bits exactly.
_MANTISSA_BITS = 52
_EXACT_BITS = _MANTISSA_BITS + 1
_EXPONENT_BIAS = 1023


def substituted(checkpoint: Checkpoint, new: Mapping[StoredTensor, StoredTensor]) -> Checkpoint:
    """Return the checkpoint with each tensor that is a key of `new` replaced by its value."""
    if checkpoint.parts:
        parts = {path: substituted(part, new) for path, part in checkpoint.parts.items()}
        return with_parts(checkpoint, parts)
    sections: dict[tuple[str, ...], dict[str, Weight]] = {
        path: {k: new.get(w, w) if isinstance(w, StoredTensor) else w for k, w in weights.items()}
        for path, weights in checkpoint.sections.items()
    }
    shards = {new.get(tensor, tensor): file for tensor, file in checkpoint.shards.items()}
    pickled, distributed = checkpoint.pickled, checkpoint.distributed
    if pickled:
        nodes = {node: new.get(tensor, tensor) for node, tensor in pickled.tensors.items()}
        pickled = dataclasses.replace(pickled, tensors=nodes)
    if distributed:
        tensors = {key: new.get(tensor, tensor) for key, tensor in distributed.tensors.items()}
        distributed = dataclasses.replace(distributed, tensors=tensors)
    return dataclasses.replace(
        checkpoint, sections=sections, shards=shards, pickled=pickled, distributed=distributed
    )


class FactorCache:
    """A reader of an adapter's factors, in which each thread keeps the pair that it used last."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter, self._last = adapter, threading.local()

    def of(self, pair: FactorPair, transposed: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """Return two factors whose product, along the rank, is the update before scaling."""
        if getattr(self._last, "pair", None) != pair:
            down, up = (self.adapter.load_factor(key).double() for key in (pair.down, pair.up))
            left, right = _exactly_multipliable(up.flatten(1), down.flatten(1))
            both = (right.T, left.T) if transposed else (left, right.view(down.shape))
            self._last.pair, self._last.factors = pair, both
        found: tuple[torch.Tensor, torch.Tensor] = self._last.factors
        return found


def _exactly_multipliable(
    left: torch.Tensor, right: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Round two matrices to about fp32's precision, so that their product is exact in fp64.

    An exact sum is the same in any order, so neither the box nor the BLAS library changes a bit.
    """
    shift = (_exponents(left, 0) - _exponents(right, 1).T) // 2  # evens out each rank's two sides
    left, right = left * _powers(-shift), right * _powers(shift.T)
    bits_for_the_sum = (len(right) - 1).bit_length()
    bits = (_EXACT_BITS - bits_for_the_sum) // 2
    rows, columns = _powers(_exponents(left, 1) - bits), _powers(_exponents(right, 0) - bits)
    return left.div_(rows).round_().mul_(rows), right.div_(columns).round_().mul_(columns)


def _exponents(values: torch.Tensor, axis: int) -> torch.Tensor:
    """Return the exponents of the least powers of two above every magnitude along an axis."""
    return torch.frexp(values.abs().amax(axis, keepdim=True)).exponent.long()


def _powers(exponents: torch.Tensor) -> torch.Tensor:
    """Return exact powers of two in fp64, made from their bits."""
    biased = exponents.clamp(1 - _EXPONENT_BIAS, _EXPONENT_BIAS) + _EXPONENT_BIAS
    return (biased << _MANTISSA_BITS).view(torch.float64)


class UpdatedWeight(StoredTensor):
    """The tensor `weight + scale * up @ down`, which is computed a box at a time as it is read.

    It reads as fp64, so that a merge rounds only once.
    """

    def __init__(
        self,
        weight: StoredTensor,
        factors: FactorCache,
        pair: FactorPair,
        scale: float,
        transposed: bool,
    ) -> None:
        super().__init__(dtypes.FLOAT64, weight.shape, ())
        self._weight, self._factors, self._pair = weight, factors, pair
        self._scale, self._transposed = scale, transposed

    @property
    def saved_dtype(self) -> Dtype:
        return self._weight.dtype

    def extents(self) -> Iterator[tuple[Source, tuple[int, int]]]:
        down, up = (self._factors.adapter.tensors[k] for k in (self._pair.down, self._pair.up))
        return itertools.chain(self._weight.extents(), down.extents(), up.extents())

    def fill(self, box: Box, buffer: memoryview, checksums: Checksums | None = None) -> None:
        weight = torch.empty(box.elements, dtype=live.to_torch(self._weight.dtype), device="cpu")
        self._weight.fill(box, live.bytes_of(weight), checksums)
        left, right = self._factors.of(self._pair, self._transposed)
        rows, *others = (slice(at, at + n) for at, n in zip(box.corner, box.shape, strict=True))
        values = torch.frombuffer(buffer, dtype=torch.float64)
        torch.mm(left[rows], right[:, *others].flatten(1), out=values.view(box.shape[0], -1))
        # Adding 0 makes a zero update +0, and subtracting that keeps even a weight of -0.
        torch.sub(weight.double(), values.mul_(-self._scale).add_(0.0), out=values)

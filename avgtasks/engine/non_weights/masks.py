"""Recognising pruning masks of zeros and ones, and averaging the weights behind them."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import numpy.typing as npt

from avgtasks.engine.jobs import Job, PlanEntry
from avgtasks.engine.values import are_identical, as_floats, is_binary, is_constant
from avgtasks.formats.boxes import Box, Shape
from avgtasks.formats.byte_ranges import Checksums
from avgtasks.formats.sections import words
from avgtasks.formats.tensors import StoredTensor, View
from avgtasks.storage.source import Source

_MASK_WORDS = {"mask", "masks"}


def is_mask(entry: PlanEntry) -> bool:
    """Whether a tensor is named as a mask. One of integers or bools must also mask some weight."""
    if "mask" not in entry.name.lower():
        return False
    # A tensor in `pruning_masks` may be a mask, unlike the layers of a `mask_head`.
    holders = {_last_word(part) for part in entry.module.split(".")}
    if _MASK_WORDS.isdisjoint(words(entry.leaf) | holders):
        return False
    return entry.tensor.dtype.is_floating_point or masked_by(entry) is not None


def is_confirmed(entry: PlanEntry) -> bool:
    """Whether every input holds only zeros and ones; a learned or a soft mask does not."""
    tensors = entry.job.tensors
    if not all(map(is_binary, reversed(tensors))):
        return False
    # A `mask_token` or a bias may start as a constant.
    return _last_word(entry.name) in _MASK_WORDS or not all(map(is_constant, tensors))


def _last_word(name: str) -> str:
    return name.rstrip("0123456789._").replace(".", "_").rpartition("_")[2].lower()


def masked_by(entry: PlanEntry) -> Job | None:
    """Return the job of the weight that a mask multiplies, element by element or row by row."""
    stem = entry.leaf.removesuffix("mask").removesuffix("_") or "weight"
    weight = entry.original or entry.sibling(f"{stem}_orig", stem) or _sparsified(entry)
    if weight is None or weight.name == entry.name or weight.rule != "mean":
        return None
    shape = weight.tensors[-1].shape
    by_row = entry.in_parametrisation and entry.tensor.shape == shape[:1]
    return weight if by_row or entry.tensor.shape == shape else None


def _sparsified(entry: PlanEntry) -> Job | None:
    """Return the weight of a mask in a torch.ao sparsifier's state, like `state.fc.weight.mask`."""
    _, found, target = f".{entry.module}".partition(".state.")
    if not found:
        return None
    module, dot, parameter = target.rpartition(".")
    ending = f".{module}{dot}parametrizations.{parameter}.original"
    names = [name for name in entry.jobs if f".{name}".endswith(ending)]
    return entry.jobs[min(names, key=len)] if names else None


def with_pruned_as_zero(weight: Job, mask: Job, is_mask: Callable[[], bool]) -> Job:
    """Return the weight's job, in which a value counts as 0 if only its own input's mask hid it.

    A hidden value is stale, and had no effect in its own model. Under the newest's mask it would.
    """
    if len(weight.tensors) != len(mask.tensors):
        return weight
    applies = functools.cache(lambda: not are_identical(mask.tensors) and is_mask())
    masks = [_broadcast(tensor, weight.tensors[-1].shape) for tensor in mask.tensors]
    kept = mask.newest_used
    older = (_PrunedWeight(weight.tensors[i], masks[i], masks[kept], applies) for i in range(kept))
    return dataclasses.replace(weight, tensors=(*older, *weight.tensors[kept:]))


def _broadcast(mask: StoredTensor, shape: Shape) -> StoredTensor:
    """Return a mask with one value for each row as a mask of the weight's shape."""
    if mask.shape == shape:
        return mask
    rest, zeros = shape[1:], (0,) * (len(shape) - 1)
    views = [
        view._replace(
            shape=view.shape + rest, strides=view.strides + zeros, corner=view.corner + zeros
        )
        for view in mask.views
    ]
    return StoredTensor(mask.dtype, shape, views)


class _PrunedWeight(StoredTensor):
    """A weight that reads as 0 where its own mask hides it and the result's mask does not."""

    def __init__(
        self,
        weight: StoredTensor,
        own: StoredTensor,
        kept: StoredTensor,
        applies: Callable[[], bool],
    ) -> None:
        self.dtype, self.shape, self.elements = weight.dtype, weight.shape, weight.elements
        self.unbroken = weight.unbroken if own.unbroken and kept.unbroken else None
        self._weight, self._own, self._kept, self._applies = weight, own, kept, applies

    @property
    def views(self) -> Sequence[View]:
        return self._weight.views

    def extents(self) -> Iterator[tuple[Source, tuple[int, int]]]:
        return itertools.chain(self._weight.extents(), self._own.extents(), self._kept.extents())

    def identity(self) -> object:
        return self  # its bytes must not be hashed as the stored weight's

    def permuted(self, order: Shape) -> StoredTensor:
        weight, own, kept = (t.permuted(order) for t in (self._weight, self._own, self._kept))
        return _PrunedWeight(weight, own, kept, self._applies)

    def fill(self, box: Box, buffer: memoryview, checksums: Checksums | None = None) -> None:
        self._weight.fill(box, buffer, checksums)
        if self._applies():
            revived = _read_mask(self._kept, box) & ~_read_mask(self._own, box)
            np.frombuffer(buffer, np.uint8).reshape(box.elements, -1)[revived] = 0


def _read_mask(mask: StoredTensor, box: Box) -> npt.NDArray[np.bool_]:
    data = bytearray(box.elements * mask.dtype.itemsize)
    mask.fill(box, memoryview(data))
    return as_floats(memoryview(data), mask.dtype).astype(np.bool_)

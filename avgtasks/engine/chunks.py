"""Cutting jobs into chunks that fit a thread's buffers, and reading those from the inputs."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from avgtasks.engine.digests import Digests
from avgtasks.engine.jobs import Formula, Job
from avgtasks.formats.boxes import Box, is_row_major, slabs, tiles
from avgtasks.formats.byte_ranges import Checksums
from avgtasks.formats.dtypes import Dtype
from avgtasks.formats.tensors import StoredTensor, fill_together

# A job, and the part of its tensors that a chunk covers.
Piece = tuple[Job, Box]
_CACHE_LINE = 64
_MOST_BYTES = 2**19  # of one input in a chunk, so that a thread's buffers stay small


class Buffers:
    """One thread's memory, which is reused from chunk to chunk."""

    def __init__(self) -> None:
        self._by_purpose: dict[object, memoryview] = {}

    def get(self, purpose: object, size: int) -> memoryview:
        """Return an aligned buffer of this many bytes, with whatever was left in it."""
        buffer = self._by_purpose.get(purpose)
        if buffer is None or len(buffer) < size:
            raw = np.empty(size + _CACHE_LINE, np.uint8)
            padding = -raw.ctypes.data % _CACHE_LINE
            buffer = self._by_purpose[purpose] = raw[padding:].data
        return buffer[:size]


class ReadContext:
    """What the chunks of one pass share: checksums, digests, and names for messages."""

    def __init__(self, inputs: list[str], base: str | None, digests: Digests | None) -> None:
        self.inputs, self.base = inputs, base
        self.checksums, self.digests = Checksums(), digests


class Chunk:
    """The same elements of each operand: the inputs, oldest first, and then a merge's base.

    It covers either a box of one large tensor, or several small tensors end to end.
    """

    def __init__(self, pieces: list[Piece], context: ReadContext) -> None:
        self.pieces, self._context = pieces, context
        self.job, first = pieces[0]
        self.elements = sum(box.elements for _, box in pieces)
        # The row-major index of the first element, where a formula needs it.
        self.start = first.start or 0
        self.dtypes = [tensor.dtype for tensor in self.job.operands]
        self.dtype, self.coefficients = self.job.dtype, self.job.coefficients
        self._operands = [job.operands for job, _ in pieces]
        self._are_whole = all(box.elements == job.tensors[0].elements for job, box in pieces)
        self._checked: set[int] = set()

    def fill(self, index: int, buffer: memoryview) -> None:
        """Read one operand's elements. The first time, they are also checked and hashed."""
        is_new = index not in self._checked
        self._checked.add(index)
        checksums = self._context.checksums if is_new else None
        digests = self._context.digests if is_new else None
        tensors = [operands[index] for operands in self._operands]
        size, start = self.dtypes[index].itemsize, 0
        is_filled = self._are_whole and fill_together(
            tensors, buffer[: self.elements * size], checksums
        )
        if is_filled and not digests:
            return
        for tensor, (_, box) in zip(tensors, self.pieces, strict=True):
            end = start + box.elements * size
            data, start = buffer[start:end], end
            if not is_filled:
                tensor.fill(box, data, checksums)
            if digests and box.start is not None:
                digests.add(tensor, box.start, data)

    def locate(self, index: int, element: int) -> tuple[str, str]:
        """Return the name of an operand's checkpoint, and the key of the tensor with an element."""
        ends = itertools.accumulate(box.elements for _, box in self.pieces)
        job = next(job for (job, _), end in zip(self.pieces, ends, strict=True) if element < end)
        if self._context.base and index == len(job.tensors):
            return self._context.base, job.name
        inputs = self._context.inputs[-len(job.tensors) :]  # all, or the newest alone
        return inputs[index], job.name


def _cut(job: Job, limit: int, in_runs: bool) -> Iterator[Box]:
    """Cut a job into boxes of at most `limit` elements, shaped to suit how its inputs lie.

    With `in_runs`, each box is one row-major run in any case.
    """
    tensors = job.operands
    if all(tensor.unbroken for tensor in tensors):
        return slabs((tensors[0].elements,), limit)  # a flat run needs no shape
    if in_runs or all(map(_is_row_major, tensors)):
        return slabs(tensors[0].shape, limit)
    return tiles(tensors[0].shape, limit)


def _is_row_major(tensor: StoredTensor) -> bool:
    return all(is_row_major(view.shape, view.strides) for view in tensor.views)


def is_read_in_order(job: Job) -> bool:
    """Whether a job reads each of its tensors once, from the start to the end."""
    if job.merging and job.merging.needs_statistics:
        return False
    # Other kinds, such as a distributed checkpoint's, would read their layout from all over a file.
    plain = (tensor for tensor in job.operands if type(tensor) is StoredTensor)
    return all(tensor.unbroken or _is_row_major(tensor) for tensor in plain)


@functools.lru_cache(maxsize=64)
def _largest_itemsize(dtypes: tuple[Dtype, ...]) -> int:
    return max(dtype.itemsize for dtype in dtypes)


def grouped_pieces(
    jobs: Iterable[Job], formulas: Mapping[Job, Formula], most_elements: int
) -> Iterator[list[Piece]]:
    """Yield the pieces of each chunk. Small tensors share a chunk if they are computed alike."""
    waiting: dict[object, list[Piece]] = defaultdict(list)
    filled: dict[object, int] = defaultdict(int)
    for job in jobs:
        formula = formulas.get(job)
        needs_indexes = bool(formula and formula.thinning)
        dtypes = job.dtype, *[tensor.dtype for tensor in job.operands]
        kind = job.rule, job.coefficients, formula, dtypes
        limit = min(most_elements, _MOST_BYTES // _largest_itemsize(dtypes))
        for box in _cut(job, limit, needs_indexes):
            # The short end of a large tensor does not wait for small ones. It is best read right
            # after the rest of that tensor, and would part small ones that lie together on disk.
            is_small_tensor = box.start == 0 and 2 * box.elements <= limit
            if needs_indexes or not is_small_tensor:
                # The small ones before it go first, so that each file is read from start to end.
                yield from waiting.values()
                waiting.clear()
                filled.clear()
                yield [(job, box)]
                continue
            if filled[kind] + box.elements > limit:
                yield waiting.pop(kind)
                filled[kind] = 0
            waiting[kind].append((job, box))
            filled[kind] += box.elements
    yield from waiting.values()

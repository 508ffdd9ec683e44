"""The one accumulation loop: threads take chunks, read them, combine them and write them."""

import itertools
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from avgtasks.engine import arithmetic, elementwise
from avgtasks.engine.digests import Digests
from avgtasks.engine.formulas import Formula
from avgtasks.engine.lane import Buffer, Lane, lane_on, resolve_device
from avgtasks.engine.live import to_torch
from avgtasks.engine.plan import Job, Plan
from avgtasks.formats.boxes import Box, is_row_major, runs, slabs, tiles
from avgtasks.formats.byte_ranges import Checksums
from avgtasks.formats.placeholders import Region
from avgtasks.formats.tensors import expect
from avgtasks.storage.disk import pooled_handle

_CHUNKS_AT_A_TIME = 32  # so that each thread reads runs long enough for read-ahead
_MOST_THREADS = 8
_MERGE_ELEMENTS = 2**17  # a merge has many buffers, which should stay in the cache together
_PROGRESS_SECONDS = 0.1
Piece = tuple[Job, Box]


def usable_cores() -> int:
    """How many cores this process may run on."""
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


@dataclass(frozen=True)
class Pass:
    """How one pass over the data runs. None of it changes the result."""

    threads: int = field(default_factory=lambda: min(usable_cores(), _MOST_THREADS))
    chunk_elements: int = 2**18
    # Called with the fraction done.
    progress: Callable[[float], None] | None = None
    digests: Digests | None = None


class _StoredChunk(arithmetic.Chunk):
    """A chunk that is read from the inputs: a box of a large tensor, or small ones end to end."""

    def __init__(self, work: "_Work", lane: Lane, pieces: list[Piece]) -> None:
        self._work, self._lane, self.pieces = work, lane, pieces
        job = pieces[0][0]
        self.elements = sum(box.elements for _, box in pieces)
        self.dtypes = [to_torch(tensor.dtype) for tensor in job.operands]
        self.dtype = to_torch(job.dtype)
        self.coefficients = job.coefficients

    def fill(self, index: int, buffer: memoryview, *, again: bool = False) -> None:
        size, start = self.dtypes[index].itemsize, 0
        checksums = None if again else self._work.checksums
        digests = None if again else self._work.digests
        for job, box in self.pieces:
            end = start + box.elements * size
            data, start = buffer[start:end], end
            tensor = job.operands[index]
            tensor.fill(box, data, checksums)
            if digests and box.start is not None:
                digests.add(tensor, box.start, data)

    def read(self, index: int, *, again: bool = False) -> Buffer:
        buffer = self._lane.incoming()
        self.fill(index, buffer.bytes, again=again)
        return buffer

    def locate(self, index: int, element: int) -> tuple[str, str]:
        ends = itertools.accumulate(box.elements for _, box in self.pieces)
        job = next(job for (job, _), end in zip(self.pieces, ends, strict=True) if element < end)
        plan = self._work.plan
        if plan.base and index == len(job.tensors):
            return plan.base.name, job.name
        inputs = plan.checkpoints[-len(job.tensors) :]  # all, or the newest alone
        return inputs[index].name, job.name


def _cut(job: Job, limit: int, in_runs: bool) -> Iterator[Piece]:
    """Cut a job into boxes of at most `limit` elements, shaped to suit how its inputs lie.

    With `in_runs`, each box is one row-major run in any case.
    """
    tensors = job.operands
    if all(tensor.unbroken for tensor in tensors):
        boxes = slabs((tensors[0].elements,), limit)  # a flat run needs no shape
    elif in_runs or all(is_row_major(v.shape, v.strides) for t in tensors for v in t.views):
        boxes = slabs(tensors[0].shape, limit)
    else:
        boxes = tiles(tensors[0].shape, limit)
    return ((job, box) for box in boxes)


def _chunks(
    jobs: Iterable[Job], formulas: Mapping[Job, Formula], most: int
) -> Iterator[list[Piece]]:
    """Group pieces into chunks. Small ones share a chunk if they are computed alike."""
    waiting: dict[object, list[Piece]] = defaultdict(list)
    filled: dict[object, int] = defaultdict(int)
    for job in jobs:
        formula = formulas.get(job)
        limit = min(most, _MERGE_ELEMENTS) if formula else most
        needs_indexes = bool(formula and formula.thinning)
        kind = job.rule, job.coefficients, formula, job.dtype, *(t.dtype for t in job.operands)
        for piece in _cut(job, limit, needs_indexes):
            elements = piece[1].elements
            if needs_indexes or 2 * elements > limit:
                yield [piece]
                continue
            if filled[kind] + elements > limit:
                yield waiting.pop(kind)
                filled[kind] = 0
            waiting[kind].append(piece)
            filled[kind] += elements
    yield from waiting.values()


class _Work:
    """What the threads of one pass share."""

    def __init__(
        self, plan: Plan, regions: Mapping[Job, Region], formulas: Mapping[Job, Formula], how: Pass
    ) -> None:
        self.plan, self._formulas = plan, formulas
        self.checksums, self.digests = Checksums(), how.digests
        self.stop, self.done = threading.Event(), 0
        self._regions, self._limit = regions, how.chunk_elements
        self._device = resolve_device(plan.options.device)
        self._chunks, self._lock = _chunks(regions, formulas, self._limit), threading.Lock()

    def run(self) -> None:
        """Compute chunks on the calling thread until none is left."""
        torch.set_num_threads(1)
        lane = lane_on(self._device, self._limit)
        with lane.active():
            while batch := self._take():
                for pieces in batch:
                    self._write(pieces, self._combine(_StoredChunk(self, lane, pieces), lane))

    def _take(self) -> list[list[Piece]]:
        """The next few chunks; none once the pass is over or has failed."""
        with self._lock:
            batch = list(itertools.islice(self._chunks, _CHUNKS_AT_A_TIME))
            self.done += sum(box.elements for pieces in batch for _, box in pieces)
        return [] if self.stop.is_set() else batch

    def _combine(self, chunk: _StoredChunk, lane: Lane) -> memoryview:
        job, box = chunk.pieces[0]
        if job.merging:
            return elementwise.merged(chunk, lane, self._formulas[job], box.start or 0)
        match job.rule:
            case "mean":
                return arithmetic.mean(chunk, lane, self.plan.options.accumulate == "float32")
            case "equal":
                return arithmetic.equal(chunk)
            case "floor":
                return arithmetic.floor(chunk)
            case "newest":
                return arithmetic.newest(chunk)

    def _write(self, pieces: list[Piece], result: memoryview) -> None:
        """Hand each run of a chunk's result to the writers of its region."""
        position = 0
        for job, box in pieces:
            size = job.dtype.itemsize
            for start, length in runs(box, job.tensors[0].shape):
                end = position + length * size
                data, position = result[position:end], end
                for write in self._regions[job].writers:
                    write(start * size, data)


class _TorchThreads:
    """Restores torch's thread count after the last pass: lanes set it to 1 for the process."""

    def __init__(self) -> None:
        self._lock, self._users, self._before = threading.Lock(), 0, 1

    @contextmanager
    def restored(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._before = torch.get_num_threads()
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                torch.set_num_threads(self._before)


_torch_threads = _TorchThreads()


def _formulas(jobs: Iterable[Job], pool: ThreadPoolExecutor) -> dict[Job, Formula]:
    """The formula of each merged job. Methods that need statistics read their tensors here."""

    def formula_of(job: Job) -> Formula:
        assert job.merging
        torch.set_num_threads(1)
        return job.merging.method(job, job.merging)

    merged = [job for job in jobs if job.merging]
    return dict(zip(merged, pool.map(formula_of, merged), strict=True))


def fill(plan: Plan, regions: Mapping[Job, Region], how: Pass) -> None:
    """Compute each job into its region, checking every checksum on the way."""
    expect(tensor for job in regions for tensor in job.operands)
    regions = {job.settle(job) if job.settle else job: region for job, region in regions.items()}
    total = sum(region.elements for region in regions.values())
    threads = min(how.threads, 1 + total // (how.chunk_elements * _CHUNKS_AT_A_TIME))
    with _torch_threads.restored(), ThreadPoolExecutor(threads, "avgtasks") as pool:
        work = None
        try:
            work = _Work(plan, regions, _formulas(regions, pool), how)
            pending = {pool.submit(work.run) for _ in range(threads)}
            while pending:
                finished, pending = wait(pending, _PROGRESS_SECONDS, FIRST_EXCEPTION)
                for future in finished:
                    future.result()
                if how.progress:
                    how.progress(work.done / max(total, 1))
            work.checksums.verify()
        finally:
            if work:
                work.stop.set()
            pooled_handle.cache_clear()
    for checkpoint in filter(None, [*plan.checkpoints, plan.base]):
        checkpoint.check_unchanged()

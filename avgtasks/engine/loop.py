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

from avgtasks.engine import arithmetic
from avgtasks.engine.digests import Digests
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
_PROGRESS_SECONDS = 0.1
Piece = tuple[Job, Box]


def usable_cores() -> int:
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


class _Pieces(arithmetic.Chunk):
    """A box of a large tensor, or many small tensors end to end."""

    def __init__(self, run: "_Run", lane: Lane, pieces: list[Piece]) -> None:
        self._run, self._lane, self.pieces = run, lane, pieces
        job = pieces[0][0]
        self.elements = sum(box.elements for _, box in pieces)
        self.dtypes = [to_torch(tensor.dtype) for tensor in job.tensors]
        self.dtype = to_torch(job.dtype)
        self.coefficients = job.coefficients

    def fill(self, member: int, buffer: memoryview, *, again: bool = False) -> None:
        size, start = self.dtypes[member].itemsize, 0
        checksums, digests = (None, None) if again else (self._run.checksums, self._run.digests)
        for job, box in self.pieces:
            data = buffer[start : (start := start + box.elements * size)]
            job.tensors[member].fill(box, data, checksums)
            if digests and box.start is not None:
                digests.add(job.tensors[member], box.start, data)

    def read(self, member: int, *, again: bool = False) -> Buffer:
        self.fill(member, (buffer := self._lane.incoming()).bytes, again=again)
        return buffer

    def locate(self, member: int, element: int) -> tuple[str, str]:
        ends = itertools.accumulate(box.elements for _, box in self.pieces)
        job = next(job for (job, _), end in zip(self.pieces, ends, strict=True) if element < end)
        return self._run.plan.checkpoints[-len(job.tensors) :][member].name, job.name


def _pieces(job: Job, limit: int) -> Iterator[Piece]:
    tensors = job.tensors
    if all(tensor.unbroken for tensor in tensors):
        boxes = slabs((tensors[0].elements,), limit)  # a flat run needs no shape
    elif all(is_row_major(view.shape, view.strides) for t in tensors for view in t.views):
        boxes = slabs(tensors[0].shape, limit)
    else:
        boxes = tiles(tensors[0].shape, limit)
    return ((job, box) for box in boxes)


def _chunks(jobs: Iterable[Job], limit: int) -> Iterator[list[Piece]]:
    waiting: dict[object, list[Piece]] = defaultdict(list)
    filled: dict[object, int] = defaultdict(int)
    for job in jobs:
        kind = job.rule, job.coefficients, job.dtype, *(tensor.dtype for tensor in job.tensors)
        for piece in _pieces(job, limit):
            elements = piece[1].elements
            if 2 * elements > limit:
                yield [piece]
                continue
            if filled[kind] + elements > limit:
                yield waiting.pop(kind)
                filled[kind] = 0
            waiting[kind].append(piece)
            filled[kind] += elements
    yield from waiting.values()


class _Run:
    def __init__(self, plan: Plan, regions: Mapping[Job, Region], how: Pass) -> None:
        self.plan = plan
        self.checksums, self.digests = Checksums(), how.digests
        self.stop, self.done = threading.Event(), 0
        self._regions, self._limit = regions, how.chunk_elements
        self._device = resolve_device(plan.options.device)
        self._chunks, self._lock = _chunks(regions, self._limit), threading.Lock()

    def work(self) -> None:
        torch.set_num_threads(1)
        lane = lane_on(self._device, self._limit)
        with lane.active():
            while batch := self._take():
                for pieces in batch:
                    self._write(pieces, self._combine(_Pieces(self, lane, pieces), lane))

    def _take(self) -> list[list[Piece]]:
        with self._lock:
            batch = list(itertools.islice(self._chunks, _CHUNKS_AT_A_TIME))
            self.done += sum(box.elements for pieces in batch for _, box in pieces)
        return [] if self.stop.is_set() else batch

    def _combine(self, chunk: _Pieces, lane: Lane) -> memoryview:
        match chunk.pieces[0][0].rule:
            case "mean":
                return arithmetic.mean(chunk, lane, self.plan.options.accumulate == "float32")
            case "equal":
                return arithmetic.equal(chunk)
            case "floor":
                return arithmetic.floor(chunk)
            case "newest":
                return arithmetic.newest(chunk)

    def _write(self, pieces: list[Piece], result: memoryview) -> None:
        position = 0
        for job, box in pieces:
            size = job.dtype.itemsize
            for start, length in runs(box, job.tensors[0].shape):
                data = result[position : (position := position + length * size)]
                for write in self._regions[job].writers:
                    write(start * size, data)


class _TorchThreads:
    """Each lane turns torch's own threads off, which changes the default for the process."""

    def __init__(self) -> None:
        self._lock, self._users, self._before = threading.Lock(), 0, 1

    @contextmanager
    def restored(self) -> Iterator[None]:
        with self._lock:
            self._before = self._before if self._users else torch.get_num_threads()
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                torch.set_num_threads(self._before)


_torch_threads = _TorchThreads()


def fill(plan: Plan, regions: Mapping[Job, Region], how: Pass) -> None:
    """Compute each job into its region, checking every checksum on the way."""
    run = _Run(plan, regions, how)
    total = sum(region.elements for region in regions.values())
    threads = min(how.threads, 1 + total // (how.chunk_elements * _CHUNKS_AT_A_TIME))
    expect(tensor for job in regions for tensor in job.tensors)
    with _torch_threads.restored(), ThreadPoolExecutor(threads, "avgtasks") as pool:
        try:
            pending = {pool.submit(run.work) for _ in range(threads)}
            while pending:
                finished, pending = wait(pending, _PROGRESS_SECONDS, FIRST_EXCEPTION)
                for future in finished:
                    future.result()
                if how.progress:
                    how.progress(run.done / max(total, 1))
            run.checksums.verify()
        finally:
            run.stop.set()
            pooled_handle.cache_clear()
    for checkpoint in plan.checkpoints:
        checkpoint.check_unchanged()

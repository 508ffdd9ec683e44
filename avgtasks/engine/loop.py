"""The one accumulation loop: threads take chunks, read them, combine them and write them."""

import itertools
import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, field

from avgtasks.engine import kernel
from avgtasks.engine.chunks import Chunk, Piece, ReadContext, grouped_pieces, is_read_in_order
from avgtasks.engine.devices import gpu_for_arithmetic
from avgtasks.engine.digests import Digests
from avgtasks.engine.jobs import Formula
from avgtasks.engine.plan import Job, Plan
from avgtasks.engine.worker import Worker
from avgtasks.formats.boxes import runs
from avgtasks.formats.tensors import Region, expect, keep_on_disk, remote_ranges
from avgtasks.storage.disk import pooled_handle
from avgtasks.utils.progress import Progress

_CHUNKS_AT_A_TIME = 32  # so that each thread reads runs long enough for read-ahead
_MOST_THREADS = 8  # each has its own buffers, so this also bounds the memory
# Threads that run for less than this share of the time are waiting for their inputs.
_BUSY_SHARE = 0.75
_POLL_SECONDS = 0.1
# A smaller tensor takes mostly Python's time, which threads would only compete for.
_SMALL_ELEMENTS = 2**14


def usable_cores() -> int:
    """Return how many cores this process may run on."""
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


@dataclass(frozen=True)
class Pass:
    """The settings of one pass over the data. None of them changes the result."""

    # How many threads start. More are added while these wait for the disk.
    threads: int = field(default_factory=lambda: min(usable_cores(), _MOST_THREADS))
    # The kernel does best with few, long reads. torch goes over a chunk several times, so its
    # chunks must fit the processor's cache.
    chunk_elements: int = 2**19 if kernel.VARIANT else 2**17
    progress: Progress | None = None
    digests: Digests | None = None
    # None leaves all the arithmetic to torch.
    variant: kernel.Variant | None = kernel.VARIANT


class _Work:
    """What the threads of one pass share."""

    def __init__(
        self,
        plan: Plan,
        regions: Mapping[Job, Region],
        formulas: Mapping[Job, Formula],
        how: Pass,
        chunks_at_a_time: int,
    ) -> None:
        self._chunks_at_a_time = chunks_at_a_time
        names = [checkpoint.name for checkpoint in plan.checkpoints]
        self.context = ReadContext(names, plan.base.name if plan.base else None, how.digests)
        self.stop, self.bytes_taken = threading.Event(), 0
        self._regions, self._formulas, self._how = regions, formulas, how
        self._gpu = gpu_for_arithmetic(plan.options.device)
        self._force_float32 = plan.options.accumulate == "float32"
        self._chunks = grouped_pieces(regions, formulas, how.chunk_elements)
        self._lock = threading.Lock()

    def run(self) -> None:
        """Compute chunks on the calling thread until none is left."""
        with ExitStack() as stack:
            worker = Worker(stack, self._gpu, self._how.variant, self._how.chunk_elements)
            while batch := self._take():
                for chunk in batch:
                    formula = self._formulas.get(chunk.job)
                    self._write(chunk.pieces, worker.compute(chunk, formula, self._force_float32))

    def _take(self) -> list[Chunk]:
        """Return the next few chunks, or none once the pass is over or has failed."""
        with self._lock:
            taken = itertools.islice(self._chunks, self._chunks_at_a_time)
            batch = [Chunk(pieces, self.context) for pieces in taken]
            for chunk in batch:
                self.bytes_taken += chunk.elements * sum(dtype.itemsize for dtype in chunk.dtypes)
        return [] if self.stop.is_set() else batch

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


def _formulas(jobs: Iterable[Job], threads: int) -> dict[Job, Formula]:
    """Return each merged job's formula. Methods that need statistics read their tensors here."""

    def formula_of(job: Job) -> Formula:
        assert job.merging
        return job.merging.method(job, job.merging)

    merged = [job for job in jobs if job.merging]
    large = [job for job in merged if job.tensors[0].elements > _SMALL_ELEMENTS]
    with ThreadPoolExecutor(threads, "avgtasks") as pool:
        of_large = dict(zip(large, pool.map(formula_of, large), strict=True))
    return {job: of_large.get(job) or formula_of(job) for job in merged}


def _run_threads(work: _Work, threads: int, report: Callable[[], None]) -> None:
    """Do the work on this many threads, and on more while the processor is left idle."""
    with ThreadPoolExecutor(max(threads, _MOST_THREADS), "avgtasks") as pool:
        try:
            pending = {pool.submit(work.run) for _ in range(threads)}
            while pending:
                wall, busy = time.monotonic(), time.process_time()
                finished, pending = wait(pending, _POLL_SECONDS, FIRST_EXCEPTION)
                for future in finished:
                    future.result()
                elapsed, computed = time.monotonic() - wall, time.process_time() - busy
                are_waiting = computed < _BUSY_SHARE * threads * elapsed
                if are_waiting and 0 < len(pending) < _MOST_THREADS:
                    pending.add(pool.submit(work.run))
                report()
        finally:
            work.stop.set()


def _start_downloads(jobs: Collection[Job]) -> bool:
    """Announce what the jobs will read, and return whether any of it is remote."""
    if not remote_ranges(tensor for job in jobs for tensor in job.operands):
        return False
    read_again = (tensor for job in jobs if not is_read_in_order(job) for tensor in job.operands)
    keep_on_disk(read_again, "for weights that this job reads more than once")
    expect(tensor for job in jobs for tensor in job.operands)
    return True


def fill(plan: Plan, regions: Mapping[Job, Region], how: Pass) -> None:
    """Compute each job into its region, checking every checksum on the way."""
    is_remote = _start_downloads(regions)
    regions = {job.settle(job) if job.settle else job: region for job, region in regions.items()}
    elements = sum(region.elements for region in regions.values())
    # Downloads run only a little ahead, so the threads must keep close together.
    chunks_at_a_time = 1 if is_remote else _CHUNKS_AT_A_TIME
    batches = 1 + elements // (how.chunk_elements * chunks_at_a_time)
    are_small = elements <= _SMALL_ELEMENTS * len(regions)
    threads = 1 if are_small else min(how.threads, batches)
    to_read = sum(
        region.elements * sum(tensor.dtype.itemsize for tensor in job.operands)
        for job, region in regions.items()
    )

    def report() -> None:
        if how.progress:
            how.progress(work.bytes_taken, to_read)

    try:
        work = _Work(plan, regions, _formulas(regions, threads), how, chunks_at_a_time)
        _run_threads(work, threads, report)
        work.context.checksums.verify()
    finally:
        pooled_handle.cache_clear()
    for checkpoint in filter(None, [*plan.checkpoints, plan.base]):
        checkpoint.check_unchanged()

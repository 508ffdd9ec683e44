"""RemoteObject objects behind a bounded cache on disk, which holds only the blocks that were read.

An entry is a sparse copy of one version of one object, followed by a table with a mark and a CRC
for each block. Runs that share an entry write the same bytes, so they need no lock; and as a
block from an earlier run is checked before use, neither a kill nor a crash can poison it.
"""

import hashlib
import heapq
import itertools
import os
import re
import struct
import threading
import uuid
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from avgtasks.errors import AvgtasksError, ChangedError, DamagedError, InputError
from avgtasks.storage.disk import pooled_handle, read_exactly
from avgtasks.storage.failures import MissingError
from avgtasks.storage.remote import PIECE_BYTES, RemoteObject
from avgtasks.storage.scratch import Scratch, cache_files, cache_root
from avgtasks.storage.source import Slice, Source
from avgtasks.utils.hashing import crc32

T = TypeVar("T")
BLOCK = 2**16
_REQUEST_BLOCKS = 256
_ROW = struct.Struct("<II")
_ABSENT, _QUEUED, _LOADING, _READY = range(4)


def entries_folder() -> Path:
    return cache_root() / "downloads-1"


def trim() -> None:
    """Drop the least recently used entries. A run that uses one keeps its own link to it."""
    setting = os.environ.get("AVGTASKS_CACHE_GB", "20")
    if not re.fullmatch(r"\d+(\.\d+)?", setting):
        raise InputError(f"AVGTASKS_CACHE_GB is {setting!r}. Set it to a number, such as 20.")
    entries, room = [], float(setting) * 1e9
    for path in cache_files(entries_folder()):
        with suppress(FileNotFoundError):
            status = path.stat()
            entries.append((status.st_mtime, status.st_blocks * 512, path))
    for _, size, path in sorted(entries, reverse=True):
        if (room := room - size) < 0:
            path.unlink(missing_ok=True)


class CachedSource(Source):
    """One version of a remote object, downloaded a block at a time as it is read.

    `address` names the object across runs, and `folder` takes this run's link to its entry.
    `fetch_later(turn, source, first, end)` has a run of blocks prefetched.
    """

    fetches_ahead = True

    def __init__(
        self,
        remote: RemoteObject,
        address: str,
        folder: Path,
        fetch_later: Callable[[int, "CachedSource", int, int], None],
    ) -> None:
        self._fetch_later = fetch_later
        self.version = remote.retrying(remote.current_version, "opening")
        self.name, self.size, self._remote = remote.name, remote.size, remote
        self.saved_at = remote.saved_at
        self._states = bytearray(-(-self.size // BLOCK))
        self._changed = threading.Condition()
        self._downloaded = False
        self._failure: AvgtasksError | None = None
        self._path = str(folder / uuid.uuid4().hex)
        self._entry = None
        if self.version is not None:
            key = hashlib.sha256(f"{address}\n{self.version}".encode()).hexdigest()
            self._entry = entries_folder() / key
            self._entry.parent.mkdir(parents=True, exist_ok=True)
            self._entry.touch()
            with suppress(OSError):  # trimmed just now, or a disk without links: not cached
                os.link(self._entry, self._path)
        with open(self._path, "ab") as file:
            file.truncate(self.size + len(self._states) * _ROW.size)

    def fill(self, offset: int, buffer: memoryview) -> None:
        first, end = offset // BLOCK, -(-(offset + len(buffer)) // BLOCK)
        if self._states.count(_READY, first, end) < end - first:
            self._load(first, end, wait=True)
        self._read(offset, buffer)

    def expect(self, ranges: Iterable[tuple[int, int]]) -> None:
        wanted = []
        with self._changed:
            for start, end in ranges:
                for block in range(start // BLOCK, -(-end // BLOCK)):
                    if self._states[block] == _ABSENT:
                        self._states[block] = _QUEUED
                        wanted.append(block)
        for turn, (first, end) in enumerate(_runs(wanted, _REQUEST_BLOCKS)):
            self._fetch_later(turn, self, first, end)

    def missing_bytes(self, ranges: Iterable[tuple[int, int]]) -> int:
        blocks = {b for start, end in ranges for b in range(start // BLOCK, -(-end // BLOCK))}
        table = self._table(0, len(self._states))
        return sum(BLOCK for block in blocks if not table[block][0])

    def prefetch(self, first: int, end: int) -> None:
        with suppress(Exception):  # whoever needs these blocks reports the failure
            self._load(first, end, wait=False)

    def check_unchanged(self) -> None:
        if self._downloaded and self._ask(self._remote.current_version) != self.version:
            self.discard()
            raise ChangedError.of(self.name)

    def discard(self) -> None:
        """Drop the cached copy, so that the next reader downloads the object again."""
        self.spoiled = True
        if self._entry:
            self._entry.unlink(missing_ok=True)

    def _ask(self, transfer: Callable[[], T]) -> T:
        try:
            return self._remote.retrying(transfer)
        except MissingError:  # it was there when it was opened
            raise ChangedError.of(self.name) from None

    def _load(self, first: int, end: int, wait: bool) -> None:
        if not self._remote.ranges:
            first, end = 0, len(self._states)
        while claimed := self._claim(first, end, wait):
            try:
                missing = [block for block in claimed if not self._is_intact(block)]
                if missing and not self._remote.ranges:
                    missing = claimed
                for low, high in _runs(missing):
                    self._download(low, high)
                self._mark(claimed, _READY)
            except BaseException:
                self._mark([block for block in claimed if self._states[block] != _READY], _ABSENT)
                raise

    def _claim(self, first: int, end: int, wait: bool) -> list[int]:
        """Take the blocks that nobody is loading. With `wait`, none means that all are ready."""
        with self._changed:
            while True:
                # A reader that overtakes the queue takes a whole request's worth.
                stop = min(max(end, first + _REQUEST_BLOCKS), len(self._states))
                ahead = itertools.takewhile(lambda b: self._states[b] == _QUEUED, range(end, stop))
                if claimed := [b for b in range(first, end) if self._states[b] <= _QUEUED]:
                    claimed += ahead if wait else ()
                    self._mark(claimed, _LOADING)
                if claimed or not wait or _LOADING not in self._states[first:end]:
                    return claimed
                self._changed.wait()

    def _mark(self, blocks: Iterable[int], state: int) -> None:
        with self._changed:
            for block in blocks:
                self._states[block] = state
            self._changed.notify_all()

    def _is_intact(self, block: int) -> bool:
        ((present, crc),) = self._table(block, block + 1)
        if not present:
            return False
        data = memoryview(bytearray(min(BLOCK, self.size - block * BLOCK)))
        self._read(block * BLOCK, data)
        return crc32(data, 0) == crc

    def _download(self, first: int, end: int) -> None:
        def transfer() -> None:
            pieces = self._remote.pieces(first * BLOCK, min(end * BLOCK, self.size), self.version)
            for block, piece in zip(itertools.count(first, PIECE_BYTES // BLOCK), pieces):
                data = memoryview(piece)
                crcs = [crc32(data[i : i + BLOCK], 0) for i in range(0, len(data), BLOCK)]
                self._write(block * BLOCK, data)
                rows = b"".join(_ROW.pack(1, crc) for crc in crcs)
                self._write(self.size + block * _ROW.size, memoryview(rows))

        if self._failure:  # it has had its retries
            raise self._failure
        self._downloaded = True
        try:
            self._ask(transfer)
        except AvgtasksError as error:
            self._failure, self.spoiled = error, True
            if isinstance(error, ChangedError):
                self.discard()
            raise

    def _table(self, first: int, end: int) -> list[tuple[int, int]]:
        rows = memoryview(bytearray((end - first) * _ROW.size))
        self._read(self.size + first * _ROW.size, rows)
        return list(_ROW.iter_unpack(rows))

    def _read(self, offset: int, buffer: memoryview) -> None:
        read_exactly(pooled_handle(self._path, None, os.O_RDWR), offset, buffer, self.name)

    def _write(self, offset: int, data: memoryview) -> None:
        handle = pooled_handle(self._path, None, os.O_RDWR)
        try:
            while (count := os.pwrite(handle.descriptor, data, offset)) < len(data):
                offset, data = offset + count, data[count:]
        except OSError as error:
            raise AvgtasksError(
                f"{self.name} cannot be stored in {cache_root()}: {error.strerror}. Free some "
                "space, or move the cache with AVGTASKS_CACHE_DIR."
            ) from None


def _runs(blocks: list[int], longest: int | None = None) -> Iterator[tuple[int, int]]:
    """The (first, end) of each run of consecutive blocks."""
    for _, group in itertools.groupby(enumerate(blocks), lambda pair: pair[1] - pair[0]):
        run = [block for _, block in group]
        step = longest or len(run)
        for start in range(0, len(run), step):
            yield run[start], run[start] + min(step, len(run) - start)


_THREADS = 4
Extent = tuple[int, int]


class Downloads:
    """Every input's first range is fetched before any input's second."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._lock = threading.Lock()
        self._sources: weakref.WeakSet[CachedSource] = weakref.WeakSet()
        self._queue: list[tuple[int, int, CachedSource, int, int]] = []
        self._arrivals = itertools.count()
        self._threads = 0

    def open(self, remote: RemoteObject, address: str) -> Source:
        """A remote object as a source that downloads what is read, through the cache."""
        source = CachedSource(remote, address, self._scratch.path(), self._enqueue)
        with self._lock:
            self._sources.add(source)
        return source

    @contextmanager
    def tidied(self) -> Iterator[None]:
        """Surround work that downloads: the cache stays bounded, and keeps nothing damaged."""
        trim()
        try:
            yield
        except BaseException as error:
            self.cancel()
            if isinstance(error, DamagedError):
                self.discard(error.name)
            raise
        finally:
            trim()

    def discard(self, name: str) -> None:
        """Drop the cached copy of a file, or of every file in a folder."""
        with self._lock:
            sources = list(self._sources)
        for source in sources:
            if source.name == name or source.name.startswith(f"{name}/"):
                source.discard()

    def cancel(self) -> None:
        """Stop fetching ahead. A reader that still needs a range fetches it itself."""
        with self._lock:
            self._queue.clear()

    def _enqueue(self, turn: int, source: CachedSource, first: int, end: int) -> None:
        with self._lock:
            heapq.heappush(self._queue, (turn, next(self._arrivals), source, first, end))
            if self._threads < _THREADS:
                self._threads += 1
                threading.Thread(target=self._work, daemon=True).start()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._threads -= 1
                    return
                *_, source, first, end = heapq.heappop(self._queue)
            source.prefetch(first, end)


def missing_bytes(extents: Iterable[tuple[Source, Extent]]) -> int:
    """How much of these (start, end) ranges has yet to be downloaded."""
    by_source: dict[CachedSource, list[Extent]] = defaultdict(list)
    for source, (start, end) in extents:
        while isinstance(source, Slice):
            start, end = source.start + start, source.start + end
            source = source.parent
        if isinstance(source, CachedSource):
            by_source[source].append((start, end))
    return sum(source.missing_bytes(ranges) for source, ranges in by_source.items())

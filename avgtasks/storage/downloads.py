"""Downloading the ranges that are read, ahead of their readers, into a bounded cache on disk.

A cache entry is a sparse copy of one version of one object, followed by a table that says for each
block whether it is present, and gives its CRC. Runs that share an entry write the same bytes, so
they need no lock. A block from an earlier run is checked before use, so neither a kill nor a crash
can poison the cache.

A file whose announced ranges do not fit the cache's bound is read through memory (`streams.py`).
"""

import functools
import heapq
import itertools
import os
import struct
import threading
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from avgtasks.errors import AvgtasksError, ChangedError, DamagedError
from avgtasks.storage.disk import pooled_handle, read_exactly
from avgtasks.storage.failures import MissingError
from avgtasks.storage.remote import PIECE_BYTES, RemoteObject
from avgtasks.storage.scratch import Scratch, cache_bound, cache_files, cache_root, entries_folder
from avgtasks.storage.source import Extent, Source
from avgtasks.storage.streams import REQUEST_BYTES, Stream, StreamBuffer
from avgtasks.utils.hashing import crc32, hash_of

T = TypeVar("T")
# The unit in which objects are downloaded and checked, in bytes.
BLOCK = 2**16
_REQUEST_BLOCKS = REQUEST_BYTES // BLOCK
_THREADS = 4
# A block's row in an entry's table: whether it is present, and its CRC.
_ROW = struct.Struct("<II")
# What this run has done about a block so far.
_ABSENT, _QUEUED, _LOADING, _READY = range(4)
# The unit of `st_blocks`, which counts only the parts of a sparse file that were written.
_STAT_BLOCK_BYTES = 512


def trim() -> dict[Path, int]:
    """Delete the least recently used entries until the rest fit the bound.

    Return the sizes of the rest, the least recently used first. A run that uses a deleted entry is
    not disturbed, since it has its own hard link to it.
    """
    entries, room, left = [], cache_bound(), {}
    for path in cache_files(entries_folder()):
        with suppress(FileNotFoundError):
            status = path.stat()
            entries.append((status.st_mtime, status.st_blocks * _STAT_BLOCK_BYTES, path))
    for _, size, path in sorted(entries, reverse=True):
        room -= size
        if room < 0:
            path.unlink(missing_ok=True)
        else:
            left[path] = size
    return dict(reversed(left.items()))


def _blocks_of(start: int, end: int) -> range:
    """Return the numbers of the blocks that a range of bytes touches."""
    return range(start // BLOCK, (end + BLOCK - 1) // BLOCK)


class CachedSource(Source):
    """One version of a remote object, whose blocks are downloaded when they are needed.

    `address` identifies the object across runs, and `folder` gets this run's hard link to the
    entry.
    """

    fetches_ahead = True

    def __init__(
        self, remote: RemoteObject, address: str, folder: Path, downloads: "Downloads"
    ) -> None:
        self._downloads = downloads
        self._stream: Stream | None = None
        self.version = remote.retrying(remote.current_version, "opening")
        self.name, self.size, self._remote = remote.name, remote.size, remote
        self.saved_at, self.can_stream = remote.saved_at, remote.ranges
        self._states = bytearray(len(_blocks_of(0, self.size)))
        self._state_changed = threading.Condition()
        self._has_downloaded = False
        self._failure: AvgtasksError | None = None
        self._path = str(folder / uuid.uuid4().hex)
        self.entry = None
        if self.version is not None:
            self.entry = entries_folder() / hash_of((address, self.version))
            self.entry.parent.mkdir(parents=True, exist_ok=True)
            self.entry.touch()
            # If it was trimmed just now, or the disk has no links, this run has a private copy.
            with suppress(OSError):
                os.link(self.entry, self._path)
        with open(self._path, "ab") as file:
            file.truncate(self.size + len(self._states) * _ROW.size)
        # What this file takes on disk once its queued blocks are there.
        self.disk_bytes = os.stat(self._path).st_blocks * _STAT_BLOCK_BYTES
        # The link would keep the entry's space after the entry is deleted.
        weakref.finalize(self, Path(self._path).unlink, missing_ok=True).atexit = False

    def fill(self, offset: int, buffer: memoryview) -> None:
        blocks = _blocks_of(offset, offset + len(buffer))
        if self._states.count(_ABSENT, blocks.start, blocks.stop):
            if self._stream:
                self._stream.fill(offset, buffer)
                return
            self.disk_bytes += self.missing_bytes([(offset, offset + len(buffer))])
        if self._states.count(_READY, blocks.start, blocks.stop) < len(blocks):
            self._load(blocks.start, blocks.stop, wait=True)
        self._read(offset, buffer)

    def expect(self, ranges: list[Extent]) -> None:
        if self.can_stream and not self._downloads.has_room_for(self.missing_bytes(ranges)):
            self._stream = self._stream or Stream(self._pieces, self._downloads.buffer)
            self._stream.expect(ranges)
        else:
            self.keep(ranges)

    def keep(self, ranges: list[Extent]) -> None:
        if missing := self.missing_bytes(ranges):
            self.disk_bytes += missing
            self._downloads.make_room()
        wanted = []
        with self._state_changed:
            for start, end in ranges:
                for block in _blocks_of(start, end):
                    if self._states[block] == _ABSENT:
                        self._states[block] = _QUEUED
                        wanted.append(block)
        for turn, (first, end) in enumerate(_consecutive_runs(wanted, _REQUEST_BLOCKS)):
            self._downloads.enqueue(turn, functools.partial(self._prefetch, first, end))

    def missing_bytes(self, ranges: list[Extent]) -> int:
        if ranges and not self.can_stream:
            ranges = [(0, self.size)]
        blocks = {block for start, end in ranges for block in _blocks_of(start, end)}
        if not (absent := [block for block in blocks if self._states[block] == _ABSENT]):
            return 0
        first = min(absent)
        is_present = [present for present, _ in self._table(first, max(absent) + 1)]
        return sum(BLOCK for block in absent if not is_present[block - first])

    def _prefetch(self, first: int, end: int) -> None:
        """Download the blocks from `first` to `end` that no other thread is loading."""
        with suppress(Exception):  # whoever needs these blocks reports the failure
            self._load(first, end, wait=False)

    def check_unchanged(self) -> None:
        if self._has_downloaded and self._call_store(self._remote.current_version) != self.version:
            self.discard()
            raise ChangedError.of(self.name)

    def discard(self) -> None:
        """Drop the cached copy, so that the next reader downloads the object again."""
        self.spoiled = True
        if self.entry:
            self.entry.unlink(missing_ok=True)

    def _call_store(self, transfer: Callable[[], T]) -> T:
        """Call `transfer` with retries. An object that has gone counts as one that has changed."""
        try:
            return self._remote.retrying(transfer)
        except MissingError:  # it was there when it was opened
            raise ChangedError.of(self.name) from None

    def _load(self, first: int, end: int, wait: bool) -> None:
        """Download or verify the blocks from `first` to `end`.

        With `wait`, also wait for those that other threads are loading.
        """
        if not self._remote.ranges:
            first, end = 0, len(self._states)
        while claimed := self._claim(first, end, wait):
            try:
                missing = [block for block in claimed if not self._is_intact(block)]
                if missing and not self._remote.ranges:
                    missing = claimed
                for low, high in _consecutive_runs(missing):
                    self._download(low, high)
                self._mark(claimed, _READY)
            except BaseException:
                self._mark([block for block in claimed if self._states[block] != _READY], _ABSENT)
                raise

    def _claim(self, first: int, end: int, wait: bool) -> list[int]:
        """Mark the blocks that nobody is loading as ours to load, and return them.

        With `wait`, an empty list means that all of the blocks are ready.
        """
        with self._state_changed:
            while True:
                claimed = [b for b in range(first, end) if self._states[b] in (_ABSENT, _QUEUED)]
                if claimed:
                    if wait:  # a reader that overtakes the queue takes a whole request's worth
                        claimed += self._queued_blocks(end, first + _REQUEST_BLOCKS)
                    self._mark(claimed, _LOADING)
                    return claimed
                if not wait or _LOADING not in self._states[first:end]:
                    return []
                self._state_changed.wait()

    def _queued_blocks(self, first: int, end: int) -> Iterator[int]:
        """Yield the blocks from `first` to at most `end`, for as long as they are queued."""
        blocks = range(first, min(end, len(self._states)))
        return itertools.takewhile(lambda block: self._states[block] == _QUEUED, blocks)

    def _mark(self, blocks: Iterable[int], state: int) -> None:
        with self._state_changed:
            for block in blocks:
                self._states[block] = state
            self._state_changed.notify_all()

    def _is_intact(self, block: int) -> bool:
        """Whether the entry already has a block, and the block passes its CRC check."""
        ((present, crc),) = self._table(block, block + 1)
        if not present:
            return False
        data = memoryview(bytearray(min(BLOCK, self.size - block * BLOCK)))
        self._read(block * BLOCK, data)
        return crc32(data, 0) == crc

    def _download(self, first: int, end: int) -> None:
        """Download the blocks from `first` to `end` into the entry, each before its row."""

        def transfer() -> None:
            pieces = self._remote.pieces(first * BLOCK, min(end * BLOCK, self.size), self.version)
            for block, piece in zip(itertools.count(first, PIECE_BYTES // BLOCK), pieces):
                data = memoryview(piece)
                crcs = [crc32(data[i : i + BLOCK], 0) for i in range(0, len(data), BLOCK)]
                self._write(block * BLOCK, data)
                rows = b"".join(_ROW.pack(1, crc) for crc in crcs)
                self._write(self.size + block * _ROW.size, memoryview(rows))

        self._transfer(transfer)

    def _pieces(self, start: int, end: int) -> list[bytes]:
        """Download a range into memory."""
        end = min(end, self.size)
        return self._transfer(lambda: list(self._remote.pieces(start, end, self.version)))

    def _transfer(self, transfer: Callable[[], T]) -> T:
        """Call a function that downloads. Once that has failed, every later download fails."""
        if self._failure:  # its retries are used up
            raise self._failure
        self._has_downloaded = True
        try:
            return self._call_store(transfer)
        except AvgtasksError as error:
            self._failure, self.spoiled = error, True
            if isinstance(error, ChangedError):
                self.discard()
            raise

    def _table(self, first: int, end: int) -> list[tuple[int, int]]:
        """Return for each block from `first` to `end` whether it is present, and its CRC."""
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


def _consecutive_runs(blocks: list[int], longest: int | None = None) -> Iterator[tuple[int, int]]:
    """Yield the (first, end) of each run of consecutive blocks, cut to at most `longest`."""
    # Within a run, a block's number less its index in the list stays the same.
    for _, group in itertools.groupby(enumerate(blocks), lambda pair: pair[1] - pair[0]):
        run = [block for _, block in group]
        step = longest or len(run)
        for start in range(0, len(run), step):
            yield run[start], run[start] + min(step, len(run) - start)


class Downloads:
    """One run's remote files, and the threads that prefetch their ranges.

    The first range of every file is fetched before the second of any, since an average reads all
    of its inputs side by side.
    """

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._lock = threading.Lock()
        self._sources: weakref.WeakSet[CachedSource] = weakref.WeakSet()
        self._queue: list[tuple[int, int, Callable[[], None]]] = []
        self._arrivals = itertools.count()
        self._running_threads = 0
        # The sizes of the cache's entries, the least recently used first.
        self._entries: dict[Path, int] = {}
        # A stream's next request is needed soon, so it goes before those for the cache.
        self.buffer = StreamBuffer(functools.partial(self.enqueue, -1))

    def open(self, remote: RemoteObject, address: str) -> Source:
        """Return a source that reads a remote object through the cache."""
        source = CachedSource(remote, address, self._scratch.path(), self)
        with self._lock:
            self._sources.add(source)
        return source

    def has_room_for(self, size: int) -> bool:
        """Whether so many more bytes fit in the cache's bound, beside this run's own files."""
        with self._lock:
            ours = sum(source.disk_bytes for source in self._sources)
        return not size or ours + size <= cache_bound()

    def make_room(self) -> None:
        """Delete entries that this run does not have open, until its own fit in the bound too."""
        with self._lock:
            ours = {source.entry: source.disk_bytes for source in self._sources if source.entry}
            self._entries |= ours
            excess = sum(self._entries.values()) - cache_bound()
            others = (path for path in list(self._entries) if path not in ours)
            while excess > 0 and (oldest := next(others, None)):
                oldest.unlink(missing_ok=True)
                excess -= self._entries.pop(oldest)

    @contextmanager
    def tidied(self) -> Iterator[None]:
        """Trim the cache before and after some work, and drop any file that proves damaged."""
        entries = trim()
        with self._lock:
            self._entries = entries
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
        """Stop prefetching. A reader that still needs a range fetches it itself."""
        with self._lock:
            self._queue.clear()
        self.buffer.clear()

    def enqueue(self, turn: int, prefetch: Callable[[], None]) -> None:
        """Have one of the threads call a function, after those with an earlier turn."""
        with self._lock:
            heapq.heappush(self._queue, (turn, next(self._arrivals), prefetch))
            if self._running_threads < _THREADS:
                self._running_threads += 1
                threading.Thread(target=self._work, daemon=True).start()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._running_threads -= 1
                    return
                *_, prefetch = heapq.heappop(self._queue)
            prefetch()

"""Remote objects behind a bounded cache on disk, which holds only the blocks that were read.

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
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from avgtasks.errors import AvgtasksError, ChangedError, InputError
from avgtasks.storage.crc import crc32
from avgtasks.storage.disk import pooled_handle, read_exactly
from avgtasks.storage.scratch import cache_root, workspace
from avgtasks.storage.source import Source
from avgtasks.tracking.remote import PIECE_BYTES, Remote

BLOCK = 2**16
_REQUEST_BLOCKS = 256
_DOWNLOAD_THREADS = 4
_ROW = struct.Struct("<II")
_ABSENT, _QUEUED, _LOADING, _READY = range(4)
_open_sources: "weakref.WeakSet[CachedSource]" = weakref.WeakSet()


def entries_folder() -> Path:
    return cache_root() / "downloads-1"


def trim() -> None:
    """Drop the least recently used entries. A run that uses one keeps its own link to it."""
    setting = os.environ.get("AVGTASKS_CACHE_GB", "20")
    if not re.fullmatch(r"\d+(\.\d+)?", setting):
        raise InputError(f"AVGTASKS_CACHE_GB is {setting!r}. Set it to a number, such as 20.")
    entries, room = [], float(setting) * 1e9
    for path in entries_folder().glob("*"):
        with suppress(FileNotFoundError):
            status = path.stat()
            entries.append((status.st_mtime, status.st_blocks * 512, path))
    for _, size, path in sorted(entries, reverse=True):
        if (room := room - size) < 0:
            path.unlink(missing_ok=True)


def discard_named_in(message: str) -> None:
    """An input error may come from a bad download, so its files are fetched afresh next time."""
    for source in list(_open_sources):
        if source.name in message or f"{source.name.rpartition('/')[0]} is damaged" in message:
            source.discard()


class CachedSource(Source):
    def __init__(self, remote: Remote, address: str) -> None:
        self.version = remote.retrying(remote.current_version)
        self.name, self.size, self._remote = remote.name, remote.size, remote
        self._states = bytearray(-(-self.size // BLOCK))
        self._changed = threading.Condition()
        self._downloaded = False
        self._failure: AvgtasksError | None = None
        self._path = str(workspace.path() / uuid.uuid4().hex)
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
        _open_sources.add(self)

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
            downloads.add(turn, self, first, end)

    def missing_bytes(self, ranges: Iterable[tuple[int, int]]) -> int:
        blocks = {b for start, end in ranges for b in range(start // BLOCK, -(-end // BLOCK))}
        table = self._table(0, len(self._states))
        return sum(BLOCK for block in blocks if not table[block][0])

    def prefetch(self, first: int, end: int) -> None:
        with suppress(Exception):  # whoever needs these blocks reports the failure
            self._load(first, end, wait=False)

    def check_unchanged(self) -> None:
        if self._downloaded and self._remote.retrying(self._remote.current_version) != self.version:
            self.discard()
            raise ChangedError.of(self.name)

    def discard(self) -> None:
        if self._entry:
            self._entry.unlink(missing_ok=True)

    def _load(self, first: int, end: int, wait: bool) -> None:
        if not self._remote.ranges:
            first, end = 0, len(self._states)
        while mine := self._claim(first, end, wait):
            try:
                damaged = [block for block in mine if not self._is_intact(block)]
                for low, high in _runs(damaged if self._remote.ranges else damaged and mine):
                    self._download(low, high)
                self._mark(mine, _READY)
            except BaseException:
                self._mark([block for block in mine if self._states[block] != _READY], _ABSENT)
                raise

    def _claim(self, first: int, end: int, wait: bool) -> list[int]:
        with self._changed:
            while True:
                # A reader that overtakes the queue takes a whole request's worth.
                stop = min(max(end, first + _REQUEST_BLOCKS), len(self._states))
                ahead = itertools.takewhile(lambda b: self._states[b] == _QUEUED, range(end, stop))
                if mine := [b for b in range(first, end) if self._states[b] <= _QUEUED]:
                    mine += ahead if wait else ()
                    self._mark(mine, _LOADING)
                if mine or not wait or _LOADING not in self._states[first:end]:
                    return mine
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
            self._remote.retrying(transfer)
        except AvgtasksError as error:
            self._failure = error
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
    for _, group in itertools.groupby(enumerate(blocks), lambda pair: pair[1] - pair[0]):
        run = [block for _, block in group]
        for start in range(0, len(run), step := longest or len(run)):
            yield run[start], run[start] + min(step, len(run) - start)


class _Downloads:
    """Fetches ahead of the loop. Every input's first range comes before any one's second."""

    def __init__(self) -> None:
        self._lock, self._order, self._threads = threading.Lock(), itertools.count(), 0
        self._queue: list[tuple[int, int, CachedSource, int, int]] = []

    def add(self, turn: int, source: CachedSource, first: int, end: int) -> None:
        with self._lock:
            heapq.heappush(self._queue, (turn, next(self._order), source, first, end))
            if self._threads < _DOWNLOAD_THREADS:
                self._threads += 1
                threading.Thread(target=self._work, daemon=True).start()

    def cancel(self) -> None:
        with self._lock:
            self._queue.clear()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._threads -= 1
                    return
                *_, source, first, end = heapq.heappop(self._queue)
            source.prefetch(first, end)


downloads = _Downloads()

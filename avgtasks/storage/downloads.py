"""One run's downloads: threads that fetch ahead of the readers, and the room that they need."""

import heapq
import itertools
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from avgtasks.errors import DamagedError
from avgtasks.storage.cache import CachedSource, trim
from avgtasks.storage.remote import Remote
from avgtasks.storage.scratch import Scratch
from avgtasks.storage.source import Slice, Source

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

    def open(self, remote: Remote, address: str) -> Source:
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

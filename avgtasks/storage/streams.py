"""Reading a remote file through memory, a little ahead of its readers, when the cache is full.

Nothing here depends on how the file is read: bytes that were dropped are downloaded again.
"""

import bisect
import itertools
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from contextlib import suppress

from avgtasks.storage.remote import PIECE_BYTES
from avgtasks.storage.source import Extent

# Downloads from a start to an end, in pieces of PIECE_BYTES.
Download = Callable[[int, int], list[bytes]]

# The memory that all of a run's streams share.
BUFFER_BYTES = 256 * 2**20
# The largest request's latency is small beside its transfer.
REQUEST_BYTES, _SMALLEST_REQUEST = 16 * 2**20, 2**16
# A stream needs the request that is being read and the next. Threads also lag and lead a little.
_REQUESTS_HELD = 4
# Ranges that lie this close are fetched together, with the bytes between them.
_GAP_BYTES = 2**16


class _Request:
    """A range of one stream. The first thread that asks for its bytes downloads them."""

    def __init__(self, stream: "Stream", start: int, end: int) -> None:
        self.stream, self.start, self.end = stream, start, end
        self.was_read = False
        self._lock = threading.Lock()
        self._pieces: list[bytes] | None = None

    def pieces(self) -> list[bytes]:
        with self._lock:
            self._pieces = self._pieces or self.stream.download(self.start, self.end)
            return self._pieces

    def prefetch(self) -> None:
        if self in self.stream.requests:  # or else it was dropped while it waited
            with suppress(Exception):  # whoever needs these bytes reports the failure
                self.pieces()


class StreamBuffer:
    """The requests that a run's streams hold. The least recently used ones are dropped.

    `in_background` has another thread call a function. Hold `lock` for `use` and `request_bytes`.
    """

    def __init__(self, in_background: Callable[[Callable[[], None]], None]) -> None:
        self.in_background, self.lock = in_background, threading.Lock()
        self._requests: OrderedDict[_Request, None] = OrderedDict()
        self._bytes = 0
        self._streams: Counter[Stream] = Counter()

    def request_bytes(self) -> int:
        """Return the size of a request that leaves room for each file that is being read."""
        share = BUFFER_BYTES // (_REQUESTS_HELD * max(1, len(self._streams)))
        return max(_SMALLEST_REQUEST, min(share, REQUEST_BYTES))

    def use(self, request: _Request) -> None:
        """Hold a request as the most recently used."""
        if request not in self._requests:
            self._requests[request] = None
            self._bytes += request.end - request.start
            self._streams[request.stream] += 1
            request.stream.requests.append(request)
        self._requests.move_to_end(request)
        self._drop_down_to(BUFFER_BYTES)

    def clear(self) -> None:
        with self.lock:
            self._drop_down_to(0)

    def _drop_down_to(self, size: int) -> None:
        while self._bytes > size:
            oldest, _ = self._requests.popitem(last=False)
            self._bytes -= oldest.end - oldest.start
            oldest.stream.requests.remove(oldest)
            self._streams[oldest.stream] -= 1
            if not self._streams[oldest.stream]:
                del self._streams[oldest.stream]


class Stream:
    """One remote file. Reading from a request starts the next one, in the announced order."""

    def __init__(self, download: Download, buffer: StreamBuffer) -> None:
        self.download, self._buffer = download, buffer
        self.requests: list[_Request] = []
        # The announced ranges by their start, and for each the start of the one to be read next.
        self._extents: list[Extent] = []
        self._next_start: dict[Extent, int] = {}

    def expect(self, ranges: Iterable[Extent]) -> None:
        """Announce the ranges that will be read from now on, in their order."""
        in_order = _joined(dict.fromkeys(ranges))
        with self._buffer.lock:
            self._extents = sorted(in_order)
            self._next_start = {one: other[0] for one, other in itertools.pairwise(in_order)}

    def fill(self, offset: int, buffer: memoryview) -> None:
        """Fill a buffer with the bytes from an offset on."""
        while buffer:
            request = self._request_to_read(offset, len(buffer))
            index, skipped = divmod(offset - request.start, PIECE_BYTES)
            data = memoryview(request.pieces()[index])[skipped : skipped + len(buffer)]
            buffer[: len(data)] = data
            offset, buffer = offset + len(data), buffer[len(data) :]

    def _request_to_read(self, offset: int, length: int) -> _Request:
        """Return the request that holds an offset, and start the one after it."""
        with self._buffer.lock:
            if not self.requests:
                # No more than is asked for, until each file of the job has its share of the buffer.
                first = _Request(self, offset, offset + min(length, REQUEST_BYTES))
                self._buffer.use(first)
                first.was_read = True
                return first
            request = self._held_at(offset) or self._new_request(offset, length)
            self._buffer.use(request)
            was_read, request.was_read = request.was_read, True
            start = None if was_read else self._start_after(request)
            if start is not None and not self._held_at(start):
                self._buffer.use(following := self._new_request(start, 0))
                self._buffer.in_background(following.prefetch)
            return request

    def _held_at(self, offset: int) -> _Request | None:
        holding = (each for each in reversed(self.requests) if each.start <= offset < each.end)
        return next(holding, None)

    def _new_request(self, start: int, length: int) -> _Request:
        """Return a request of at least this length, and longer if more is announced there."""
        _, announced_end = self._extent_at(start)
        end = max(start + length, min(start + self._buffer.request_bytes(), announced_end))
        held_later = (each.start for each in self.requests if each.start > start)
        return _Request(self, start, min(end, start + REQUEST_BYTES, *held_later))

    def _start_after(self, request: _Request) -> int | None:
        extent = self._extent_at(request.start)
        return request.end if request.end < extent[1] else self._next_start.get(extent)

    def _extent_at(self, offset: int) -> Extent:
        """Return the announced range that holds an offset, or else an empty one."""
        at = bisect.bisect(self._extents, offset, key=lambda extent: extent[0]) - 1
        is_inside = at >= 0 and offset < self._extents[at][1]
        return self._extents[at] if is_inside else (offset, offset)


def _joined(ranges: Iterable[Extent]) -> list[Extent]:
    """Return ranges in their order, with each that goes on from the one before joined to it."""
    joined: list[Extent] = []
    for start, end in ranges:
        if joined and joined[-1][0] <= start <= joined[-1][1] + _GAP_BYTES:
            joined[-1] = joined[-1][0], max(joined[-1][1], end)
        elif end > start:
            joined.append((start, end))
    return joined

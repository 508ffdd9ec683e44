"""One object in a remote store, read by ranges and pinned to one version."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, TypeVar

import tenacity
import urllib3

from avgtasks.errors import ChangedError, UnavailableError, root_cause
from avgtasks.storage.failures import Calling, CutShort

T = TypeVar("T")
PIECE_BYTES = 2**20
# How long a store may take to accept a connection and to send more, and how often it is asked.
CONNECT_SECONDS, READ_SECONDS, ATTEMPTS = 5, 20, 3
_PAUSES = (0.2, 1.0, 3.0)
_BROKEN_BODY = ("IncompleteReadError", "ResponseStreamingError", "ReadTimeoutError")


class Remote(ABC):
    # Whether the store answers for a part of the object.
    ranges = True
    # When it was last written, by the store's clock; None where the store does not say.
    saved_at: float | None = None

    def __init__(self, name: str, size: int, calling: Calling) -> None:
        self.name, self.size, self._calling = name, size, calling

    @abstractmethod
    def current_version(self) -> str | None:
        """Ask the store for the object's version. This also learns the other attributes."""

    @abstractmethod
    def _get(self, start: int, end: int) -> tuple[str | None, Any]:
        """The version that answers, and a stream of the bytes."""

    def pieces(self, start: int, end: int, version: str | None) -> Iterator[bytes]:
        """The bytes from `start` to `end`, provided that the object still has this version."""
        answered, stream = self._get(start, end)
        with closing(stream):
            if answered != version:
                raise ChangedError.of(self.name)
            while start < end:
                wanted = min(PIECE_BYTES, end - start)
                if len(piece := read_up_to(stream, wanted)) < wanted:
                    raise CutShort(f"the reply ended at byte {start + len(piece):,} of {end:,}")
                start += wanted
                yield piece
            if read_up_to(stream, 1):
                raise ChangedError.of(self.name)

    def retrying(self, transfer: Callable[[], T], doing: str = "downloading") -> T:
        """Call `transfer`, and again if its reply is cut short."""
        retry = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(CutShort),
            wait=tenacity.wait_chain(*map(tenacity.wait_fixed, _PAUSES)),
            stop=tenacity.stop_after_attempt(len(_PAUSES) + 1),
            reraise=True,
        )
        try:
            with self._calling(f"{doing} {self.name}"):
                return retry(transfer)
        except CutShort as error:
            raise UnavailableError(
                f"The download of {self.name} keeps being cut short: {error}. "
                "Check the network and the store, then run again."
            ) from None


def read_up_to(stream: Any, count: int) -> bytes:
    """Read `count` bytes, or fewer if the stream ends in good order."""
    data = b""
    try:
        while len(data) < count and (more := stream.read(count - len(data))):
            data = data + more if data else more
    except Exception as error:
        lost = isinstance(error, urllib3.exceptions.HTTPError | ConnectionError | TimeoutError)
        if lost or type(error).__name__ in _BROKEN_BODY:
            raise CutShort(root_cause(error)) from None
        raise
    return data

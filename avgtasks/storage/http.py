"""An object behind HTTP, whose version is its ETag or its date."""

import re
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from datetime import timedelta
from email.utils import mktime_tz, parsedate_to_datetime, parsedate_tz
from typing import Any

import requests

from avgtasks.errors import ChangedError
from avgtasks.storage.failures import Calling, CutShort
from avgtasks.storage.remote import PIECE_BYTES, Remote, read_up_to

# Sends a streaming GET for the object with these headers.
Send = Callable[[dict[str, str]], requests.Response]
_DATE_RESOLUTION = timedelta(seconds=1)


class HttpObject(Remote):
    """`size` is None where no listing has given it."""

    def __init__(self, name: str, size: int | None, calling: Calling, send: Send) -> None:
        super().__init__(name, 1 if size is None else size, calling)
        self._send, self._is_listed = send, size is not None

    def current_version(self) -> str | None:
        response = self._request(0, min(self.size, 1))
        self.ranges = response.status_code == 206
        if total := re.search(r"/(\d+)$", response.headers.get("Content-Range", "")):
            self.size = int(total[1])
        self.saved_at = _seconds(response.headers.get("Last-Modified"))
        with closing(_Body(response)) as body:
            if self.ranges:
                read_up_to(body, 2)  # reading to the end keeps the connection for the next request
            elif not self._is_listed:
                self.size = _length(response.headers, body)
        if _may_change_unseen(response.headers):
            time.sleep(_DATE_RESOLUTION.total_seconds())
        version = self._version(response)
        # Ranges of an object whose version is unknown could come from two versions.
        self.ranges &= version is not None
        return version

    def _get(self, start: int, end: int) -> tuple[str | None, Any]:
        response = self._request(start, end)
        given = response.headers.get("Content-Range", "bytes 0-")
        if not given.startswith(f"bytes {start}-"):
            response.close()
            raise CutShort("the server sent another range than the one asked for")
        return self._version(response), _Body(response)

    def _request(self, start: int, end: int) -> requests.Response:
        headers = {"Accept-Encoding": "identity"}
        if self.ranges and end:
            headers["Range"] = f"bytes={start}-{end - 1}"
        response = self._send(headers)
        if response.status_code in (404, 416):
            raise ChangedError.of(self.name)
        response.raise_for_status()
        return response

    def _version(self, response: requests.Response) -> str | None:
        mark = response.headers.get("ETag") or response.headers.get("Last-Modified")
        return mark and f"{self.size}-{mark}"


class UnversionedObject(HttpObject):
    """An object whose replies say nothing of its version. It is asked for once, and whole."""

    ranges = False

    def current_version(self) -> None:
        return None

    def _version(self, response: requests.Response) -> None:
        return None


def _length(headers: Mapping[str, str], body: "_Body") -> int:
    """The size of a whole reply. Where its headers do not tell, it has to be read."""
    if "Content-Length" in headers and headers.get("Content-Encoding", "identity") == "identity":
        return int(headers["Content-Length"])
    return sum(map(len, iter(lambda: read_up_to(body, PIECE_BYTES), b"")))


def _seconds(date: str | None) -> float | None:
    """An HTTP date in seconds since 1970; None if it is missing or malformed."""
    parsed = parsedate_tz(date)
    return float(mktime_tz(parsed)) if parsed else None


def _may_change_unseen(headers: Mapping[str, str]) -> bool:
    """Whether a second write within the same second would keep the version."""
    if "ETag" in headers or not ("Last-Modified" in headers and "Date" in headers):
        return False
    modified, now = (parsedate_to_datetime(headers[key]) for key in ("Last-Modified", "Date"))
    return now - modified < _DATE_RESOLUTION


class _Body:
    def __init__(self, response: requests.Response) -> None:
        self._raw, self.close = response.raw, response.close

    def read(self, count: int) -> bytes:
        return self._raw.read(count, decode_content=True)

"""Files at `http://` and `https://` URLs, and the index pages by which servers show a folder.

A file's version is its ETag, or else its date.
"""

import re
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from email.utils import mktime_tz, parsedate_to_datetime, parsedate_tz
from html.parser import HTMLParser
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import urljoin

import requests
import urllib3

from avgtasks.errors import ChangedError
from avgtasks.storage.downloads import Downloads
from avgtasks.storage.failures import CallContext, TruncatedReplyError
from avgtasks.storage.remote import (
    ATTEMPTS,
    CONNECT_SECONDS,
    PIECE_BYTES,
    READ_SECONDS,
    Entry,
    RemoteObject,
    listed_folder,
    read_up_to,
)
from avgtasks.storage.source import Folder, Source
from avgtasks.utils import limits
from avgtasks.utils.progress import waiting_for

T = TypeVar("T")
# Sends a streaming GET for the object with these headers.
Send = Callable[[dict[str, str]], requests.Response]
_DATE_RESOLUTION = timedelta(seconds=1)
_BEYOND_THE_END = HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
_CONNECTIONS = 16
# The Hub counts requests in windows of five minutes.
_LONGEST_WAIT_SECONDS = 600
# How many of an index page's files are asked for their size at once.
_SIZING_THREADS = 4
_FIRST_BYTE = "bytes=0-0"
# A link to an entry of the same folder, as opposed to one that sorts the page or leads further.
_ENTRY_LINK = re.compile(r"[^/?#]+/?")


class HttpObject(RemoteObject):
    """A file that is read with HTTP range requests. `size` is None if no listing has given it."""

    def __init__(self, name: str, size: int | None, calling: CallContext, send: Send) -> None:
        super().__init__(name, 1 if size is None else size, calling)
        self._send, self._is_listed = send, size is not None

    def current_version(self) -> str | None:
        # The reply for the first byte shows whether ranges work, and gives the whole size.
        response = self._request(0, min(self.size, 1))
        self.ranges = response.status_code == HTTPStatus.PARTIAL_CONTENT
        if total := re.search(r"/(\d+)$", response.headers.get("Content-Range", "")):
            self.size = int(total[1])
        self.saved_at = _parse_date(response.headers.get("Last-Modified"))
        with closing(_Body(response)) as body:
            if self.ranges:
                read_up_to(body, 2)  # reading to the end keeps the connection for the next request
            elif not self._is_listed:
                self.size = _body_length(response.headers, body)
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
            raise TruncatedReplyError("the server sent another range than the one asked for")
        return self._version(response), _Body(response)

    def _request(self, start: int, end: int) -> requests.Response:
        headers = {"Accept-Encoding": "identity"}
        if self.ranges and end:
            headers["Range"] = f"bytes={start}-{end - 1}"
        response = self._send(headers)
        if response.status_code in (HTTPStatus.NOT_FOUND, _BEYOND_THE_END):
            raise ChangedError.of(self.name)
        response.raise_for_status()
        return response

    def _version(self, response: requests.Response) -> str | None:
        validator = response.headers.get("ETag") or response.headers.get("Last-Modified")
        return validator and f"{self.size}-{validator}"


class UnversionedObject(HttpObject):
    """An object whose replies say nothing of its version. It is asked for once, and whole."""

    ranges = False

    def current_version(self) -> None:
        return None

    def _version(self, response: requests.Response) -> None:
        return None


def _body_length(headers: Mapping[str, str], body: "_Body") -> int:
    """Return the size of a whole reply. If its headers do not tell, read it to the end."""
    is_compressed = headers.get("Content-Encoding", "identity") != "identity"
    if "Content-Length" in headers and not is_compressed:
        return int(headers["Content-Length"])
    length = 0
    while piece := read_up_to(body, PIECE_BYTES):
        length += len(piece)
    return length


def _parse_date(date: str | None) -> float | None:
    """Return an HTTP date in seconds since 1970, or None if it is missing or malformed."""
    parsed = parsedate_tz(date)
    return float(mktime_tz(parsed)) if parsed else None


def _may_change_unseen(headers: Mapping[str, str]) -> bool:
    """Whether the version is a date so recent that another write could still get the same one."""
    if "ETag" in headers or not ("Last-Modified" in headers and "Date" in headers):
        return False
    modified, now = (parsedate_to_datetime(headers[key]) for key in ("Last-Modified", "Date"))
    return now - modified < _DATE_RESOLUTION


class _Body:
    """A reply's body as a stream of decompressed bytes."""

    def __init__(self, response: requests.Response) -> None:
        self._raw, self.close = response.raw, response.close

    def read(self, count: int) -> bytes:
        return self._raw.read(count, decode_content=True)


def within_rate_limit(request: Callable[[], T]) -> T:
    """Return what a function returns. If a server says "too many requests", wait as it asks."""
    for _ in range(ATTEMPTS - 1):
        try:
            return request()
        except Exception as error:
            reply = getattr(error, "response", None)
            if reply is None or reply.status_code != HTTPStatus.TOO_MANY_REQUESTS:
                raise
            if (seconds := _seconds_to_wait(reply.headers)) > _LONGEST_WAIT_SECONDS:
                raise
        with waiting_for(f"a server's rate limit, {seconds:.0f} s"):
            time.sleep(seconds)
    return request()


def _seconds_to_wait(headers: Mapping[str, str]) -> float:
    """Return the wait that `Retry-After` asks for, or else `RateLimit`, as the Hub sends it."""
    if (after := headers.get("Retry-After", "")).isdecimal():
        return int(after)
    if date := _parse_date(after):
        return max(0, date - time.time())
    until_reset = re.search(r"\bt=(\d+)", headers.get("RateLimit", ""))
    # That number is rounded down.
    return int(until_reset[1]) + 1 if until_reset else 1


class WebClient:
    """An HTTP client that reuses its connections, retries a few times, and never waits for ever."""

    def __init__(self) -> None:
        retries = urllib3.Retry(
            total=ATTEMPTS - 1,
            backoff_factor=0.5,
            status_forcelist=(408, 500, 502, 503, 504),
            raise_on_status=False,
            respect_retry_after_header=False,
        )
        adapter = requests.adapters.HTTPAdapter(max_retries=retries, pool_maxsize=_CONNECTIONS)
        self._session = requests.Session()
        self._session.mount("http://", adapter)
        self._session.mount("https://", adapter)

    def get(self, url: str, headers: dict[str, str]) -> requests.Response:
        """Return a reply whose body is yet to be read. Raise if its status is an error."""
        return within_rate_limit(lambda: self._get_once(url, headers))

    def _get_once(self, url: str, headers: dict[str, str]) -> requests.Response:
        timeout = CONNECT_SECONDS, READ_SECONDS
        # Without an `auth`, requests would replace our Authorization by one from ~/.netrc.
        auth = (lambda request: request) if "authorization" in headers else None
        reply = self._session.get(url, headers=headers, auth=auth, stream=True, timeout=timeout)
        is_empty_file = reply.status_code == _BEYOND_THE_END and headers.get("Range") == _FIRST_BYTE
        if is_empty_file:
            reply.close()
            return self.get(url, {key: value for key, value in headers.items() if key != "Range"})
        if not reply.ok:
            reply.close()
            reply.raise_for_status()
        return reply


class Web:
    """The store for web servers. A URL is a file, unless it leads to an index page."""

    def __init__(self, downloads: Downloads, calling: CallContext) -> None:
        self._downloads, self._calling, self._client = downloads, calling, WebClient()

    def open(self, uri: str, name: str) -> Source | Folder:
        headers = {"Range": _FIRST_BYTE}
        with self._calling(f"opening {name}"), self._client.get(uri, headers) as reply:
            is_index = reply.url.endswith("/") and "html" in reply.headers.get("Content-Type", "")
        if is_index:
            return listed_folder(self, uri.rstrip("/"), name.rstrip("/"))
        return self.file(uri, name, None)

    def file(self, path: str, name: str, size: int | None) -> Source:
        return self._downloads.open(self._remote(path, name), path)

    def list(self, path: str, name: str) -> list[Entry]:
        """Return the files and folders that an index page links to."""
        links = _LinkParser()
        with self._calling(f"listing {name}"), self._client.get(f"{path}/", {}) as page:
            text = page.raw.read(limits.METADATA_BYTES, decode_content=True)
        links.feed(text.decode(errors="replace"))
        targets = (urljoin(page.url, link) for link in links.found)
        below = {url.removeprefix(page.url) for url in targets if url.startswith(page.url)}

        def entry(link: str) -> Entry:
            if link.endswith("/"):
                return readable_url(link[:-1]), None
            remote = self._remote(f"{path}/{link}", f"{name}/{readable_url(link)}")
            remote.retrying(remote.current_version)  # a page gives no exact size
            return readable_url(link), remote.size

        with ThreadPoolExecutor(_SIZING_THREADS) as pool:
            return list(pool.map(entry, filter(_ENTRY_LINK.fullmatch, below)))

    def _remote(self, url: str, name: str) -> HttpObject:
        return HttpObject(name, None, self._calling, lambda headers: self._client.get(url, headers))


def readable_url(url: str) -> str:
    """Return a URL with `epoch%3D2` as `epoch=2`, so that no escape is taken for a step."""
    path, mark, query = url.partition("?")
    return re.sub("%3[Dd]", "=", path).replace("%20", " ") + mark + query


class _LinkParser(HTMLParser):
    """A parser that collects the targets of a page's links."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.found += [value for key, value in attrs if (tag, key) == ("a", "href") and value]

"""Files at `http://` and `https://` URLs, and the index pages by which servers show a folder."""

import re
from concurrent.futures import ThreadPoolExecutor
from html.parser import HTMLParser
from urllib.parse import urljoin

import requests
import urllib3

from avgtasks.storage.downloads import Downloads
from avgtasks.storage.failures import Calling
from avgtasks.storage.http import HttpObject
from avgtasks.storage.remote import ATTEMPTS, CONNECT_SECONDS, READ_SECONDS
from avgtasks.storage.source import Folder, Source
from avgtasks.storage.tree import Entry, listed_folder
from avgtasks.utils import limits

_CONNECTIONS = 16
_SIZING_THREADS = 4


class WebClient:
    """Sends requests over kept connections, with a few retries and a bound on waiting."""

    def __init__(self) -> None:
        retries = urllib3.Retry(
            total=ATTEMPTS - 1,
            backoff_factor=0.5,
            status_forcelist=(408, 429, 500, 502, 503, 504),
            raise_on_status=False,
            respect_retry_after_header=False,
        )
        adapter = requests.adapters.HTTPAdapter(max_retries=retries, pool_maxsize=_CONNECTIONS)
        self._session = requests.Session()
        self._session.mount("http://", adapter)
        self._session.mount("https://", adapter)

    def get(self, url: str, headers: dict[str, str]) -> requests.Response:
        """A reply whose body is yet to be read. Raises if it is an error."""
        timeout = CONNECT_SECONDS, READ_SECONDS
        # Without an `auth`, requests would replace our Authorization by one from ~/.netrc.
        auth = (lambda request: request) if "authorization" in headers else None
        reply = self._session.get(url, headers=headers, auth=auth, stream=True, timeout=timeout)
        if reply.status_code == 416 and headers.get("Range") == "bytes=0-0":  # an empty file
            reply.close()
            return self.get(url, {key: value for key, value in headers.items() if key != "Range"})
        if not reply.ok:
            reply.close()
            reply.raise_for_status()
        return reply


class Web:
    """A URL is a file, unless it leads to a page whose address ends in a slash."""

    def __init__(self, downloads: Downloads, calling: Calling) -> None:
        self._downloads, self._calling, self._client = downloads, calling, WebClient()

    def open(self, uri: str, name: str) -> Source | Folder:
        with self._calling(f"opening {name}"), self._client.get(uri, {"Range": "bytes=0-0"}) as got:
            is_index = got.url.endswith("/") and "html" in got.headers.get("Content-Type", "")
        if is_index:
            return listed_folder(self, uri.rstrip("/"), name.rstrip("/"))
        return self.file(uri, name, None)

    def file(self, path: str, name: str, size: int | None) -> Source:
        return self._downloads.open(self._remote(path, name), path)

    def list(self, path: str, name: str) -> list[Entry]:
        links = _Links()
        with self._calling(f"listing {name}"), self._client.get(f"{path}/", {}) as page:
            text = page.raw.read(limits.METADATA_BYTES, decode_content=True)
        links.feed(text.decode(errors="replace"))
        targets = (urljoin(page.url, link) for link in links.found)
        below = {url.removeprefix(page.url) for url in targets if url.startswith(page.url)}

        def entry(link: str) -> Entry:
            if link.endswith("/"):
                return readable(link[:-1]), None
            remote = self._remote(f"{path}/{link}", f"{name}/{readable(link)}")
            remote.retrying(remote.current_version)  # a page gives no exact size
            return readable(link), remote.size

        with ThreadPoolExecutor(_SIZING_THREADS) as pool:
            return list(pool.map(entry, filter(re.compile(r"[^/?#]+/?").fullmatch, below)))

    def _remote(self, url: str, name: str) -> HttpObject:
        return HttpObject(name, None, self._calling, lambda headers: self._client.get(url, headers))


def readable(url: str) -> str:
    """The same URL with `epoch%3D2` as `epoch=2`, so that the escapes are not taken for steps."""
    path, mark, query = url.partition("?")
    return re.sub("%3[Dd]", "=", path).replace("%20", " ") + mark + query


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.found += [value for key, value in attrs if (tag, key) == ("a", "href") and value]

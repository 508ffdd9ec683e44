"""Listing and reading the files in MLflow's artifact stores, by ranges wherever a store allows.

MLflow calls its client of one location in a store a repository. A file in one is read in the first
of these ways that works: from its bucket, through the server's artifact proxy, or as a whole.
"""

import logging
import os
import posixpath
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote

import requests
from mlflow.environment_variables import MLFLOW_S3_IGNORE_TLS

from avgtasks import storage
from avgtasks.errors import ChangedError, UnavailableError
from avgtasks.storage.disk import FileSource
from avgtasks.storage.downloads import Downloads
from avgtasks.storage.failures import CallContext, explained
from avgtasks.storage.http import HttpObject, UnversionedObject
from avgtasks.storage.remote import ATTEMPTS, CONNECT_SECONDS, READ_SECONDS, Entry, missing_error
from avgtasks.storage.scratch import Scratch, require_space
from avgtasks.storage.source import Source
from avgtasks.tracking import mlflow_private
from avgtasks.tracking.connection import Connection
from avgtasks.tracking.mlflow_private import PROXY_FILES, PROXY_PRESIGNED
from avgtasks.tracking.timeouts import transfer_seconds

_BUCKET_SCHEMES = ("s3", "r2", "b2", "gs", "wasbs", "abfss")
# Expired credentials give 400 on S3 and on Google's store, and an expired signature 403.
_MAY_HAVE_EXPIRED = (HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN)
# A firewall may drop requests to the bucket, and the run waits for this answer.
_BUCKET_PROBE_SECONDS = 5
_FIRST_BYTE = {"Range": "bytes=0-0"}


def calling_location(connection: Connection, location: str) -> CallContext:
    """Return the context for calls to the store at a location.

    It reports a bucket's failure as the bucket's, and not as the tracking server's.
    """
    scheme = storage.scheme_of(location)
    is_bucket = scheme in _BUCKET_SCHEMES

    @contextmanager
    def calling(doing: str) -> Iterator[None]:
        with connection.calling(doing), explained(scheme, doing) if is_bucket else nullcontext():
            yield

    return calling


@dataclass
class ProxyFeatures:
    """What a run has learnt about one server's proxy from its first file. None means unknown."""

    signs_urls: bool | None = None
    # Whether the proxy itself gives a file the same ETag each time.
    has_versions: bool | None = None
    # Files are opened side by side, and each probe may cost the server a whole file.
    lock: threading.Lock = field(default_factory=threading.Lock)


class Repository:
    """The files below one location in an artifact store.

    `client` is MLflow's, and has the credentials that MLflow found. `proxies` holds what this run
    has learnt about each server.
    """

    def __init__(
        self,
        client: Any,
        calling: CallContext,
        downloads: Downloads,
        scratch: Scratch,
        proxies: dict[str, ProxyFeatures],
    ) -> None:
        self.client, self.calling, self.scratch = client, calling, scratch
        self._downloads, self._proxies = downloads, proxies

    def list(self, path: str, name: str) -> list[Entry]:
        """Return the name and size of each entry in a folder. A subfolder's size is None."""
        with self.calling(f"listing {name}"):
            listed = self.client.list_artifacts(path or None)
        entries = []
        for info in listed:
            size = None if info.is_dir else info.file_size or 0
            entries.append((posixpath.basename(info.path.rstrip("/")), size))
        return entries

    def file(self, path: str, name: str, size: int | None) -> Source:
        """Open a file. `name` is what messages call it, and `size` is None if it is not known."""
        root = self.client.artifact_uri
        if remote := mlflow_private.object_in_bucket(self.client, path, name, self.calling):
            return self._downloads.open(remote, f"{root}/{path}")
        if size is None:  # only a listing tells whether there is such a file
            folder, _, file_name = path.rpartition("/")
            size = dict(self.list(folder, name.rpartition("/")[0])).get(file_name)
        if size is None:
            raise missing_error(name)
        if not mlflow_private.is_behind_proxy(self.client):
            return _WholeDownload(self, path, name, size)
        proxied = _ProxiedFile(root, path, name, size, self._proxies)
        with self.calling(f"opening {name}"):
            kind = HttpObject if proxied.has_versions() else UnversionedObject
        return self._downloads.open(kind(name, size, self.calling, proxied.send), f"{root}/{path}")


class _WholeDownload(Source):
    """A file that is downloaded whole, because its store offers neither ranges nor a version."""

    def __init__(self, repository: Repository, path: str, name: str, size: int) -> None:
        self._repository, self._path = repository, path
        self.name, self.size = name, size
        self._lock = threading.Lock()
        self._file: Source | None = None

    def fill(self, offset: int, buffer: memoryview) -> None:
        with self._lock:
            self._file = self._file or self._download()
        self._file.fill(offset, buffer)

    def _download(self) -> Source:
        folder = self._repository.scratch.new_folder()
        require_space(folder, self.size, "for a download")
        with self._repository.calling(f"downloading {self.name}"):
            path = Path(self._repository.client.download_artifacts(self._path, folder))
        file = FileSource(path, self.name)
        if file.size != self.size:
            raise UnavailableError(
                f"The download of {self.name} has {file.size:,} bytes, not {self.size:,}. "
                "It was cut short or overwritten; run again."
            )
        return file


class _ProxiedFile:
    """The requests for one file behind MLflow's artifact proxy.

    A proxy over a local folder has ranges and ETags. Over another store, it fetches the whole file
    for each request, and any ETag is that copy's. But it may hand out a presigned URL of the file
    in its bucket, and that has both.
    """

    def __init__(
        self, root: str, path: str, name: str, size: int, proxies: dict[str, ProxyFeatures]
    ) -> None:
        self._server, _, folder = root.partition(PROXY_FILES)
        self._path, self._name, self._size = f"{folder}/{quote(path)}", name, size
        self._features = proxies.setdefault(self._server, ProxyFeatures())
        # The proxy's reply: a `url`, and perhaps `headers` to send with it.
        self._presigned: dict[str, Any] | None = None

    def has_versions(self) -> bool:
        """Whether the file can be read in parts, and recognised in a later run."""
        features = self._features
        if self._presigned or self._presign():
            return True
        with features.lock:
            if features.has_versions is None:
                first = self._etag()
                features.has_versions = first is not None and first == self._etag()
            return features.has_versions

    def send(self, headers: dict[str, str]) -> requests.Response:
        """Request the file from its bucket if that is possible, or else from the proxy."""
        if presigned := self._presigned or self._presign():
            response = _get_presigned(presigned, headers)
            if response.status_code not in _MAY_HAVE_EXPIRED:
                return response
            response.close()
            if presigned := self._presign():
                return _get_presigned(presigned, headers)
        timeout = transfer_seconds()
        return self._get(PROXY_FILES, extra_headers=headers, stream=True, timeout=timeout)

    def _etag(self) -> str | None:
        with self.send(dict(_FIRST_BYTE) if self._size else {}) as response:
            if response.status_code == HTTPStatus.NOT_FOUND:
                raise ChangedError.of(self._name)
            response.raise_for_status()
            return response.headers.get("ETag") or response.headers.get("Last-Modified")

    def _get(self, endpoint: str, **options: Any) -> requests.Response:
        return mlflow_private.get_from_server(self._server, endpoint + self._path, **options)

    def _presign(self) -> dict[str, Any] | None:
        """Ask for a new presigned URL. Return None if this server gives none that works here."""
        signs_urls = self._features.signs_urls
        if signs_urls is False or _presigning_is_turned_off():
            return None
        response = self._get(PROXY_PRESIGNED)
        if response.status_code == HTTPStatus.NOT_FOUND and signs_urls:
            raise ChangedError.of(self._name)
        presigned = response.json() if response.ok else None
        if signs_urls is None:
            signs_urls = self._features.signs_urls = bool(presigned and _is_reachable(presigned))
        self._presigned = presigned if signs_urls else None
        return self._presigned


def _get_presigned(presigned: dict[str, Any], headers: dict[str, str]) -> requests.Response:
    return mlflow_private.get_from_bucket(
        presigned.get("url", ""),
        headers=headers | (presigned.get("headers") or {}),
        stream=True,
        timeout=(CONNECT_SECONDS, READ_SECONDS),
        max_retries=ATTEMPTS,
        verify=not MLFLOW_S3_IGNORE_TLS.get(),
    )


def _presigning_is_turned_off() -> bool:
    return os.environ.get("MLFLOW_ENABLE_PROXY_MULTIPART_DOWNLOAD", "").lower() in ("false", "0")


def _is_reachable(presigned: dict[str, Any]) -> bool:
    """Whether the bucket answers. A client may be allowed to reach only the proxy."""
    options: dict[str, Any] = {
        "headers": _FIRST_BYTE | (presigned.get("headers") or {}),
        "timeout": _BUCKET_PROBE_SECONDS,
        "verify": not MLFLOW_S3_IGNORE_TLS.get(),
    }
    with (
        suppress(requests.RequestException),
        requests.get(presigned["url"], stream=True, **options) as reply,
    ):
        has_no_first_byte = reply.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
        if reply.ok or has_no_first_byte:
            return True
    logging.getLogger("avgtasks").warning(
        "The bucket behind MLflow cannot be reached from here, so whole files come through MLflow."
    )
    return False

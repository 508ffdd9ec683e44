"""One object in a remote store, read by ranges and pinned to one version."""

import logging
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from datetime import timedelta
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar
from urllib.parse import quote

import requests
import urllib3
from mlflow.environment_variables import (
    MLFLOW_S3_IGNORE_TLS,
)
from mlflow.store.artifact.http_artifact_repo import HttpArtifactRepository
from mlflow.store.artifact.s3_artifact_repo import S3ArtifactRepository
from mlflow.utils.credentials import get_default_host_creds
from mlflow.utils.request_utils import cloud_storage_http_request
from mlflow.utils.rest_utils import http_request

from avgtasks.errors import ChangedError, UnavailableError, redact
from avgtasks.tracking.connection import explained, root_cause

T = TypeVar("T")
PIECE_BYTES = 2**20
_PAUSES = (0.2, 1.0, 3.0)
_DATE_RESOLUTION = timedelta(seconds=1)
_SERVICE = "/api/2.0/mlflow-artifacts"
_BROKEN_BODY = ("IncompleteReadError", "ResponseStreamingError", "ReadTimeoutError")
# By server; learnt from its first object.
_signing_helps: dict[str, bool] = {}


class CutShort(Exception):
    """A reply ended early. MLflow retries a request that fails, but not a body that does."""


class Remote(ABC):
    ranges = True

    def __init__(self, name: str, size: int) -> None:
        self.name, self.size = name, size

    @abstractmethod
    def current_version(self) -> str | None:
        """Ask the store; this also learns `size` and `ranges`."""

    @abstractmethod
    def _get(self, start: int, end: int) -> tuple[str | None, Any]:
        """The version that answers, and a stream of the bytes."""

    def pieces(self, start: int, end: int, version: str | None) -> Iterator[bytes]:
        answered, stream = self._get(start, end)
        with closing(stream):
            if answered != version:
                raise ChangedError.of(self.name)
            while start < end:
                wanted = min(PIECE_BYTES, end - start)
                if len(piece := _read(stream, wanted)) < wanted:
                    raise CutShort(f"the reply ended at byte {start + len(piece):,} of {end:,}")
                start += wanted
                yield piece
            if _read(stream, 1):
                raise ChangedError.of(self.name)

    def retrying(self, transfer: Callable[[], T]) -> T:
        with explained(f"downloading {self.name}"):
            for pause in _PAUSES:
                try:
                    return transfer()
                except CutShort:
                    time.sleep(pause)
            try:
                return transfer()
            except CutShort as error:
                raise UnavailableError(
                    redact(
                        f"The download of {self.name} keeps being cut short: {error}. "
                        "Check the network and the store, then run again."
                    )
                ) from None


def _read(stream: Any, count: int) -> bytes:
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


class _Http(Remote):
    """Through the artifact proxy, or by the presigned URL that it hands out."""

    def __init__(self, repository: Any, path: str, name: str, size: int) -> None:
        super().__init__(name, size)
        server, _, root = repository.artifact_uri.partition(f"{_SERVICE}/artifacts")
        self._server, self._path = server, f"{root}/{quote(path)}"
        self._signed: dict[str, Any] | None = None

    def _call(self, kind: str, **options: Any) -> requests.Response:
        credentials = get_default_host_creds(self._server)
        endpoint = f"{_SERVICE}/{kind}{self._path}"
        response: requests.Response = http_request(credentials, endpoint, "GET", **options)
        return response

    def _sign(self) -> None:
        """Over a bucket the proxy has no ranges and no ETag, but it can sign a URL that has."""
        if _signing_helps.get(self._server) is False or _signing_is_turned_off():
            return
        response = self._call("presigned")
        if response.status_code == 404 and _signing_helps.get(self._server):
            raise ChangedError.of(self.name)
        self._signed = response.json() if response.ok else None
        if self._server not in _signing_helps:
            _signing_helps[self._server] = bool(self._signed and _reachable(self._signed))
        if not _signing_helps[self._server]:
            self._signed = None

    def _request(self, start: int, end: int) -> requests.Response:
        headers = {"Accept-Encoding": "identity"}
        if self.ranges and end:
            headers["Range"] = f"bytes={start}-{end - 1}"
        if self._signed and (response := self._signed_request(headers)).status_code == 403:
            self._sign()  # the URL has expired
            response = self._signed_request(headers)
        elif not self._signed:
            response = self._call("artifacts", extra_headers=headers, stream=True)
        if response.status_code in (404, 416):
            raise ChangedError.of(self.name)
        response.raise_for_status()
        return response

    def _signed_request(self, headers: dict[str, str]) -> requests.Response:
        signed = self._signed or {}
        response: requests.Response = cloud_storage_http_request(
            "get",
            signed.get("url"),
            headers=headers | (signed.get("headers") or {}),
            stream=True,
            verify=not MLFLOW_S3_IGNORE_TLS.get(),
        )
        return response

    def current_version(self) -> str | None:
        if not self._signed:
            self._sign()
        response = self._request(0, min(self.size, 1))
        self.ranges = response.status_code == 206
        if total := re.search(r"/(\d+)$", response.headers.get("Content-Range", "")):
            self.size = int(total[1])
        with closing(_Body(response)) as body:
            if self.ranges:
                _read(body, 2)  # reading to the end keeps the connection for the next request
        if _may_change_unseen(response.headers):
            time.sleep(_DATE_RESOLUTION.total_seconds())
        version = self._version(response)
        # Ranges of an object whose version is unknown could come from two versions.
        self.ranges &= version is not None
        return version

    def _version(self, response: requests.Response) -> str | None:
        mark = response.headers.get("ETag") or response.headers.get("Last-Modified")
        return mark and f"{self.size}-{mark}"

    def _get(self, start: int, end: int) -> tuple[str | None, Any]:
        response = self._request(start, end)
        given = response.headers.get("Content-Range", "bytes 0-")
        if not given.startswith(f"bytes {start}-"):
            response.close()
            raise CutShort("the server sent another range than the one asked for")
        return self._version(response), _Body(response)


def _signing_is_turned_off() -> bool:
    return os.environ.get("MLFLOW_ENABLE_PROXY_MULTIPART_DOWNLOAD", "").lower() in ("false", "0")


def _reachable(signed: dict[str, Any]) -> bool:
    """A client may be allowed to reach the proxy and not the bucket behind it."""
    headers = {"Range": "bytes=0-0", **(signed.get("headers") or {})}
    verify = not MLFLOW_S3_IGNORE_TLS.get()
    with (
        suppress(requests.RequestException),
        requests.get(
            signed["url"], headers=headers, stream=True, timeout=5, verify=verify
        ) as reply,
    ):
        if reply.ok or reply.status_code == 416:  # an empty object has no first byte
            return True
    logging.getLogger("avgtasks").warning(
        "The bucket behind MLflow cannot be reached from here, so whole files come through MLflow."
    )
    return False


def _may_change_unseen(headers: Any) -> bool:
    """Without an ETag, a second write within the same second would keep the version."""
    if "ETag" in headers or not ("Last-Modified" in headers and "Date" in headers):
        return False
    modified, now = (parsedate_to_datetime(headers[key]) for key in ("Last-Modified", "Date"))
    return now - modified < _DATE_RESOLUTION


class _Body:
    def __init__(self, response: requests.Response) -> None:
        self._raw, self.close = response.raw, response.close

    def read(self, count: int) -> bytes:
        return self._raw.read(count, decode_content=True)


class _S3(Remote):
    def __init__(self, repository: Any, path: str, name: str, size: int) -> None:
        super().__init__(name, size)
        bucket, root = repository.parse_s3_compliant_uri(repository.artifact_uri)
        self._client = repository._get_s3_client
        self._object = {"Bucket": bucket, "Key": f"{root.rstrip('/')}/{path}".lstrip("/")}

    def current_version(self) -> str | None:
        head = self._client().head_object(**self._object)
        self.size = head["ContentLength"]
        return f"{self.size}-{head['ETag']}"

    def _get(self, start: int, end: int) -> tuple[str | None, Any]:
        reply = self._client().get_object(**self._object, Range=f"bytes={start}-{end - 1}")
        return f"{self.size}-{reply['ETag']}", reply["Body"]


def remote_object(repository: Any, path: str, name: str, size: int) -> Remote | None:
    """None for a store that only MLflow's own client can read."""
    if isinstance(repository, HttpArtifactRepository) and _SERVICE in repository.artifact_uri:
        return _Http(repository, path, name, size)
    if type(repository) is S3ArtifactRepository:
        return _S3(repository, path, name, size)
    return None

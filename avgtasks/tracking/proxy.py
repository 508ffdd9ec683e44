"""Reading through MLflow's artifact proxy, or by the presigned URLs that it hands out."""

import logging
import os
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import requests
from mlflow.environment_variables import MLFLOW_S3_IGNORE_TLS
from mlflow.utils.credentials import get_default_host_creds
from mlflow.utils.request_utils import cloud_storage_http_request
from mlflow.utils.rest_utils import http_request

from avgtasks.errors import ChangedError
from avgtasks.storage.remote import ATTEMPTS, CONNECT_SECONDS, READ_SECONDS
from avgtasks.storage.uris import MLFLOW_PROXY as SERVICE
from avgtasks.tracking.timeouts import transfer_seconds

# Expired credentials give 400 on S3 and on Google's store, and an expired signature 403.
_MAY_HAVE_EXPIRED = (400, 403)


@dataclass
class Abilities:
    """What a run has learnt about one server, from its first file. None is not known yet."""

    signs_urls: bool | None = None
    # Whether the proxy itself gives a file the same ETag each time.
    has_versions: bool | None = None
    # Files are opened side by side, and each question may cost the server a whole file.
    learning: threading.Lock = field(default_factory=threading.Lock)


class ProxiedFile:
    """Sends the requests for one file.

    A proxy over a local folder has ranges and ETags. Over another store it fetches the whole file
    for each request, and any ETag is that copy's; but it may sign a URL that has both.
    """

    def __init__(
        self, root: str, path: str, name: str, size: int, servers: dict[str, Abilities]
    ) -> None:
        self._server, _, folder = root.partition(f"{SERVICE}/artifacts")
        self._path, self._name, self._size = f"{folder}/{quote(path)}", name, size
        self._abilities = servers.setdefault(self._server, Abilities())
        self._signed: dict[str, Any] | None = None

    def has_versions(self) -> bool:
        """Whether the file can be read in parts, and recognised in a later run."""
        abilities = self._abilities
        if self._signed or self._sign():
            return True
        with abilities.learning:
            if abilities.has_versions is None:
                first = self._etag()
                abilities.has_versions = first is not None and first == self._etag()
            return abilities.has_versions

    def send(self, headers: dict[str, str]) -> requests.Response:
        if signed := self._signed or self._sign():
            response = _get_signed(signed, headers)
            if response.status_code not in _MAY_HAVE_EXPIRED:
                return response
            response.close()
            if signed := self._sign():
                return _get_signed(signed, headers)
        timeout = transfer_seconds()
        return self._call("artifacts", extra_headers=headers, stream=True, timeout=timeout)

    def _etag(self) -> str | None:
        with self.send({"Range": "bytes=0-0"} if self._size else {}) as response:
            if response.status_code == 404:
                raise ChangedError.of(self._name)
            response.raise_for_status()
            return response.headers.get("ETag") or response.headers.get("Last-Modified")

    def _call(self, kind: str, **options: Any) -> requests.Response:
        credentials = get_default_host_creds(self._server)
        endpoint = f"{SERVICE}/{kind}{self._path}"
        response: requests.Response = http_request(credentials, endpoint, "GET", **options)
        return response

    def _sign(self) -> dict[str, Any] | None:
        helps = self._abilities.signs_urls
        if helps is False or _signing_is_turned_off():
            return None
        response = self._call("presigned")
        if response.status_code == 404 and helps:
            raise ChangedError.of(self._name)
        signed = response.json() if response.ok else None
        if helps is None:
            helps = self._abilities.signs_urls = bool(signed and _reachable(signed))
        self._signed = signed if helps else None
        return self._signed


def _get_signed(signed: dict[str, Any], headers: dict[str, str]) -> requests.Response:
    response: requests.Response = cloud_storage_http_request(
        "get",
        signed.get("url"),
        headers=headers | (signed.get("headers") or {}),
        stream=True,
        timeout=(CONNECT_SECONDS, READ_SECONDS),
        max_retries=ATTEMPTS,
        verify=not MLFLOW_S3_IGNORE_TLS.get(),
    )
    return response


def _signing_is_turned_off() -> bool:
    return os.environ.get("MLFLOW_ENABLE_PROXY_MULTIPART_DOWNLOAD", "").lower() in ("false", "0")


def _reachable(signed: dict[str, Any]) -> bool:
    """Whether the bucket answers. A client may be allowed to reach only the proxy."""
    headers = {"Range": "bytes=0-0", **(signed.get("headers") or {})}
    options: dict[str, Any] = {"timeout": 5, "verify": not MLFLOW_S3_IGNORE_TLS.get()}
    with (
        suppress(requests.RequestException),
        requests.get(signed["url"], headers=headers, stream=True, **options) as reply,
    ):
        if reply.ok or reply.status_code == 416:  # an empty object has no first byte
            return True
    logging.getLogger("avgtasks").warning(
        "The bucket behind MLflow cannot be reached from here, so whole files come through MLflow."
    )
    return False

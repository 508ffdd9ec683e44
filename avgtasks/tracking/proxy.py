"""Reading through MLflow's artifact proxy, or by the presigned URLs that it hands out."""

import logging
import os
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import requests
from mlflow.environment_variables import MLFLOW_S3_IGNORE_TLS
from mlflow.utils.credentials import get_default_host_creds
from mlflow.utils.request_utils import cloud_storage_http_request
from mlflow.utils.rest_utils import http_request

from avgtasks.errors import ChangedError
from avgtasks.storage.uris import MLFLOW_PROXY as SERVICE


class ProxiedFile:
    """Sends the requests for one file.

    Over a bucket the proxy has no ranges and no ETag, but it can sign a URL that has both.
    `signing_helps` says by server whether that works, and is learnt from its first file.
    """

    def __init__(self, root: str, path: str, name: str, signing_helps: dict[str, bool]) -> None:
        self._server, _, folder = root.partition(f"{SERVICE}/artifacts")
        self._path, self._name = f"{folder}/{quote(path)}", name
        self._signing_helps = signing_helps
        self._signed: dict[str, Any] | None = None

    def send(self, headers: dict[str, str]) -> requests.Response:
        if signed := self._signed or self._sign():
            response = _get_signed(signed, headers)
            if response.status_code != 403:
                return response
            if signed := self._sign():  # the URL had expired
                return _get_signed(signed, headers)
        return self._call("artifacts", extra_headers=headers, stream=True)

    def _call(self, kind: str, **options: Any) -> requests.Response:
        credentials = get_default_host_creds(self._server)
        endpoint = f"{SERVICE}/{kind}{self._path}"
        response: requests.Response = http_request(credentials, endpoint, "GET", **options)
        return response

    def _sign(self) -> dict[str, Any] | None:
        helps = self._signing_helps.get(self._server)
        if helps is False or _signing_is_turned_off():
            return None
        response = self._call("presigned")
        if response.status_code == 404 and helps:
            raise ChangedError.of(self._name)
        signed = response.json() if response.ok else None
        if helps is None:
            helps = self._signing_helps[self._server] = bool(signed and _reachable(signed))
        self._signed = signed if helps else None
        return self._signed


def _get_signed(signed: dict[str, Any], headers: dict[str, str]) -> requests.Response:
    response: requests.Response = cloud_storage_http_request(
        "get",
        signed.get("url"),
        headers=headers | (signed.get("headers") or {}),
        stream=True,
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

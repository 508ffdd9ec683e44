"""MLflow's clients of its artifact stores, as trees of files that are read by ranges."""

import logging
import os
import posixpath
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

import requests
from mlflow.environment_variables import MLFLOW_S3_IGNORE_TLS
from mlflow.store.artifact.azure_blob_artifact_repo import AzureBlobArtifactRepository
from mlflow.store.artifact.azure_data_lake_artifact_repo import AzureDataLakeArtifactRepository
from mlflow.store.artifact.gcs_artifact_repo import GCSArtifactRepository
from mlflow.store.artifact.http_artifact_repo import HttpArtifactRepository
from mlflow.store.artifact.s3_artifact_repo import S3ArtifactRepository
from mlflow.utils.credentials import get_default_host_creds
from mlflow.utils.request_utils import cloud_storage_http_request
from mlflow.utils.rest_utils import http_request

from avgtasks import storage
from avgtasks.errors import ChangedError, UnavailableError
from avgtasks.storage import uris
from avgtasks.storage.disk import FileSource
from avgtasks.storage.downloads import Downloads
from avgtasks.storage.failures import CallContext, explained
from avgtasks.storage.http import HttpObject, UnversionedObject
from avgtasks.storage.object_stores import AzureObject, GcsObject, S3Object
from avgtasks.storage.remote import (
    ATTEMPTS,
    CONNECT_SECONDS,
    READ_SECONDS,
    Entry,
    RemoteObject,
    missing_error,
)
from avgtasks.storage.scratch import Scratch, require_space
from avgtasks.storage.source import Source
from avgtasks.storage.uris import MLFLOW_PROXY as SERVICE
from avgtasks.tracking.connection import Connection
from avgtasks.tracking.timeouts import transfer_seconds

_BUCKETS = ("s3", "r2", "b2", "gs", "wasbs", "abfss")


def calling_location(connection: Connection, location: str) -> CallContext:
    """How to call the store at a location. A bucket's failure is not the tracking server's."""
    scheme = storage.scheme_of(location)

    @contextmanager
    def calling(doing: str) -> Iterator[None]:
        is_bucket = scheme in _BUCKETS
        with connection.calling(doing), explained(scheme, doing) if is_bucket else nullcontext():
            yield

    return calling


class Repository:
    """The files below one location. `client` is MLflow's, and has the credentials that it found.

    `proxies` is what this run has learnt about each proxy.
    """

    def __init__(
        self,
        client: Any,
        calling: CallContext,
        downloads: Downloads,
        scratch: Scratch,
        proxies: dict[str, "Abilities"],
    ) -> None:
        self.client, self.calling, self.scratch = client, calling, scratch
        self._downloads, self._proxies = downloads, proxies

    def list(self, path: str, name: str) -> list[Entry]:
        with self.calling(f"listing {name}"):
            listed = self.client.list_artifacts(path or None)
        return [
            (
                posixpath.basename(info.path.rstrip("/")),
                None if info.is_dir else info.file_size or 0,
            )
            for info in listed
        ]

    def file(self, path: str, name: str, size: int | None) -> Source:
        root = self.client.artifact_uri
        if remote := self._in_bucket(path, name):
            return self._downloads.open(remote, f"{root}/{path}")
        if size is None:  # only a listing tells whether there is such a file
            folder, _, last = path.rpartition("/")
            size = dict(self.list(folder, name.rpartition("/")[0])).get(last)
        if size is None:
            raise missing_error(name)
        if isinstance(self.client, HttpArtifactRepository) and uris.MLFLOW_PROXY in root:
            proxied = ProxiedFile(root, path, name, size, self._proxies)
            with self.calling(f"opening {name}"):
                kind = HttpObject if proxied.has_versions() else UnversionedObject
            remote = kind(name, size, self.calling, proxied.send)
            return self._downloads.open(remote, f"{root}/{path}")
        return _WholeDownload(self, path, name, size)

    def _in_bucket(self, path: str, name: str) -> RemoteObject | None:
        """The object, if MLflow's client of this store holds one that reads ranges."""
        mlflows, calling = self.client, self.calling
        if type(mlflows) is S3ArtifactRepository:
            bucket, folder = mlflows.parse_s3_compliant_uri(mlflows.artifact_uri)
            return S3Object(name, 0, calling, mlflows._get_s3_client, bucket, _key(folder, path))
        if type(mlflows) is GCSArtifactRepository:
            bucket, folder = mlflows.parse_gcs_uri(mlflows.artifact_uri)
            return GcsObject(name, calling, mlflows.client.bucket(bucket), _key(folder, path))
        if type(mlflows) is AzureBlobArtifactRepository:
            container, _, folder, _ = mlflows.parse_wasbs_uri(mlflows.artifact_uri)
            blob = mlflows.client.get_blob_client(container, _key(folder, path))
            return AzureObject(name, calling, blob.get_blob_properties, blob.download_blob)
        if type(mlflows) is AzureDataLakeArtifactRepository:
            file = mlflows.fs_client.get_file_client(_key(mlflows.base_data_lake_directory, path))
            return AzureObject(name, calling, file.get_file_properties, file.download_file)
        return None


def _key(folder: str, path: str) -> str:
    return f"{folder.rstrip('/')}/{path}".lstrip("/")


class _WholeDownload(Source):
    """A file in a store that offers MLflow's client neither ranges nor a version."""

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

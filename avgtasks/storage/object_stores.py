"""Objects in S3, Google Cloud Storage and Azure, each read with its vendor's client.

S3 is a store of its own. The other two serve MLflow's artifacts, with the clients that MLflow has
made; a `gs://` or `az://` URI that a user gives goes through fsspec.
"""

import importlib
import io
import json
import os
import re
import threading
from collections.abc import Callable
from typing import Any

from avgtasks.errors import InputError
from avgtasks.storage.downloads import Downloads
from avgtasks.storage.failures import CallContext
from avgtasks.storage.remote import (
    ATTEMPTS,
    CONNECT_SECONDS,
    READ_SECONDS,
    Entry,
    RemoteObject,
    missing_error,
    open_in,
)
from avgtasks.storage.source import Folder, Source

_S3_URI = re.compile(r"(?i)s3[an]?://(?P<bucket>[\w.-]+)(?:/(?P<key>.*))?", re.S)
_CONNECTIONS = 16
# Of the arguments that MLflow uploads with, those that a listing and a read need too.
_FOR_LISTS = ("RequestPayer",)
_FOR_READS = (*_FOR_LISTS, "SSECustomerAlgorithm", "SSECustomerKey", "SSECustomerKeyMD5")


class S3:
    """The store for `s3://BUCKET/KEY`. A key is literal, as it is for the AWS command line."""

    def __init__(self, downloads: Downloads, calling: CallContext) -> None:
        self.downloads, self.calling = downloads, calling
        self._lock = threading.Lock()
        self._client: Any = None

    def open(self, uri: str, name: str) -> Source | Folder:
        if not (match := _S3_URI.fullmatch(uri)):
            raise InputError(
                f"{name} names no bucket. Write s3://BUCKET/PATH, with any keys in "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        return open_in(_S3Bucket(self, match["bucket"]), match["key"] or "", name)

    def client(self) -> Any:
        """Return boto3's client. Call this inside `calling`, which sets the credentials."""
        with self._lock:
            self._client = self._client or _new_s3_client()
            return self._client


def _new_s3_client() -> Any:
    """Return a client with AWS's own configuration, plus what MLflow's settings add to it."""
    import boto3
    from botocore import UNSIGNED
    from botocore.config import Config

    options: dict[str, Any] = {"connect_timeout": CONNECT_SECONDS, "read_timeout": READ_SECONDS}
    if "AWS_MAX_ATTEMPTS" not in os.environ:
        options["retries"] = {"total_max_attempts": ATTEMPTS}
    if style := os.environ.get("MLFLOW_BOTO_CLIENT_ADDRESSING_STYLE"):
        options["s3"] = {"addressing_style": style}
    if signature := os.environ.get("MLFLOW_EXPERIMENTAL_S3_SIGNATURE_VERSION"):
        options["signature_version"] = UNSIGNED if signature.lower() == "unsigned" else signature
    ignores_tls = os.environ.get("MLFLOW_S3_IGNORE_TLS", "").lower() in ("true", "1")
    # boto3's default session would keep the first credentials that it finds, for every run.
    return boto3.Session().client(
        "s3",
        endpoint_url=os.environ.get("MLFLOW_S3_ENDPOINT_URL") or None,
        verify=False if ignores_tls else None,
        config=Config(max_pool_connections=_CONNECTIONS, **options),
    )


def _arguments_from_mlflow_settings(wanted: tuple[str, ...]) -> dict[str, str]:
    """Return what MLflow's settings add to a request: the payer, the owner and the SSE-C key."""
    variable = "MLFLOW_S3_UPLOAD_EXTRA_ARGS"
    try:
        given = dict(json.loads(os.environ.get(variable) or "{}"))
    except (ValueError, TypeError):
        raise InputError(f"{variable} is not a JSON object. Correct it, or unset it.") from None
    arguments = {name: given[name] for name in wanted if name in given}
    if owner := os.environ.get("MLFLOW_S3_EXPECTED_BUCKET_OWNER"):
        arguments["ExpectedBucketOwner"] = owner
    return arguments


class _S3Bucket:
    """The objects in a bucket, as a tree in which slashes part the folders."""

    def __init__(self, store: S3, bucket: str) -> None:
        self._store, self._bucket = store, bucket

    def list(self, path: str, name: str) -> list[Entry]:
        prefix = f"{path}/" if path else ""
        entries: list[Entry] = []
        with self._store.calling(f"listing {name}"):
            pages = self._store.client().get_paginator("list_objects_v2")
            where = {"Bucket": self._bucket, "Prefix": prefix, "Delimiter": "/"}
            for page in pages.paginate(**where, **_arguments_from_mlflow_settings(_FOR_LISTS)):
                for folder in page.get("CommonPrefixes", ()):
                    entries.append((folder["Prefix"].removeprefix(prefix)[:-1], None))
                for file in page.get("Contents", ()):
                    entries.append((file["Key"].removeprefix(prefix), file["Size"]))
        if path and not entries:
            raise missing_error(name)
        return entries

    def file(self, path: str, name: str, size: int | None) -> Source:
        store = self._store
        with store.calling(f"opening {name}"):
            endpoint = store.client().meta.endpoint_url
        remote = S3Object(name, size or 0, store.calling, store.client, self._bucket, path)
        return store.downloads.open(remote, f"{endpoint}/{self._bucket}/{path}")


class S3Object(RemoteObject):
    """An object in S3, whose version is its ETag.

    `client` returns a boto3 client. It is called for each request, as credentials expire.
    """

    def __init__(
        self,
        name: str,
        size: int,
        calling: CallContext,
        client: Callable[[], Any],
        bucket: str,
        key: str,
    ) -> None:
        super().__init__(name, size, calling)
        self._client = client
        self._object = {"Bucket": bucket, "Key": key}

    def _arguments(self) -> dict[str, str]:
        return self._object | _arguments_from_mlflow_settings(_FOR_READS)

    def current_version(self) -> str | None:
        head = self._client().head_object(**self._arguments())
        self.size = head["ContentLength"]
        self.saved_at = head["LastModified"].timestamp() if "LastModified" in head else None
        return f"{self.size}-{head['ETag']}"

    def _get(self, start: int, end: int) -> tuple[str | None, Any]:
        reply = self._client().get_object(**self._arguments(), Range=f"bytes={start}-{end - 1}")
        return f"{self.size}-{reply['ETag']}", reply["Body"]


class GcsObject(RemoteObject):
    """An object in Google Cloud Storage, whose version is its generation.

    `bucket` is from google-cloud-storage.
    """

    def __init__(self, name: str, calling: CallContext, bucket: Any, key: str) -> None:
        super().__init__(name, 0, calling)
        self._bucket, self._key = bucket, key
        self._generation: int | None = None

    def current_version(self) -> str | None:
        blob = self._bucket.blob(self._key)
        blob.reload()
        if self._generation is None:
            self._generation, self.size = blob.generation, blob.size
            self.saved_at = blob.updated.timestamp() if blob.updated else None
        return str(blob.generation)

    def _get(self, start: int, end: int) -> tuple[str | None, Any]:
        blob = self._bucket.blob(self._key)
        # The stored checksum is of the whole object, so it cannot be compared with a range's.
        data = blob.download_as_bytes(
            start=start,
            end=end - 1,
            if_generation_match=self._generation,
            raw_download=True,
            checksum=None,
        )
        # A server that does not name the generation may have ignored the condition too.
        return str(blob.generation or self.current_version()), io.BytesIO(data)


class AzureObject(RemoteObject):
    """An object in Azure, whose version is its ETag.

    `properties` and `download` are methods of the client for a blob or for a Data Lake file.
    """

    def __init__(
        self,
        name: str,
        calling: CallContext,
        properties: Callable[[], Any],
        download: Callable[..., Any],
    ) -> None:
        super().__init__(name, 0, calling)
        self._properties, self._download = properties, download
        self._etag: str | None = None

    def current_version(self) -> str | None:
        found = self._properties()
        if self._etag is None:
            self._etag, self.size = found.etag, found.size
            self.saved_at = found.last_modified.timestamp()
        return str(found.etag)

    def _get(self, start: int, end: int) -> tuple[str | None, Any]:
        unchanged = importlib.import_module("azure.core").MatchConditions.IfNotModified
        reply = self._download(start, end - start, etag=self._etag, match_condition=unchanged)
        return self._etag, io.BytesIO(reply.readall())

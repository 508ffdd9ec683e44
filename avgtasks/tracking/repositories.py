"""MLflow's clients of its artifact stores, as trees of files that are read by ranges."""

import posixpath
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from mlflow.store.artifact.azure_blob_artifact_repo import AzureBlobArtifactRepository
from mlflow.store.artifact.azure_data_lake_artifact_repo import AzureDataLakeArtifactRepository
from mlflow.store.artifact.gcs_artifact_repo import GCSArtifactRepository
from mlflow.store.artifact.http_artifact_repo import HttpArtifactRepository
from mlflow.store.artifact.s3_artifact_repo import S3ArtifactRepository

from avgtasks import storage
from avgtasks.errors import UnavailableError
from avgtasks.storage import uris
from avgtasks.storage.disk import FileSource
from avgtasks.storage.downloads import Downloads
from avgtasks.storage.failures import CallContext, explained
from avgtasks.storage.http import HttpObject, UnversionedObject
from avgtasks.storage.object_stores import AzureObject, GcsObject, S3Object
from avgtasks.storage.remote import Entry, RemoteObject, missing_error
from avgtasks.storage.scratch import Scratch, require_space
from avgtasks.storage.source import Source
from avgtasks.tracking import proxy
from avgtasks.tracking.connection import Connection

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
        proxies: dict[str, proxy.Abilities],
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
            proxied = proxy.ProxiedFile(root, path, name, size, self._proxies)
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

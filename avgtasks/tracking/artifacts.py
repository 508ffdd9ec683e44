"""MLflow's URIs as the files and folders that the readers take."""

import posixpath
import re
import threading
from pathlib import Path
from typing import Any

from mlflow.store.artifact.http_artifact_repo import HttpArtifactRepository
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository
from mlflow.store.artifact.s3_artifact_repo import S3ArtifactRepository

from avgtasks import storage
from avgtasks.errors import InputError, UnavailableError, redact
from avgtasks.storage.disk import FileSource, LocalFolder
from avgtasks.storage.downloads import Downloads
from avgtasks.storage.http import HttpObject
from avgtasks.storage.remote import Remote
from avgtasks.storage.s3 import S3Object
from avgtasks.storage.scratch import Scratch, require_space
from avgtasks.storage.source import Folder, Source
from avgtasks.tracking import proxy
from avgtasks.tracking.connection import Connection

_RUN = re.compile(r"runs:/+([^/]+)(?:/(.*))?")
_LOGGED_MODEL = re.compile(r"models:/(m-[0-9a-f]+)(?:/(.*))?")
_REGISTERED = re.compile(r"models:/([^/@]+)(?:/(\d+|latest)|@([\w-]+))/?")


class Artifacts:
    """One run's way into MLflow's artifact stores."""

    def __init__(self, connection: Connection, downloads: Downloads, scratch: Scratch) -> None:
        self.connection, self.scratch, self._downloads = connection, scratch, downloads
        self._signing_helps: dict[str, bool] = {}

    def open(self, uri: str) -> Source | Folder:
        """The file or folder at a path, or at any URI that MLflow knows."""
        schemes = {
            "runs": self._open_in_run,
            "models": self._open_model,
            storage.ANY_SCHEME: self._open_in_store,
        }
        return storage.open(uri, {**storage.SCHEMES, **schemes})

    def open_folder(self, uri: str) -> Folder:
        if not isinstance(folder := self.open(uri), Folder):
            raise InputError(f"{uri} is a file, where a folder is needed. Check the URI.")
        return folder

    def root_folder(self, location: str, name: str) -> Folder:
        """The folder at a store's own address, called by the URI that users know."""
        with self.connection.calling(f"opening {name}"):
            repository = self.connection.repository(location)
        if isinstance(repository, LocalArtifactRepository):
            path = Path(repository.artifact_dir)
            return LocalFolder(path, name) if path.is_dir() else _EmptyFolder(name)
        return _RemoteFolder(self, repository, "", name)

    def pinned(self, uri: str) -> str:
        """The same model by its version number, which an alias's move cannot change."""
        if not (match := _REGISTERED.fullmatch(uri)):
            return uri
        name, version, alias = match.groups()
        with self.connection.client(f"looking up {uri}") as client:
            if alias:
                version = client.get_model_version_by_alias(name, alias).version
            elif version == "latest":
                versions = client.get_registered_model(name).latest_versions
                version = max((int(found.version) for found in versions), default=1)
        return f"models:/{name}/{version}"

    def remote_file(self, repository: Any, path: str, name: str, size: int) -> Source:
        """A file in a store, read by ranges where that store allows it."""
        root, calling = repository.artifact_uri, self.connection.calling
        remote: Remote
        if isinstance(repository, HttpArtifactRepository) and proxy.SERVICE in root:
            file = proxy.ProxiedFile(root, path, name, self._signing_helps)
            remote = HttpObject(name, size, calling, file.send)
        elif type(repository) is S3ArtifactRepository:
            bucket, folder = repository.parse_s3_compliant_uri(root)
            key = f"{folder.rstrip('/')}/{path}".lstrip("/")
            remote = S3Object(name, size, calling, repository._get_s3_client, bucket, key)
        else:
            return _WholeDownload(self, repository, path, name, size)
        return self._downloads.open(remote, f"{root}/{path}")

    def _open_in_run(self, uri: str) -> Source | Folder:
        if not (match := _RUN.fullmatch(uri)):
            raise InputError(f"{uri} names no run. Write runs:/RUN_ID/PATH.")
        with self.connection.client(f"looking up {uri}") as client:
            location = client.get_run(match[1]).info.artifact_uri
        return _below(self.root_folder(location, f"runs:/{match[1]}"), match[2])

    def _open_model(self, uri: str) -> Source | Folder:
        if match := _LOGGED_MODEL.fullmatch(uri):
            with self.connection.client(f"looking up {uri}") as client:
                location = client.get_logged_model(match[1]).artifact_location
            return _below(self.root_folder(location, f"models:/{match[1]}"), match[2])
        uri = self.pinned(uri)
        if not (match := _REGISTERED.fullmatch(uri)):
            raise InputError(f"{uri} names no version. Write models:/NAME/3 or models:/NAME@ALIAS.")
        with self.connection.client(f"looking up {uri}") as client:
            version = client.get_model_version(match[1], match[2])
            if version.model_id and not str(version.source).startswith("models:/"):
                return self.root_folder(str(version.source), uri)
            item = self.open(client.get_model_version_download_uri(match[1], match[2]))
        item.name = uri
        return item

    def _open_in_store(self, uri: str) -> Source | Folder:
        parent, _, name = uri.rstrip("/").rpartition("/")
        return _below(self.root_folder(parent, redact(parent)), name)


def _below(folder: Folder, path: str | None) -> Source | Folder:
    item: Source | Folder = folder
    for name in filter(None, (path or "").split("/")):
        if not (isinstance(item, Folder) and name in item.entries):
            raise InputError(f"{folder.name}/{path} does not exist. Check the path in MLflow.")
        item = item.child(name)
    return item


class _RemoteFolder(Folder):
    def __init__(self, artifacts: Artifacts, repository: Any, path: str, name: str) -> None:
        self._artifacts, self._repository, self._path = artifacts, repository, path
        self.name = name
        self._entries: dict[str, int | None] | None = None
        self._folders: dict[str, Folder] = {}

    @property
    def entries(self) -> dict[str, int | None]:
        # Not a cached_property: before Python 3.12 that takes one lock for every folder.
        if self._entries is None:
            self._entries = self._list()
        return self._entries

    def _list(self) -> dict[str, int | None]:
        with self._artifacts.connection.calling(f"listing {self.name}"):
            listed = self._repository.list_artifacts(self._path or None)
        entries: dict[str, int | None] = {}
        for info in listed:
            name = posixpath.basename(info.path.rstrip("/"))
            if name not in ("", ".", ".."):
                entries[name] = None if info.is_dir else info.file_size or 0
        return entries

    def _open(self, name: str) -> Source | Folder:
        path, uri = posixpath.join(self._path, name), f"{self.name}/{name}"
        if (size := self.entries[name]) is not None:
            return self._artifacts.remote_file(self._repository, path, uri, size)
        folder = _RemoteFolder(self._artifacts, self._repository, path, uri)
        return self._folders.setdefault(name, folder)


class _WholeDownload(Source):
    """A file in a store that offers MLflow's client neither ranges nor a version."""

    def __init__(
        self, artifacts: Artifacts, repository: Any, path: str, name: str, size: int
    ) -> None:
        self._artifacts, self._repository, self._path = artifacts, repository, path
        self.name, self.size = name, size
        self._lock = threading.Lock()
        self._file: Source | None = None

    def fill(self, offset: int, buffer: memoryview) -> None:
        with self._lock:
            self._file = self._file or self._download()
        self._file.fill(offset, buffer)

    def _download(self) -> Source:
        folder = self._artifacts.scratch.new_folder()
        require_space(folder, self.size, "for a download")
        with self._artifacts.connection.calling(f"downloading {self.name}"):
            path = Path(self._repository.download_artifacts(self._path, folder))
        file = FileSource(path, self.name)
        if file.size != self.size:
            raise UnavailableError(
                f"The download of {self.name} has {file.size:,} bytes, not {self.size:,}. "
                "It was cut short or overwritten; run again."
            )
        return file


class _EmptyFolder(Folder):
    """A local store has no folder for a run that logged nothing."""

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def entries(self) -> dict[str, int | None]:
        return {}

    def _open(self, name: str) -> Source | Folder:
        raise KeyError(name)

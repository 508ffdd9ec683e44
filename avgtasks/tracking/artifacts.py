"""MLflow URIs as the files and folders that the readers take."""

import functools
import posixpath
import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

from avgtasks.errors import ChangedError, InputError, UnavailableError, redact
from avgtasks.formats import layout
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.formats.storage import COPY_BYTES, Storage, copy_storage
from avgtasks.formats.tensors import StoredTensor
from avgtasks.records import Ref
from avgtasks.storage.atomic import OutputFile
from avgtasks.storage.disk import FileSource, LocalFolder, open_local
from avgtasks.storage.scratch import require_space, workspace
from avgtasks.storage.source import Folder, Slice, Source
from avgtasks.tracking import cache
from avgtasks.tracking.connection import client, explained, tracking_uri
from avgtasks.tracking.remote import remote_object

_LOGGED_MODEL = re.compile(r"models:/(m-[0-9a-f]+)(?:/(.*))?")
_REGISTERED = re.compile(r"models:/([^/@]+)(?:/(\d+|latest)|@([\w-]+))/?")


class _RemoteFolder(Folder):
    def __init__(self, repository: Any, path: str, name: str) -> None:
        self._repository, self._path, self.name = repository, path, name
        self._entries: dict[str, int | None] | None = None
        self._folders: dict[str, Folder] = {}

    @property
    def entries(self) -> dict[str, int | None]:
        # Not a cached_property: before Python 3.12 that takes one lock for every folder.
        if self._entries is None:
            with explained(f"listing {self.name}"):
                listed = self._repository.list_artifacts(self._path or None)
            self._entries = {
                posixpath.basename(info.path.rstrip("/")): None
                if info.is_dir
                else info.file_size or 0
                for info in listed
                if posixpath.basename(info.path.rstrip("/")) not in ("", ".", "..")
            }
        return self._entries

    def _open(self, name: str) -> Source | Folder:
        path, uri = posixpath.join(self._path, name), f"{self.name}/{name}"
        if (size := self.entries[name]) is None:
            return self._folders.setdefault(name, _RemoteFolder(self._repository, path, uri))
        if remote := remote_object(self._repository, path, uri, size):
            return cache.CachedSource(remote, f"{self._repository.artifact_uri}/{path}")
        return _WholeDownload(self._repository, path, uri, size)


class _WholeDownload(Source):
    """From a store that offers MLflow's client neither ranges nor a version."""

    def __init__(self, repository: Any, path: str, name: str, size: int) -> None:
        self._repository, self._path, self.name, self.size = repository, path, name, size
        self._lock = threading.Lock()

    @functools.cached_property
    def _file(self) -> Source:
        require_space(folder := workspace.new_folder(), self.size, "for a download")
        with explained(f"downloading {self.name}"):
            file = FileSource(
                Path(self._repository.download_artifacts(self._path, folder)), self.name
            )
        if file.size != self.size:
            raise UnavailableError(
                f"The download of {self.name} has {file.size:,} bytes, not {self.size:,}. "
                "It was cut short or overwritten; run again."
            )
        return file

    def fill(self, offset: int, buffer: memoryview) -> None:
        with self._lock:
            file = self._file
        file.fill(offset, buffer)


class _Missing(Folder):
    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def entries(self) -> dict[str, int | None]:
        return {}

    def _open(self, name: str) -> Source | Folder:
        raise KeyError(name)


def root_folder(location: str, name: str) -> Folder:
    """The folder at a store's own address, called by the URI that users know."""
    with explained(f"opening {name}"):
        repository = get_artifact_repository(location, tracking_uri=tracking_uri())
    if isinstance(repository, LocalArtifactRepository):
        path = Path(repository.artifact_dir)
        return LocalFolder(path, name) if path.is_dir() else _Missing(name)
    return _RemoteFolder(repository, "", name)


def pinned(uri: str) -> str:
    """The same model by its version number, which an alias's move cannot change."""
    if not (match := _REGISTERED.fullmatch(uri)):
        return uri
    name, version, alias = match.groups()
    with explained(f"looking up {uri}"):
        if alias:
            version = client().get_model_version_by_alias(name, alias).version
        elif version == "latest":
            versions = client().get_registered_model(name).latest_versions
            version = max((int(found.version) for found in versions), default=1)
    return f"models:/{name}/{version}"


def open_uri(uri: str) -> Source | Folder:
    if not re.match(r"[a-z][a-z0-9+-]+:/", uri):
        return open_local(Path(uri).expanduser())
    with explained(f"looking up {uri}"):
        if match := re.fullmatch(r"runs:/+([^/]+)(?:/(.*))?", uri):
            location = client().get_run(match[1]).info.artifact_uri
            return _below(root_folder(location, f"runs:/{match[1]}"), match[2])
        if match := _LOGGED_MODEL.fullmatch(uri):
            location = client().get_logged_model(match[1]).artifact_location
            return _below(root_folder(location, f"models:/{match[1]}"), match[2])
        if match := _REGISTERED.fullmatch(uri := pinned(uri)):
            item = _open_version(match[1], match[2])
            item.name = uri
            return item
    if uri.startswith("models:"):
        raise InputError(f"{uri} names no version. Write models:/NAME/3 or models:/NAME@ALIAS.")
    parent, _, name = uri.rstrip("/").rpartition("/")
    return _below(root_folder(parent, redact(parent)), name)


def _open_version(name: str, number: str) -> Source | Folder:
    version = client().get_model_version(name, number)
    if version.model_id and not (source := str(version.source)).startswith("models:/"):
        return root_folder(source, redact(source))
    return open_uri(client().get_model_version_download_uri(name, number))


def _below(folder: Folder, path: str | None) -> Source | Folder:
    item: Source | Folder = folder
    for name in filter(None, (path or "").split("/")):
        if not (isinstance(item, Folder) and name in item.entries):
            raise InputError(f"{folder.name}/{path} does not exist. Check the path in MLflow.")
        item = item.child(name)
    return item


def open_fresh(uri: str, item: Source | Folder) -> Checkpoint:
    """Index a checkpoint, and keep it open for the later stages of this process."""
    try:
        checkpoint = workspace.opened[uri] = layout.open_checkpoint(item)
    except InputError as error:
        cache.discard_named_in(str(error))
        raise
    return checkpoint


def open_checkpoint(uri: str) -> Checkpoint:
    return open_fresh(uri, open_uri(uri))


def open_folder(uri: str) -> Folder:
    if not isinstance(folder := open_uri(uri), Folder):
        raise InputError(f"{uri} is a file, where a folder is needed. Check the URI.")
    return folder


def open_ref(ref: Ref) -> Checkpoint:
    """The checkpoint as it was when it was chosen."""
    checkpoint: Checkpoint | None = workspace.opened.get(ref.uri)
    if checkpoint is None or checkpoint.stamp != ref.stamp:
        checkpoint = open_checkpoint(ref.uri)
    if ref.stamp not in (None, checkpoint.stamp):
        raise ChangedError.of(ref.uri)
    return checkpoint


@contextmanager
def reading() -> Iterator[None]:
    """Around work that downloads: what proves damaged is not kept, and the cache stays bounded."""
    cache.trim()
    try:
        yield
    except BaseException as error:
        cache.downloads.cancel()
        if isinstance(error, InputError):
            cache.discard_named_in(str(error))
        raise
    finally:
        cache.trim()


def require_room(tensors: Iterable[StoredTensor], also: int) -> None:
    """Fail before a download that would fill the disk."""
    ranges: dict[cache.CachedSource, list[tuple[int, int]]] = defaultdict(list)
    for tensor in tensors:
        for source, (start, end) in tensor.extents():
            while isinstance(source, Slice):
                start, end = source.start + start, source.start + end
                source = source.parent
            if isinstance(source, cache.CachedSource):
                ranges[source].append((start, end))
    needed = sum(source.missing_bytes(extents) for source, extents in ranges.items())
    require_space(workspace.path(), needed + also, "for the checkpoints and their average")


def local_copy(item: Source | Folder) -> Path:
    """A file or a folder on this machine. Never change it: a local store's is the original."""
    if isinstance(item, LocalFolder | FileSource):
        return Path(item.path)
    _copy(item, target := workspace.new_folder() / item.name.rpartition("/")[2])
    return target


def _copy(item: Source | Folder, target: Path) -> None:
    if isinstance(item, Folder):
        target.mkdir()
        for name in item.entries:
            _copy(item.child(name), target / name)
        return
    require_space(target.parent, 2 * item.size, "for a download")
    item.expect([(0, item.size)])
    with closing(OutputFile(target)) as file:
        copy_storage(Storage(item, 0, item.size), file.write)
    item.check_unchanged()


def same_content(ours: Source | Folder, stored: Source | Folder) -> bool:
    if isinstance(ours, Folder):
        return isinstance(stored, Folder) and all(
            name in stored.entries and same_content(ours.child(name), stored.child(name))
            for name in ours.entries
        )
    if not isinstance(stored, Source) or stored.size != ours.size:
        return False
    stored.expect([(0, stored.size)])
    spans = (
        (start, min(COPY_BYTES, ours.size - start)) for start in range(0, ours.size, COPY_BYTES)
    )
    return all(ours.read(*span) == stored.read(*span) for span in spans)

"""The members of zip and tar archives, which may lie in any store."""

import io
import threading
from contextlib import nullcontext
from typing import Any

import fsspec

from avgtasks.errors import InputError
from avgtasks.storage import uris
from avgtasks.storage.disk import FileSource
from avgtasks.storage.downloads import Downloads
from avgtasks.storage.failures import calling_store
from avgtasks.storage.remote import Entry, RemoteObject, missing_error, open_in
from avgtasks.storage.source import Folder, Source, SourceFile

SCHEMES = ("zip", "tar")


def open_member(
    scheme: str, path: str, archive: Source | Folder, downloads: Downloads
) -> Source | Folder:
    """Return the file or folder at a path in an archive, as in `zip://a.pt::s3://bucket/run.zip`."""
    if not isinstance(archive, Source):
        raise InputError(f"{archive.name} is a folder, not an archive. Leave out {scheme}://.")
    tree = _Archive(scheme, archive, downloads)
    path = path.strip("/")
    return open_in(tree, path, uris.chain_name(scheme, path, tree.location))


class _Archive:
    """A zip or tar archive, as a `FileTree`.

    fsspec reads it from one of our sources, so it is pinned and fetched by ranges like any file.
    """

    def __init__(self, scheme: str, source: Source, downloads: Downloads) -> None:
        self.source, self._downloads = source, downloads
        self.location = source.path if isinstance(source, FileSource) else source.name
        self.calling = calling_store(scheme, nullcontext)
        # All members read through one file object, which has one position.
        self.lock = threading.Lock()
        with self.calling(f"opening {source.name} as a {scheme} archive"):
            self.driver = fsspec.filesystem(scheme, fo=SourceFile(source), skip_instance_cache=True)
            found = self.driver.find("", withdirs=True, detail=True)
        self._members = {path.removeprefix("./"): info for path, info in found.items()}

    def list(self, path: str, name: str) -> list[Entry]:
        entries: list[Entry] = [
            (inner.rpartition("/")[2], info["size"] if info["type"] == "file" else None)
            for inner, info in self._members.items()
            if inner.rpartition("/")[0] == path
        ]
        if path and not entries and self._members.get(path, {}).get("type") != "directory":
            raise missing_error(name)
        return entries

    def file(self, path: str, name: str, size: int | None) -> Source:
        if (info := self._members.get(path)) is None or info["type"] != "file":
            raise missing_error(name)
        return self._downloads.open(_Member(self, info["name"], name, info["size"]), name)


class _Member(RemoteObject):
    """A file in an archive. It is unpacked into the download cache, as a remote file would be."""

    # A member is read whole, since it may be compressed and its checksum covers all of it.
    ranges = False

    def __init__(self, archive: _Archive, path: str, name: str, size: int) -> None:
        super().__init__(name, size, archive.calling)
        self._archive, self._path = archive, path
        version = archive.source.version
        self._version = version and f"{version}/{path}"

    def current_version(self) -> str | None:
        self._archive.source.check_unchanged()
        return self._version

    def _get(self, start: int, end: int) -> tuple[str | None, Any]:
        return self._version, _MemberStream(self._archive, self._path)


class _MemberStream(io.RawIOBase):
    """The unpacked bytes of a member."""

    def __init__(self, archive: _Archive, path: str) -> None:
        self._archive = archive
        with archive.lock:
            self._file = archive.driver.open(path, "rb")

    def read(self, size: int = -1, /) -> bytes:
        with self._archive.lock:
            data: bytes = self._file.read(size)
        # Only a remote archive's reads are pinned. If a local one has changed, its bytes must not
        # reach the cache.
        if isinstance(self._archive.source, FileSource):
            self._archive.source.check_unchanged()
        return data

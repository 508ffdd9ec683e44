"""Any store that fsspec has a driver for.

No driver promises to pin a version, so each range is followed by a fresh look at the file's.
"""

import io
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from typing import Any

import fsspec

from avgtasks import storage
from avgtasks.errors import ChangedError, InputError, root_cause, suggestion
from avgtasks.storage import uris
from avgtasks.storage.disk import FileSource
from avgtasks.storage.downloads import BLOCK, Downloads
from avgtasks.storage.failures import (
    CallContext,
    NoDriverError,
    SettingsContext,
    TruncatedReplyError,
    calling_store,
    explained,
    status_of,
)
from avgtasks.storage.remote import (
    CONNECT_SECONDS,
    Entry,
    RemoteFolder,
    RemoteObject,
    missing_error,
    open_in,
)
from avgtasks.storage.source import Folder, Source, SourceFile

# What drivers call the marks that change with a file's content, and the time of its last write.
_MARKS = "etag generation version versionid version_id md5 md5hash sha sha256 checksum".split()
_TIMES = "mtime lastmodified last_modified updated modified modify".split()
_OPTIONS = dict.fromkeys(("sftp", "ssh"), {"timeout": CONNECT_SECONDS})  # noqa: RUF024
_COARSE_SECONDS = 2
_SAMPLES, _SAMPLE_BYTES = 16, 4096


def driver_of(scheme: str, name: str) -> Any:
    """fsspec's class for a scheme."""
    known = {*fsspec.available_protocols(), *fsspec.registry}
    if scheme not in known:
        raise NoDriverError(
            f"{name} has an unknown scheme, {scheme!r}.{suggestion(scheme, known)} Use a path, "
            "runs:/, models:/, s3://, hf:// or https://, or install an fsspec driver for it."
        )
    with explained(scheme, f"opening {name}"):
        return fsspec.get_filesystem_class(scheme)


class Filesystems:
    """Keeps one connection to each store. fsspec's own would be shared with other runs."""

    def __init__(self, downloads: Downloads, settings: SettingsContext) -> None:
        self._downloads, self._settings = downloads, settings
        self._lock = threading.Lock()
        self._connected: dict[object, _Filesystem] = {}

    def open(self, uri: str, name: str) -> Source | Folder:
        scheme = storage.scheme_of(uri)
        driver, calling = driver_of(scheme, name), calling_store(scheme, self._settings)
        with calling(f"opening {name}"):
            if chain := uris.split_chain(uri):
                url = "{}://{}::{}".format(*chain)
                links = {link.partition(":")[0] for link in url.split("::") if "://" in link}
                fresh = {link: {"skip_instance_cache": True} for link in links}
                connected, path = fsspec.core.url_to_fs(url, **fresh)
                store = _Filesystem(connected, self._downloads, calling)
            else:
                store, path = self._connect(scheme, uri, calling), driver._strip_protocol(uri)
            is_folder = store.info(path)["type"] == "directory"
        if is_folder:
            return RemoteFolder(store, path, name if name.endswith("://") else name.rstrip("/"))
        return store.file(path, name, None)

    def _connect(self, scheme: str, uri: str, calling: CallContext) -> "_Filesystem":
        options = fsspec.get_filesystem_class(scheme)._get_kwargs_from_urls(uri)
        key = scheme, repr(options)
        with self._lock:
            if key not in self._connected:
                options = _OPTIONS.get(scheme, {}) | fsspec.config.conf.get(scheme, {}) | options
                connected = fsspec.filesystem(scheme, skip_instance_cache=True, **options)
                self._connected[key] = _Filesystem(connected, self._downloads, calling)
            return self._connected[key]


class _Filesystem:
    def __init__(self, driver: Any, downloads: Downloads, calling: CallContext) -> None:
        self._driver, self._downloads, self.calling = driver, downloads, calling
        self._lock = threading.Lock()

    def list(self, path: str, name: str) -> list[Entry]:
        entries: list[Entry] = []
        with self.calling(f"listing {name}"), self._afresh():
            for info in self._driver.ls(path, detail=True):
                if (inner := info["name"].rstrip("/")).strip("/") == path.strip("/"):
                    continue  # the folder's own marker
                if info["type"] not in ("file", "directory") or info.get("size") is None:
                    with suppress(FileNotFoundError):  # a link may dangle
                        info = self._driver.info(info["name"])
                if info["type"] in ("file", "directory"):
                    size = int(info["size"]) if info["type"] == "file" else None
                    entries.append((inner.rpartition("/")[2], size))
        return entries

    def file(self, path: str, name: str, size: int | None) -> Source:
        # The options say which account or server a name is on.
        address = f"{name}\n{sorted(self._driver.storage_options.items())!r}"
        return self._downloads.open(_File(self, path, name), address)

    def info(self, path: str) -> dict[str, Any]:
        """What the store says of a path just now, with keys in lower case."""
        with self._afresh():
            info = {key.lower(): value for key, value in self._driver.info(path).items()}
            if info["type"] == "file" and not any(info.get(key) for key in _MARKS + _TIMES):
                with suppress(NotImplementedError):
                    info["modified"] = self._driver.modified(path)
        return info

    def read(self, path: str, start: int, end: int) -> bytes:
        cat_file = self._driver.cat_file
        # The default opens the file, which would read megabytes ahead.
        is_default = getattr(cat_file, "__func__", None) is fsspec.AbstractFileSystem.cat_file
        options = {"block_size": BLOCK} if is_default else {}
        # Only asynchronous drivers are known to serve several threads at once.
        with nullcontext() if self._driver.async_impl else self._lock:
            try:
                return bytes(cat_file(path, start=start, end=end, **options))
            except OSError as error:
                if status_of(error) >= 500:
                    raise TruncatedReplyError(root_cause(error)) from None
                raise

    @contextmanager
    def _afresh(self) -> Iterator[None]:
        with self._lock:
            self._driver.invalidate_cache()
            self._driver.dircache.clear()
            yield


class _File(RemoteObject):
    """Where the store tells no version, its size and samples of what was read are compared."""

    def __init__(self, store: _Filesystem, path: str, name: str) -> None:
        super().__init__(name, -1, store.calling)
        self._store, self._path = store, path
        self._samples: dict[int, bytes] = {}

    def current_version(self) -> str | None:
        info = self._store.info(self._path)
        if self.size < 0:
            if _may_change_unseen(info):
                time.sleep(_COARSE_SECONDS)
                info = self._store.info(self._path)
            self.size, self.saved_at = int(info["size"]), _saved_at(info)
        for start, sample in list(self._samples.items()):
            if self._store.read(self._path, start, start + len(sample)) != sample:
                raise ChangedError.of(self.name)
        return self._version(info)

    def _get(self, start: int, end: int) -> tuple[str | None, Any]:
        data = self._store.read(self._path, start, end)
        version = self._version(self._store.info(self._path))
        if version is None and len(self._samples) < _SAMPLES and len(data) == end - start:
            sample = data[-_SAMPLE_BYTES:]
            self._samples[end - len(sample)] = sample
        return version, io.BytesIO(data)

    def _version(self, info: Mapping[str, Any]) -> str | None:
        if int(info["size"]) != self.size:
            raise ChangedError.of(self.name)
        marks = [info[key] for key in _MARKS if info.get(key)]
        if (saved_at := _saved_at(info)) is not None:
            marks.append(saved_at)
        return "-".join(map(str, [self.size, *marks])) if marks else None


def _saved_at(info: Mapping[str, Any]) -> float | None:
    """The time of the last write, which drivers give as a number, a date or text."""
    value = next((info[key] for key in _TIMES if info.get(key)), None)
    if isinstance(value, str):
        is_ftp = value[:14].isdigit() and len(value) >= 14
        try:
            value = datetime.fromisoformat(f"{value[:8]}T{value[8:]}" if is_ftp else value)
        except ValueError:
            return None
    if isinstance(value, datetime):
        return value.replace(tzinfo=value.tzinfo or UTC).timestamp()
    return float(value) if isinstance(value, int | float) else None


def _may_change_unseen(info: Mapping[str, Any]) -> bool:
    """Whether a second write within the same second would keep the version."""
    saved_at = _saved_at(info)
    if saved_at is None or any(info.get(key) for key in _MARKS):
        return False
    return saved_at.is_integer() and abs(time.time() - saved_at) < _COARSE_SECONDS


ARCHIVE_SCHEMES = ("zip", "tar")


def open_member(
    scheme: str, path: str, archive: Source | Folder, downloads: Downloads
) -> Source | Folder:
    """The file or folder at a path in an archive."""
    if not isinstance(archive, Source):
        raise InputError(f"{archive.name} is a folder, not an archive. Leave out {scheme}://.")
    tree = _Archive(scheme, archive, downloads)
    path = path.strip("/")
    return open_in(tree, path, uris.chain_name(scheme, path, tree.location))


class _Archive:
    def __init__(self, scheme: str, source: Source, downloads: Downloads) -> None:
        self.source, self._downloads = source, downloads
        self.location = source.path if isinstance(source, FileSource) else source.name
        self.calling = calling_store(scheme, nullcontext)
        # Its members share one position in the archive.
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
    # It may be compressed, and the archive's checksum is of all of it.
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
    def __init__(self, archive: _Archive, path: str) -> None:
        self._archive = archive
        with archive.lock:
            self._file = archive.driver.open(path, "rb")

    def read(self, size: int = -1, /) -> bytes:
        with self._archive.lock:
            data: bytes = self._file.read(size)
        # A remote archive's reads are pinned. This one's must not reach the cache if it changed.
        if isinstance(self._archive.source, FileSource):
            self._archive.source.check_unchanged()
        return data

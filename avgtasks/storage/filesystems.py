"""The stores that fsspec has a driver for.

No driver promises to pin a version, so the file's version is looked up again after each range.
"""

import io
import re
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from typing import Any

import fsspec

from avgtasks import storage
from avgtasks.errors import ChangedError, root_cause, suggestion
from avgtasks.storage import uris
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
)
from avgtasks.storage.source import Folder, Source

# The keys under which drivers give a file's version, and the time of its last write.
_VERSION_KEYS = (
    "etag generation version versionid version_id md5 md5hash sha sha256 checksum".split()
)
_TIME_KEYS = "mtime lastmodified last_modified updated modified modify".split()
_DEFAULT_OPTIONS = dict.fromkeys(("sftp", "ssh"), {"timeout": CONNECT_SECONDS})  # noqa: RUF024
# Some stores tell the time of a write only to the second, or to two seconds.
_COARSE_SECONDS = 2
# Of a file that has no version, this many samples of this size are read again to notice a change.
_SAMPLES, _SAMPLE_BYTES = 16, 4096
_SIZE_UNKNOWN = -1
# FTP gives a time as YYYYMMDDHHMMSS.
_FTP_TIME = re.compile(r"\d{14}")


def _driver_class(scheme: str, name: str) -> Any:
    """Return fsspec's class for a scheme. Raise NoDriverError if none is installed."""
    known = {*fsspec.available_protocols(), *fsspec.registry}
    if scheme not in known:
        raise NoDriverError(
            f"{name} has an unknown scheme, {scheme!r}.{suggestion(scheme, known)} Use a path, "
            "runs:/, models:/, s3://, hf:// or https://, or install an fsspec driver for it."
        )
    with explained(scheme, f"opening {name}"):
        return fsspec.get_filesystem_class(scheme)


class Filesystems:
    """The store for every scheme that fsspec knows.

    It keeps one connection to each server. Those that fsspec keeps would be shared with other runs.
    """

    def __init__(self, downloads: Downloads, settings: SettingsContext) -> None:
        self._downloads, self._settings = downloads, settings
        self._lock = threading.Lock()
        self._connected: dict[object, _Filesystem] = {}

    def open(self, uri: str, name: str) -> Source | Folder:
        scheme = storage.scheme_of(uri)
        driver, calling = _driver_class(scheme, name), calling_store(scheme, self._settings)
        with calling(f"opening {name}"):
            if chain := uris.split_chain(uri):
                outer_scheme, member, container = chain
                url = f"{outer_scheme}://{member}::{container}"
                links = {link.partition(":")[0] for link in url.split("::") if "://" in link}
                unshared = {link: {"skip_instance_cache": True} for link in links}
                connected, path = fsspec.core.url_to_fs(url, **unshared)
                store = _Filesystem(connected, self._downloads, calling)
            else:
                store, path = self._connect(scheme, uri, calling), driver._strip_protocol(uri)
            is_folder = store.info(path)["type"] == "directory"
        if is_folder:
            return RemoteFolder(store, path, name if name.endswith("://") else name.rstrip("/"))
        return store.file(path, name, None)

    def _connect(self, scheme: str, uri: str, calling: CallContext) -> "_Filesystem":
        """Return the connection to the server and account that a URI names."""
        options = fsspec.get_filesystem_class(scheme)._get_kwargs_from_urls(uri)
        key = scheme, repr(options)
        with self._lock:
            if key not in self._connected:
                options = (
                    _DEFAULT_OPTIONS.get(scheme, {}) | fsspec.config.conf.get(scheme, {}) | options
                )
                connected = fsspec.filesystem(scheme, skip_instance_cache=True, **options)
                self._connected[key] = _Filesystem(connected, self._downloads, calling)
            return self._connected[key]


class _Filesystem:
    """One connection of an fsspec driver, as a `FileTree`."""

    def __init__(self, driver: Any, downloads: Downloads, calling: CallContext) -> None:
        self._driver, self._downloads, self.calling = driver, downloads, calling
        self._lock = threading.Lock()

    def list(self, path: str, name: str) -> list[Entry]:
        entries: list[Entry] = []
        with self.calling(f"listing {name}"), self._uncached():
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
        return self._downloads.open(_FsspecObject(self, path, name), address)

    def info(self, path: str) -> dict[str, Any]:
        """Return what the store says of a path right now, with the keys in lower case."""
        with self._uncached():
            info = {key.lower(): value for key, value in self._driver.info(path).items()}
            if info["type"] == "file" and not any(
                info.get(key) for key in _VERSION_KEYS + _TIME_KEYS
            ):
                with suppress(NotImplementedError):
                    info["modified"] = self._driver.modified(path)
        return info

    def read(self, path: str, start: int, end: int) -> bytes:
        cat_file = self._driver.cat_file
        # fsspec's default `cat_file` opens the file, which would read megabytes ahead.
        is_default = getattr(cat_file, "__func__", None) is fsspec.AbstractFileSystem.cat_file
        options = {"block_size": BLOCK} if is_default else {}
        # Only asynchronous drivers are known to serve several threads at once.
        with nullcontext() if self._driver.async_impl else self._lock:
            try:
                return bytes(cat_file(path, start=start, end=end, **options))
            except OSError as error:
                if status_of(error) >= 500:  # the connection failed, so it is worth trying again
                    raise TruncatedReplyError(root_cause(error)) from None
                raise

    @contextmanager
    def _uncached(self) -> Iterator[None]:
        """Hold the driver's lock, and have it forget the listings that it has cached."""
        with self._lock:
            self._driver.invalidate_cache()
            self._driver.dircache.clear()
            yield


class _FsspecObject(RemoteObject):
    """A file behind an fsspec driver.

    If the store gives no version, its size and samples of what was read are compared instead.
    """

    def __init__(self, store: _Filesystem, path: str, name: str) -> None:
        super().__init__(name, _SIZE_UNKNOWN, store.calling)
        self._store, self._path = store, path
        self._samples: dict[int, bytes] = {}

    def current_version(self) -> str | None:
        info = self._store.info(self._path)
        is_first_look = self.size == _SIZE_UNKNOWN
        if is_first_look:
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
        parts = [info[key] for key in _VERSION_KEYS if info.get(key)]
        if (saved_at := _saved_at(info)) is not None:
            parts.append(saved_at)
        return "-".join(map(str, [self.size, *parts])) if parts else None


def _saved_at(info: Mapping[str, Any]) -> float | None:
    """Return the time of the last write, which drivers give as a number, a date or text."""
    value = next((info[key] for key in _TIME_KEYS if info.get(key)), None)
    if isinstance(value, str):
        if _FTP_TIME.match(value):
            value = f"{value[:8]}T{value[8:]}"
        try:
            value = datetime.fromisoformat(value)
        except ValueError:
            return None
    if isinstance(value, datetime):
        return value.replace(tzinfo=value.tzinfo or UTC).timestamp()
    return float(value) if isinstance(value, int | float) else None


def _may_change_unseen(info: Mapping[str, Any]) -> bool:
    """Whether the version is a time so recent that another write could still get the same one."""
    saved_at = _saved_at(info)
    if saved_at is None or any(info.get(key) for key in _VERSION_KEYS):
        return False
    return saved_at.is_integer() and abs(time.time() - saved_at) < _COARSE_SECONDS

"""Files and folders on this machine."""

import errno
import functools
import os
import resource
import stat
import weakref
from contextlib import suppress
from pathlib import Path

from avgtasks.errors import ChangedError, InputError
from avgtasks.storage.failures import MissingError
from avgtasks.storage.source import Folder, Source

# The pool and the held files each take up to a third of the process's limit on open files. That
# leaves the rest to outputs and libraries.
_OPEN_FILE_LIMIT = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
_POOL_SIZE = min(512, max(8, _OPEN_FILE_LIMIT // 3))
_MOST_HELD = _OPEN_FILE_LIMIT // 3 - 32
_held_files: "weakref.WeakSet[FileSource]" = weakref.WeakSet()


def _version(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}-{status.st_ino}"


class _Handle:
    """An open file that closes with its last reference, so the pool may drop it during a read."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._close = os.close  # the module's globals are gone at exit

    def __del__(self) -> None:
        self._close(self.descriptor)


@functools.lru_cache(maxsize=_POOL_SIZE)
def pooled_handle(path: str, version: str | None, flags: int = os.O_RDONLY) -> _Handle:
    """Return an open file from the pool. Raise if it has to be opened and has another version."""
    handle = _Handle(os.open(path, flags))
    if version is not None and _version(os.fstat(handle.descriptor)) != version:
        raise ChangedError.of(path)
    return handle


def read_exactly(handle: _Handle, offset: int, buffer: memoryview, name: str) -> None:
    """Fill a buffer from a file. Raise ChangedError if the file has become too short."""
    while (count := os.preadv(handle.descriptor, [buffer], offset)) < len(buffer):
        if not count:
            raise ChangedError.of(name)
        offset, buffer = offset + count, buffer[count:]


class FileSource(Source):
    """A local file, pinned to the version that it had when this object was made."""

    def __init__(self, path: Path, name: str) -> None:
        self.status = status = path.stat()
        self.path, self.name = str(path.absolute()), name
        self.size, self.version = status.st_size, _version(status)
        self.saved_at = status.st_mtime
        self._held: _Handle | None = None

    def _handle(self) -> _Handle:
        try:
            return self._held or pooled_handle(self.path, self.version)
        except FileNotFoundError:
            raise ChangedError.of(self.name) from None
        except PermissionError:
            raise InputError(f"{self.name} cannot be read. Check its permissions.") from None

    def fill(self, offset: int, buffer: memoryview) -> None:
        try:
            read_exactly(self._handle(), offset, buffer, self.name)
        except OSError as error:
            if error.errno != errno.ESTALE:  # on NFS, once another machine has deleted it
                raise
            raise ChangedError.of(self.name) from None

    def hold(self) -> None:
        if len(_held_files) < _MOST_HELD:
            self._held = self._handle()
            _held_files.add(self)

    def check_unchanged(self) -> None:
        is_same = False
        with suppress(OSError):
            if self._held and not os.path.exists(self.path):
                # Deleting a file changes its version, but not the time of its last write.
                is_same = os.fstat(self._held.descriptor).st_mtime_ns == self.status.st_mtime_ns
            else:
                is_same = _version(os.stat(self.path)) == self.version
        if not is_same:
            raise ChangedError.of(self.name)


class LocalFolder(Folder):
    """A local folder, which is listed once. Links are followed, and broken ones are left out."""

    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name = path, name
        # A file that is held is not looked up again, since it may have been deleted.
        self._in_use: weakref.WeakValueDictionary[str, Source] = weakref.WeakValueDictionary()

    @functools.cached_property
    def entries(self) -> dict[str, int | None]:
        found: dict[str, int | None] = {}
        for entry in sorted(os.scandir(self.path), key=lambda entry: entry.name):
            if entry.is_symlink() and not os.path.exists(entry):  # dangling, or in a loop
                continue
            if entry.is_dir():
                found[entry.name] = None
            elif entry.is_file():
                found[entry.name] = entry.stat().st_size
        return found

    def _open(self, name: str) -> Source | Folder:
        if (file := self._in_use.get(name)) and file in _held_files:
            return file
        item = open_local(self.path / name, f"{self.name.rstrip('/')}/{name}")
        if isinstance(item, Source):
            self._in_use[name] = item
        return item


def open_local(path: Path, name: str | None = None) -> Source | Folder:
    """Return the file or folder at a path. Messages call it `name`, or else by its path."""
    name = name or str(path)
    try:
        mode = path.stat().st_mode
    except OSError as error:
        kind = MissingError if isinstance(error, FileNotFoundError) else InputError
        raise kind(f"{name} cannot be opened: {error.strerror}. Check the path.") from None
    if stat.S_ISDIR(mode):
        return LocalFolder(path, name)
    if not stat.S_ISREG(mode):
        raise InputError(f"{name} is a pipe or a device. Save it to a file first.")
    return FileSource(path, name)

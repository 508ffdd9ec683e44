"""Where bytes come from. Readers see only these two interfaces, so remote objects work too."""

import functools
import io
import json
import os
import resource
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from avgtasks import limits
from avgtasks.errors import ChangedError, DamagedError, InputError, damaged


class Source(ABC):
    name: str
    size: int
    # Changes whenever the content does; None where the store cannot tell.
    version: str | None = None

    @abstractmethod
    def fill(self, offset: int, buffer: memoryview) -> None:
        """Fill the buffer from a range that is known to lie inside the source."""

    def expect(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Announce (start, end) ranges that will be read."""
        return

    def check_unchanged(self) -> None:
        """Raise if what was read may be a mix of two versions."""
        return

    def require(self, offset: int, length: int) -> None:
        if offset < 0 or length < 0 or offset + length > self.size:
            raise damaged(self.name, f"it is cut short, at {self.size:,} bytes")

    def read(self, offset: int, length: int) -> bytes:
        self.require(offset, length)
        buffer = bytearray(length)
        self.fill(offset, memoryview(buffer))
        return bytes(buffer)

    def read_metadata(self, offset: int, length: int) -> bytes:
        self.require(offset, length)
        limits.check(self.name, "the size of its metadata", length, limits.METADATA_BYTES)
        return self.read(offset, length)


class Folder(ABC):
    name: str

    @property
    @abstractmethod
    def entries(self) -> Mapping[str, int | None]:
        """Each file's size, and None for each subfolder."""

    @abstractmethod
    def _open(self, name: str) -> "Source | Folder": ...

    @property
    def files(self) -> list[str]:
        return [name for name, size in self.entries.items() if size is not None]

    @property
    def folders(self) -> list[str]:
        return [name for name, size in self.entries.items() if size is None]

    def child(self, name: str) -> "Source | Folder":
        # Only listed names open, so an index cannot point outside the checkpoint.
        if name not in self.entries:
            raise damaged(self.name, f"it has no {name!r}")
        return self._open(name)

    def file(self, name: str) -> Source:
        if not isinstance(child := self.child(name), Source):
            raise damaged(self.name, f"{name!r} is a folder, not a file")
        return child

    def folder(self, name: str) -> "Folder":
        if not isinstance(child := self.child(name), Folder):
            raise damaged(self.name, f"{name!r} is a file, not a folder")
        return child


def _version(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}-{status.st_ino}"


class _Handle:
    """Closes with its last reference, so the pool can drop one that a thread is reading."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._close = os.close  # the module's globals are gone at exit

    def __del__(self) -> None:
        self._close(self.descriptor)


@functools.lru_cache(maxsize=min(512, max(8, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 3)))
def pooled_handle(path: str, version: str | None, flags: int = os.O_RDONLY) -> _Handle:
    handle = _Handle(os.open(path, flags))
    if version is not None and _version(os.fstat(handle.descriptor)) != version:
        raise ChangedError.of(path)
    return handle


def read_exactly(handle: _Handle, offset: int, buffer: memoryview, name: str) -> None:
    while (count := os.preadv(handle.descriptor, [buffer], offset)) < len(buffer):
        if not count:
            raise ChangedError.of(name)
        offset, buffer = offset + count, buffer[count:]


class FileSource(Source):
    def __init__(self, path: Path, name: str) -> None:
        status = path.stat()
        self.path, self.name = str(path.absolute()), name
        self.size, self.version = status.st_size, _version(status)

    def fill(self, offset: int, buffer: memoryview) -> None:
        try:
            handle = pooled_handle(self.path, self.version)
        except FileNotFoundError:
            raise ChangedError.of(self.name) from None
        except PermissionError:
            raise InputError(f"{self.name} cannot be read. Check its permissions.") from None
        read_exactly(handle, offset, buffer, self.name)

    def check_unchanged(self) -> None:
        if not os.path.exists(self.path) or _version(os.stat(self.path)) != self.version:
            raise ChangedError.of(self.name)


class LocalFolder(Folder):
    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name = path, name

    @functools.cached_property
    def entries(self) -> dict[str, int | None]:
        found: dict[str, int | None] = {}
        for entry in sorted(os.scandir(self.path), key=lambda entry: entry.name):
            if entry.is_dir():
                found[entry.name] = None
            elif entry.is_file():
                found[entry.name] = entry.stat().st_size
        return found

    def _open(self, name: str) -> Source | Folder:
        return open_local(self.path / name, f"{self.name.rstrip('/')}/{name}")


def open_local(path: Path, name: str | None = None) -> Source | Folder:
    name = name or str(path)
    try:
        mode = path.stat().st_mode
    except OSError as error:
        raise InputError(f"{name} cannot be opened: {error.strerror}. Check the path.") from None
    if stat.S_ISDIR(mode):
        return LocalFolder(path, name)
    if not stat.S_ISREG(mode):
        raise InputError(f"{name} is a pipe or a device. Save it to a file first.")
    return FileSource(path, name)


class MemorySource(Source):
    def __init__(self, data: memoryview, name: str) -> None:
        self.data, self.name, self.size = data, name, len(data)

    def fill(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self.data[offset : offset + len(buffer)]


class Slice(Source):
    """A file that is stored inside another."""

    def __init__(self, parent: Source, start: int, size: int) -> None:
        parent.require(start, size)
        self.parent, self.start, self.size, self.name = parent, start, size, parent.name

    def fill(self, offset: int, buffer: memoryview) -> None:
        self.parent.fill(self.start + offset, buffer)

    def expect(self, ranges: Iterable[tuple[int, int]]) -> None:
        self.parent.expect((self.start + low, self.start + high) for low, high in ranges)


class Stream(io.RawIOBase):
    """A source as a file object, for parsers of metadata."""

    def __init__(self, source: Source) -> None:
        self.source, self.position = source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self.position, self.source.size)[whence]
        if position < 0:
            # zipfile expects an OSError here, and `parsing` a ValueError; this is both.
            raise io.UnsupportedOperation("seek before the start")
        self.position = position
        return position

    def read(self, size: int = -1, /) -> bytes:
        left = max(0, self.source.size - self.position)
        size = left if size < 0 else min(size, left)
        data = self.source.read_metadata(self.position, size) if size else b""
        self.position += size
        return data

    def readinto(self, buffer: Any, /) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def parse_json(data: bytes, name: str) -> dict[str, Any]:
    try:
        parsed = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise damaged(name, f"its JSON does not parse ({error})") from None
    if not isinstance(parsed, dict):
        raise DamagedError(f"{name} is not a JSON object. Copy it again.")
    return parsed


def read_json(source: Source) -> dict[str, Any]:
    return parse_json(source.read_metadata(0, source.size), source.name)

"""`Source` and `Folder`: a file and a folder as the readers see them, in whichever store."""

import io
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from avgtasks.errors import damaged
from avgtasks.utils import limits

# The start and the end of a range of bytes.
Extent = tuple[int, int]


class Source(ABC):
    """A file that can be read at any offset, by several threads at once."""

    name: str
    size: int
    # A text that changes whenever the content does; None where the store cannot tell.
    version: str | None = None
    # When it was last written, in seconds since 1970; None where the store cannot tell.
    saved_at: float | None = None
    # Whether a download of it failed or proved damaged, so that it must be opened again.
    spoiled = False
    # Whether `expect` starts downloads. It does nothing for a local file.
    fetches_ahead = False
    # Whether it can be read without a whole copy on this machine's disk.
    can_stream = True

    @abstractmethod
    def fill(self, offset: int, buffer: memoryview) -> None:
        """Fill the buffer from a range that is known to lie inside the source."""

    def expect(self, ranges: list[Extent]) -> None:
        """Announce ranges that will be read once, in this order, so that they can be prefetched."""
        return

    def keep(self, ranges: list[Extent]) -> None:
        """Start to download ranges that will be read several times, whatever the cache's bound."""
        return

    def missing_bytes(self, ranges: list[Extent]) -> int:
        """Return how much more of this machine's disk `keep` would take for these ranges."""
        return 0

    def hold(self) -> None:
        """Keep it readable even if it is deleted, where the store allows that."""
        return

    def check_unchanged(self) -> None:
        """Raise if what was read may be a mix of two versions."""
        return

    def require(self, offset: int, length: int) -> None:
        """Raise if a range does not lie inside the source."""
        if offset < 0 or length < 0 or offset + length > self.size:
            raise damaged(self.name, f"it is cut short, at {self.size:,} bytes")

    def read(self, offset: int, length: int) -> bytes:
        """Return the bytes of a range. Raise if it does not lie inside the source."""
        self.require(offset, length)
        buffer = bytearray(length)
        self.fill(offset, memoryview(buffer))
        return bytes(buffer)

    def read_metadata(self, offset: int, length: int) -> bytes:
        """Read a range whose length the file itself gave, and so may be absurdly large."""
        self.require(offset, length)
        limits.check(self.name, "the size of its metadata", length, limits.METADATA_BYTES)
        return self.read(offset, length)


class Folder(ABC):
    """A folder whose entries can be listed and opened."""

    name: str

    @property
    @abstractmethod
    def entries(self) -> Mapping[str, int | None]:
        """Return the size of each file by its name, and None for each subfolder."""

    @abstractmethod
    def _open(self, name: str) -> "Source | Folder": ...

    @property
    def files(self) -> list[str]:
        return [name for name, size in self.entries.items() if size is not None]

    @property
    def folders(self) -> list[str]:
        return [name for name, size in self.entries.items() if size is None]

    def child(self, name: str) -> "Source | Folder":
        """Open a file or a subfolder. Raise DamagedError if there is none of this name."""
        # Only listed names are opened, so a shard index cannot point outside the checkpoint.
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


class MemorySource(Source):
    """Bytes that are already in memory."""

    def __init__(self, data: memoryview, name: str) -> None:
        self.data, self.name, self.size = data, name, len(data)

    def fill(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self.data[offset : offset + len(buffer)]


class Slice(Source):
    """A file that is stored inside another."""

    def __init__(self, parent: Source, start: int, size: int) -> None:
        parent.require(start, size)
        self.parent, self.start, self.size, self.name = parent, start, size, parent.name
        self.fetches_ahead = parent.fetches_ahead

    def fill(self, offset: int, buffer: memoryview) -> None:
        self.parent.fill(self.start + offset, buffer)

    def expect(self, ranges: list[Extent]) -> None:
        self.parent.expect([(self.start + start, self.start + end) for start, end in ranges])


class SourceFile(io.RawIOBase):
    """A source as a file object, for the parsers of metadata that need one."""

    def __init__(self, source: Source) -> None:
        self.source, self.position = source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self.position, os.SEEK_END: self.source.size}
        position = origins[whence] + offset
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
    """Return the JSON object in some bytes. Report anything else as damage to the file `name`."""
    try:
        parsed = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise damaged(name, f"its JSON does not parse ({error})") from None
    if not isinstance(parsed, dict):
        raise damaged(name, "it is not a JSON object")
    return parsed


def read_json(source: Source) -> dict[str, Any]:
    """Return the JSON object that a file holds."""
    return parse_json(source.read_metadata(0, source.size), source.name)

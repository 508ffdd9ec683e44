"""Zip files whose records are read in place and written in any order."""

import functools
import re
import struct
import sys
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field

from avgtasks.errors import InputError, damaged
from avgtasks.formats.byte_ranges import BufferedRange, ByteRange, PiecewiseCrc
from avgtasks.storage.atomic import OutputFile
from avgtasks.storage.source import MemorySource, Source, SourceFile
from avgtasks.utils import limits
from avgtasks.utils.hashing import crc32

_LOCAL = struct.Struct("<4s5H3I2H")
_LOCAL_SIZES = struct.Struct("<4s22x2H")  # its signature, and the lengths of what follows it
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_SEE_ZIP64 = 0xFFFFFFFF
_ALIGNMENT = 64  # what torch.load(mmap=True) relies on
_USUAL_HEADER = 512
_UTF8_NAME = 0x800
# The folder that holds the records in the zips that we write.
FOLDER = "archive/"


class _Record(ByteRange):
    """A record's data, located on first use: that saves a remote read for each unused tensor."""

    __slots__ = ("_header_size",)

    def __init__(self, source: Source, position: int, size: int, crc: int | None) -> None:
        super().__init__(source, position, size, crc)
        self._header_size = 0

    def start(self, window: BufferedRange | None = None) -> int:
        if not self._header_size:
            reader = window if window and window.has(self.position, _LOCAL.size) else self.source
            magic, name_size, extra_size = _LOCAL_SIZES.unpack(
                reader.read(self.position, _LOCAL.size)
            )
            if magic != b"PK\3\4":
                raise damaged(self.source.name, f"no record starts at byte {self.position:,}")
            header_size = _LOCAL.size + name_size + extra_size
            self.source.require(self.position + header_size, self.size)
            self._header_size = header_size
        return self.position + self._header_size

    def extent(self) -> tuple[int, int]:
        return self.position, min(self.source.size, self.position + self.size + _USUAL_HEADER)


class ZipReader:
    """A zip's records, named without the folder that torch puts every one of them in."""

    def __init__(self, source: Source) -> None:
        self.source = source
        try:
            archive = zipfile.ZipFile(SourceFile(source))
        except zipfile.BadZipFile:
            raise damaged(source.name, "its zip directory is cut off or corrupt") from None
        infos = archive.infolist()
        limits.check(source.name, "the number of records", len(infos), limits.TENSORS)
        # torch.serialization.set_crc32_options(False) leaves every CRC at zero.
        self.has_crcs = any(info.CRC for info in infos)
        # zipfile's own entries take several times the memory, so only compressed ones are kept.
        self.records: dict[str, _Record | zipfile.ZipInfo] = {}
        self._outside_the_folder: dict[str, str] = {}
        self._zip: zipfile.ZipFile | None = None
        folder = infos[0].filename.partition("/")[0] + "/" if infos else ""
        for info in infos:
            name = sys.intern(info.filename.split("/", 1)[-1])
            if not info.filename.startswith(folder):
                self._outside_the_folder[name] = info.filename
            if info.compress_type == zipfile.ZIP_STORED:
                crc = info.CRC if self.has_crcs else None
                self.records[name] = _Record(source, info.header_offset, info.file_size, crc)
            else:
                self.records[name], self._zip = info, archive

    def directory(self) -> list[tuple[str, int, int | None]]:
        """The name, size and CRC of each record."""
        return [
            (name, record.size, record.crc)
            if isinstance(record, _Record)
            else (name, record.file_size, record.CRC)
            for name, record in self.records.items()
        ]

    def _record(self, name: str) -> _Record | zipfile.ZipInfo:
        if name not in self.records:
            raise damaged(self.source.name, f"it has no record {name!r}")
        return self.records[name]

    def read(self, name: str) -> bytes:
        """The content of a record that holds metadata."""
        record = self._record(name)
        if isinstance(record, _Record):
            data = self.source.read_metadata(record.start(), record.size)
            if record.crc is not None and crc32(data, 0) != record.crc:
                raise damaged(self.source.name, f"its record {name!r} fails its CRC check")
            return data
        size = max(record.file_size, record.compress_size)
        limits.check(self.source.name, "the size of its metadata", size, limits.METADATA_BYTES)
        assert self._zip
        with self._zip.open(record) as file:
            return file.read(record.file_size + 1)

    def byte_range(self, name: str) -> ByteRange:
        """Where an uncompressed record's data lies, with its CRC."""
        if not isinstance(record := self._record(name), _Record):
            raise InputError(
                f"{self.source.name} was compressed after torch wrote it, so it cannot be "
                "streamed. Load it with torch and save it again."
            )
        return record

    def records_but(self, known: re.Pattern[str]) -> dict[str, Callable[[], ByteRange]]:
        """The way to each record that does not match, by its name in a zip that we write."""
        found: dict[str, Callable[[], ByteRange]] = {}
        for name in self.records:
            is_folder = not name or name.endswith("/")
            if not (known.fullmatch(name) or is_folder):
                new_name = self._outside_the_folder.get(name, FOLDER + name)
                found[new_name] = functools.partial(self._uncompressed, name)
        return found

    def _uncompressed(self, name: str) -> ByteRange:
        if isinstance(record := self._record(name), _Record):
            return record
        data = MemorySource(memoryview(self.read(name)), self.source.name)
        return ByteRange(data, 0, data.size)


@dataclass(slots=True)
class _Entry:
    """A record that is being written. `header` and `start` are positions in the file."""

    file: OutputFile
    name: bytes
    header: int
    start: int
    size: int
    crc: PiecewiseCrc = field(default_factory=PiecewiseCrc)

    def write(self, offset: int, data: memoryview) -> None:
        self.crc.add(offset, data)
        self.file.write(self.start + offset, data)

    def read_back(self, offset: int, buffer: memoryview) -> None:
        self.file.fill(self.start + offset, buffer)


class ZipWriter:
    """Places every record up front, so threads can fill them. zipfile writes only in sequence."""

    def __init__(self, file: OutputFile) -> None:
        self._file, self.end = file, 0
        self._entries: list[_Entry] = []

    def reserve(self, name: str, size: int) -> _Entry:
        """Place a record, aligned as torch aligns them, to be written later."""
        encoded = name.encode()
        unpadded = self.end + _LOCAL.size + len(encoded) + 20 + 4  # zip64 and padding fields
        entry = _Entry(self._file, encoded, self.end, unpadded + -unpadded % _ALIGNMENT, size)
        self._entries.append(entry)
        self.end = entry.start + size
        return entry

    def add(self, name: str, data: bytes) -> None:
        """Place a record and write it now."""
        self.reserve(name, len(data)).write(0, memoryview(data))

    def finish(self) -> None:
        """Write the records' headers, whose CRCs are known only now, and the directory."""
        directory = bytearray()
        for entry in self._entries:
            crc = entry.crc.total(entry.size, entry.read_back)
            size = min(entry.size, _SEE_ZIP64)
            flags = 0 if entry.name.isascii() else _UTF8_NAME
            # Version needed, flags, method, time, date (1980-01-01), CRC, sizes, name length.
            shared = 45, flags, 0, 0, 33, crc, size, size, len(entry.name)
            large = [entry.size] * 2 if size == _SEE_ZIP64 else []

            room = entry.start - entry.header - _LOCAL.size - len(entry.name)
            extra = _zip64_field(large)
            extra += struct.pack("<2sH", b"FB", room - len(extra) - 4)
            local = _LOCAL.pack(b"PK\3\4", *shared, room) + entry.name + extra.ljust(room, b"Z")
            self._file.write(entry.header, memoryview(local))

            header = min(entry.header, _SEE_ZIP64)
            if header == _SEE_ZIP64:
                large.append(entry.header)
            extra = _zip64_field(large)
            directory += _CENTRAL.pack(b"PK\1\2", 45, *shared, len(extra), 0, 0, 0, 0, header)
            directory += entry.name + extra

        count, length, start = len(self._entries), len(directory), self.end
        totals = count, count, length, start
        directory += struct.pack("<4sQ2H2I4Q", b"PK\6\6", 44, 45, 45, 0, 0, *totals)
        directory += struct.pack("<4sIQI", b"PK\6\7", 0, start + length, 1)
        capped = min(count, 0xFFFF), min(count, 0xFFFF), length, min(start, _SEE_ZIP64)
        directory += struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, *capped, 0)
        self._file.write(start, memoryview(directory))


def _zip64_field(values: list[int]) -> bytes:
    """The extra field for numbers that are too large for their 32-bit places."""
    return struct.pack(f"<2H{len(values)}Q", 1, 8 * len(values), *values) if values else b""

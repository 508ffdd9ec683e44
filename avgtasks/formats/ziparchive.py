"""Zip files whose records are read in place, and written in any order.

Each record is a local header followed by its data. The central directory comes after the last one.
"""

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

ZIP_MAGIC, ZIP_END_MAGIC = b"PK\3\4", b"PK\5\6"
_LOCAL_HEADER = struct.Struct("<4s5H3I2H")
_LOCAL_SIZES = struct.Struct("<4s22x2H")  # its signature, and the lengths of what follows it
_DIRECTORY_ENTRY = struct.Struct("<4s6H3I5H2I")
# A field with its largest value says that the true one is in a zip64 field.
_SEE_ZIP64, _SEE_ZIP64_COUNT = 0xFFFFFFFF, 0xFFFF
# An extra field starts with its id and its length. In a local header, zip64's then has two sizes.
_FIELD_START_BYTES, _ZIP64_FIELD_BYTES = 4, 20
# The length of the zip64 end record, after its signature and this length itself.
_ZIP64_END_BYTES = 44
_ZIP64_VERSION = 45
_UTF8_NAME_FLAG = 0x800
# Every record is dated 1980-01-01 at midnight, so that equal results are equal files.
_TIME, _DATE = 0, 33
# torch.load(mmap=True) relies on each record's data starting at a multiple of this.
_ALIGNMENT = 64
# Nearly every local header fits in this many bytes.
_USUAL_HEADER = 512
# The folder that holds the records in the zips that we write.
FOLDER = "archive/"


class _Record(ByteRange):
    """A record's data. Its header is read on first use, which spares one for each unused tensor."""

    __slots__ = ("_header_size",)

    def __init__(self, source: Source, position: int, size: int, crc: int | None) -> None:
        super().__init__(source, position, size, crc)
        self._header_size = 0

    def start(self, window: BufferedRange | None = None) -> int:
        if not self._header_size:
            reader = (
                window if window and window.has(self.position, _LOCAL_HEADER.size) else self.source
            )
            magic, name_size, extra_size = _LOCAL_SIZES.unpack(
                reader.read(self.position, _LOCAL_HEADER.size)
            )
            if magic != ZIP_MAGIC:
                raise damaged(self.source.name, f"no record starts at byte {self.position:,}")
            header_size = _LOCAL_HEADER.size + name_size + extra_size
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
        """Return the name, size and CRC of each record."""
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
        """Return the content of a record that holds metadata, after checking its CRC."""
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
        """Return where a record's data lies. Raise if it is compressed."""
        if not isinstance(record := self._record(name), _Record):
            raise InputError(
                f"{self.source.name} was compressed after torch wrote it, so it cannot be "
                "streamed. Load it with torch and save it again."
            )
        return record

    def records_but(self, known: re.Pattern[str]) -> dict[str, Callable[[], ByteRange]]:
        """Return a way to open each record that is not `known`, by its name in our output."""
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
class _OutputRecord:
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
    """A zip whose records are all placed first, so that threads can then fill them.

    zipfile can only write them in sequence.
    """

    def __init__(self, file: OutputFile) -> None:
        self._file, self.end = file, 0
        self._records: list[_OutputRecord] = []

    def reserve(self, name: str, size: int) -> _OutputRecord:
        """Place a record that will be written later, aligned as torch aligns them."""
        encoded = name.encode()
        extra_fields = _ZIP64_FIELD_BYTES + _FIELD_START_BYTES  # the second field is the padding
        unpadded = self.end + _LOCAL_HEADER.size + len(encoded) + extra_fields
        padding = -unpadded % _ALIGNMENT
        record = _OutputRecord(self._file, encoded, self.end, unpadded + padding, size)
        self._records.append(record)
        self.end = record.start + size
        return record

    def add(self, name: str, data: bytes) -> None:
        """Place a record and write it now."""
        self.reserve(name, len(data)).write(0, memoryview(data))

    def finish(self) -> None:
        """Write the records' headers, whose CRCs are known only now, and the directory."""
        directory = bytearray()
        for record in self._records:
            fields = _common_fields(record)
            self._file.write(record.header, memoryview(_local_header(record, fields)))
            directory += _directory_entry(record, fields)
        directory += _end_records(len(self._records), self.end, len(directory))
        self._file.write(self.end, memoryview(directory))


def _common_fields(record: _OutputRecord) -> tuple[int, ...]:
    """Return the fields that a record's local header and its directory entry both have."""
    flags = 0 if record.name.isascii() else _UTF8_NAME_FLAG
    crc = record.crc.total(record.size, record.read_back)
    size = min(record.size, _SEE_ZIP64)  # it comes twice: compressed, and not
    return (
        _ZIP64_VERSION,
        flags,
        zipfile.ZIP_STORED,
        _TIME,
        _DATE,
        crc,
        size,
        size,
        len(record.name),
    )


def _large_sizes(record: _OutputRecord) -> list[int]:
    """Return a record's two sizes if they need a zip64 field, or else an empty list."""
    return [record.size, record.size] if record.size >= _SEE_ZIP64 else []


def _local_header(record: _OutputRecord, fields: tuple[int, ...]) -> bytes:
    """Return a record's header, padded up to its data with the same extra field as torch uses."""
    room = record.start - record.header - _LOCAL_HEADER.size - len(record.name)
    extra = _zip64_field(_large_sizes(record))
    extra += struct.pack("<2sH", b"FB", room - len(extra) - _FIELD_START_BYTES)
    return _LOCAL_HEADER.pack(ZIP_MAGIC, *fields, room) + record.name + extra.ljust(room, b"Z")


def _directory_entry(record: _OutputRecord, fields: tuple[int, ...]) -> bytes:
    large_position = [record.header] if record.header >= _SEE_ZIP64 else []
    extra = _zip64_field(_large_sizes(record) + large_position)
    unused = 0, 0, 0, 0  # the comment's length, the disk, and two kinds of attributes
    position = min(record.header, _SEE_ZIP64)
    fixed = _DIRECTORY_ENTRY.pack(b"PK\1\2", _ZIP64_VERSION, *fields, len(extra), *unused, position)
    return fixed + record.name + extra


def _end_records(count: int, start: int, length: int) -> bytes:
    """Return what follows a directory of `count` entries, which has this start and length."""
    versions, disks = (_ZIP64_VERSION, _ZIP64_VERSION), (0, 0)
    totals = count, count, length, start
    zip64_end = struct.pack("<4sQ2H2I4Q", b"PK\6\6", _ZIP64_END_BYTES, *versions, *disks, *totals)
    zip64_locator = struct.pack("<4sIQI", b"PK\6\7", 0, start + length, 1)  # on disk 0 of 1
    short_count = min(count, _SEE_ZIP64_COUNT)
    short_totals = short_count, short_count, length, min(start, _SEE_ZIP64)
    end = struct.pack("<4s4H2IH", ZIP_END_MAGIC, *disks, *short_totals, 0)  # with no comment
    return zip64_end + zip64_locator + end


def _zip64_field(values: list[int]) -> bytes:
    """Return the extra field for numbers that are too large for their 32-bit places."""
    if not values:
        return b""
    field_id, data = 1, struct.pack(f"<{len(values)}Q", *values)
    return struct.pack("<2H", field_id, len(data)) + data

"""The ranges of a file that hold tensor data, and checking their CRCs while they are read."""

import functools
from collections.abc import Callable

from avgtasks.errors import damaged
from avgtasks.storage.source import Source
from avgtasks.utils.hashing import crc32

COPY_BYTES = 2**20
# CRC-32 keeps a polynomial with its bits reversed: the highest bit is the constant term.
_CRC_POLYNOMIAL = 0xEDB88320


class BufferedRange:
    """A range of a source that is read at once, to serve many small reads inside it."""

    def __init__(self, source: Source, start: int, end: int) -> None:
        self._start, self._end = start, end
        self._data = memoryview(bytearray(end - start))
        source.fill(start, self._data)

    def has(self, position: int, size: int) -> bool:
        return self._start <= position <= self._end - size

    def read(self, position: int, size: int) -> memoryview:
        position -= self._start
        return self._data[position : position + size]


class ByteRange:
    """The `size` bytes of a source from `position` on, and their CRC if the file stores one."""

    __slots__ = ("crc", "position", "size", "source")

    def __init__(self, source: Source, position: int, size: int, crc: int | None = None) -> None:
        source.require(position, size)
        self.source, self.position, self.size, self.crc = source, position, size, crc

    def start(self, window: BufferedRange | None = None) -> int:
        """Return the position of the data's first byte.

        A zip record must read its header to know that, and takes it from `window` if it is there.
        """
        return self.position

    def extent(self) -> tuple[int, int]:
        """Return the (start, end) of the part of the source that reading this range needs."""
        return self.position, self.position + self.size

    def fill(self, offset: int, buffer: memoryview) -> None:
        """Read into the buffer, from an offset within this range."""
        self.source.fill(self.start() + offset, buffer)


def _multiply(a: int, b: int) -> int:
    """Return the product of two polynomials, modulo that of CRC-32."""
    product = 0
    for bit in range(31, -1, -1):
        if (a >> bit) & 1:
            product ^= b
        b = (b >> 1) ^ (_CRC_POLYNOMIAL if b & 1 else 0)  # times x
    return product


@functools.lru_cache(maxsize=4096)
def _shift(length: int) -> int:
    """Return x ** (8 * length), by which that many more bytes multiply a CRC."""
    if length <= 1:
        return 1 << (31 - 8 * length)
    half = _shift(length // 2)
    square = _multiply(half, half)
    return _multiply(square, _shift(1)) if length % 2 else square


class PiecewiseCrc:
    """The CRC of bytes that threads see in pieces, in any order, and perhaps with gaps."""

    __slots__ = ("_by_end",)

    def __init__(self) -> None:
        # The start and the CRC of each piece, by its end.
        self._by_end: dict[int, tuple[int, int]] = {}

    def add(self, offset: int, data: memoryview) -> None:
        """Take in a piece. One that continues another is merged with it."""
        start, crc = self._by_end.pop(offset, (offset, 0))
        self._by_end[offset + len(data)] = start, crc32(data, crc)

    def total(self, size: int, fill: Callable[[int, memoryview], None]) -> int:
        """Return the CRC of all `size` bytes. `fill` reads those that no piece covers."""
        pieces = sorted((start, end, crc) for end, (start, crc) in self._by_end.items())
        position = total = 0
        for start, end, crc in [*pieces, (size, size, 0)]:
            if start < position:  # it overlaps the piece before
                continue
            while position < start:
                gap = memoryview(bytearray(min(COPY_BYTES, start - position)))
                fill(position, gap)
                total, position = crc32(gap, total), position + len(gap)
            if end > start:
                if total:
                    total = _multiply(total, _shift(end - start))
                total ^= crc
            position = end
        return total


class Checksums:
    """The CRC checks of every range that one pass over some tensors reads from."""

    def __init__(self) -> None:
        self._pending: dict[ByteRange, PiecewiseCrc] = {}

    def touch(self, byte_range: ByteRange) -> PiecewiseCrc:
        """Have `verify` check this range, even if none of its bytes are added."""
        return self._pending.get(byte_range) or self._pending.setdefault(byte_range, PiecewiseCrc())

    def add(self, byte_range: ByteRange, offset: int, data: memoryview) -> None:
        """Take in bytes that were read. A whole range is checked at once."""
        if byte_range.crc is None:
            return
        if len(data) == byte_range.size:
            _check_crc(byte_range, crc32(data, 0))
        else:
            self.touch(byte_range).add(offset, data)

    def verify(self) -> None:
        """Check the ranges that came in pieces, reading whatever the pass skipped."""
        for byte_range, pieces in self._pending.items():
            if byte_range.crc is not None:
                _check_crc(byte_range, pieces.total(byte_range.size, byte_range.fill))


def _check_crc(byte_range: ByteRange, crc: int) -> None:
    if crc != byte_range.crc:
        byte_range.source.check_unchanged()
        cause = f"the tensor data near byte {byte_range.position:,} fails its CRC check"
        raise damaged(byte_range.source.name, cause)


def copy_range(byte_range: ByteRange, write: Callable[[int, memoryview], None]) -> None:
    """Pass a range to `write(offset, data)` in pieces, and check its CRC."""
    checksums = Checksums()
    byte_range.source.expect([byte_range.extent()])
    buffer = memoryview(bytearray(min(COPY_BYTES, byte_range.size)))
    for offset in range(0, byte_range.size, COPY_BYTES):
        piece = buffer[: byte_range.size - offset]
        byte_range.fill(offset, piece)
        checksums.add(byte_range, offset, piece)
        write(offset, piece)
    checksums.verify()

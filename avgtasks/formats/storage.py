"""Runs of tensor bytes, and their CRCs, gathered in the pass that reads them."""

import functools
from collections.abc import Callable

from avgtasks.errors import damaged
from avgtasks.storage.crc import crc32
from avgtasks.storage.source import Source

COPY_BYTES = 2**20


class Storage:
    """`size` bytes of a source, from `position` on."""

    __slots__ = ("crc", "position", "size", "source")

    def __init__(self, source: Source, position: int, size: int, crc: int | None = None) -> None:
        source.require(position, size)
        self.source, self.position, self.size, self.crc = source, position, size, crc

    def start(self) -> int:
        return self.position

    def extent(self) -> tuple[int, int]:
        """The part of the source that a reader of this storage needs."""
        return self.position, self.position + self.size

    def fill(self, offset: int, buffer: memoryview) -> None:
        self.source.fill(self.start() + offset, buffer)


def _multiply(a: int, b: int) -> int:
    """The product of two bit-reversed polynomials, modulo the CRC-32 polynomial."""
    product = 0
    for bit in range(31, -1, -1):
        if a >> bit & 1:
            product ^= b
        b = b >> 1 ^ (0xEDB88320 if b & 1 else 0)
    return product


@functools.lru_cache(maxsize=4096)
def _shift(length: int) -> int:
    """x to the power of 8 * length: what that many more bytes multiply a CRC by."""
    if length <= 1:
        return 1 << (31 - 8 * length)
    half = _shift(length // 2)
    square = _multiply(half, half)
    return _multiply(square, _shift(1)) if length % 2 else square


class PiecewiseCrc:
    """The CRC of bytes that threads see in pieces, in any order, and maybe not all of."""

    __slots__ = ("_by_end",)

    def __init__(self) -> None:
        self._by_end: dict[int, tuple[int, int]] = {}

    def add(self, offset: int, data: memoryview) -> None:
        start, crc = self._by_end.pop(offset, (offset, 0))
        self._by_end[offset + len(data)] = start, crc32(data, crc)

    def total(self, size: int, fill: Callable[[int, memoryview], None]) -> int:
        """Join the pieces; `fill` reads what none of them covers."""
        pieces = sorted((start, end, crc) for end, (start, crc) in self._by_end.items())
        position = total = 0
        for start, end, crc in [*pieces, (size, size, 0)]:
            if start < position:
                continue
            while position < start:
                gap = memoryview(bytearray(min(COPY_BYTES, start - position)))
                fill(position, gap)
                total, position = crc32(gap, total), position + len(gap)
            if end > start:
                total = _multiply(total, _shift(end - start)) ^ crc if total else crc
            position = end
        return total


class Checksums:
    """Checks every storage that one pass touches against its stored CRC."""

    def __init__(self) -> None:
        self._pending: dict[Storage, PiecewiseCrc] = {}

    def touch(self, storage: Storage) -> PiecewiseCrc:
        return self._pending.get(storage) or self._pending.setdefault(storage, PiecewiseCrc())

    def add(self, storage: Storage, offset: int, data: memoryview) -> None:
        if storage.crc is None:
            return
        if len(data) == storage.size:
            _compare(storage, crc32(data, 0))
        else:
            self.touch(storage).add(offset, data)

    def verify(self) -> None:
        for storage, pieces in self._pending.items():
            if storage.crc is not None:
                _compare(storage, pieces.total(storage.size, storage.fill))


def _compare(storage: Storage, crc: int) -> None:
    if crc != storage.crc:
        storage.source.check_unchanged()
        cause = f"the tensor data near byte {storage.position:,} fails its CRC check"
        raise damaged(storage.source.name, cause)


def copy_storage(storage: Storage, write: Callable[[int, memoryview], None]) -> None:
    checksums = Checksums()
    buffer = memoryview(bytearray(min(COPY_BYTES, storage.size)))
    for offset in range(0, storage.size, COPY_BYTES):
        piece = buffer[: storage.size - offset]
        storage.fill(offset, piece)
        checksums.add(storage, offset, piece)
        write(offset, piece)
    checksums.verify()

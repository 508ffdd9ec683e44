"""Reading many small tensors that lie close together in one file, with one read."""

from collections.abc import Sequence

from avgtasks.formats.byte_ranges import Checksums, Window
from avgtasks.formats.tensors import StoredTensor, plain_view

_FEWEST_TENSORS = 16
# A read of its own costs about as much as copying this many bytes that are not needed.
_WASTE_FOR_EACH = 4096
_MOST_WASTE = 2**22


def fill_together(
    tensors: Sequence[StoredTensor], buffer: memoryview, checksums: Checksums | None
) -> bool:
    """Read whole tensors end to end into the buffer. Returns False, undone, if they lie apart."""
    views = list(filter(None, map(plain_view, tensors)))
    if len(views) < max(len(tensors), _FEWEST_TENSORS):
        return False
    ranges = [view.byte_range for view in views]
    source, positions = ranges[0].source, [each.position for each in ranges]
    start, end = min(positions), ranges[positions.index(max(positions))].extent()[1]
    is_close = end - start <= len(buffer) + min(_WASTE_FOR_EACH * len(views), _MOST_WASTE)
    # A remote store would download the gaps too.
    if source.fetches_ahead or not is_close or any(each.source is not source for each in ranges):
        return False
    window, filled = Window(source, start, end), 0
    itemsize = tensors[0].dtype.itemsize
    for tensor, view, byte_range in zip(tensors, views, ranges, strict=True):
        offset, size = view.offset * itemsize, tensor.elements * itemsize
        position, data = byte_range.start(window) + offset, buffer[filled : filled + size]
        if window.has(position, size):
            data[:] = window.read(position, size)
        else:
            byte_range.fill(offset, data)
        if checksums and byte_range.crc is not None:
            checksums.add(byte_range, offset, data)
        filled += size
    return True

"""Tensors without their data.

A `StoredTensor` is one in an input, which is read a box at a time. A `Placeholder` is one in an
output, whose place is fixed before its values are known.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from avgtasks.errors import DamagedError, damaged
from avgtasks.formats.boxes import Box, Shape, dot, is_row_major, row_major, slabs
from avgtasks.formats.byte_ranges import BufferedRange, ByteRange, Checksums
from avgtasks.formats.dtypes import Dtype
from avgtasks.storage.atomic import Write
from avgtasks.storage.scratch import cache_root, require_space
from avgtasks.storage.source import Extent, Slice, Source
from avgtasks.utils import limits

# The size of the pieces in which a whole tensor is read.
_READ_ELEMENTS = 2**20
# Up to this many bytes are read in one go, however few of them a strided view needs.
_SMALL_SPAN = 2**14
# A size or stride, and a count of elements, must be below these. Positions then fit in 64 bits.
_SIZE_BOUND, _ELEMENTS_BOUND = 2**48, 2**60
# Reading tensors together pays from this many on.
_FEWEST_TENSORS = 16
# A read of its own costs about as much as copying this many bytes that are not needed.
_WASTE_FOR_EACH = 4096
_MOST_WASTE = 2**22


class View(NamedTuple):
    """A strided piece of a tensor, which starts at `corner`. Offset and strides count elements."""

    byte_range: ByteRange
    offset: int
    shape: Shape
    strides: Shape
    corner: Shape


# The cache lets tensors of one shape share one integer object, which saves memory.
_elements: Callable[[Shape], int] = functools.lru_cache(maxsize=1024)(math.prod)


class StoredTensor:
    """A tensor that has not been read: its dtype, its shape, and the views that make it up."""

    __slots__ = ("_views", "dtype", "elements", "shape", "unbroken")

    def __init__(self, dtype: Dtype, shape: Shape, views: Sequence[View]) -> None:
        self.dtype, self.shape, self.elements = dtype, shape, _elements(shape)
        is_contiguous = len(views) == 1 and is_row_major(shape, views[0].strides)
        # The only view, if it is contiguous. That is the common case, and the fast one.
        self.unbroken = views[0] if is_contiguous else None
        self._views = () if is_contiguous else views

    @property
    def views(self) -> Sequence[View]:
        return (self.unbroken,) if self.unbroken else self._views

    @property
    def saved_dtype(self) -> Dtype:
        """The dtype that a result keeps. A tensor that is computed may read as a wider one."""
        return self.dtype

    @property
    def nbytes(self) -> int:
        return self.elements * self.dtype.itemsize

    def extents(self) -> Iterator[tuple[Source, tuple[int, int]]]:
        """Yield each source that reading the tensor needs, with the (start, end) of the bytes."""
        return ((view.byte_range.source, view.byte_range.extent()) for view in self.views)

    def identity(self) -> object:
        """Return a hashable value that is equal for tensors that are tied."""
        view = self.unbroken or (self._views[0] if len(self._views) == 1 else None)
        return (view, self.dtype) if view and self.elements else self

    def permuted(self, order: Shape) -> "StoredTensor":
        """Return the same data with its axes in another order."""

        def pick(values: Shape) -> Shape:
            return tuple(values[axis] for axis in order)

        views = [
            View(data, offset, pick(shape), pick(strides), pick(corner))
            for data, offset, shape, strides, corner in self.views
        ]
        return StoredTensor(self.dtype, pick(self.shape), views)

    def fill(self, box: Box, buffer: memoryview, checksums: Checksums | None = None) -> None:
        """Read a box into the buffer, in row-major order."""
        itemsize = self.dtype.itemsize
        view = self.unbroken
        if view and box.start is not None:
            _fill_run(view.byte_range, (view.offset + box.start) * itemsize, buffer, checksums)
            return
        # The values are only moved, so any NumPy type of the same size will do.
        same_size = f"u{itemsize}" if itemsize <= 8 else "c16"
        out = np.frombuffer(buffer, same_size).reshape(box.shape)
        for view in self.views:
            _fill_overlap(view, box, out, checksums)

    def pieces(self, checksums: Checksums | None = None) -> Iterator[memoryview]:
        """Yield all the bytes in row-major order. Each piece overwrites the one before."""
        size = self.dtype.itemsize
        buffer = memoryview(np.empty(min(self.elements, _READ_ELEMENTS) * size, np.uint8).data)
        for box in slabs(self.shape, _READ_ELEMENTS):
            piece = buffer[: box.elements * size]
            self.fill(box, piece, checksums)
            yield piece


def plain_view(tensor: StoredTensor) -> View | None:
    """Return the contiguous view of a tensor, or None if its values are scattered or computed."""
    return tensor.unbroken if type(tensor) is StoredTensor else None


def remote_ranges(tensors: Iterable[StoredTensor]) -> dict[Source, list[Extent]]:
    """Return what reading these tensors needs from each remote file, in the order of reading."""
    ranges: dict[Source, list[Extent]] = defaultdict(list)
    for tensor in tensors:
        if (view := plain_view(tensor)) and not view.byte_range.source.fetches_ahead:
            continue
        for source, extent in tensor.extents():
            file = source
            while isinstance(file, Slice):
                extent, file = (file.start + extent[0], file.start + extent[1]), file.parent
            if file.fetches_ahead:
                ranges[file].append(extent)
    return ranges


def expect(tensors: Iterable[StoredTensor]) -> None:
    """Have remote files prefetch tensors that will be read once, in this order."""
    ranges = remote_ranges(tensors)
    # Newest first, to get the room in the cache: it will stay longest in a rolling window.
    for source in reversed(ranges):
        source.expect(ranges[source])


def keep_on_disk(tensors: Iterable[StoredTensor], purpose: str) -> None:
    """Start to download tensors that will be read several times, or raise if they do not fit.

    `purpose` says what needs them, as in "for a search".
    """
    ranges = remote_ranges(tensors)
    if needed := sum(source.missing_bytes(extents) for source, extents in ranges.items()):
        require_space(cache_root(), needed, purpose)
    for source, extents in ranges.items():
        source.keep(extents)


def expanded_bytes(tensors: Iterable[StoredTensor]) -> int:
    """Return the size of tensors once they are read. Tied ones count once, unless broadcast."""
    total, seen = 0, set()
    for tensor in tensors:
        identity = tensor.identity()
        if identity not in seen or _is_broadcast(tensor):
            total += tensor.nbytes
        seen.add(identity)
    return total


def _is_broadcast(tensor: StoredTensor) -> bool:
    return any(tensor.nbytes > view.byte_range.size for view in tensor.views)


def _fill_run(
    byte_range: ByteRange, offset: int, out: memoryview, checksums: Checksums | None
) -> None:
    byte_range.fill(offset, out)
    if checksums:
        checksums.add(byte_range, offset, out)


def _fill_overlap(view: View, box: Box, out: Any, checksums: Checksums | None) -> None:
    """Read what a view holds of a box into its place in `out`, which has the box's shape."""
    offset, part = view.offset, []
    for axis, box_start in enumerate(box.corner):
        view_start = view.corner[axis]
        low = max(box_start, view_start)
        high = min(box_start + box.shape[axis], view_start + view.shape[axis])
        if low >= high:
            return
        offset += (low - view_start) * view.strides[axis]
        part.append(slice(low - box_start, high - box_start))
    _gather(view, offset, out[(*part, ...)], checksums)


def _gather(view: View, offset: int, out: Any, checksums: Checksums | None) -> None:
    """Read a strided part of a view into `out`, halving it until each read wastes little."""
    size = out.itemsize
    if out.flags.c_contiguous and is_row_major(out.shape, view.strides):
        _fill_run(view.byte_range, offset * size, out.reshape(-1).view(np.uint8).data, checksums)
        return
    if checksums:
        checksums.touch(view.byte_range)
    # How far the last element along each axis lies from the first.
    reach = [(n - 1) * stride for n, stride in zip(out.shape, view.strides, strict=True)]
    span = (sum(reach) + 1) * size
    wastes_little = span <= max(_SMALL_SPAN, 2 * out.nbytes)
    if wastes_little:
        raw = np.empty(span, np.uint8)
        view.byte_range.fill(offset * size, raw.data)
        strides = [s * size if n > 1 else 0 for n, s in zip(out.shape, view.strides, strict=True)]
        out[...] = np.ndarray(out.shape, out.dtype, raw, strides=strides)
        return
    axis = reach.index(max(reach))
    half = out.shape[axis] // 2
    first, second = np.split(out, [half], axis)
    _gather(view, offset, first, checksums)
    _gather(view, offset + half * view.strides[axis], second, checksums)


def checked_sizes(values: Any, name: str) -> Shape:
    """Return a shape or strides that came from the file `name`. Raise if they are impossible."""
    if not _are_sizes(found := tuple(values)):
        raise _impossible_shape_error(name)
    return found


def _are_sizes(values: tuple[Any, ...]) -> bool:
    are_numbers = all(type(size) is int and 0 <= size < _SIZE_BOUND for size in values)
    return are_numbers and len(values) <= limits.DIMENSIONS


def _impossible_shape_error(name: str) -> DamagedError:
    return damaged(name, "a tensor has an impossible shape")


class _Geometry(NamedTuple):
    """A checked shape and its strides."""

    shape: Shape
    strides: Shape
    corner: Shape
    # How many elements of the storage it reaches over.
    span: int


# A model has few distinct shapes, so its tensors can share these tuples and the checks.
@functools.lru_cache(maxsize=1024)
def _geometry(shape: Shape, strides: Shape | None) -> _Geometry | None:
    """Return the geometry that these numbers describe, or None if they are impossible."""
    if not (_are_sizes(shape) and _are_sizes(strides or ())):
        return None
    strides = row_major(shape) if strides is None else strides
    has_too_many_elements = math.prod(filter(None, shape)) >= _ELEMENTS_BOUND
    has_too_long_stride = max(strides, default=0) >= _SIZE_BOUND
    if len(strides) != len(shape) or has_too_many_elements or has_too_long_stride:
        return None
    last_offset = dot(shape, strides) - sum(strides)
    return _Geometry(shape, strides, (0,) * len(shape), last_offset + 1)


def strided(
    byte_range: ByteRange, dtype: Dtype, shape: Any, strides: Any = None, offset: Any = 0
) -> StoredTensor:
    """Return the tensor that a file's numbers describe. Raise if it does not fit its data."""
    name = byte_range.source.name
    try:
        # The cache will hash these, which is safe only for numbers. Adding them is a quick check.
        sum(shape, sum(strides or ()))
    except TypeError:
        raise _impossible_shape_error(name) from None
    geometry = _geometry(tuple(shape), None if strides is None else tuple(strides))
    if geometry is None or type(offset) is not int or offset < 0:
        raise _impossible_shape_error(name)
    shape, strides, corner, span = geometry
    tensor = StoredTensor(dtype, shape, (View(byte_range, offset, shape, strides, corner),))
    if tensor.elements and (offset + span) * dtype.itemsize > byte_range.size:
        raise damaged(name, "a tensor is larger than its data")
    if tensor.elements > span:  # some elements are used more than once
        extra = tensor.nbytes - byte_range.size
        limits.check(name, "the size of a broadcast tensor", extra, limits.EXPANDED_BYTES)
    return tensor


def fill_together(
    tensors: Sequence[StoredTensor], buffer: memoryview, checksums: Checksums | None
) -> bool:
    """Read many small tensors end to end into the buffer, with one read of their file.

    Return False, having read nothing, if they are few or do not lie close together.
    """
    views = list(filter(None, map(plain_view, tensors)))
    if len(views) < max(len(tensors), _FEWEST_TENSORS):
        return False
    ranges = [view.byte_range for view in views]
    source, positions = ranges[0].source, [each.position for each in ranges]
    last_range = ranges[positions.index(max(positions))]
    start, end = min(positions), last_range.extent()[1]
    allowed_waste = min(_WASTE_FOR_EACH * len(views), _MOST_WASTE)
    is_close = end - start <= len(buffer) + allowed_waste
    # A remote store would download the gaps too.
    if source.fetches_ahead or not is_close or any(each.source is not source for each in ranges):
        return False
    window, filled = BufferedRange(source, start, end), 0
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


@dataclass(eq=False, slots=True)
class Region:
    """The bytes of one result, which all tensors that are tied to it share.

    Each of its `writers` puts them in one place in the output.
    """

    dtype: Dtype
    elements: int
    writers: list[Write] = field(default_factory=list)

    @property
    def nbytes(self) -> int:
        return self.elements * self.dtype.itemsize


@dataclass(frozen=True, eq=False, slots=True)
class Placeholder:
    """A result tensor whose values are still to come. The region's writers will receive them."""

    region: Region
    shape: Shape
    strides: Shape

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

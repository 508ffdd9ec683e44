"""Shapes and strides, and cutting a tensor into rectangular boxes that fit a buffer."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

Shape = tuple[int, ...]


class Box(NamedTuple):
    """A rectangular part of a tensor."""

    corner: Shape
    shape: Shape
    elements: int
    # The row-major position of the first element, or None if the box is not contiguous.
    start: int | None


@functools.lru_cache(maxsize=1024)
def row_major(shape: Shape) -> Shape:
    """Return the strides of a contiguous tensor, in elements."""
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= max(size, 1)
    return tuple(reversed(strides))


@functools.lru_cache(maxsize=1024)
def is_row_major(shape: Shape, strides: Shape) -> bool:
    """Whether strides are those of a contiguous tensor. Axes of size 1 do not matter."""
    expected = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def dot(index: Shape, strides: Shape) -> int:
    """Return the offset of an index, in elements."""
    return sum(i * stride for i, stride in zip(index, strides, strict=True))


def slabs(shape: Shape, limit: int) -> Iterator[Box]:
    """Cut a shape into contiguous boxes of at most `limit` elements, in row-major order."""
    count = math.prod(shape)
    if count <= limit:
        if count:
            yield Box((0,) * len(shape), shape, count, 0)
        return
    strides = row_major(shape)
    # Cut along the first axis of which a whole row fits. A box is one element thick before that.
    axis = next(axis for axis, stride in enumerate(strides) if stride <= limit)
    rows, inner_shape = limit // strides[axis], shape[axis + 1 :]
    outer_shape, inner_corner = (1,) * axis, (0,) * len(inner_shape)
    for outer_corner in itertools.product(*map(range, shape[:axis])):
        for row in range(0, shape[axis], rows):
            corner = (*outer_corner, row, *inner_corner)
            height = min(rows, shape[axis] - row)
            size = (*outer_shape, height, *inner_shape)
            yield Box(corner, size, height * strides[axis], dot(corner, strides))


def tiles(shape: Shape, limit: int) -> Iterator[Box]:
    """Cut a shape into nearly cubic boxes, which take few reads in any order of the axes."""
    if math.prod(shape) <= limit:
        yield from slabs(shape, limit)
        return
    tile = list(shape)
    while math.prod(tile) > limit:
        longest = tile.index(max(tile))
        tile[longest] = (tile[longest] + 1) // 2
    starts = [range(0, size, step) for size, step in zip(shape, tile, strict=True)]
    for corner in itertools.product(*starts):
        size = tuple(min(t, n - c) for t, n, c in zip(tile, shape, corner, strict=True))
        yield Box(corner, size, math.prod(size), None)


def runs(box: Box, shape: Shape) -> Iterator[tuple[int, int]]:
    """Yield the (start, length) of each contiguous run of a box in a row-major tensor."""
    if box.start is not None:
        yield box.start, box.elements
        return
    strides = row_major(shape)
    axis = max(axis for axis, size in enumerate(shape) if box.shape[axis] < size)
    first, length = dot(box.corner, strides), math.prod(box.shape[axis:])
    for outer in itertools.product(*map(range, box.shape[:axis])):
        yield first + dot(outer, strides[:axis]), length

"""A tensor of a distributed checkpoint, put together from the pieces that the ranks saved."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from avgtasks.errors import damaged
from avgtasks.formats.boxes import Shape
from avgtasks.formats.checkpoint import parsing
from avgtasks.formats.dtypes import Dtype
from avgtasks.formats.sections import per_rank
from avgtasks.formats.tensors import StoredTensor, View
from avgtasks.formats.torch_read import read_zip_tree, stored_tensor
from avgtasks.formats.ziparchive import ZipReader
from avgtasks.storage.source import Slice, Source

_COMPARED_BYTES = 4096


class Piece(NamedTuple):
    """What one rank saved of a tensor: a torch file within a file, or a tensor that is indexed."""

    corner: Shape
    shape: Shape
    data: Slice | StoredTensor


class ShardedTensor(StoredTensor):
    """A tensor in pieces, which are opened on first use. `folder` is what errors call its place."""

    __slots__ = ("_key", "_pieces", "_replicas")

    def __init__(
        self, folder: str, key: str, dtype: Dtype, shape: Shape, pieces: Sequence[Piece]
    ) -> None:
        super().__init__(dtype, shape, ())
        # Ranks that do not talk to each other each save what they have in common.
        copies: dict[tuple[Shape, Shape], list[Piece]] = {}
        for piece in pieces:
            if math.prod(piece.shape):
                copies.setdefault((piece.corner, piece.shape), []).append(piece)
        self._key, self._pieces = key, [group[0] for group in copies.values()]
        self._replicas = [group[-1] for group in copies.values()]
        if not _tiles_exactly(self._pieces, shape):
            raise damaged(folder, f"the pieces of {key!r} do not make up the tensor")

    @property
    def views(self) -> Sequence[View]:
        if not self._views:
            self._views = list(map(self._open_replicated, self._pieces, self._replicas))
        return self._views

    def extents(self) -> Iterator[tuple[Source, tuple[int, int]]]:
        for piece in self._pieces:
            if isinstance(piece.data, StoredTensor):
                yield from piece.data.extents()
            else:
                yield piece.data, (0, piece.data.size)

    def identity(self) -> object:
        return self

    def _open_replicated(self, piece: Piece, replica: Piece) -> View:
        """Open a piece. Raises if another rank has other weights in the same place."""
        view = self._open(piece)
        # A buffer, such as BatchNorm's, may differ between ranks that hold one model.
        is_checked = replica is not piece and self._key.endswith("weight")
        if is_checked and _sample(view) != _sample(self._open(replica)):
            raise per_rank(view.byte_range.source.name, f"the ranks differ in {self._key!r}")
        return view

    def _open(self, piece: Piece) -> View:
        tensor = piece.data
        if not isinstance(tensor, StoredTensor):
            with parsing(tensor.name):
                tree = read_zip_tree(ZipReader(tensor))
                tensor = stored_tensor(tree, tensor.name, tree.root, self._key)
        view = tensor.views[0]
        if (tensor.dtype, tensor.shape) != (self.dtype, piece.shape):
            cause = f"a piece of {self._key!r} does not fit the metadata"
            raise damaged(view.byte_range.source.name, cause)
        return view._replace(corner=piece.corner)


def _sample(view: View) -> tuple[int | None, bytes]:
    """A piece's CRC and its first bytes."""
    data = view.byte_range
    return data.crc, data.source.read(data.start(), min(data.size, _COMPARED_BYTES))


def _tiles_exactly(pieces: list[Piece], shape: Shape) -> bool:
    """Whether the pieces cover the shape, with no gap and no overlap."""
    spans = sorted(
        [(low, low + size) for low, size in zip(piece.corner, piece.shape, strict=True)]
        for piece in pieces
    )
    if any(high > size for span in spans for (_, high), size in zip(span, shape, strict=True)):
        return False
    for position, span in enumerate(spans):
        for later in range(position + 1, len(spans)):
            overlaps = [a < d and c < b for (a, b), (c, d) in zip(span, spans[later], strict=True)]
            if all(overlaps):
                return False
            if not overlaps[0]:
                break
    return sum(math.prod(piece.shape) for piece in pieces) == math.prod(shape)

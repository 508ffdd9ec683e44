"""torch.distributed.checkpoint folders: each piece of a tensor is a torch file within a file."""

import functools
import io
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from avgtasks import limits
from avgtasks.errors import InputError, damaged
from avgtasks.formats import dtypes, inert
from avgtasks.formats.boxes import Shape
from avgtasks.formats.checkpoint import Checkpoint, parsing
from avgtasks.formats.dtypes import Dtype
from avgtasks.formats.sections import SectionFinder, is_extra_state
from avgtasks.formats.tensors import StoredTensor, View, sizes
from avgtasks.formats.torch_read import read_zip_tree, stored_tensor
from avgtasks.formats.trees import COUNTERS, counters_in
from avgtasks.formats.ziparchive import ZipReader
from avgtasks.storage.source import Folder, Slice, Source

METADATA = ".metadata"


class _Piece(NamedTuple):
    corner: Shape
    shape: Shape
    file: Slice


class _ShardedTensor(StoredTensor):
    """A tensor in pieces, one for each rank, which are opened on first use."""

    __slots__ = ("_key", "_pieces")

    def __init__(self, key: str, dtype: Dtype, shape: Shape, pieces: list[_Piece]) -> None:
        super().__init__(dtype, shape, ())
        self._key, self._pieces = key, pieces

    @property
    def views(self) -> Sequence[View]:
        if not self._views:
            self._views = [self._open(piece) for piece in self._pieces]
        return self._views

    def extents(self) -> Iterator[tuple[Source, tuple[int, int]]]:
        return ((piece.file, (0, piece.file.size)) for piece in self._pieces)

    def identity(self) -> object:
        return self

    def _open(self, piece: _Piece) -> View:
        with parsing(piece.file.name):
            tree = read_zip_tree(ZipReader(piece.file))
            tensor = stored_tensor(tree, piece.file.name, tree.root, self._key)
        if (tensor.dtype, tensor.shape) != (self.dtype, piece.shape):
            raise damaged(piece.file.name, f"a piece of {self._key!r} does not fit {METADATA}")
        return tensor.views[0]._replace(corner=piece.corner)


def own_files(folder: Folder) -> list[str]:
    """The files of a distributed checkpoint in a folder; none if it is not one."""
    return [name for name in folder.files if name == METADATA or name.endswith(".distcp")]


def read(folder: Folder) -> Checkpoint:
    """Index a folder from its metadata file."""
    if METADATA not in folder.entries:
        raise damaged(folder.name, f"it has no {METADATA} file, which is written last")
    index = folder.file(METADATA)
    metadata = inert.load(io.BytesIO(index.read_metadata(0, index.size)))[0].state
    entries = metadata["state_dict_metadata"]
    limits.check(folder.name, "the number of tensors", len(entries), limits.TENSORS)

    file = functools.cache(folder.file)
    places, sources = {}, {METADATA: index}
    for where, place in metadata["storage_data"].items():
        if place.state.get("transform_descriptors"):
            raise InputError(
                f"{folder.name} was saved with compression or another stream transform, so it "
                "cannot be streamed. Save it without one."
            )
        name, corner = str.strip(place.state["relative_path"]), where.state.get("offset")
        sources[name] = file(name)
        span = sizes((place.state["offset"], place.state["length"]), folder.name)
        if corner:
            corner = _shape(corner, folder.name)
        places[str.strip(where.state["fqn"]), corner] = Slice(file(name), *span)

    tree: dict[str, Any] = {}
    for key, entry in entries.items():
        *path, leaf = (metadata.get("planner_data") or {}).get(key) or (key,)
        value: Any = None
        if entry.kind.endswith("TensorStorageMetadata"):
            value = _sharded_tensor(key, entry.state, places, folder.name)
        elif (leaf in COUNTERS and not path) or any(is_extra_state(f"{n}") for n in (*path, leaf)):
            value = read_zip_tree(ZipReader(places[key, None])).root
        _insert(tree, path, leaf, value, folder.name)

    finder = SectionFinder(folder.name, lambda tensor, _: tensor)
    finder.walk(tree)
    return Checkpoint(
        folder.name,
        "torch distributed checkpoint",
        finder.sections,
        [sources[name] for name in sorted(sources)],
        verified=True,
        counters=counters_in(tree),
        passed_over=finder.passed_over,
    )


def _shape(node: inert.Foreign, name: str) -> Shape:
    """The checked numbers in a pickled `torch.Size`."""
    return sizes(node.args[0], name)


def _sharded_tensor(
    key: str, entry: dict[str, Any], places: dict[tuple[str, Any], Slice], name: str
) -> _ShardedTensor:
    """The tensor that an entry describes. `places` has each piece's file, by key and corner."""
    shape, pieces = _shape(entry["size"], name), []
    for chunk in entry["chunks"]:
        corner, extent = _shape(chunk.state["offsets"], name), _shape(chunk.state["sizes"], name)
        if math.prod(extent):
            pieces.append(_Piece(corner, extent, places[key, corner]))
    if not _tiles_exactly(pieces, shape):
        raise damaged(name, f"the pieces of {key!r} do not make up the tensor")
    return _ShardedTensor(key, dtypes.named(entry["properties"].state[0].name), shape, pieces)


def _insert(tree: dict[Any, Any], path: list[Any], leaf: Any, value: Any, name: str) -> None:
    """Put a value back where it was before the state dict was flattened."""
    limits.check(name, "the depth of nesting", len(path), limits.NESTING)
    if not all(isinstance(key, str | int) for key in (*path, leaf)):
        raise damaged(name, "a key is neither text nor a number")
    if isinstance(value, StoredTensor) and any(is_extra_state(str(key)) for key in path):
        raise InputError(
            f"{name} has tensors inside a module's extra state, which cannot be carried over. "
            "Convert the folder with torch.distributed.checkpoint.format_utils first."
        )
    for key in path:
        tree = tree.setdefault(key, {})
    tree[leaf] = value


def _tiles_exactly(pieces: list[_Piece], shape: Shape) -> bool:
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

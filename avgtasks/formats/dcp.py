"""Reading torch.distributed.checkpoint folders, in which each rank saves pieces of the tensors."""

import io
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from avgtasks.errors import InputError, damaged
from avgtasks.formats import dtypes, pickles, safetensors_file
from avgtasks.formats.boxes import Shape
from avgtasks.formats.checkpoint import Checkpoint, DcpMetadata, parsing
from avgtasks.formats.dtypes import Dtype
from avgtasks.formats.sections import SectionFinder, is_extra_state, per_rank_error
from avgtasks.formats.tensors import StoredTensor, View, checked_sizes
from avgtasks.formats.torch_read import read_zip_tree, stored_tensor
from avgtasks.formats.training_state import COUNTERS, counters_in
from avgtasks.formats.ziparchive import ZIP_MAGIC, ZipReader
from avgtasks.storage.source import Folder, Slice, Source
from avgtasks.utils import limits

FORMAT = "torch distributed checkpoint"
METADATA = ".metadata"
# An attribute of the metadata that marks a folder as our output.
MARK = "avgtasks_average"
# With use_collectives=False each rank writes its own metadata.
_RANK_FILE = re.compile(r"__(?P<rank>\d+)(\.metadata|_\d+\.distcp)")
# HuggingFaceStorageWriter(save_distributed=True) writes no metadata file. Instead, the header of
# each safetensors file says where its pieces belong.
_HF_PIECES = re.compile(r"shard-(?P<rank>\d+)-model-\d+-of-\d+\.safetensors")
_HF_OFFSETS = "DCP_SHARDING_INFO"
# How much is compared of two ranks' copies of one piece, besides their CRCs.
_COMPARED_BYTES = 4096


def own_files(folder: Folder) -> list[str]:
    """Return the names of a distributed checkpoint's files in a folder, if it has any."""
    return [
        name
        for name in folder.files
        if name == METADATA
        or name.endswith(".distcp")
        or _RANK_FILE.fullmatch(name)
        or _HF_PIECES.fullmatch(name)
    ]


def read(folder: Folder) -> Checkpoint:
    """Return the checkpoint that a folder's metadata describes."""
    if hf_pieces := [match for match in map(_HF_PIECES.fullmatch, folder.files) if match]:
        return _read_hf_pieces(folder, hf_pieces)
    index = _MetadataIndex(folder)
    for name in _metadata_files(folder):
        index.add(name)
    tree: dict[str, Any] = {}
    tensors: dict[str, StoredTensor] = {}
    for key, entry in index.entries.items():
        *path, leaf = index.paths.get(key) or (key,)
        is_counter = leaf in COUNTERS and not path
        value: Any = None
        if entry.kind.endswith("TensorStorageMetadata"):
            shape = _shape(entry.state["size"], folder.name)
            pieces = index.pieces[key]
            value = tensors[key] = ShardedTensor(folder.name, key, _dtype(entry), shape, pieces)
        elif is_counter or any(is_extra_state(str(part)) for part in (*path, leaf)):
            value = read_zip_tree(ZipReader(index.locations[key, None])).root
        _insert(tree, path, leaf, value, folder.name)

    found = _from_tree(folder, tree, [index.sources[name] for name in sorted(index.sources)])
    found.verified = not index.safetensors
    if METADATA in folder.entries and not index.safetensors:
        found.distributed = DcpMetadata(index.metadata, tensors, index.sources)
        found.is_average = MARK in index.metadata.state
    return found


def _from_tree(folder: Folder, tree: dict[str, Any], sources: list[Source]) -> Checkpoint:
    """Return the checkpoint whose nested state dict is `tree`."""
    finder = SectionFinder(folder.name, lambda tensor, _: tensor)
    finder.walk(tree)
    return Checkpoint(
        folder.name,
        FORMAT,
        finder.sections,
        sources,
        counters=counters_in(tree),
        copies=finder.copies,
        passed_over=finder.passed_over,
    )


def _metadata_files(folder: Folder) -> list[str]:
    """Return the name of the one metadata file, or else of each rank's. Raise if one is missing."""
    if METADATA in folder.entries:
        return [METADATA]
    ranks = [int(match["rank"]) for match in map(_RANK_FILE.fullmatch, folder.files) if match]
    names = [f"__{rank}{METADATA}" for rank in range(len(set(ranks)))]
    missing = [name for name in names if name not in folder.entries]
    if missing or not names:
        name = missing[0] if len(missing) < len(names) else METADATA
        raise damaged(folder.name, f"it has no {name} file, which is written last")
    return names


class _MetadataIndex:
    """What a folder's metadata files say together, by the keys of the flattened state dict."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.metadata: Any = None
        self.entries: dict[str, pickles.PickledCall] = {}
        # The keys that led to each entry before the state dict was flattened.
        self.paths: dict[str, Any] = {}
        self.pieces: dict[str, list[Piece]] = defaultdict(list)
        # Where each piece is, by its key and its corner. An entry that is no tensor has no corner.
        self.locations: dict[tuple[str, Shape | None], Slice] = {}
        self.sources: dict[str, Source] = {}
        # The tensors in each file that was written with SerializationFormat.SAFETENSORS.
        self.safetensors: dict[Source, dict[str, StoredTensor]] = {}

    def add(self, name: str) -> None:
        """Take in one metadata file."""
        file, folder = self._file(name), self._folder.name
        self.metadata = pickles.load(io.BytesIO(file.read_metadata(0, file.size)))[0]
        state = self.metadata.state
        self.entries |= state["state_dict_metadata"]
        self.paths |= state.get("planner_data") or {}
        limits.check(folder, "the number of tensors", len(self.entries), limits.TENSORS)
        for where, place in state["storage_data"].items():
            if place.state.get("transform_descriptors"):
                raise InputError(
                    f"{folder} was saved with compression or another stream transform, so it "
                    "cannot be streamed. Save it without one."
                )
            data, corner = self._file(place.state["relative_path"]), where.state.get("offset")
            span = checked_sizes((place.state["offset"], place.state["length"]), folder)
            key = str.strip(where.state["fqn"])  # in this form, it raises for anything but text
            self.locations[key, corner and _shape(corner, folder)] = Slice(data, *span)
        for key, entry in state["state_dict_metadata"].items():
            for chunk in (entry.state or {}).get("chunks", ()):
                corner, shape = (_shape(chunk.state[n], folder) for n in ("offsets", "sizes"))
                if nbytes := math.prod(shape) * _dtype(entry).itemsize:
                    self.pieces[key].append(Piece(corner, shape, self._data(key, corner, nbytes)))

    def _file(self, name: str) -> Source:
        if name not in self.sources:
            self.sources[name] = self._folder.file(str.strip(name))
        return self.sources[name]

    def _data(self, key: str, corner: Shape, nbytes: int) -> Slice | StoredTensor:
        """Return a piece's data: a torch file, or a tensor of the safetensors data found there."""
        place = self.locations[key, corner]
        # A torch file has a zip around its tensor. The place of a safetensors tensor is bare.
        if place.size != nbytes or place.parent.read(place.start, len(ZIP_MAGIC)) == ZIP_MAGIC:
            return place
        if (file := place.parent) not in self.safetensors:
            rest = Slice(file, place.start, file.size - place.start)
            self.safetensors[file] = safetensors_file.index(rest).tensors
        return self.safetensors[file][key]


def _read_hf_pieces(folder: Folder, names: list[re.Match[str]]) -> Checkpoint:
    """Return the checkpoint whose pieces are in safetensors files, some for each rank."""
    ranks = {int(name["rank"]) for name in names}
    if len(ranks) < max(ranks):
        raise damaged(folder.name, f"it has only {len(ranks)} of {max(ranks)} ranks' files")
    sources = [folder.file(name.string) for name in names]
    pieces, dtype_of = defaultdict(list), {}
    for header in map(safetensors_file.index, sources):
        offsets = json.loads(header.metadata[_HF_OFFSETS])
        for key, tensor in header.tensors.items():
            corner = checked_sizes(offsets[key]["saved_offsets"], folder.name)
            pieces[key].append(Piece(corner, tensor.shape, tensor))
            dtype_of[key] = tensor.dtype
    tree = {}
    for key, group in pieces.items():
        axes = range(len(group[0].shape))
        shape = tuple(max(p.corner[axis] + p.shape[axis] for p in group) for axis in axes)
        tree[key] = ShardedTensor(folder.name, key, dtype_of[key], shape, group)
    return _from_tree(folder, tree, sources)


def _dtype(entry: pickles.PickledCall) -> dtypes.Dtype:
    """Return the dtype in a tensor's entry in the metadata."""
    return dtypes.named(entry.state["properties"].state[0].name)


def _shape(node: pickles.PickledCall, name: str) -> Shape:
    """Return the numbers in a pickled `torch.Size`, after checking them."""
    return checked_sizes(node.args[0], name)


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


class Piece(NamedTuple):
    """What one rank saved of a tensor. Its data is a torch file within a file, or a tensor."""

    corner: Shape
    shape: Shape
    data: Slice | StoredTensor


class ShardedTensor(StoredTensor):
    """A tensor made of pieces, which are opened on first use. Errors name it by `folder`."""

    __slots__ = ("_key", "_pieces", "_replicas")

    def __init__(
        self, folder: str, key: str, dtype: Dtype, shape: Shape, pieces: Sequence[Piece]
    ) -> None:
        super().__init__(dtype, shape, ())
        # Ranks that save without talking to each other all save the pieces that they share.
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
        """Open a piece. Raise if another rank saved different weights for the same place."""
        view = self._open(piece)
        # A buffer, such as BatchNorm's, may differ between ranks that hold one model.
        is_checked = replica is not piece and self._key.endswith("weight")
        if is_checked and _sample(view) != _sample(self._open(replica)):
            raise per_rank_error(view.byte_range.source.name, f"the ranks differ in {self._key!r}")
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
    """Return a piece's CRC and its first bytes."""
    data = view.byte_range
    return data.crc, data.source.read(data.start(), min(data.size, _COMPARED_BYTES))


def _tiles_exactly(pieces: list[Piece], shape: Shape) -> bool:
    """Whether the pieces cover the shape, with no gap and no overlap."""
    # For each piece, its (start, end) along each axis.
    spans = sorted(
        [(start, start + size) for start, size in zip(piece.corner, piece.shape, strict=True)]
        for piece in pieces
    )
    if any(end > size for span in spans for (_, end), size in zip(span, shape, strict=True)):
        return False
    for position, span in enumerate(spans):
        for later in range(position + 1, len(spans)):
            overlaps_by_axis = [
                start < other_end and other_start < end
                for (start, end), (other_start, other_end) in zip(span, spans[later], strict=True)
            ]
            if all(overlaps_by_axis):
                return False
            if not overlaps_by_axis[0]:  # they are sorted, so no later one overlaps either
                break
    return sum(math.prod(piece.shape) for piece in pieces) == math.prod(shape)

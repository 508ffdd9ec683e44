"""torch.distributed.checkpoint folders, whose ranks each save their own pieces of the tensors."""

import io
import json
import math
import re
from collections import defaultdict
from typing import Any

from avgtasks.errors import InputError, damaged
from avgtasks.formats import dtypes, inert, safetensors_file
from avgtasks.formats.boxes import Shape
from avgtasks.formats.checkpoint import Checkpoint, Distributed
from avgtasks.formats.dcp_pieces import Piece, ShardedTensor
from avgtasks.formats.sections import SectionFinder, is_extra_state
from avgtasks.formats.tensors import StoredTensor, sizes
from avgtasks.formats.torch_read import read_zip_tree
from avgtasks.formats.trees import COUNTERS, counters_in
from avgtasks.formats.ziparchive import ZipReader
from avgtasks.storage.source import Folder, Slice, Source
from avgtasks.utils import limits

FORMAT = "torch distributed checkpoint"
METADATA = ".metadata"
# An attribute of the metadata that marks a folder as our output.
MARK = "avgtasks_average"
# With use_collectives=False each rank writes its own metadata.
_RANK_FILE = re.compile(r"__(?P<rank>\d+)(\.metadata|_\d+\.distcp)")
# HuggingFaceStorageWriter(save_distributed=True) writes none: its files say where a piece belongs.
_HUB_PIECES = re.compile(r"shard-(?P<rank>\d+)-model-\d+-of-\d+\.safetensors")
_HUB_OFFSETS = "DCP_SHARDING_INFO"


def own_files(folder: Folder) -> list[str]:
    """The files of a distributed checkpoint in a folder; none if it is not one."""
    return [
        name
        for name in folder.files
        if name == METADATA
        or name.endswith(".distcp")
        or _RANK_FILE.fullmatch(name)
        or _HUB_PIECES.fullmatch(name)
    ]


def read(folder: Folder) -> Checkpoint:
    """Index a folder from its metadata."""
    if hub_pieces := [match for match in map(_HUB_PIECES.fullmatch, folder.files) if match]:
        return _read_hub_pieces(folder, hub_pieces)
    index = _Index(folder)
    for name in _metadata_files(folder):
        index.add(name)
    tree: dict[str, Any] = {}
    tensors: dict[str, StoredTensor] = {}
    for key, entry in index.entries.items():
        *path, leaf = index.paths.get(key) or (key,)
        value: Any = None
        if entry.kind.endswith("TensorStorageMetadata"):
            shape = _shape(entry.state["size"], folder.name)
            pieces = index.pieces[key]
            value = tensors[key] = ShardedTensor(folder.name, key, _dtype(entry), shape, pieces)
        elif (leaf in COUNTERS and not path) or any(is_extra_state(f"{n}") for n in (*path, leaf)):
            value = read_zip_tree(ZipReader(index.places[key, None])).root
        _insert(tree, path, leaf, value, folder.name)

    found = _from_tree(folder, tree, [index.sources[name] for name in sorted(index.sources)])
    found.verified = not index.safetensors
    if METADATA in folder.entries and not index.safetensors:
        found.distributed = Distributed(index.metadata, tensors, index.sources)
        found.is_average = MARK in index.metadata.state
    return found


def _from_tree(folder: Folder, tree: dict[str, Any], sources: list[Source]) -> Checkpoint:
    finder = SectionFinder(folder.name, lambda tensor, _: tensor)
    finder.walk(tree)
    return Checkpoint(
        folder.name,
        FORMAT,
        finder.sections,
        sources,
        counters=counters_in(tree),
        passed_over=finder.passed_over,
    )


def _metadata_files(folder: Folder) -> list[str]:
    """The one metadata file, or else each rank's."""
    if METADATA in folder.entries:
        return [METADATA]
    ranks = [int(match["rank"]) for match in map(_RANK_FILE.fullmatch, folder.files) if match]
    names = [f"__{rank}{METADATA}" for rank in range(len(set(ranks)))]
    missing = [name for name in names if name not in folder.entries]
    if missing or not names:
        name = missing[0] if len(missing) < len(names) else METADATA
        raise damaged(folder.name, f"it has no {name} file, which is written last")
    return names


class _Index:
    """What the metadata files say together. The keys are those of the flattened state dict."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.metadata: Any = None
        self.entries: dict[str, inert.Foreign] = {}
        self.paths: dict[str, Any] = {}
        self.pieces: dict[str, list[Piece]] = defaultdict(list)
        self.places: dict[tuple[str, Shape | None], Slice] = {}
        self.sources: dict[str, Source] = {}
        # The tensors in each file that was written with SerializationFormat.SAFETENSORS.
        self.safetensors: dict[Source, dict[str, StoredTensor]] = {}

    def add(self, name: str) -> None:
        """Take in one metadata file."""
        file, folder = self._file(name), self._folder.name
        self.metadata = inert.load(io.BytesIO(file.read_metadata(0, file.size)))[0]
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
            span = sizes((place.state["offset"], place.state["length"]), folder)
            key = str.strip(where.state["fqn"])
            self.places[key, corner and _shape(corner, folder)] = Slice(data, *span)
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
        """A piece's torch file, or its tensor in the safetensors data that starts in its place."""
        place = self.places[key, corner]
        if place.size != nbytes or place.parent.read(place.start, 4) == b"PK\3\4":
            return place
        if (file := place.parent) not in self.safetensors:
            rest = Slice(file, place.start, file.size - place.start)
            self.safetensors[file] = safetensors_file.index(rest).tensors
        return self.safetensors[file][key]


def _read_hub_pieces(folder: Folder, names: list[re.Match[str]]) -> Checkpoint:
    """Index safetensors files that each hold one rank's pieces."""
    ranks = {int(name["rank"]) for name in names}
    if len(ranks) < max(ranks):
        raise damaged(folder.name, f"it has only {len(ranks)} of {max(ranks)} ranks' files")
    sources = [folder.file(name.string) for name in names]
    pieces, dtype_of = defaultdict(list), {}
    for header in map(safetensors_file.index, sources):
        offsets = json.loads(header.metadata[_HUB_OFFSETS])
        for key, tensor in header.tensors.items():
            corner = sizes(offsets[key]["saved_offsets"], folder.name)
            pieces[key].append(Piece(corner, tensor.shape, tensor))
            dtype_of[key] = tensor.dtype
    tree = {}
    for key, group in pieces.items():
        axes = range(len(group[0].shape))
        shape = tuple(max(p.corner[axis] + p.shape[axis] for p in group) for axis in axes)
        tree[key] = ShardedTensor(folder.name, key, dtype_of[key], shape, group)
    return _from_tree(folder, tree, sources)


def _dtype(entry: inert.Foreign) -> dtypes.Dtype:
    return dtypes.named(entry.state["properties"].state[0].name)


def _shape(node: inert.Foreign, name: str) -> Shape:
    """The checked numbers in a pickled `torch.Size`."""
    return sizes(node.args[0], name)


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

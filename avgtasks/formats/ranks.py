"""Reading checkpoints that have a torch file for each rank: FSDP's, and DeepSpeed ZeRO-3's.

Each tensor is put together from views of the ranks' files, so nothing is converted first.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from avgtasks.errors import InputError, damaged
from avgtasks.formats.boxes import Box, Shape, runs
from avgtasks.formats.byte_ranges import Checksums
from avgtasks.formats.checkpoint import Checkpoint, TorchPickle, Weight
from avgtasks.formats.pickles import PickledCall
from avgtasks.formats.sections import as_mapping, is_tensor, per_rank_error
from avgtasks.formats.tensors import StoredTensor, checked_sizes
from avgtasks.formats.torch_read import read_zip_tree, stored_tensor
from avgtasks.formats.ziparchive import ZipReader
from avgtasks.storage.source import Folder, Source
from avgtasks.utils import limits

FSDP, ZERO3 = "FSDP shards", "ZeRO-3 shards"
FORMATS = (FSDP, ZERO3)
# The folder beside FSDP's files in which verl and SkyRL keep the config and the tokenizer.
CONFIG_FOLDER = "huggingface"
_FSDP_FILE = re.compile(r"(model|optim|extra_state)_world_size_(?P<count>\d+)_rank_\d+\.pt")
# Before stage 3, DeepSpeed has one file of model states, without `zero_pp_rank`.
_ZERO_MODEL = re.compile(r"zero_pp_rank_\d+_mp_rank_\d+_model_states\.pt")
_ZERO_OPTIMIZER = re.compile(r"(bf16_)?zero_pp_rank_\d+_mp_rank_\d+_optim_states\.pt")
# How much is compared of two ranks' copies of one weight.
_COMPARED_BYTES = 4096


def own_files(folder: Folder) -> list[str]:
    """Return the names of the ranks' files in a folder, if it has a model in that form."""
    if any(map(_ZERO_MODEL.fullmatch, folder.files)):
        return [n for n in folder.files if _ZERO_MODEL.fullmatch(n) or _ZERO_OPTIMIZER.fullmatch(n)]
    names = [name for name in folder.files if _FSDP_FILE.fullmatch(name)]
    return names if any(name.startswith("model") for name in names) else []


def read(folder: Folder) -> Checkpoint:
    """Return the whole model whose pieces are in a folder's files."""
    is_zero = any(map(_ZERO_MODEL.fullmatch, folder.files))
    return _read_zero3(folder) if is_zero else _read_fsdp(folder)


class _RankFile(NamedTuple):
    """One rank's file, with no tensor read."""

    source: Source
    pickled: TorchPickle
    has_crcs: bool

    @property
    def root(self) -> Mapping[Any, Any]:
        return as_mapping(self.pickled.root) or {}

    def tensor(self, node: PickledCall, key: str) -> StoredTensor:
        return stored_tensor(self.pickled, self.source.name, node, key)


def _open_ranks(folder: Folder, pattern: str, count: int) -> list[_RankFile]:
    """Open the file of each rank, whose name is `pattern` with the rank in it."""
    files = []
    for name in map(pattern.format, range(count)):
        if name not in folder.files:
            raise damaged(folder.name, f"it lacks {name}, one of {count} ranks' files")
        archive = ZipReader(folder.file(name))
        files.append(_RankFile(archive.source, read_zip_tree(archive), archive.has_crcs))
    return files


def _checkpoint_of(
    folder: Folder, format: str, weights: dict[str, Weight], files: Sequence[_RankFile]
) -> Checkpoint:
    limits.check(folder.name, "the number of tensors", len(weights), limits.TENSORS)
    sections: dict[tuple[str, ...], dict[str, Weight]] = {(): weights} if weights else {}
    verified = all(file.has_crcs for file in files)
    return Checkpoint(folder.name, format, sections, [f.source for f in files], verified=verified)


def _read_fsdp(folder: Folder) -> Checkpoint:
    matches = map(_FSDP_FILE.fullmatch, folder.files)
    counts = {int(match["count"]) for match in matches if match and match[1] == "model"}
    if len(counts) > 1:
        raise InputError(
            f"{folder.name} holds the files of {len(counts)} world sizes, so of several saves. "
            "Move the older ones away."
        )
    count = counts.pop()
    files = _open_ranks(folder, f"model_world_size_{count}_rank_{{}}.pt", count)
    keys = [key for key, node in files[0].root.items() if is_tensor(node)]
    if odd := [file for file in files if file.root.keys() != files[0].root.keys()]:
        raise per_rank_error(folder.name, f"{odd[0].source.name} has other keys than rank 0")
    return _checkpoint_of(folder, FSDP, {key: _joined(folder, key, files) for key in keys}, files)


def _joined(folder: Folder, key: str, files: Sequence[_RankFile]) -> StoredTensor:
    """Return a tensor of FSDP's, which is a DTensor or else the same on every rank."""
    nodes = [file.root[key] for file in files]
    if not (nodes[0].kind.endswith("_from_type_v2") and str(nodes[0].args[1]).endswith(".DTensor")):
        first, last = (files[rank].tensor(nodes[rank], key) for rank in (0, -1))
        # A buffer, such as BatchNorm's, may differ between ranks that hold one model.
        if key.endswith("weight") and _start_of(first) != _start_of(last):
            raise per_rank_error(folder.name, f"the ranks differ in {key!r}, which is no DTensor")
        return first

    def attributes(node: PickledCall) -> Any:
        state = node.args[3]
        return state[-1] if isinstance(state, tuple) else state  # a tuple has the slots last

    pieces = (
        file.tensor(attributes(node)["_local_tensor"], key)
        for file, node in zip(files, nodes, strict=True)
    )
    placements = attributes(nodes[0])["_spec"].state["placements"]
    if (axis := _sharded_axis(folder, key, placements)) is None:
        return next(pieces)
    shape, end, views = _shape_of(nodes[0].args[2][2], folder), 0, []
    axis %= len(shape)
    first = next(pieces)
    for piece in (first, *pieces):
        fits = piece.shape == (*shape[:axis], piece.shape[axis], *shape[axis + 1 :])
        if piece.elements and fits and end < shape[axis]:
            corner = tuple(end if other == axis else 0 for other in range(len(shape)))
            views.append(piece.views[0]._replace(corner=corner))
            end += piece.shape[axis]
        elif piece.elements:
            # The first ranks must hold one whole copy, and the next ones begin a replica of it.
            if len(placements) == 1 or _start_of(piece) != _start_of(first):
                raise per_rank_error(folder.name, f"the ranks' pieces of {key!r} are not in order")
            break
    if first.elements and end != shape[axis]:
        raise damaged(folder.name, f"the pieces of {key!r} do not make up the tensor")
    return StoredTensor(first.dtype, shape, views or first.views)


def _sharded_axis(folder: Folder, key: str, placements: Sequence[PickledCall]) -> int | None:
    """Return the axis along which the ranks split a DTensor, or None if each has all of it."""
    kinds = [placement.kind.rpartition(".")[2] for placement in placements]
    if set(kinds[:-1]) - {"Replicate"} or kinds[-1] not in ("Shard", "Replicate"):
        raise InputError(
            f"{folder.name}: {key!r} has the placements ({', '.join(kinds)}), and only one Shard "
            "after any number of Replicate can be read. Save with torch.distributed.checkpoint, "
            "or convert each checkpoint with the trainer's own tool."
        )
    return int(placements[-1].state["dim"]) if kinds[-1] == "Shard" else None


def _start_of(tensor: StoredTensor) -> tuple[Shape, bytes]:
    data = tensor.views[0].byte_range
    return tensor.shape, data.source.read(data.start(), min(data.size, _COMPARED_BYTES))


def _shape_of(node: Any, folder: Folder) -> Shape:
    """Return the numbers in a pickled `torch.Size` or tuple, after checking them."""
    return checked_sizes(node.args[0] if isinstance(node, PickledCall) else node, folder.name)


def _read_zero3(folder: Folder) -> Checkpoint:
    names = own_files(folder)
    if others := [name for name in names if "_mp_rank_00_" not in name]:
        raise per_rank_error(folder.name, f"{others[0]} shows model parallelism")
    prefix = "bf16_" if any(name.startswith("bf16_") for name in names) else ""
    optimizer_name = prefix + "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
    model_name = "zero_pp_rank_{}_mp_rank_00_model_states.pt"

    def state_in(file: _RankFile) -> Mapping[str, Any]:
        return as_mapping(file.root["optimizer_state_dict"]) or {}

    (model,), (first,) = _open_ranks(folder, model_name, 1), _open_ranks(folder, optimizer_name, 1)
    counts = state_in(first).get("partition_count", sum("_model_" in name for name in names))
    count = max(counts) if isinstance(counts, list) else counts
    optimizers = _open_ranks(folder, optimizer_name, count)
    flat_groups = [
        [file.tensor(node, "fp32_flat_groups") for node in state_in(file)["fp32_flat_groups"]]
        for file in optimizers
    ]

    weights: dict[str, Weight] = {}
    offset = 0
    for group in model.root["param_shapes"]:
        for key, size in (as_mapping(group) or {}).items():
            shape = _shape_of(size, folder)
            weights[key] = _from_flat(flat_groups, offset, shape, folder)
            offset += math.ceil(math.prod(shape) / count)
    if any(sum(group.elements for group in own) != offset for own in flat_groups):
        raise damaged(folder.name, "its optimizer's partitions do not fit its parameters' shapes")

    frozen = as_mapping(model.root.get("frozen_param_shapes")) or {}
    models = _open_ranks(folder, model_name, count) if frozen else [model]
    for key, size in frozen.items():
        fragments = [[f.tensor(_entry(f, "frozen_param_fragments")[key], key)] for f in models]
        weights[key] = _from_flat(fragments, 0, _shape_of(size, folder), folder)
    for alias, key in _entry(model, "shared_params").items():
        if key in weights:
            weights[alias] = weights[key]
    # The module has the buffers, and an empty placeholder for each parameter.
    module = {k: model.tensor(v, k) for k, v in _entry(model, "module").items() if is_tensor(v)}
    if empty := [k for k, t in module.items() if t.shape == (0,) and k not in weights]:
        raise damaged(folder.name, f"no rank has the values of {empty[0]!r}")
    weights = module | weights

    checkpoint = _checkpoint_of(folder, ZERO3, weights, [*models, *optimizers])
    if isinstance(step := model.root.get("global_steps"), int):
        checkpoint.counters = {"global_step": step}
    return checkpoint


def _entry(file: _RankFile, name: str) -> Mapping[Any, Any]:
    return as_mapping(file.root.get(name)) or {}


def _from_flat(
    by_rank: Sequence[Sequence[StoredTensor]], offset: int, shape: Shape, folder: Folder
) -> StoredTensor:
    """Return a parameter whose pieces start at `offset` in each rank's vectors, laid end to end.

    Each rank has as many elements of it. Those of the last ranks may be padding.
    """
    total = math.prod(shape)
    each, end, views = math.ceil(total / len(by_rank)), 0, []
    for vectors in by_rank:
        start, wanted = offset, min(each, total - end)
        for vector in vectors:
            length = min(wanted, vector.elements - start)
            if length > 0 and (view := vector.unbroken):
                views.append(
                    view._replace(offset=view.offset + start, shape=(length,), corner=(end,))
                )
                end, wanted = end + length, wanted - length
            start = max(0, start - vector.elements)
    if end != total:
        raise damaged(folder.name, "its partitions are shorter than its parameters")
    return _Reshaped(StoredTensor(by_rank[0][0].dtype, (total,), views), shape)


class _Reshaped(StoredTensor):
    """A flat tensor that is read in another shape. Its pieces need not end where rows do."""

    __slots__ = ("_flat",)

    def __init__(self, flat: StoredTensor, shape: Shape) -> None:
        super().__init__(flat.dtype, shape, ())
        self._flat = flat

    def extents(self) -> Iterator[tuple[Source, tuple[int, int]]]:
        # Each view is a small part of a long vector, which the other parameters share.
        size = self.dtype.itemsize
        for view in self._flat.views:
            start = view.byte_range.start() + view.offset * size
            yield view.byte_range.source, (start, start + view.shape[0] * size)

    def fill(self, box: Box, buffer: memoryview, checksums: Checksums | None = None) -> None:
        position, size = 0, self.dtype.itemsize
        for start, length in runs(box, self.shape):
            part = buffer[position : position + length * size]
            self._flat.fill(Box((start,), (length,), length, start), part, checksums)
            position += length * size

"""Writing a distributed checkpoint like an input's, with each new weight in one piece."""

from collections.abc import Callable, Mapping, Set
from typing import Any

from avgtasks.formats import pickles, torch_write
from avgtasks.formats.byte_ranges import ByteRange, copy_range
from avgtasks.formats.checkpoint import DcpMetadata
from avgtasks.formats.dcp import MARK, METADATA
from avgtasks.formats.pickles import Global, PickledCall
from avgtasks.formats.tensors import Placeholder, StoredTensor
from avgtasks.storage.atomic import OutputFile, Staging

_DATA = "__0_0.distcp"
_PACKAGE = "torch.distributed.checkpoint"
_SIZE = Global("torch", "Size")
# The protocol that torch pickles the metadata with.
_PICKLE_PROTOCOL = 4
# The room left after each tensor for the directory of its zip, which is written last.
_DIRECTORY_ROOM = 1024


class _OutputSlice(OutputFile):
    """The part of a file from `start` on, written as if it were a file of its own."""

    def __init__(self, file: OutputFile, start: int) -> None:
        self._file, self.start, self.length = file, start, 0

    def allocate(self, size: int) -> None:
        self.length = size

    def write(self, offset: int, data: memoryview) -> None:
        if offset + len(data) > self.length:
            self.length = offset + len(data)
        self._file.write(self.start + offset, data)

    def fill(self, offset: int, buffer: memoryview) -> None:
        self._file.fill(self.start + offset, buffer)


def rewrite(
    staging: Staging,
    prefix: str,
    original: DcpMetadata,
    placeholders: Mapping[StoredTensor, Placeholder],
) -> Callable[[], None]:
    """Lay out the same checkpoint with some tensors replaced, and return what finishes it.

    Call that function once the placeholders are filled. Each new tensor is one piece, which torch's
    loader cuts up again for any number of ranks.
    """
    file, end = staging.create(prefix + _DATA), 0
    entries = dict(original.metadata.state["state_dict_metadata"])
    replaced = {key: placeholders[t] for key, t in original.tensors.items() if t in placeholders}
    slices: dict[PickledCall, _OutputSlice] = {}
    finishes = []
    for key, placeholder in replaced.items():
        corner = _SIZE((0,) * len(placeholder.shape))
        entries[key] = _in_one_piece(entries[key], corner, placeholder)
        where = _instance("metadata", "MetadataIndex", fqn=key, offset=corner, index=0)
        output = slices[where] = _OutputSlice(file, end)
        finishes.append(torch_write.write_tensor(output, placeholder))
        end += output.length + _DIRECTORY_ROOM
    copies = []
    for where, place in original.metadata.state["storage_data"].items():
        if where.state["fqn"] not in replaced:
            source = original.files[place.state["relative_path"]]
            data = ByteRange(source, place.state["offset"], place.state["length"])
            slices[where] = _OutputSlice(file, end)
            copies.append((data, slices[where]))
            end += data.size

    def finish() -> None:
        for finish_piece in finishes:
            finish_piece()
        for data, output in copies:
            copy_range(data, output.write)
        places = {where: _storage_info(output) for where, output in slices.items()}
        changes: dict[str, Any] = {"state_dict_metadata": entries, "storage_data": places}
        changes |= {MARK: True} if replaced else {}
        metadata = _with_state(original.metadata, original.metadata.state | changes)
        pickle = pickles.dumps(metadata, _PICKLE_PROTOCOL, {}, lambda ref: ref.identifier)
        staging.create(prefix + METADATA).write(0, memoryview(pickle))

    return finish


def write_copy(staging: Staging, prefix: str, original: DcpMetadata, without: Set[str]) -> None:
    """Write the same checkpoint without some of its entries. It is not marked as an average."""
    state = original.metadata.state
    changes = {
        "state_dict_metadata": {
            key: entry for key, entry in state["state_dict_metadata"].items() if key not in without
        },
        "storage_data": {
            where: place
            for where, place in state["storage_data"].items()
            if where.state["fqn"] not in without
        },
    }
    metadata = _with_state(original.metadata, state | changes)
    rewrite(staging, prefix, DcpMetadata(metadata, original.tensors, original.files), {})()


def _in_one_piece(entry: PickledCall, corner: PickledCall, placeholder: Placeholder) -> PickledCall:
    """Return a tensor's entry for the metadata, with the result's dtype and a single chunk."""
    properties = entry.state["properties"]
    dtype = Global("torch", placeholder.region.dtype.name)
    chunk = _instance("metadata", "ChunkStorageMetadata", offsets=corner, sizes=entry.state["size"])
    changes = {"properties": _with_state(properties, (dtype, *properties.state[1:]))}
    return _with_state(entry, entry.state | changes | {"chunks": [chunk]})


def _storage_info(output: _OutputSlice) -> PickledCall:
    """Return the metadata's entry for where a piece lies in the data file."""
    span = {"offset": output.start, "length": output.length}
    return _instance("filesystem", "_StorageInfo", relative_path=_DATA, **span)


def _instance(module: str, name: str, /, **attributes: Any) -> PickledCall:
    """Return the stand-in for an object of one of torch's classes."""
    return _with_state(PickledCall(Global(f"{_PACKAGE}.{module}", name), (), {}), attributes)


def _with_state(node: PickledCall, state: Any) -> PickledCall:
    """Return a stand-in of the same class with another state."""
    copy = PickledCall(node.maker, node.args, node.kwargs)
    copy.state = state
    return copy

"""Writing a distributed checkpoint like an input's, with each new weight in one piece."""

from collections.abc import Callable, Mapping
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
# Enough for the directory of a zip with one tensor, which is written last.
_DIRECTORY_ROOM = 1024


class _Window(OutputFile):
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
    """Lay out the same checkpoint with some tensors replaced. Call the result once they are filled.

    torch's loader cuts the pieces anew for any number of ranks.
    """
    file, end = staging.create(prefix + _DATA), 0
    entries = dict(original.metadata.state["state_dict_metadata"])
    replaced = {key: placeholders[t] for key, t in original.tensors.items() if t in placeholders}
    windows: dict[PickledCall, _Window] = {}
    finishes = []
    for key, placeholder in replaced.items():
        corner = _SIZE((0,) * len(placeholder.shape))
        entries[key] = _in_one_piece(entries[key], corner, placeholder)
        where = _instance("metadata", "MetadataIndex", fqn=key, offset=corner, index=0)
        window = windows[where] = _Window(file, end)
        finishes.append(torch_write.write_tensor(window, placeholder))
        end += window.length + _DIRECTORY_ROOM
    copies = []
    for where, place in original.metadata.state["storage_data"].items():
        if where.state["fqn"] not in replaced:
            source = original.files[place.state["relative_path"]]
            data = ByteRange(source, place.state["offset"], place.state["length"])
            windows[where] = _Window(file, end)
            copies.append((data, windows[where]))
            end += data.size

    def finish() -> None:
        for finish_piece in finishes:
            finish_piece()
        for data, window in copies:
            copy_range(data, window.write)
        places = {where: _place(window) for where, window in windows.items()}
        changes = {"state_dict_metadata": entries, "storage_data": places, MARK: True}
        metadata = _changed(original.metadata, original.metadata.state | changes)
        pickle = pickles.dumps(metadata, 4, {}, lambda reference: reference.identifier)
        staging.create(prefix + METADATA).write(0, memoryview(pickle))

    return finish


def _in_one_piece(entry: PickledCall, corner: PickledCall, placeholder: Placeholder) -> PickledCall:
    """A tensor's entry in the metadata, with the result's dtype and one chunk."""
    properties = entry.state["properties"]
    dtype = Global("torch", placeholder.region.dtype.name)
    chunk = _instance("metadata", "ChunkStorageMetadata", offsets=corner, sizes=entry.state["size"])
    changes = {"properties": _changed(properties, (dtype, *properties.state[1:]))}
    return _changed(entry, entry.state | changes | {"chunks": [chunk]})


def _place(window: _Window) -> PickledCall:
    span = {"offset": window.start, "length": window.length}
    return _instance("filesystem", "_StorageInfo", relative_path=_DATA, **span)


def _instance(module: str, name: str, /, **attributes: Any) -> PickledCall:
    """The stand-in for an object of one of torch's classes."""
    return _changed(PickledCall(Global(f"{_PACKAGE}.{module}", name), (), {}), attributes)


def _changed(node: PickledCall, state: Any) -> PickledCall:
    """A stand-in of the same class with another state."""
    copy = PickledCall(node.maker, node.args, node.kwargs)
    copy.state = state
    return copy

"""Writing torch zip files: an input's own tree with new weights, or a bare state dict.

Each writer lays the file out, which gives every placeholder its place, and returns a function. Call
that once the placeholders are filled, to finish the file.
"""

import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from avgtasks.formats import pickles
from avgtasks.formats.byte_ranges import ByteRange, copy_range
from avgtasks.formats.checkpoint import ExtraState, TorchPickle
from avgtasks.formats.pickles import Global, PersistentRef, PickledCall
from avgtasks.formats.tensors import Placeholder, Region, StoredTensor
from avgtasks.formats.torch_read import MARK, STORAGE_DTYPES, storage_of
from avgtasks.formats.ziparchive import FOLDER, ZipWriter
from avgtasks.storage.atomic import OutputFile

_STORAGE_CLASSES = {dtype: Global("torch", name) for name, dtype in STORAGE_DTYPES.items()}
_MARK_CONTENT = b"true\n"
_UNTYPED = Global("torch.storage", "UntypedStorage")
_ORDERED_DICT = Global("collections", "OrderedDict")
_REBUILD = Global("torch._utils", "_rebuild_tensor_v2")
_REBUILD_WITH_DTYPE = Global("torch._utils", "_rebuild_tensor_v3")


def rewrite(
    file: OutputFile, pickled: TorchPickle, placeholders: Mapping[StoredTensor, Placeholder]
) -> Callable[[], None]:
    """Lay out an input's tree with some of its tensors replaced."""
    replacements = {
        node: _tensor_node(placeholders[tensor])
        for node, tensor in pickled.tensors.items()
        if tensor in placeholders
    }
    return _lay_out(file, pickled, replacements)


def write_copy(file: OutputFile, pickled: TorchPickle) -> None:
    """Write a tree with its own tensors. It is no average, so it is not marked as one."""
    _lay_out(file, pickled, {}, is_average=False)()


def write_bare(
    file: OutputFile, weights: Mapping[str, Placeholder | ExtraState]
) -> Callable[[], None]:
    """Lay out a plain state dict."""
    root = {
        name: _tensor_node(weight) if isinstance(weight, Placeholder) else weight.value
        for name, weight in weights.items()
    }
    extras = [weight for weight in weights.values() if isinstance(weight, ExtraState)]
    protocol = max((extra.protocol for extra in extras), default=pickles.DEFAULT_PROTOCOL)
    return _lay_out(file, TorchPickle(root, protocol), {})


def write_tensor(file: OutputFile, placeholder: Placeholder) -> Callable[[], None]:
    """Lay out a single tensor, as torch.save would."""
    return _lay_out(file, TorchPickle(_tensor_node(placeholder), pickles.DEFAULT_PROTOCOL), {})


def add_mark(path: Path) -> None:
    """Mark a zip that torch itself wrote, a pickled model or a pt2 archive, as our output."""
    with zipfile.ZipFile(path, "a") as archive:
        folder = archive.namelist()[0].partition("/")[0]
        archive.writestr(zipfile.ZipInfo(f"{folder}/{MARK}"), _MARK_CONTENT)


def _tensor_node(placeholder: Placeholder) -> PickledCall:
    """Return the call that torch.save would write for a tensor."""
    region = placeholder.region
    offset, requires_grad, hooks = 0, False, _ORDERED_DICT()
    layout = offset, placeholder.shape, placeholder.strides, requires_grad, hooks
    if kind := _STORAGE_CLASSES.get(region.dtype):
        return _REBUILD(PersistentRef(("storage", kind, region, "cpu", region.elements)), *layout)
    reference = PersistentRef(("storage", _UNTYPED, region, "cpu", region.nbytes))
    return _REBUILD_WITH_DTYPE(reference, *layout, Global("torch", region.dtype.name))


def _lay_out(
    file: OutputFile, pickled: TorchPickle, replacements: Mapping[int, Any], is_average: bool = True
) -> Callable[[], None]:
    """Write the pickle, and reserve a record for each storage that it refers to."""
    keys: dict[Region | ByteRange, str] = {}

    def identify(reference: PersistentRef) -> tuple[Any, ...]:
        _, kind, data, _, count, *_ = reference.identifier
        if not isinstance(data, Region):
            data = storage_of(reference)
        return "storage", kind, keys.setdefault(data, str(len(keys))), "cpu", count

    archive = ZipWriter(file)
    pickle = pickles.dumps(pickled.root, pickled.protocol, replacements, identify)
    archive.add(f"{FOLDER}data.pkl", pickle)
    archive.add(f"{FOLDER}byteorder", b"little")
    archive.add(f"{FOLDER}version", b"3\n")
    if is_average:
        archive.add(FOLDER + MARK, _MARK_CONTENT)
    records = {f"{FOLDER}data/{key}": data for data, key in keys.items()}
    records |= {name: locate() for name, locate in pickled.added_records.items()}
    copies = []
    for name, data in records.items():
        if isinstance(data, Region):
            data.writers.append(archive.reserve(name, data.nbytes).write)
        else:
            copies.append((data, archive.reserve(name, data.size).write))
    file.allocate(archive.end)

    def finish() -> None:
        for byte_range, write in copies:
            copy_range(byte_range, write)
        archive.finish()

    return finish

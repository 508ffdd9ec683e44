"""Reading torch.export archives, whose weights are raw records that a JSON file describes."""

from typing import Any

from avgtasks.errors import InputError
from avgtasks.formats import dtypes, torch_read
from avgtasks.formats.checkpoint import Checkpoint, Weight
from avgtasks.formats.tensors import strided
from avgtasks.formats.ziparchive import ZipReader
from avgtasks.storage.source import Slice, Source, parse_json

FORMAT = "pt2"
_CONFIG = "data/weights/model_weights_config.json"
# Before torch 2.9 the weights were an ordinary torch file inside the archive.
_NESTED = ("data/weights/model.pt", "serialized_state_dict.pt")
# The numbers are those of `ScalarType` in torch's export schema.
_SCALAR_TYPES = {
    1: dtypes.UINT8,
    2: dtypes.INT8,
    3: dtypes.INT16,
    4: dtypes.INT32,
    5: dtypes.INT64,
    6: dtypes.FLOAT16,
    7: dtypes.FLOAT32,
    8: dtypes.FLOAT64,
    10: dtypes.COMPLEX64,
    11: dtypes.COMPLEX128,
    12: dtypes.BOOL,
    13: dtypes.BFLOAT16,
    29: dtypes.FLOAT8_E4M3FN,
    30: dtypes.FLOAT8_E5M2,
}


def is_pt2(archive: ZipReader) -> bool:
    """Whether torch.export wrote this archive."""
    return any(name in archive.records for name in ("archive_format", *_NESTED))


def read(archive: ZipReader) -> Checkpoint:
    """Return the weights of the program called `model`."""
    source = archive.source
    for name in _NESTED:
        if name in archive.records:
            record = archive.byte_range(name)
            inner = torch_read.read_zip(ZipReader(Slice(source, record.start(), record.size)))
            return Checkpoint(source.name, FORMAT, inner.sections, [source], inner.verified)
    if _CONFIG not in archive.records:
        raise InputError(
            f"{source.name} is a pt2 archive without an exported program called 'model'. "
            "Save one program with torch.export.save, or save the state dict."
        )
    weights: dict[str, Weight] = {}
    for key, entry in parse_json(archive.read(_CONFIG), source.name)["config"].items():
        if entry["use_pickle"]:
            raise InputError(
                f"{source.name}: {key!r} is a tensor subclass, as quantised weights are. "
                "Export the full-precision model."
            )
        meta = entry["tensor_meta"]
        weights[key] = strided(
            archive.byte_range(f"data/weights/{entry['path_name']}"),
            _SCALAR_TYPES[meta["dtype"]],
            [size["as_int"] for size in meta["sizes"]],
            [stride["as_int"] for stride in meta["strides"]],
            meta["storage_offset"]["as_int"],
        )
    sections = {(): weights} if weights else {}
    found = Checkpoint(source.name, FORMAT, dict(sections.items()), [source], archive.has_crcs)
    found.is_average = torch_read.MARK in archive.records
    return found


def exported_in_train_mode(source: Source) -> bool:
    """Whether dropout or batch statistics are switched on in the graph."""
    archive = ZipReader(source)
    graphs = ("models/model.json", "serialized_exported_program.json")
    name = next(name for name in graphs if name in archive.records)
    pending: list[Any] = [parse_json(archive.read(name), source.name)]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            if _is_in_train_mode(node):
                return True
            pending += node.values()
    return False


def _is_in_train_mode(node: dict[str, Any]) -> bool:
    """Whether a node of the graph is an operator in training mode."""
    if not isinstance(node.get("target"), str):
        return False
    given = {entry["name"]: entry["arg"] for entry in node.get("inputs", ())}
    if given.get("dropout_p", {}).get("as_float"):
        return True
    # A norm layer without running statistics uses the batch's own in either mode.
    if "as_none" in given.get("running_mean", {}):
        return False
    return any(given.get(flag, {}).get("as_bool") for flag in ("train", "training"))

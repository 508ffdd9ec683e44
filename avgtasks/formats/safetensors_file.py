"""The safetensors format. Its own library can neither stream a file out nor read a remote one."""

import json
import operator
import struct
import sys
from collections.abc import Mapping
from typing import NamedTuple

from avgtasks.errors import InputError, damaged
from avgtasks.formats import dtypes
from avgtasks.formats.byte_ranges import ByteRange
from avgtasks.formats.checkpoint import Checkpoint, ExtraState, one_large_parse
from avgtasks.formats.dtypes import Dtype
from avgtasks.formats.sections import SectionFinder, quantised_error
from avgtasks.formats.tensors import Placeholder, Region, StoredTensor, strided
from avgtasks.storage.atomic import OutputFile
from avgtasks.storage.source import Source, parse_json
from avgtasks.utils import limits

FORMAT = "safetensors"
_DTYPES = {
    "F64": dtypes.FLOAT64,
    "F32": dtypes.FLOAT32,
    "F16": dtypes.FLOAT16,
    "BF16": dtypes.BFLOAT16,
    "F8_E4M3": dtypes.FLOAT8_E4M3FN,
    "F8_E5M2": dtypes.FLOAT8_E5M2,
    "C64": dtypes.COMPLEX64,
    "I64": dtypes.INT64,
    "I32": dtypes.INT32,
    "I16": dtypes.INT16,
    "I8": dtypes.INT8,
    "U64": dtypes.UINT64,
    "U32": dtypes.UINT32,
    "U16": dtypes.UINT16,
    "U8": dtypes.UINT8,
    "BOOL": dtypes.BOOL,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_MICROSCALED = ("F4", "F6_E2M3", "F6_E3M2", "F8_E8M0")
# The format cannot share bytes, so tied tensors are written twice and listed here.
TIES = "avgtasks.ties"
# Our outputs have this key. A trainer may carry metadata over to its own files, so the key counts
# only in a header that ends in more padding than the safetensors library writes.
_MARK, _MARK_PADDING = "avgtasks.average", b" " * 8


def can_hold(dtype: Dtype) -> bool:
    """Whether the format has a code for this dtype."""
    return dtype in _CODES


class Header(NamedTuple):
    """Every tensor in a file, its metadata, and whether avgtasks wrote it."""

    tensors: dict[str, StoredTensor]
    metadata: dict[str, str]
    is_marked: bool


def index(source: Source) -> Header:
    """Parse a file's header, which must account for every byte."""
    (length,) = struct.unpack("<Q", source.read(0, 8))
    raw_header = source.read_metadata(8, length)
    with one_large_parse(length):
        return _parsed(source, raw_header)


def _parsed(source: Source, raw_header: bytes) -> Header:
    header, length = parse_json(raw_header, source.name), len(raw_header)
    metadata = header.pop("__metadata__", None) or {}
    limits.check(source.name, "the number of tensors", len(header), limits.TENSORS)

    tensors, spans = {}, []
    for key in list(header):
        entry = header.pop(key)  # its memory then serves the tensors
        if entry["dtype"] in _MICROSCALED:
            raise quantised_error(source.name, key)
        dtype, shape = _DTYPES[entry["dtype"]], entry["shape"]
        start, end = map(operator.index, entry["data_offsets"])
        tensor = strided(ByteRange(source, 8 + length + start, end - start), dtype, shape)
        tensors[sys.intern(key)] = tensor
        if end - start != tensor.elements * dtype.itemsize:
            raise damaged(source.name, f"the size of {key!r} does not fit its shape")
        spans.append((start, end))
    spans.sort()
    ends = [0, *(end for _, end in spans)]
    next_starts = [*(start for start, _ in spans), source.size - 8 - length]
    if next_starts != ends:
        raise damaged(source.name, "its tensors overlap, or do not fill the file")
    text = {key: value for key, value in metadata.items() if isinstance(value, str)}
    return Header(tensors, text, _MARK in text and raw_header.endswith(_MARK_PADDING))


def read(source: Source) -> Checkpoint:
    """Index the weights in a file."""
    header = index(source)
    finder = SectionFinder(source.name, lambda tensor, _: tensor)
    finder.walk(header.tensors)
    return Checkpoint(
        source.name,
        FORMAT,
        finder.sections,
        [source],
        is_average=header.is_marked,
        passed_over=finder.passed_over,
        metadata=header.metadata,
    )


def write(
    file: OutputFile, weights: Mapping[str, Placeholder | ExtraState], metadata: Mapping[str, str]
) -> None:
    """Write the header and give each placeholder its place."""
    placeholders, ties = {}, {}
    first: dict[Region, str] = {}
    for name, weight in weights.items():
        if isinstance(weight, ExtraState) or not can_hold(weight.region.dtype):
            raise InputError(f"safetensors cannot hold {name!r}. Write a .pt file instead.")
        placeholders[name] = weight
        if first.setdefault(weight.region, name) != name:
            ties[name] = first[weight.region]

    # The widest first keeps every tensor aligned, without the gaps that the format forbids.
    offsets, position = {}, 0
    for name in sorted(placeholders, key=lambda name: -placeholders[name].region.dtype.itemsize):
        end = position + placeholders[name].region.nbytes
        offsets[name] = position, end
        position = end
    new_metadata = {key: value for key, value in metadata.items() if key != TIES}
    new_metadata |= {"format": "pt", _MARK: "true"}
    if ties:
        new_metadata[TIES] = json.dumps(ties)
    # An entry at a time, since a dict for each of many tensors would take far more memory.
    entries = [f'"__metadata__":{json.dumps(new_metadata, separators=(",", ":"))}']
    for name, placeholder in placeholders.items():
        code, shape = _CODES[placeholder.region.dtype], ",".join(map(str, placeholder.shape))
        start, end = offsets[name]
        entry = f'{{"dtype":"{code}","shape":[{shape}],"data_offsets":[{start},{end}]}}'
        entries.append(f"{json.dumps(name)}:{entry}")
    text = ("{" + ",".join(entries) + "}").encode() + _MARK_PADDING
    text += b" " * (-(8 + len(text)) % 64)
    file.allocate(8 + len(text) + position)
    file.write(0, memoryview(struct.pack("<Q", len(text)) + text))
    for name, placeholder in placeholders.items():
        placeholder.region.writers.append(file.writer_at(8 + len(text) + offsets[name][0]))

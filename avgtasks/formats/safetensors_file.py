"""Reading and writing safetensors files.

The format's own library can neither write a file piece by piece nor read a remote one. A file has
the length of its JSON header, then the header, and then the tensors' bytes.
"""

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
# The codes that only quantised weights and their scales have.
_MICROSCALED = ("F4", "F6_E2M3", "F6_E3M2", "F8_E8M0")
_HEADER_LENGTH = struct.Struct("<Q")
# The header is padded so that the data starts at a multiple of this, as it does in torch's zips.
_ALIGNMENT = 64
# The format cannot share bytes, so tied tensors are written twice and listed here.
TIES = "avgtasks.ties"
# Our outputs have this key. A trainer may carry metadata over to its own files, so the key counts
# only in a header that ends in more padding than the safetensors library writes.
_MARK, _MARK_PADDING = "avgtasks.average", b" " * 8


def can_hold(dtype: Dtype) -> bool:
    """Whether the format has a code for this dtype."""
    return dtype in _CODES


class SafetensorsHeader(NamedTuple):
    """Every tensor in a file, its metadata, and whether avgtasks wrote it."""

    tensors: dict[str, StoredTensor]
    metadata: dict[str, str]
    is_marked: bool


def index(source: Source) -> SafetensorsHeader:
    """Parse a file's header. Raise unless its tensors account for every byte of the file."""
    (length,) = _HEADER_LENGTH.unpack(source.read(0, _HEADER_LENGTH.size))
    raw_header = source.read_metadata(_HEADER_LENGTH.size, length)
    with one_large_parse(length):
        return _parse_header(source, raw_header)


def _parse_header(source: Source, raw_header: bytes) -> SafetensorsHeader:
    header = parse_json(raw_header, source.name)
    data_start = _HEADER_LENGTH.size + len(raw_header)
    metadata = header.pop("__metadata__", None) or {}
    limits.check(source.name, "the number of tensors", len(header), limits.TENSORS)

    tensors, spans = {}, []
    for key in list(header):
        entry = header.pop(key)  # freeing each entry keeps the peak of memory low
        if entry["dtype"] in _MICROSCALED:
            raise quantised_error(source.name, key)
        dtype, shape = _DTYPES[entry["dtype"]], entry["shape"]
        start, end = map(operator.index, entry["data_offsets"])
        tensor = strided(ByteRange(source, data_start + start, end - start), dtype, shape)
        tensors[sys.intern(key)] = tensor
        if end - start != tensor.elements * dtype.itemsize:
            raise damaged(source.name, f"the size of {key!r} does not fit its shape")
        spans.append((start, end))
    spans.sort()
    ends = [0, *(end for _, end in spans)]
    next_starts = [*(start for start, _ in spans), source.size - data_start]
    if next_starts != ends:
        raise damaged(source.name, "its tensors overlap, or do not fill the file")
    text = {key: value for key, value in metadata.items() if isinstance(value, str)}
    return SafetensorsHeader(tensors, text, _MARK in text and raw_header.endswith(_MARK_PADDING))


def read(source: Source) -> Checkpoint:
    """Return the checkpoint in a file."""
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
    """Write the header, and give each placeholder its place in the file."""
    placeholders, ties = {}, {}
    first: dict[Region, str] = {}
    for name, weight in weights.items():
        if isinstance(weight, ExtraState) or not can_hold(weight.region.dtype):
            raise InputError(f"safetensors cannot hold {name!r}. Write a .pt file instead.")
        placeholders[name] = weight
        if first.setdefault(weight.region, name) != name:
            ties[name] = first[weight.region]

    # Putting the widest dtypes first aligns every tensor, without the gaps that the format forbids.
    offsets, position = {}, 0
    for name in sorted(placeholders, key=lambda name: -placeholders[name].region.dtype.itemsize):
        end = position + placeholders[name].region.nbytes
        offsets[name] = position, end
        position = end
    new_metadata = {key: value for key, value in metadata.items() if key != TIES}
    new_metadata |= {"format": "pt", _MARK: "true"}
    if ties:
        new_metadata[TIES] = json.dumps(ties)
    # The JSON is made by hand, since a dict for each of many tensors would take far more memory.
    entries = [f'"__metadata__":{json.dumps(new_metadata, separators=(",", ":"))}']
    for name, placeholder in placeholders.items():
        code, shape = _CODES[placeholder.region.dtype], ",".join(map(str, placeholder.shape))
        start, end = offsets[name]
        entry = f'{{"dtype":"{code}","shape":[{shape}],"data_offsets":[{start},{end}]}}'
        entries.append(f"{json.dumps(name)}:{entry}")
    text = ("{" + ",".join(entries) + "}").encode() + _MARK_PADDING
    text += b" " * (-(_HEADER_LENGTH.size + len(text)) % _ALIGNMENT)
    data_start = _HEADER_LENGTH.size + len(text)
    file.allocate(data_start + position)
    file.write(0, memoryview(_HEADER_LENGTH.pack(len(text)) + text))
    for name, placeholder in placeholders.items():
        placeholder.region.writers.append(file.writer_at(data_start + offsets[name][0]))

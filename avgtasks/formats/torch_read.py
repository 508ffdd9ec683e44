"""Reading what torch.save writes, in the zip format and the one before it."""

import functools
import io
import re
import struct
from typing import Any

from avgtasks.errors import InputError, damaged
from avgtasks.formats import dtypes, filenames, pickles
from avgtasks.formats.boxes import slabs
from avgtasks.formats.byte_ranges import ByteRange
from avgtasks.formats.checkpoint import Checkpoint, TorchPickle, parsing
from avgtasks.formats.pickles import Global, PersistentRef, PickledCall
from avgtasks.formats.sections import SectionFinder, per_rank_error, quantised_error
from avgtasks.formats.tensors import StoredTensor, strided
from avgtasks.formats.training_state import counters_in, optimizer_step_node
from avgtasks.formats.ziparchive import FOLDER, ZipReader
from avgtasks.storage.source import Source, SourceFile
from avgtasks.utils import limits

LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
STORAGE_DTYPES = {
    "DoubleStorage": dtypes.FLOAT64,
    "FloatStorage": dtypes.FLOAT32,
    "HalfStorage": dtypes.FLOAT16,
    "BFloat16Storage": dtypes.BFLOAT16,
    "LongStorage": dtypes.INT64,
    "IntStorage": dtypes.INT32,
    "ShortStorage": dtypes.INT16,
    "CharStorage": dtypes.INT8,
    "ByteStorage": dtypes.UINT8,
    "BoolStorage": dtypes.BOOL,
    "ComplexFloatStorage": dtypes.COMPLEX64,
    "ComplexDoubleStorage": dtypes.COMPLEX128,
}
# A record that marks a zip as our output. No loader reads it, so no trainer saves it again.
MARK = "avgtasks/average"
# The records that torch or we write. Any other was added by a trainer, and is carried over.
_TORCHS_RECORDS = re.compile(
    rf"data\.pkl|byteorder|version|\.format_version|\.storage_alignment|data/\w*|\.data/.*|{MARK}"
)
# How `struct` unpacks an optimizer's step, by its dtype.
_STEP_FORMATS = {dtypes.FLOAT32: "<f", dtypes.FLOAT64: "<d", dtypes.INT64: "<q", dtypes.INT32: "<i"}
# In a pre-zip file, each storage's bytes come after the number of its elements.
_ELEMENT_COUNT = struct.Struct("<q")
# A pickle's lines are names, so a longer one is damage.
_LONGEST_LINE = 2**16
_PLAIN_REBUILDS = {f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3")}


def read_zip_tree(archive: ZipReader) -> TorchPickle:
    """Parse a torch zip's pickle into stand-ins."""
    if "byteorder" in archive.records and archive.read("byteorder") != b"little":
        raise _big_endian_error(archive.source.name)

    def lookup(key: str) -> ByteRange:
        return archive.byte_range(f"data/{key}")

    data = archive.read("data.pkl")
    return TorchPickle(
        *pickles.load_torch_pickle(data, lambda identifier: PersistentRef(identifier, lookup))
    )


def read_zip(archive: ZipReader) -> Checkpoint:
    """Return the checkpoint in a zip that torch.save wrote."""
    pickled = read_zip_tree(archive)
    pickled.added_records = archive.records_but(_TORCHS_RECORDS)
    checkpoint = _checkpoint_of(pickled, archive.source, "torch zip")
    checkpoint.verified, checkpoint.is_average = archive.has_crcs, MARK in archive.records
    checkpoint.passed_over += [
        name.removeprefix(FOLDER)
        for name in pickled.added_records
        if filenames.has_weight_suffix(name) or filenames.is_other_framework(name)
    ]
    return checkpoint


class _LegacyHeader(io.BufferedReader):
    """The pickles at the start of a pre-zip file. Their length is not stored, so it is bounded."""

    def __init__(self, source: Source) -> None:
        super().__init__(SourceFile(source))
        self._source = source

    def read(self, size: int | None = -1, /) -> bytes:
        position = self.tell()
        self._source.require(position, size or 0)
        self._check(position + (size or 0))
        return super().read(size)

    def readline(self, size: int | None = -1, /) -> bytes:
        self._check(self.tell())
        return super().readline(_LONGEST_LINE)

    def _check(self, end: int) -> None:
        limits.check(self._source.name, "the size of its metadata", end, limits.METADATA_BYTES)


def read_legacy(source: Source) -> Checkpoint:
    """Return the checkpoint in a file from before torch 1.6: five pickles, then the storages."""
    header = _LegacyHeader(source)
    _magic, _version, system = (pickles.load(header)[0] for _ in range(3))
    if not system["little_endian"]:
        raise _big_endian_error(source.name)
    described: dict[str, tuple[Global, int]] = {}
    storages: dict[str, ByteRange] = {}

    def refer(identifier: Any) -> PersistentRef:
        _, kind, key, _, count, view = identifier
        if view is not None:
            raise InputError(f"{source.name} is from before torch 0.4. Load and save it again.")
        described[_storage_key(key)] = kind, count
        return PersistentRef(identifier, storages.__getitem__)

    pickled = TorchPickle(*pickles.load(header, refer))
    keys, _ = pickles.load(header)
    position = header.tell()
    for key in keys:
        kind, count = described[_storage_key(key)]
        if kind.name.startswith("Q"):
            raise quantised_error(source.name, kind.name)
        itemsize = STORAGE_DTYPES.get(kind.name, dtypes.UINT8).itemsize
        (stored_count,) = _ELEMENT_COUNT.unpack(source.read(position, _ELEMENT_COUNT.size))
        if type(count) is not int or stored_count != count:
            raise damaged(source.name, f"no tensor starts at byte {position:,}")
        position += _ELEMENT_COUNT.size
        storages[key] = ByteRange(source, position, count * itemsize)
        position += count * itemsize
    return _checkpoint_of(pickled, source, "torch pre-zip")


def storage_of(reference: PersistentRef) -> ByteRange:
    """Return the bytes of the torch storage that a pickle refers to."""
    storage: ByteRange = reference.lookup(_storage_key(reference.identifier[2]))
    return storage


def _storage_key(key: Any) -> str:
    if not isinstance(key, str):
        raise TypeError("a storage's key is not text")
    return key


def _checkpoint_of(pickled: TorchPickle, source: Source, format: str) -> Checkpoint:
    convert = functools.partial(stored_tensor, pickled, source.name)
    finder = SectionFinder(source.name, convert, pickled.protocol)
    finder.walk(pickled.root)
    return Checkpoint(
        source.name,
        format,
        finder.sections,
        [source],
        counters=counters_in(pickled.root),
        find_optimizer_step=functools.partial(_optimizer_step, pickled, source.name),
        copies=finder.copies,
        passed_over=finder.passed_over,
        pickled=pickled,
    )


def _optimizer_step(pickled: TorchPickle, name: str) -> int | None:
    """Return the optimizer's count of its steps, which torch keeps in a tensor of one element."""
    node = optimizer_step_node(pickled.root)
    if not isinstance(node, PickledCall):
        return node if isinstance(node, int) else None
    with parsing(name):
        # An empty tree takes this tensor, so that it is not noted among the weights.
        tensor = stored_tensor(TorchPickle(None, pickled.protocol), name, node, "step")
        if tensor.elements != 1 or tensor.dtype not in _STEP_FORMATS:
            return None
        data = memoryview(bytearray(tensor.nbytes))
        tensor.fill(next(slabs(tensor.shape, 1)), data)
        return int(struct.unpack(_STEP_FORMATS[tensor.dtype], data)[0])


def stored_tensor(pickled: TorchPickle, name: str, node: PickledCall, key: str) -> StoredTensor:
    """Return the tensor that a node would rebuild, and note it in `pickled.tensors`.

    A message calls the file `name`, and the tensor `key`.
    """
    # Unwrap a Parameter, or a tensor with attributes. `outer` is the node that an output replaces.
    outer = node
    for _ in range(limits.NESTING):
        if (call := node.kind) in _PLAIN_REBUILDS:
            break
        if call.startswith("torch._utils._rebuild_parameter"):
            outer = node = node.args[0]
        elif call.startswith("torch._tensor._rebuild_from_type"):
            if str(node.args[1]) not in ("torch.Tensor", "torch.nn.parameter.Parameter"):
                raise _unsupported_tensor_error(name, key, str(node.args[1]))
            node = PickledCall(node.args[0], node.args[2])
        else:
            break
    if id(outer) not in pickled.tensors:
        if call not in _PLAIN_REBUILDS:
            raise _unsupported_tensor_error(name, key, call)
        reference, offset, shape, strides, *rest = node.args
        kind = reference.identifier[1]
        has_flags = rest and isinstance(rest[-1], dict) and any(rest[-1].values())
        if has_flags:
            raise _unsupported_tensor_error(name, key, "lazily conjugated or negated")
        # Version 3 has an untyped storage, and gives the dtype after requires_grad and the hooks.
        dtype = dtypes.named(rest[2].name) if call.endswith("v3") else STORAGE_DTYPES[kind.name]
        pickled.tensors[id(outer)] = strided(storage_of(reference), dtype, shape, strides, offset)
    return pickled.tensors[id(outer)]


def _unsupported_tensor_error(name: str, key: str, kind: str) -> InputError:
    """Return the error for a tensor that is not plain and dense."""
    if any(sign in kind for sign in ("DTensor", "ShardedTensor")):
        return per_rank_error(name, f"{key!r} is a {kind.rpartition('.')[2]}")
    if any(sign in kind.lower() for sign in ("qtensor", "quant", "torchao", "bitsandbytes")):
        return quantised_error(name, key)
    return InputError(
        f"{name}: {key!r} is not a plain dense tensor ({kind}). "
        "Convert it to one and save the checkpoint again."
    )


def _big_endian_error(name: str) -> InputError:
    return InputError(f"{name} is big-endian. Load it with torch here and save it again.")

"""Converting between live torch objects and the torch-free descriptions that formats/ makes."""

from __future__ import annotations

import argparse
import collections
import functools
import io
from collections.abc import Mapping
from typing import Any

from avgtasks.formats import dtypes
from avgtasks.formats.boxes import slabs
from avgtasks.formats.byte_ranges import ByteRange, Checksums
from avgtasks.formats.checkpoint import TorchPickle
from avgtasks.formats.dtypes import BY_NAME, Dtype
from avgtasks.formats.pickles import Global, PickledCall
from avgtasks.formats.sections import as_mapping, is_tensor
from avgtasks.formats.tensors import StoredTensor, strided
from avgtasks.formats.torch_read import stored_tensor
from avgtasks.storage.atomic import Write
from avgtasks.storage.source import MemorySource
from avgtasks.utils.lazy import torch

PICKLE_PROTOCOL = 2  # the one that torch.save uses
_LOAD_ELEMENTS = 2**24  # bounds the temporary memory that reading a strided tensor needs


def to_torch(dtype: Dtype) -> torch.dtype:
    """Return the torch dtype for one of ours."""
    found: torch.dtype = getattr(torch, dtype.name)
    return found


@functools.cache
def from_torch(dtype: torch.dtype) -> Dtype:
    """Return our dtype for one of torch's."""
    return dtypes.named(str(dtype).removeprefix("torch."))


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Return the whole storage behind a CPU tensor, without a copy."""
    raw = torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())
    return raw.numpy().data


def load(stored: StoredTensor, checksums: Checksums | None = None) -> torch.Tensor:
    """Read a whole tensor into a new, contiguous one on the CPU."""
    tensor = torch.empty(stored.shape, dtype=to_torch(stored.dtype), device="cpu")
    memory, itemsize = bytes_of(tensor), stored.dtype.itemsize
    for box in slabs(stored.shape, _LOAD_ELEMENTS):
        start = (box.start or 0) * itemsize
        stored.fill(box, memory[start : start + box.elements * itemsize], checksums)
    return tensor


def writer_into(target: torch.Tensor, dtype: Dtype) -> Write:
    """Return a writer that copies row-major bytes of `dtype` into a tensor of any layout."""
    target, source_dtype = target.detach(), to_torch(dtype)

    def write(offset: int, data: memoryview) -> None:
        # The target may be an inference tensor, and the caller's mode does not reach this thread.
        with torch.inference_mode():
            values = torch.frombuffer(data, dtype=source_dtype)
            _copy_run(target, offset // dtype.itemsize, values)

    return write


def _copy_run(target: torch.Tensor, start: int, values: torch.Tensor) -> None:
    """Do `target.flatten()[start:][:len(values)] = values`, where flatten might make a copy."""
    if target.is_contiguous():
        target = target.view(-1)
    if target.dim() == 1:
        target[start : start + len(values)].copy_(values)
        return
    # A run is the end of one row, then whole rows, then the start of another.
    row_elements = target.numel() // len(target)
    while len(values):
        row, inside = divmod(start, row_elements)
        if inside or len(values) < row_elements:
            count = min(len(values), row_elements - inside)
            _copy_run(target[row], inside, values[:count])
        else:
            rows = target[row : row + len(values) // row_elements]
            count = rows.numel()
            rows.copy_(values[:count].view(rows.shape))
        start, values = start + count, values[count:]


class InMemory:
    """A callable that wraps live tensors as stored ones, and keeps shared storage shared.

    `name` is what messages call their source.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._by_address: dict[int, ByteRange] = {}

    def __call__(self, tensor: torch.Tensor) -> StoredTensor:
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
        address = tensor.untyped_storage().data_ptr()
        if address not in self._by_address:
            source = MemorySource(bytes_of(tensor), self.name)
            self._by_address[address] = ByteRange(source, 0, source.size)
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        return strided(self._by_address[address], from_torch(tensor.dtype), *layout)


def _latin1(text: str, encoding: str) -> bytes:
    return str.encode(text, "latin1")


# Plain data that older pickle protocols write as calls. These run no code from the file.
_PLAIN_DATA: dict[str, Any] = {
    "__builtin__.set": set,
    "builtins.set": set,
    "_codecs.encode": _latin1,
    "torch.Size": lambda sizes: torch.Size(sizes),
}


class Reviver:
    """A callable that turns a parsed pickle into live objects, without running the file's code.

    It rebuilds tensors, containers and Namespaces, and leaves every other object inert.
    `replacements` stand in for some nodes, by `id`. Verify `checksums` after the last call.
    """

    def __init__(self, name: str, replacements: Mapping[int, Any] | None = None) -> None:
        self._name = name
        self._revived: dict[int, Any] = dict(replacements or {})
        self.checksums = Checksums()

    def __call__(self, node: Any) -> Any:
        if id(node) in self._revived:
            return self._revived[id(node)]
        if isinstance(node, PickledCall):
            return self._revive_object(node)
        if isinstance(node, Global) and node.module == "torch":
            return to_torch(BY_NAME[node.name]) if node.name in BY_NAME else node
        if isinstance(node, dict):
            return self._revive_mapping(node, {}, node)
        if isinstance(node, list):
            items = self._revived[id(node)] = []
            items += map(self, node)
            return items
        return tuple(map(self, node)) if isinstance(node, tuple) else node

    def _revive_mapping(self, node: Any, new: dict[Any, Any], entries: Mapping[Any, Any]) -> Any:
        """Fill `new` with revived entries, which may refer back to it."""
        self._revived[id(node)] = new
        new.update({self(key): self(value) for key, value in entries.items()})
        return new

    def _revive_object(self, node: PickledCall) -> Any:
        new: Any
        if is_tensor(node):
            stored = stored_tensor(TorchPickle(node, PICKLE_PROTOCOL), self._name, node, "a tensor")
            new = load(stored, self.checksums)
        elif node.kind == "collections.OrderedDict":
            new = self._revive_mapping(node, collections.OrderedDict(), as_mapping(node) or {})
            vars(new).update(self(node.state or {}))
        elif node.kind == "argparse.Namespace":
            new = self._revived[id(node)] = argparse.Namespace()
            vars(new).update(self(node.state or {}))
        elif node.kind == "_io.BytesIO":
            new = io.BytesIO(self(node.state[0]))
        elif node.kind in _PLAIN_DATA:
            new = _PLAIN_DATA[node.kind](*self(node.args))
        else:
            new = self._revived[id(node)] = PickledCall(node.maker, ())
            new.args, new.kwargs, new.state = map(self, (node.args, node.kwargs, node.state))
            new.entries, new.appended = self(node.entries), self(node.appended)
        self._revived[id(node)] = new
        return new

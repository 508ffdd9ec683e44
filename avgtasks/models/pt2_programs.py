"""Saving a model as a pt2 program (torch.export's format), and loading one on any device."""

import copy
import io
import json
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path, PurePosixPath
from typing import IO, Any, cast

import torch
from torch import nn
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.export.passes import move_to_device_pass

from avgtasks.engine.tied_weights import group_by_memory
from avgtasks.models.calls import Call
from avgtasks.models.dynamic_shapes import ShapeProbe
from avgtasks.models.torch_private import container_types, input_guards

_TORCHS_OWN_OPERATORS = ("aten", "prims", "higher_order")
# The records of an archive that may name a device. `serialized_*` is an older torch's layout.
_GRAPH_AND_CONFIGS = ("models/*.json", "data/*/*_config.json", "serialized_exported_program.json")
_TORCH_FILES = ("data/*/*.pt", "serialized_*.pt")


def save_program(model: nn.Module, probe: ShapeProbe, file: Path) -> ExportedProgram:
    """Export a model that is on the CPU, with each dimension dynamic that it takes in any size."""
    call = probe.for_export.copied_to()
    shapes = ShapesCollection()
    for at, tensor in enumerate(call.tensors()):
        axes = [axis for axis in range(tensor.dim()) if (at, axis) in probe.dynamic]
        shapes[tensor] = dict.fromkeys(axes, Dim.AUTO)
    dynamic = shapes.dynamic_shapes(model, call.args, call.kwargs)
    program = torch.export.export(model, call.args, call.kwargs, dynamic_shapes=dynamic)
    file.parent.mkdir(parents=True, exist_ok=True)
    torch.export.save(program, file)
    return program


def size_check(program: ExportedProgram) -> Callable[[Call], bool]:
    """Return a test of whether a call's sizes meet the conditions that tracing has put on them."""
    guards = input_guards(program)

    def is_allowed(call: Call) -> bool:
        try:
            guards(*call.leaves())
        except AssertionError:
            return False
        return True

    return is_allowed


def needs_only_torch(program: ExportedProgram) -> bool:
    """Whether the program names no operator, and no class of input or output, from elsewhere."""
    for node in program.graph.nodes:
        if node.op == "call_function":
            namespace = getattr(node.target, "namespace", None)
            if namespace is not None and namespace not in _TORCHS_OWN_OPERATORS:
                return False
    return container_types(program) <= {tuple, list, dict}


def load_exported(path: Path, device: torch.device) -> tuple[nn.Module, Any]:
    """Return a pt2 program as a module on the device, and its example inputs.

    This unpickles parts of the file, and so trusts it. The device on which it was exported need not
    exist here, and is not touched.
    """
    with _opened_on_cpu(path) as file:
        program = torch.export.load(cast(IO[bytes], file))
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        _move_weights(program.state_dict, device)
        program = move_to_device_pass(program, device)
        return as_evaluated(program.module()), program.example_inputs


def _move_weights(state: dict[str, Any], device: torch.device) -> None:
    """Move tied weights once. torch's own pass would copy them for each of their names."""
    for names in group_by_memory(state):
        moved = state[names[0]].detach().to(device)
        for name in names:
            old = state[name]
            is_parameter = isinstance(old, nn.Parameter)
            state[name] = nn.Parameter(moved, old.requires_grad) if is_parameter else moved


def as_evaluated(model: nn.Module) -> nn.Module:
    """Return the model in eval mode. A graph has its mode built in, and would raise on `eval()`."""
    if isinstance(model, torch.fx.GraphModule):
        for module in model.modules():
            module.training = False
        vars(model)["eval"] = lambda: model
    return model.eval()


@contextmanager
def _opened_on_cpu(path: Path) -> Iterator[io.IOBase]:
    """Open a pt2 archive as if it had been exported on the CPU. The weights are not copied.

    `torch.export.load` has no `map_location`. So the few records that name a device are written
    anew, in memory, behind the file's own bytes, and a new zip directory points to them.
    """
    with path.open("rb") as file:
        with zipfile.ZipFile(file) as archive:
            records, replaced = archive.infolist(), _replacements(archive)
        view = _ExtendedFile(file)
        if replaced:
            view.seek(0, io.SEEK_END)
            with zipfile.ZipFile(view, "w") as archive:
                archive.filelist += [info for info in records if info.filename not in replaced]
                for name, content in replaced.items():
                    archive.writestr(name, content)
        view.seek(0)
        yield view


def _replacements(archive: zipfile.ZipFile) -> dict[str, bytes]:
    """Return the new content of each record that may name another device than the CPU."""
    replaced, pickled = {}, _matching(archive, _TORCH_FILES)
    for name in _matching(archive, _GRAPH_AND_CONFIGS):
        document = json.loads(_read_record(archive, name))
        if devices := list(_other_devices(document)):
            for device in devices:
                device.update(type="cpu", index=None)
            replaced[name] = json.dumps(document).encode()
        for entry in document.get("config", {}).values():
            if entry["use_pickle"] and entry["tensor_meta"]:  # a tensor subclass
                pickled.append(str(PurePosixPath(name).with_name(entry["path_name"])))
    if replaced:
        replaced |= {name: _saved_on_cpu(_read_record(archive, name)) for name in pickled}
    return replaced


def _matching(archive: zipfile.ZipFile, patterns: tuple[str, ...]) -> list[str]:
    return [name for name in archive.namelist() if any(map(PurePosixPath(name).match, patterns))]


def _read_record(archive: zipfile.ZipFile, name: str) -> bytes:
    info = archive.getinfo(name)
    if not info.CRC:  # torch can be told to write none, and zipfile then must not check it
        info = copy.copy(info)
        del info.CRC
    with archive.open(info) as record:
        return record.read()


def _other_devices(document: Any) -> Iterator[dict[str, Any]]:
    """Yield each device in a JSON document that a machine without a GPU may lack."""
    pending = [document]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            if node.keys() == {"type", "index"} and node["type"] not in ("cpu", "meta"):
                yield node
            pending += node.values()


def _saved_on_cpu(content: bytes) -> bytes:
    """Return what `torch.save` wrote, with its tensors moved to the CPU."""
    if not content:  # a program without example inputs
        return content
    saved = io.BytesIO()
    # `torch.export.load` is about to unpickle this record too, so it gains no trust here.
    torch.save(torch.load(io.BytesIO(content), map_location="cpu", weights_only=False), saved)
    return saved.getvalue()


class _ExtendedFile(io.RawIOBase):
    """A file that is only read, followed by bytes in memory that can also be written."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file, self._size = file, file.seek(0, io.SEEK_END)
        self._tail = bytearray()
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_CUR: self._position, io.SEEK_END: self._size + len(self._tail)}
        self._position = origins.get(whence, 0) + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        self._file.seek(self._position)
        count = self._file.readinto(target)
        start = self._position + count - self._size
        rest = self._tail[start : start + len(target) - count]
        target[count : count + len(rest)] = rest
        self._position += count + len(rest)
        return count + len(rest)

    def write(self, data: Any) -> int:
        start = self._position - self._size
        assert start >= 0
        self._tail[start : start + len(data)] = data
        self._position += len(data)
        return len(data)

"""Showing torch a pt2 archive as if it had been exported on the CPU.

`torch.export.load` has no `map_location`. So the few records that name a device are written anew,
in memory, behind the file's own bytes, and a new zip directory points to them.
"""

import copy
import io
import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import torch

_GRAPH_AND_CONFIGS = ("models/*.json", "data/*/*_config.json", "serialized_exported_program.json")
_TORCH_FILES = ("data/*/*.pt", "serialized_*.pt")


@contextmanager
def opened_on_cpu(path: Path) -> Iterator[io.IOBase]:
    """The archive as a file in which every device is the CPU. The weights are not copied."""
    with path.open("rb") as file:
        with zipfile.ZipFile(file) as archive:
            records, replaced = archive.infolist(), _replacements(archive)
        view = _Extended(file)
        if replaced:
            view.seek(0, io.SEEK_END)
            with zipfile.ZipFile(view, "w") as archive:
                archive.filelist += [info for info in records if info.filename not in replaced]
                for name, content in replaced.items():
                    archive.writestr(name, content)
        view.seek(0)
        yield view


def _replacements(archive: zipfile.ZipFile) -> dict[str, bytes]:
    """The new content of each record that may name another device than the CPU."""
    replaced, pickled = {}, _matching(archive, _TORCH_FILES)
    for name in _matching(archive, _GRAPH_AND_CONFIGS):
        document = json.loads(_read(archive, name))
        if devices := list(_other_devices(document)):
            for device in devices:
                device.update(type="cpu", index=None)
            replaced[name] = json.dumps(document).encode()
        for entry in document.get("config", {}).values():
            if entry["use_pickle"] and entry["tensor_meta"]:  # a tensor subclass
                pickled.append(str(PurePosixPath(name).with_name(entry["path_name"])))
    if replaced:
        replaced |= {name: _saved_on_cpu(_read(archive, name)) for name in pickled}
    return replaced


def _matching(archive: zipfile.ZipFile, patterns: tuple[str, ...]) -> list[str]:
    return [name for name in archive.namelist() if any(map(PurePosixPath(name).match, patterns))]


def _read(archive: zipfile.ZipFile, name: str) -> bytes:
    info = archive.getinfo(name)
    if not info.CRC:  # torch can be told to write none, and zipfile then must not check it
        info = copy.copy(info)
        del info.CRC
    with archive.open(info) as record:
        return record.read()


def _other_devices(document: Any) -> Iterator[dict[str, Any]]:
    """The devices of tensors and of operators' arguments that a CPU worker may lack."""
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
    if not content:  # a program without example inputs
        return content
    saved = io.BytesIO()
    # `torch.export.load` is about to unpickle this record too, so it gains no trust here.
    torch.save(torch.load(io.BytesIO(content), map_location="cpu", weights_only=False), saved)
    return saved.getvalue()


class _Extended(io.RawIOBase):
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

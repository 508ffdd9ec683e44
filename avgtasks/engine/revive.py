"""Turning a loaded tree into live objects, as far as that is safe."""

from __future__ import annotations

import argparse
import collections
import io
from collections.abc import Mapping
from typing import Any

from avgtasks.engine import live
from avgtasks.formats.byte_ranges import Checksums
from avgtasks.formats.checkpoint import Pickled
from avgtasks.formats.dtypes import BY_NAME
from avgtasks.formats.inert import Foreign, Global
from avgtasks.formats.torch_read import stored_tensor
from avgtasks.formats.trees import as_mapping, is_tensor
from avgtasks.utils.lazy import torch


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
    """Rebuilds tensors, containers and Namespaces, and leaves every other object inert.

    `replacements` stand in for some nodes, by `id`. Verify `checksums` after the last call.
    """

    def __init__(self, name: str, replacements: Mapping[int, Any] | None = None) -> None:
        self._name = name
        self._revived: dict[int, Any] = dict(replacements or {})
        self.checksums = Checksums()

    def __call__(self, node: Any) -> Any:
        if id(node) in self._revived:
            return self._revived[id(node)]
        if isinstance(node, Foreign):
            return self._foreign(node)
        if isinstance(node, Global) and node.module == "torch":
            return live.to_torch(BY_NAME[node.name]) if node.name in BY_NAME else node
        if isinstance(node, dict):
            return self._fill(node, {}, node)
        if isinstance(node, list):
            items = self._revived[id(node)] = []
            items += map(self, node)
            return items
        return tuple(map(self, node)) if isinstance(node, tuple) else node

    def _fill(self, node: Any, new: dict[Any, Any], entries: Mapping[Any, Any]) -> Any:
        self._revived[id(node)] = new
        new.update({self(key): self(value) for key, value in entries.items()})
        return new

    def _foreign(self, node: Foreign) -> Any:
        new: Any
        if is_tensor(node):
            stored = stored_tensor(Pickled(node, 2), self._name, node, "a tensor")
            new = live.load(stored, self.checksums)
        elif node.kind == "collections.OrderedDict":
            new = self._fill(node, collections.OrderedDict(), as_mapping(node) or {})
            vars(new).update(self(node.state or {}))
        elif node.kind == "argparse.Namespace":
            new = self._revived[id(node)] = argparse.Namespace()
            vars(new).update(self(node.state or {}))
        elif node.kind == "_io.BytesIO":
            new = io.BytesIO(self(node.state[0]))
        elif node.kind in _PLAIN_DATA:
            new = _PLAIN_DATA[node.kind](*self(node.args))
        else:
            new = self._revived[id(node)] = Foreign(node.maker, ())
            new.args, new.kwargs, new.state = map(self, (node.args, node.kwargs, node.state))
            new.entries, new.appended = self(node.entries), self(node.appended)
        self._revived[id(node)] = new
        return new

"""Describing functions, classes and models as they are in memory, for `fingerprint` to hash.

The description is a list of plain values, called facts. Their hash is stored, so what is collected,
and in which order, must stay as it is.
"""

import dis
import functools
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from avgtasks.models.calls import SCALARS
from avgtasks.models.isolated_imports import is_library, location_of
from avgtasks.models.snapshot import hash_of_tensor
from avgtasks.models.torch_private import buffers_of

# A larger collection is data, not a setting.
_MOST_ITEMS = 1000
# The members that Python itself adds to a class.
_BOOKKEEPING = {
    "__dict__",
    "__weakref__",
    "__doc__",
    "__module__",
    "__firstlineno__",
    "__slotnames__",
}
# The modules of `Namespace` and `SimpleNamespace`, which hold a user's settings.
_NAMESPACE_MODULES = ("argparse", "types")


def facts_of_model(model: nn.Module) -> list[object]:
    """Return the facts of a model's classes, its settings and the tensors that it does not save."""
    live = LiveCode(set)
    saved = {id(value) for value in model.state_dict(keep_vars=True).values()}
    for name, layer in model.named_modules():
        live.facts.append(name)
        live.visit(type(layer))
        for key, value in (vars(layer) | buffers_of(layer)).items():
            if isinstance(value, torch.Tensor) and id(value) not in saved:
                live.facts.append((key, hash_of_tensor(value)))
            elif not key.startswith("_"):
                live.visit({key: value})
    return live.facts


class LiveCode:
    """A collector of facts about functions and classes, and about all that they refer to.

    `from_files` returns the packages that were imported afresh from their files. The files are
    hashed for those, so their objects are not looked into.
    """

    def __init__(self, from_files: Callable[[], Collection[str]]) -> None:
        self._from_files = from_files
        self._visited: dict[int, object] = {}
        self.facts: list[object] = []
        self.modules: set[str] = set()

    def visit(self, value: Any) -> None:
        """Add the facts of a value and of its parts. An object counts only the first time."""
        if isinstance(value, (*SCALARS, bytes, Path, torch.dtype)):
            self.facts.append(repr(value))
            return
        if id(value) in self._visited:
            return
        self._visited[id(value)] = value
        for part in self._parts(value):
            self.visit(part)

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, ModuleType):
            self._is_live(value.__name__)  # this only adds it to `modules`
        elif isinstance(value, dict | list | tuple) and len(value) <= _MOST_ITEMS:
            yield from value.items() if isinstance(value, dict) else value
        elif isinstance(value, CodeType):
            yield from (value.co_code, value.co_names, value.co_consts)
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, type):
            yield value.__qualname__
            if self._is_live(value.__module__):
                members = vars(value).items()
                yield from (item for item in members if item[0] not in _BOOKKEEPING)
                yield value.__bases__
        elif isinstance(value, FunctionType) and self._is_live(value.__globals__.get("__name__")):
            yield from self._parts_of_function(value)
        else:
            yield from self._parts_of_object(value)

    def _parts_of_function(self, function: FunctionType) -> Iterator[Any]:
        yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # an empty cell
                yield cell.cell_contents
        read, written = _names_in(function.__code__)
        # A global that the code itself assigns is a counter or a cache.
        for name in sorted(read - written):
            if name in function.__globals__:
                yield (value := function.__globals__[name])
                if isinstance(value, ModuleType) and self._is_live(value.__name__):
                    yield [vars(value)[key] for key in sorted(read) if key in vars(value)]

    def _parts_of_object(self, value: Any) -> Iterator[Any]:
        yield type(value)
        if isinstance(value, FunctionType | BuiltinFunctionType):
            yield value.__qualname__
        # A decorator's or a method's function.
        for attribute in ("__wrapped__", "__func__"):
            with suppress(Exception):
                yield object.__getattribute__(value, attribute)
        is_settings = (
            self._is_live(type(value).__module__) or type(value).__module__ in _NAMESPACE_MODULES
        )
        if is_settings and not isinstance(value, nn.Module):
            yield getattr(value, "__dict__", None)

    def _is_live(self, module_name: str | None) -> bool:
        """Whether a module is the user's, and may differ from its file.

        Any module of the user's is also added to `modules`.
        """
        if module_name is None or (module := sys.modules.get(module_name)) is None:
            return module_name != "builtins"
        place = location_of(module)
        if module_name != "__main__" and (place is None or is_library(place)):
            return False
        self.modules.add(module_name)
        return module_name.partition(".")[0] not in self._from_files()


def _names_in(code: CodeType) -> tuple[set[str], set[str]]:
    """Return the names that some code and the code within it use, and the globals they assign."""
    read = set(code.co_names)
    written = {op.argval for op in dis.get_instructions(code) if op.opname == "STORE_GLOBAL"}
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            inner_read, inner_written = _names_in(inner)
            read, written = read | inner_read, written | inner_written
    return read, written

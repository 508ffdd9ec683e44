"""A hash that changes when the code behind some functions does.

It covers the local files that their modules import, without comments and layout. Code that the
calling program has imported or typed in may differ from any file, so its live objects count too.
"""

import ast
import dis
import functools
import hashlib
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from avgtasks.errors import InputError
from avgtasks.models.calls import SCALARS
from avgtasks.models.imports import import_closure
from avgtasks.models.modules import is_library, location_of
from avgtasks.models.snapshot import hash_of_tensor
from avgtasks.models.user_code import UserCode, module_of

# A larger collection is data, not a setting.
_MOST_ITEMS = 1000
_BOOKKEEPING = {
    "__dict__",
    "__weakref__",
    "__doc__",
    "__module__",
    "__firstlineno__",
    "__slotnames__",
}
_NAMESPACES = ("argparse", "types")


def of_files(folder: Path, functions: Collection[str]) -> str:
    """The hash of the files below a folder alone. Nothing is imported."""
    files, _ = import_closure(folder, map(module_of, functions))
    return _hash(_sources(files))


def of_functions(code: UserCode, functions: Collection[str]) -> str:
    """The hash of all the local code that the functions use, wherever it is."""
    live = _LiveCode(code.private_packages)
    with code.active():
        for function in functions:
            with suppress(InputError):  # reported where it is called, maybe on another machine
                live.visit(code.resolve(function))
        modules = {*map(module_of, functions), *live.modules} - {"__main__"}
        files, _ = import_closure(code.folder, modules, elsewhere=lambda package: True)
    return _hash(_sources(files) + live.facts)


def of_scripts(files: Collection[Path]) -> str:
    """The hash of some scripts, wherever they lie. Python's comments and layout do not count."""
    contents = [_code_in(file) if file.suffix == ".py" else file.read_bytes() for file in files]
    return _hash(sorted(map(repr, contents)))


def of_model(model: nn.Module) -> str:
    """The hash of a model's classes, settings and unsaved tensors, for when it cannot be called."""
    live = _LiveCode(set)
    saved = {id(value) for value in model.state_dict(keep_vars=True).values()}
    for name, layer in model.named_modules():
        live.facts.append(name)
        live.visit(type(layer))
        for key, value in (vars(layer) | layer._buffers).items():
            if isinstance(value, torch.Tensor) and id(value) not in saved:
                live.facts.append((key, hash_of_tensor(value)))
            elif not key.startswith("_"):
                live.visit({key: value})
    return _hash(live.facts)


def _hash(facts: Sequence[object]) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _sources(files: Mapping[Path, Path]) -> list[object]:
    return [(str(name), _code_in(file)) for name, file in files.items()]


def _code_in(file: Path) -> str:
    return ast.unparse(ast.parse(file.read_bytes()))


class _LiveCode:
    """Collects what functions and classes are made of, and what they refer to.

    `from_files` gives the packages whose files say it all.
    """

    def __init__(self, from_files: Callable[[], Collection[str]]) -> None:
        self._from_files = from_files
        self._visited: dict[int, object] = {}
        self.facts: list[object] = []
        self.modules: set[str] = set()

    def visit(self, value: Any) -> None:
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
            self._is_live(value.__name__)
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
        is_settings = self._is_live(type(value).__module__) or type(value).__module__ in _NAMESPACES
        if is_settings and not isinstance(value, nn.Module):
            yield getattr(value, "__dict__", None)

    def _is_live(self, module_name: str | None) -> bool:
        """Whether a module is the user's, and not fully told by its file."""
        if module_name is None or (module := sys.modules.get(module_name)) is None:
            return module_name != "builtins"
        place = location_of(module)
        if module_name != "__main__" and (place is None or is_library(place)):
            return False
        self.modules.add(module_name)
        return module_name.partition(".")[0] not in self._from_files()


def _names_in(code: CodeType) -> tuple[set[str], set[str]]:
    """The names that some code and the code within it use, and the globals that they assign."""
    read = set(code.co_names)
    written = {op.argval for op in dis.get_instructions(code) if op.opname == "STORE_GLOBAL"}
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            inner_read, inner_written = _names_in(inner)
            read, written = read | inner_read, written | inner_written
    return read, written

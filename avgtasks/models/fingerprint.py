"""Hashes that change when the user's code does. They are stored, so their definitions must stay.

A hash covers the local files that the functions' modules import, without comments and layout. Code
that the calling program has imported or typed in may differ from any file, so its live objects
count too.
"""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from avgtasks.errors import InputError
from avgtasks.models.import_closure import import_closure, is_outside_libraries
from avgtasks.models.user_code import UserCode, module_of, user_code_lock
from avgtasks.utils.hashing import hash_of
from avgtasks.utils.lazy import torch
from avgtasks.utils.live_functions import LiveFunction

# Signs of code whose imports cannot be followed by reading it.
_CHANGES_IMPORTS = re.compile(
    r"sys\.path|from sys import|import sys as|importlib|__import__|addsitedir"
)


def of_files(folder: Path, functions: Collection[str]) -> str:
    """Return the hash of the functions' files below a folder. Nothing is imported."""
    files, _ = import_closure(folder, map(module_of, functions))
    return _hash(_sources(files))


def of_functions(code: UserCode, functions: Collection[str]) -> str:
    """Return the hash of all the local code that the functions use, wherever it is."""
    if (sources := _sources_if_sufficient(code.folder, functions)) is not None:
        return _hash([sources, sorted(functions)])
    from avgtasks.models.live_code import LiveCode

    live = LiveCode(code.private_packages)
    with code.active():
        for function in functions:
            with suppress(InputError):  # reported where it is called, maybe on another machine
                live.visit(code.resolve(function))
        modules = {*map(module_of, functions), *live.modules} - {"__main__"}
        files, _ = import_closure(code.folder, modules, is_outside_libraries)
    return _hash(_sources(files) + live.facts)


def _sources_if_sufficient(folder: Path, functions: Collection[str]) -> list[object] | None:
    """Return the local source code, or None if importing it could show more than reading it.

    Importing takes seconds, so it is avoided where it can be.
    """
    if any(isinstance(function, LiveFunction) for function in functions):
        return None
    with user_code_lock:  # so that no other run's modules are in place
        files, others = import_closure(folder, map(module_of, functions), is_outside_libraries)
        packages = {name.parts[0].removesuffix(".py") for name in files}
        is_live = not packages.isdisjoint(sys.modules) or "__main__" in map(module_of, functions)
        if is_live:
            return None
        if not all(name in sys.modules or find_spec(name) for name in others):
            return None  # a package that is not installed may be found once the code runs
    sources = _sources(files)
    return None if _CHANGES_IMPORTS.search(repr(sources)) else sources


def of_scripts(files: Collection[Path]) -> str:
    """Return the hash of some scripts, wherever they lie, without Python's comments and layout."""
    contents = [_code_in(file) if file.suffix == ".py" else file.read_bytes() for file in files]
    return _hash(sorted(map(repr, contents)))


def of_model(model: torch.nn.Module) -> str:
    """Return the hash of a model's classes, its settings and the tensors that it does not save."""
    from avgtasks.models.live_code import facts_of_model

    return _hash(facts_of_model(model))


def _hash(facts: Sequence[object]) -> str:
    return hash_of(facts)[:16]


def _sources(files: Mapping[Path, Path]) -> list[object]:
    return [(str(name), _code_in(file)) for name, file in files.items()]


def _code_in(file: Path) -> str:
    """Return a Python file's code without its comments and layout."""
    return ast.unparse(ast.parse(file.read_bytes()))

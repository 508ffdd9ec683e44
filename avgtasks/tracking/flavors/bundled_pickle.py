"""Unpickles a model with the modules that lie beside this file, whatever else has their names.

Python keeps the first module of a name, so a second version in one process would get the first
one's classes. avgtasks copies this file into a version's `code/` under a name made from that code,
and MLflow loads the model with it as its pickle module. It makes itself a package, and imports the
team's modules as its own submodules. It must not import avgtasks.
"""

import builtins
import pickle
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

__path__ = [str(Path(__file__).parent)]
_BUNDLED = {path.stem for path in Path(__file__).parent.iterdir()}


def _own_name(module: str) -> str:
    """Return the name under which a module is imported here."""
    return f"{__name__}.{module}" if module.partition(".")[0] in _BUNDLED else module


def _import(
    name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
) -> ModuleType:
    """Carry out an `import` statement of a bundled module."""
    if level or _own_name(name) == name:
        return __import__(name, globals, locals, fromlist, level)
    module = __import__(_own_name(name), globals, locals, fromlist)
    if fromlist:
        return module
    top_level: ModuleType = getattr(module, name.partition(".")[0])
    return top_level


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
        exec(self.source_to_code(self.get_data(self.path), self.path), vars(module))


class _Finder:
    """Gives each bundled module the `__import__` above."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(f"{__name__}.") else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(_own_name(module), name)


sys.meta_path.insert(0, _Finder)

"""Importing from a folder without leaving a trace in the process.

Python has one table of modules, `sys.modules`. A folder's modules are in it only while their owner
runs them. So two folders may use the same names, and a new owner reads the files as they are now.
"""

import builtins
import importlib
import sys
import sysconfig
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

_AVGTASKS = Path(__file__).parents[1]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
# The spec and source of each module that the calling program imported, when a run first saw it.
_first_seen_sources: weakref.WeakKeyDictionary[ModuleType, tuple[ModuleSpec | None, bytes]] = (
    weakref.WeakKeyDictionary()
)


def is_library(path: Path) -> bool:
    """Whether a file belongs to Python, to an installed package or to avgtasks."""
    installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return installed or path.is_relative_to(_STANDARD_LIBRARY) or path.is_relative_to(_AVGTASKS)


def location_of(module: ModuleType) -> Path | None:
    """Return a module's file, or a package's folder. A built-in module has neither."""
    attributes = getattr(module, "__dict__", {})  # getattr would make a lazy module import things
    place = next(iter(attributes.get("__path__") or ()), None) or attributes.get("__file__")
    return Path(place).absolute() if isinstance(place, str) else None


def _top_level(name: str) -> str:
    return name.partition(".")[0]


class _SourceOnlyLoader(SourceFileLoader):
    """A loader that uses no cached bytecode, which would miss an edit within the same second."""

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


class PrivateModules:
    """The modules of one folder, kept apart for one owner. The caller keeps other threads out.

    A module that the calling program has itself imported from the folder is shared with it, with
    whatever state it was given, unless its file has changed or `share` is off. The modules in
    `named` come from the folder even if an installed package has the same name.
    """

    def __init__(self, folder: Path, named: Collection[str] = (), share: bool = True) -> None:
        self._folder, self._share = folder, share
        self._named = {_top_level(name) for name in named}
        # The folder, and whatever its modules have put on sys.path.
        self._paths = [str(folder)]
        self._outer_paths: list[str] = []
        self.packages: set[str] = set()
        self._modules: dict[str, ModuleType] = {}
        importlib.invalidate_caches()

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Put these modules in `sys.modules` and the folder on `sys.path`, until leaving."""
        displaced = _take_out(self.packages | self._conflicting_names())
        sys.modules.update(self._modules)
        self._outer_paths = list(sys.path)
        sys.path[:0] = self._paths
        # Before Python's own search of sys.path, and before any folder that is in place already.
        finders = [f for f in sys.meta_path if f is PathFinder or isinstance(f, PrivateModules)]
        sys.meta_path.insert(sys.meta_path.index(finders[0]), self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            added = self._added_paths()
            for path in self._paths:
                with suppress(ValueError):
                    sys.path.remove(path)
            sys.path[:] = [p for p in sys.path if p in self._outer_paths or is_library(Path(p))]
            self._paths = [*added, *self._paths]
            self._modules = _take_out(self.packages)
            sys.modules.update(displaced)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Find a module as Python would, and claim it if it is in the folder."""
        if path is not None and _top_level(name) not in self.packages:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or (path is None and not self._is_local(spec)):
            return None
        self.packages.add(_top_level(name))
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = self._loader(name, spec.loader.path)
        return spec

    def _loader(self, name: str, path: str) -> SourceFileLoader:
        return _SourceOnlyLoader(name, path)

    def _added_paths(self) -> list[str]:
        """Return the folders that the user's modules have put on `sys.path` just now."""
        known = {*self._outer_paths, *self._paths}
        return [path for path in sys.path if path not in known and not is_library(Path(path))]

    def _is_local(self, spec: ModuleSpec) -> bool:
        place = Path(next(iter(spec.submodule_search_locations or ()), spec.origin or ""))
        roots = {Path(path).absolute() for path in (*self._paths, *self._added_paths())}
        return place.absolute().parent in roots and place != _AVGTASKS

    def _conflicting_names(self) -> set[str]:
        """Return the names that the folder has, but under which something else is imported."""
        entries = {path.name.removesuffix(".py") for path in self._folder.iterdir()}
        found = set()
        imported_by_others = sys.modules.keys() - self.packages - {"__main__"}
        for name in entries & imported_by_others:
            place = location_of(sys.modules[name])
            if place is None or place == _AVGTASKS:
                continue
            if place.parent.resolve() == self._folder.resolve():
                if not self._share or _was_edited(name):
                    found.add(name)
            elif self._provides(name) and (name in self._named or not is_library(place)):
                found.add(name)
        return found

    def _provides(self, name: str) -> bool:
        """Whether an import of this name would find it in the folder."""
        spec = PathFinder.find_spec(name, [str(self._folder), *sys.path])
        return spec is not None and self._is_local(spec)


class BundledModules(PrivateModules):
    """The modules that a stored model was saved with, which stay its own after it is loaded.

    An import inside one of their functions finds them again, and not the recipe's current modules
    of the same names. For that, each module gets an `__import__` of its own.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, [path.stem for path in folder.iterdir()], share=False)

    def _loader(self, name: str, path: str) -> SourceFileLoader:
        own_builtins = vars(builtins) | {"__import__": self._import}

        class Loader(_SourceOnlyLoader):
            def exec_module(self, module: ModuleType) -> None:
                vars(module)["__builtins__"] = own_builtins
                super().exec_module(module)

        return Loader(name, path)

    def _import(
        self,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> ModuleType:
        is_bundled = level > 0 or _top_level(name) in self._named
        with self.in_place() if is_bundled and self not in sys.meta_path else nullcontext():
            return builtins.__import__(name, globals, locals, fromlist, level)


def _imported(packages: Collection[str]) -> dict[str, ModuleType]:
    """Return the modules of these packages that are in `sys.modules`."""
    starts = tuple(packages)  # a quick first test, as there are thousands of modules
    alike = [name for name in list(sys.modules) if name.startswith(starts)] if starts else []
    return {name: sys.modules[name] for name in alike if _top_level(name) in packages}


def _take_out(packages: Collection[str]) -> dict[str, ModuleType]:
    """Remove these packages' modules from `sys.modules`, and return them."""
    return {name: sys.modules.pop(name) for name in _imported(packages)}


def _was_edited(package: str) -> bool:
    """Whether a file of an imported package has changed since a run first saw it."""
    edited = False
    for module in _imported([package]).values():
        file = getattr(module, "__dict__", {}).get("__file__")
        if file and Path(file).is_file():
            source = Path(file).read_bytes()
            spec, first = _first_seen_sources.get(module, (None, b""))
            if module not in _first_seen_sources or spec is not module.__spec__:  # new, or reloaded
                _first_seen_sources[module] = module.__spec__, source
            elif source != first:
                edited = True
    return edited

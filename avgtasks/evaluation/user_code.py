"""The functions that a recipe names."""

import ast
import functools
import importlib
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from avgtasks.errors import AvgtasksError, InputError, suggestion

_recipe_folders: list[Path] = []


def put_on_path(folder: Path) -> None:
    """Make a recipe's modules importable, in place of an earlier recipe's of the same names."""
    if not folder.is_dir():
        raise InputError(f"The recipe's code folder {folder} is not on this machine. Check `code`.")
    if _recipe_folders[-1:] == [folder] and sys.path[0] == str(folder):
        return
    for earlier in _recipe_folders:
        if earlier != folder:
            _forget_shadowed(earlier, folder)
    _recipe_folders[:] = [*(other for other in _recipe_folders if other != folder), folder]
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
    importlib.invalidate_caches()


def _forget_shadowed(earlier: Path, folder: Path) -> None:
    for name, module in list(sys.modules.items()):
        top = name.partition(".")[0]
        about = getattr(module, "__dict__", {})
        file = about.get("__file__") or next(iter(about.get("__path__") or ()), "")
        came_from_earlier = str(file).startswith((f"{earlier / top}.py", str(earlier / top)))
        if came_from_earlier and ((folder / top).is_dir() or (folder / f"{top}.py").exists()):
            del sys.modules[name]


@contextmanager
def blamed(what: str) -> Iterator[None]:
    """Report a failure in the user's code as theirs, with the line that raised it."""
    try:
        yield
    except AvgtasksError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        ours = str(Path(__file__).parents[1])
        outside = [f for f in frames if not f.filename.startswith((ours, "<"))]
        own = [f for f in outside if not f.filename.startswith((sys.prefix, sys.base_prefix))]
        where = "".join(f" ({f.filename}, line {f.lineno})" for f in (own or outside)[-1:])
        raise InputError(
            f"{what} raised {type(error).__name__}: {str(error)[:1000].rstrip('.')}{where}. "
            "Fix that, then run again."
        ) from error


def resolve(spec: str) -> Callable[..., Any]:
    module_name, _, path = spec.partition(":")
    with blamed(f"Importing {spec}"):
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            if not f"{module_name}.".startswith(f"{error.name}."):
                raise
            raise InputError(
                f"{spec}: there is no module {error.name!r}. Put it beside the recipe, or "
                "install it."
            ) from None
    try:
        function = functools.reduce(getattr, path.split("."), module)
    except AttributeError:
        raise InputError(
            f"{spec}: {getattr(module, '__file__', module_name)} has no {path!r}."
            + (suggestion(path, vars(module)) or " Check the name.")
        ) from None
    if not callable(function):
        raise InputError(f"{spec} is not a function. Name a function or a class.")
    return function


def import_closure(folder: Path, modules: Iterable[str]) -> tuple[list[Path], set[str]]:
    """The files below a folder that some modules import, and the other packages they name."""
    files: set[Path] = set()
    outside, seen, pending = set(), set(), list(modules)
    while pending:
        if (name := pending.pop()) in seen or not name:
            continue
        seen.add(name)
        base = folder.joinpath(*name.split("."))
        pending.append(name.rpartition(".")[0])
        file = next((f for f in (base / "__init__.py", Path(f"{base}.py")) if f.is_file()), None)
        if file:
            files.add(file)
            package = name if file.name == "__init__.py" else name.rpartition(".")[0]
            pending += _imports(file, package)
        elif "." not in name and not base.is_dir():
            outside.add(name)
    return sorted(files), outside - sys.stdlib_module_names


def _imports(file: Path, package: str) -> Iterator[str]:
    with blamed(f"Reading {file}"):
        tree = ast.parse(file.read_bytes(), str(file))
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parts = package.split(".")
            above = parts[: len(parts) + 1 - node.level] if node.level else []
            module = ".".join(filter(None, [*above, node.module]))
            yield from (f"{module}.{alias.name}".lstrip(".") for alias in node.names)

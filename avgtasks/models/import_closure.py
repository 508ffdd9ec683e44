"""Finding the files that a recipe's modules import, by reading them and not by running them."""

from __future__ import annotations

import ast
import importlib.metadata
import importlib.util
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import FunctionType

from avgtasks.models.isolated_imports import is_library
from avgtasks.models.user_code import blamed
from avgtasks.utils import limits
from avgtasks.utils.lazy import torch


def import_closure(
    folder: Path,
    modules: Iterable[str],
    elsewhere: Callable[[str], bool] = lambda package: False,
    scripts: Iterable[Path] = (),
) -> tuple[dict[Path, Path], set[str]]:
    """Return the local files that modules or scripts import, and the other packages they name.

    The files are keyed by their path below their import root. That root is the folder; or, for a
    package for which `elsewhere` returns true, wherever that package lies.
    """
    files: dict[Path, Path] = {}
    roots: dict[str, Path | None] = {}
    visited, pending = set(), list(modules)
    pending += [name for script in scripts for name in _imports(script, "")]
    while pending:
        if (name := pending.pop()) in visited or not name:
            continue
        visited.add(name)
        pending.append(name.rpartition(".")[0])
        top = name.partition(".")[0]
        if top not in roots:
            roots[top] = _root_of(top, folder, elsewhere(top))
        if (root := roots[top]) and (file := _file_of(root, name)):
            files[file.relative_to(root)] = file
            package = name if file.name == "__init__.py" else name.rpartition(".")[0]
            pending += _imports(file, package)
    local = {name.parts[0].removesuffix(".py") for name in files}
    return dict(sorted(files.items())), roots.keys() - local - sys.stdlib_module_names


def _file_of(root: Path, module: str) -> Path | None:
    """Return the file of a module below an import root, if it is there."""
    base = root.joinpath(*module.split("."))
    return next((f for f in (base / "__init__.py", Path(f"{base}.py")) if f.is_file()), None)


def _root_of(package: str, folder: Path, elsewhere: bool) -> Path | None:
    """Return the folder from which a local package is imported, or None if it is not local."""
    if elsewhere and not _file_of(folder, package) and (place := _place_of(package)):
        return place.parent
    return folder if _file_of(folder, package) or (folder / package).is_dir() else None


def _place_of(package: str) -> Path | None:
    """Return the file or the folder that Python would import a package from."""
    with suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(package):
            place = next(iter(spec.submodule_search_locations or ()), spec.origin)
            return Path(place) if place and Path(place).exists() else None
    return None


def is_from_an_index(distribution: str) -> bool:
    """Whether pip could install a distribution by its name, unlike a team's own project."""
    if distribution == "avgtasks":
        return False
    found = importlib.metadata.distribution(distribution)
    # pip notes where it took anything from that was not on an index. conda notes its build folder.
    is_from_conda = (found.read_text("INSTALLER") or "").strip() == "conda"
    return is_from_conda or found.read_text("direct_url.json") is None


def modules_of(model: torch.nn.Module) -> set[str]:
    """Return the modules that define a model's layers, and the objects that those hold."""
    modules = set()
    for layer in model.modules():
        for value in (layer, *vars(layer).values()):
            definition = value if isinstance(value, type | FunctionType) else type(value)
            modules.add(definition.__module__)
    return modules


def bundle(
    folder: Path, modules: Iterable[str], target: Path, *, elsewhere: bool = False
) -> set[str]:
    """Copy the files that some modules import to `target`. Return the distributions they need.

    With `elsewhere`, files outside the folder are copied too, unless an index has them.
    """
    providers = importlib.metadata.packages_distributions()

    def is_copied(package: str) -> bool:
        if not elsewhere or package in sys.stdlib_module_names:
            return False
        if (place := _place_of(package)) and not is_library(place):
            return True
        return not all(map(is_from_an_index, providers.get(package, ())))

    files, others = import_closure(folder, modules, is_copied)
    size = sum(file.stat().st_size for file in files.values())
    limits.check(str(folder), "the size of the recipe's modules", size, limits.CODE_BYTES)
    target.mkdir()
    for name, file in files.items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target / name)
    return {providers[name][0] for name in others if name in providers}


def _imports(file: Path, package: str) -> Iterator[str]:
    """Yield the full name of all that a file imports. `package` resolves relative imports."""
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

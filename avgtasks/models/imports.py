"""Which files a recipe's modules import, found by reading them and not by running them."""

import ast
import importlib.metadata
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from avgtasks import limits
from avgtasks.models.user_code import blamed


def import_closure(folder: Path, modules: Iterable[str]) -> tuple[list[Path], set[str]]:
    """The files below a folder that some modules import, and the other packages they name."""
    files: set[Path] = set()
    outside, visited, pending = set(), set(), list(modules)
    while pending:
        if (name := pending.pop()) in visited or not name:
            continue
        visited.add(name)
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


def bundle(folder: Path, modules: Iterable[str], target: Path) -> set[str]:
    """Copy the files that some modules import to `target`. Returns the distributions needed."""
    files, outside = import_closure(folder, modules)
    size = sum(file.stat().st_size for file in files)
    limits.check(str(folder), "the size of the recipe's modules", size, limits.CODE_BYTES)
    target.mkdir()
    for file in files:
        copy = target / file.relative_to(folder)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    providers = importlib.metadata.packages_distributions()
    return {providers[name][0] for name in outside if name in providers}

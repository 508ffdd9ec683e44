"""Finding the files of a command or a harness task, which a deployment copies to its workers."""

import os
import re
import shlex
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from avgtasks.models.import_closure import import_closure
from avgtasks.models.isolated_imports import is_library
from avgtasks.storage import expand_home
from avgtasks.utils import limits

_SHELL_SUFFIXES = (".sh", ".bash", ".zsh")
_OTHER_SCRIPTS = (".js", ".mjs", ".ts", ".r", ".jl", ".lua", ".pl", ".rb")
_YAML_SUFFIXES = (".yaml", ".yml")
# File systems refuse a longer name, and Linux reads no more of a #! line.
_LONGEST_NAME = 255


def script_files(folder: Path, commands: Iterable[str], tasks: Iterable[str]) -> list[Path]:
    """Return the local scripts that some commands run, the task files, and all that those import.

    Any other file that a command names is data, or a place for its output.
    """
    finder = _ScriptFinder(folder)
    for command in commands:
        finder.read_command(command)
    for task in tasks:
        finder.add_tasks(folder / expand_home(task))
    size = sum(file.stat().st_size for file in finder.files)
    limits.check(str(folder), "the size of the evaluator's scripts", size, limits.CODE_BYTES)
    return sorted(finder.files)


def _possible_paths(text: str) -> list[str]:
    """Return each piece of some shell code that may be a path."""
    quoted = re.findall(r"""(?=(?:"([^"]+)"|'([^']+)'))""", text)
    words = [*re.split(r"""[\s"'=:;|&<>()]+""", text), *(a or b for a, b in quoted)]
    with suppress(ValueError):  # a script's comment may have a lone quote
        words += shlex.split(text)
    return list(dict.fromkeys(words))


def _named_paths(folder: Path, words: Iterable[str]) -> Iterator[Path]:
    """Yield each word that names an existing path of the user's, resolved from `folder`."""
    for word in words:
        longest_part = max(map(len, word.split("/")))
        is_valid_path = 0 < longest_part <= _LONGEST_NAME and "\0" not in word
        if is_valid_path:
            path = folder / expand_home(word)
            if os.path.exists(path) and not is_library(path):
                yield path


def runnable_copy(stored: Path, target: Path) -> Path:
    """Copy stored code to where a command may write, and make its scripts executable again."""
    shutil.copytree(stored, target, dirs_exist_ok=True, copy_function=shutil.copyfile)
    for file in target.rglob("*"):
        if file.is_file() and _interpreter_line(file):
            file.chmod(0o755)
    return target


class _ScriptFinder:
    """Collects scripts in `files`, following the scripts that they run and their imports."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.files: set[Path] = set()
        # Where Python may look for modules. A project often adds its own root.
        self._roots = [folder]

    def read_command(self, text: str, beside: Path | None = None) -> None:
        """Add what a command line runs. For a shell script's text, `beside` is its folder."""
        self._add_roots(text, "PYTHONPATH=", beside)
        for module in re.findall(r"(?<!\S)-m\s+([\w.]+)", text):
            self._add_imports([module, f"{module}.__main__"], [])
        for file in self._paths_in(text, beside):
            if file.is_file() and file not in self.files:
                self._add_script(file)

    def _paths_in(self, text: str, beside: Path | None) -> Iterator[Path]:
        yield from _named_paths(self._folder, words := _possible_paths(text))
        if beside:  # as in "$HERE/eval.py"
            yield from _named_paths(beside, (re.sub(r"^(\$[^/]*)?/", "", word) for word in words))

    def _add_roots(self, text: str, marker: str, beside: Path | None) -> None:
        """Add as import roots the folders that are named on the lines that have the marker."""
        lines = "\n".join(line for line in text.splitlines() if marker in line)
        self._roots += [path for path in self._paths_in(lines, beside) if path.is_dir()]

    def _add_imports(self, modules: list[str], scripts: list[Path]) -> None:
        roots = dict.fromkeys([*(script.parent for script in scripts), *self._roots])
        while modules or scripts:  # a module below one root may import from another
            closures = [import_closure(root, modules, scripts=scripts)[0] for root in roots]
            found = {file for closure in closures for file in closure.values()}
            modules, scripts = [], sorted(found - self.files)
            self.files |= found

    def _add_script(self, file: Path) -> None:
        suffix, first_line = file.suffix.lower(), _interpreter_line(file)
        if suffix == ".py" or b"python" in first_line:
            self.files.add(file)
            self._add_roots(file.read_text(errors="replace"), "sys.path", file.parent)
            self._add_imports([], [file])
        elif suffix in _SHELL_SUFFIXES or first_line:
            self.files.add(file)
            self.read_command(file.read_text(errors="replace"), file.parent)
        elif suffix in _OTHER_SCRIPTS:
            self.files.add(file)

    def _add_modules(self, root: Path, modules: list[str]) -> None:
        self.files.update(import_closure(root, modules)[0].values())

    def add_tasks(self, path: Path) -> None:
        """Add a task's file, or every one in a folder."""
        if path.is_file():
            self._add_task(path)
        elif path.is_dir():
            for file in path.rglob("*"):
                is_yaml = file.suffix in _YAML_SUFFIXES and not is_library(file)
                if is_yaml and re.search(r"(?m)^(task|group):", file.read_text(errors="replace")):
                    self._add_task(file)

    def _add_task(self, file: Path) -> None:
        """Add a task's file, the modules of its `!function`s, and the files that it includes."""
        if file in self.files:
            return
        self.files.add(file)
        text = file.read_text(errors="replace")
        self._add_modules(file.parent, re.findall(r"!function\s+([\w.]+)\.\w+", text))
        for name in re.findall(r"""(?m)^["']?include["']?:\s*["']?([^\s"']+)""", text):
            if (included := file.parent / name).is_file():
                self._add_task(included.resolve())


def _interpreter_line(file: Path) -> bytes:
    """Return the #! line of a script, or nothing for any other file."""
    try:
        with file.open("rb") as opened:
            line = opened.readline(_LONGEST_NAME)
    except PermissionError:
        return b""
    return line if line.startswith(b"#!") else b""

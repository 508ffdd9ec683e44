"""Globs: in `source.pattern`, and in the paths that a user types.

Brackets may be part of a name, so they are a set of characters only if no name has them.
"""

import fnmatch
import os
from collections.abc import Callable, Iterable, Iterator

from avgtasks.discovery.finding import Findings, find_checkpoints
from avgtasks.discovery.step_format import StepFormat
from avgtasks.discovery.walking import Node
from avgtasks.formats import filenames
from avgtasks.records import Skipped
from avgtasks.storage.source import Folder

_DEPTH_IN_CHECKPOINT = 2


def normalised_pattern(pattern: str | None) -> str | None:
    return pattern and pattern.replace("\\", "/").removeprefix("./").strip("/")


def _readings(pattern: str) -> Iterable[str]:
    """The pattern with its brackets taken literally, and then as it is."""
    return dict.fromkeys((pattern.replace("[", "[[]"), pattern))


def matcher(pattern: str | None, paths: Iterable[str]) -> Callable[[str], bool]:
    """A test of whether the pattern, as read for these paths, fits a path."""
    if not pattern:
        return lambda path: True
    literal = pattern.replace("[", "[[]")
    reading = literal if any(_fits(path, literal) for path in paths) else pattern
    return lambda path: _fits(path, reading) or _fits(path, literal)


def _fits(path: str, pattern: str) -> bool:
    """Whether the pattern fits the path, a folder above it, or its last name."""
    parts = path.split("/")
    names = ["/".join(parts[:end]) for end in range(1, len(parts) + 1)] + [parts[-1]]
    return any(fnmatch.fnmatchcase(name, pattern) for name in names)


def find_matching(root: Folder, pattern: str | None, step_format: StepFormat | None) -> Findings:
    """The checkpoints that a pattern means. It may single out one part of each."""
    start = Node.of(root, "")
    for name in (pattern or "").split("/")[:-1]:  # list only what the pattern can reach
        assert start.folder
        if name not in start.folder.folders or start.entry(name).describes_itself:
            break
        start = start.entry(name)
    findings = find_checkpoints([start], step_format)
    if not pattern:
        return findings
    found, findings.checkpoints = findings.checkpoints, []
    matches = matcher(pattern, [node.path for node in found])
    for node in found:
        if matches(node.path):
            findings.checkpoints.append(node)
        elif parts := list(_parts_matching(node, matches, _DEPTH_IN_CHECKPOINT)):
            findings.checkpoints.append(parts[0] if len(parts) == 1 else node)
        else:
            findings.skipped.append(Skipped(node.uri, "it does not match source.pattern"))
    if len(findings.checkpoints) < len(found):  # the user has chosen among them
        findings.doubts = []
    return findings


def _parts_matching(node: Node, matches: Callable[[str], bool], depth: int) -> Iterator[Node]:
    """The parts of a checkpoint that match. A model's own file stands for its folder."""
    if node.folder is None or not depth:
        return
    entries = [node.entry(name) for name in node.folder.entries]
    weights = [e for e in entries if not e.folder and filenames.is_weight_file(e.name)]
    if matching := [file for file in weights if matches(file.path)]:
        yield from [node] if node.describes_itself else matching
    for entry in entries:
        if entry.folder and matches(entry.path):
            yield entry
        elif entry.folder:
            yield from _parts_matching(entry, matches, depth - 1)


def expand_glob(pattern: str) -> list[str]:
    """The paths on this machine that a glob matches. `**` enters no folder twice."""
    paths = ["/" if pattern.startswith("/") else ""]
    names = [name for name in pattern.split("/") if name]
    for name in [*names, "*"] if names[-1] == "**" else names:
        if name == "**":
            seen: set[str] = set()
            paths = [below for path in paths for below in _folders_from(path, seen)]
        else:
            paths = _entries_matching(paths, name)
    return [path for path in paths if os.path.isdir(path) or not pattern.endswith("/")]


def _entries_matching(folders: list[str], pattern: str) -> list[str]:
    if exact := [path for f in folders if os.path.exists(path := os.path.join(f, pattern))]:
        return exact
    for reading in _readings(pattern):
        found = [
            os.path.join(folder, name)
            for folder in folders
            for name in fnmatch.filter(_names_in(folder), reading)
            if pattern.startswith(".") or not name.startswith(".")
        ]
        if found:
            return found
    return []


def _folders_from(top: str, seen: set[str]) -> Iterator[str]:
    """A folder and those below it. A link is followed last, and only to somewhere new."""
    above = os.path.realpath(top) + os.sep
    pending, links = [top], list[str]()
    while pending or links:
        folder = (pending or links).pop()
        real = os.path.realpath(folder)
        if real in seen or (folder != top and above.startswith(real.rstrip(os.sep) + os.sep)):
            continue
        seen.add(real)
        yield folder
        for name in _names_in(folder):
            if not name.startswith(".") and os.path.isdir(path := os.path.join(folder, name)):
                (links if os.path.islink(path) else pending).append(path)


def _names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder or ".")
    except (NotADirectoryError, FileNotFoundError, PermissionError):
        return []

"""Choosing among the checkpoints below a folder with `source.pattern`."""

import fnmatch
from collections.abc import Iterator

from avgtasks.discovery.finding import Found, find_checkpoints
from avgtasks.formats import layout
from avgtasks.storage.source import Folder


def normalised_pattern(pattern: str | None) -> str | None:
    return pattern and pattern.replace("\\", "/").removeprefix("./").strip("/")


def matches(path: str, pattern: str | None) -> bool:
    """Whether the pattern fits the path, a folder above it, or its last name."""
    if not pattern:
        return True
    parts = path.split("/")
    names = ["/".join(parts[:end]) for end in range(1, len(parts) + 1)] + [parts[-1]]
    return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for name in names)


def find_matching(root: Folder, pattern: str | None) -> Iterator[Found]:
    """The checkpoints that a pattern means. It may single out one file of a checkpoint folder."""
    start, prefix = root, ""
    for name in (pattern or "").split("/")[:-1]:  # list only what the pattern can reach
        if name not in start.folders or layout.describes_itself(start.folder(name)):
            break
        start, prefix = start.folder(name), f"{prefix}{name}/"
    for found in find_checkpoints(start, prefix):
        if matches(found.path, pattern):
            yield found
        elif folder := found.folder:
            files = layout.weight_files(folder)
            inside = [name for name in files if matches(f"{found.path}/{name}", pattern)]
            if len(inside) == 1 and not layout.describes_itself(folder):
                yield Found(f"{found.path}/{inside[0]}", folder, inside[0])
            elif inside:
                yield found

"""Globs in the paths and URIs that a user types, over any store.

Brackets may be part of a name, so they are a set of characters only if no name has them.
"""

import fnmatch
import os
import re
from collections.abc import Iterable, Iterator
from urllib.parse import unquote

from avgtasks import storage
from avgtasks.storage import uris
from avgtasks.storage.source import Folder, Source
from avgtasks.utils import limits

# No path holds a NUL, so it can mark the character after it as plain text.
_QUOTE = "\0"
_WILDCARD = re.compile(r"(?<!\0)[*?\[]")
# The store and its bucket, host, run or model, which nothing lists.
_AUTHORITY = re.compile(r"[^/]*/+[^/]*")
_FILE_URI = re.compile(r"file:(//(localhost)?)?(?=/)", re.I)


def quoted(text: str, *, quote_tilde: bool = False) -> str:
    """The text as a part of a glob that matches only itself. A leading `~` may still expand."""
    special = r"[*?\[]|^~" if quote_tilde else r"[*?\[]"
    return re.sub(special, lambda found: _QUOTE + found[0], text)


def plain(pattern: str) -> str:
    """The reverse of `quoted`."""
    return pattern.replace(_QUOTE, "")


def as_path(pattern: str) -> str:
    """The path of a `file://` URI, or one with `~` expanded. Any other URI stays as it is."""
    if not (prefix := _FILE_URI.match(pattern)):
        return os.path.expanduser(pattern) if _QUOTE not in pattern.partition("/")[0] else pattern
    path = pattern[prefix.end() :]
    if os.path.lexists(plain(path)):
        return path
    return re.sub(r"(%[\da-fA-F]{2})+", lambda escapes: quoted(unquote(escapes[0])), path)


def is_glob(argument: str) -> bool:
    """Whether an argument has wildcards, and is not itself the name of a file here."""
    argument = _with_path_last(as_path(argument))
    match storage.scheme_of(argument):
        case "":
            return bool(_WILDCARD.search(argument)) and not os.path.lexists(plain(argument))
        case "http" | "https":  # `?` starts a query, and there is no listing
            return False
    return bool(_WILDCARD.search(_AUTHORITY.sub("", argument, count=1)))


def _with_path_last(pattern: str) -> str:
    """In `zip://*.pt::ARCHIVE`, the wildcards come first."""
    return uris.with_path_last(pattern) if storage.scheme_of(pattern) else pattern


def _matching(names: Iterable[str], pattern: str) -> list[str]:
    visible = [name for name in names if pattern.startswith(".") or not name.startswith(".")]
    return fnmatch.filter(visible, re.sub(r"\0(.)", r"[\1]", pattern))


def _readings(pattern: str) -> Iterable[str]:
    """The pattern with its brackets taken literally, and then as it is."""
    return dict.fromkeys((re.sub(r"(?<!\0)\[", quoted("["), pattern), pattern))


def _parts(pattern: str) -> list[str]:
    names = [name for name in pattern.split("/") if name]
    return [*names, "*"] if names[-1] == "**" else names


def expand_in_store(pattern: str, open_uri: storage.OpenUri) -> list[Source | Folder]:
    """The files and folders that a URI with wildcards matches."""
    authority = _AUTHORITY.match(pattern := _with_path_last(pattern))
    wildcard = _WILDCARD.search(pattern, authority.end() if authority else 0)
    assert wildcard
    cut = pattern.rindex("/", 0, wildcard.start())
    items = [open_uri(plain(pattern[:cut]))]
    for name in _parts(pattern[cut:]):
        folders = [item for item in items if isinstance(item, Folder)]
        if name == "**":
            items = [below for folder in folders for below in _tree_of(folder, 0)]
        else:
            items = _children_matching(folders, name)
    return [item for item in items if isinstance(item, Folder) or not pattern.endswith("/")]


def _children_matching(folders: list[Folder], pattern: str) -> list[Source | Folder]:
    if exact := [f.child(plain(pattern)) for f in folders if plain(pattern) in f.entries]:
        return exact
    for reading in _readings(pattern):
        if found := [f.child(name) for f in folders for name in _matching(f.entries, reading)]:
            return found
    return []


def _tree_of(folder: Folder, depth: int) -> Iterator[Folder]:
    limits.check(folder.name, "the depth of its folders", depth, limits.NESTING)
    yield folder
    for name in _matching(folder.folders, "*"):
        yield from _tree_of(folder.folder(name), depth + 1)


def expand_on_disk(pattern: str) -> list[str]:
    """The paths on this machine that a glob matches. `**` enters no folder twice."""
    paths = ["/" if pattern.startswith("/") else ""]
    for name in _parts(pattern):
        if name == "**":
            seen: set[str] = set()
            paths = [below for path in paths for below in _folders_from(path, seen)]
        else:
            paths = _entries_matching(paths, name)
    return [path for path in paths if os.path.isdir(path) or not pattern.endswith("/")]


def _entries_matching(folders: list[str], pattern: str) -> list[str]:
    if exact := [path for f in folders if os.path.exists(path := os.path.join(f, plain(pattern)))]:
        return exact
    for reading in _readings(pattern):
        found = [
            os.path.join(folder, name)
            for folder in folders
            for name in _matching(_names_in(folder), reading)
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

"""Globs in the paths and URIs that a user types, on disk and in any store that lists folders."""

import fnmatch
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import unquote

from avgtasks import storage
from avgtasks.storage import uris
from avgtasks.storage.source import Folder, Source
from avgtasks.storage.walk import ShellFolder, real_path, visible_subfolders, walk

# No path holds a NUL, so it can mark the character after it as plain text.
_QUOTE = "\0"
_WILDCARD = re.compile(r"(?<!\0)[*?\[]")
# The scheme and the bucket, host, run or model. Nothing lists those, so they have no wildcards.
_AUTHORITY = re.compile(r"[^/]*/+[^/]*")
_FILE_URI = re.compile(r"file:(//(localhost)?)?(?=/)", re.I)
_PERCENT_ESCAPES = re.compile(r"(%[\da-fA-F]{2})+")


def quoted(text: str, *, quote_tilde: bool = False) -> str:
    """Return text as a part of a glob that matches only itself.

    A leading `~` still stands for the home folder, unless `quote_tilde` is set.
    """
    special = r"[*?\[]|^~" if quote_tilde else r"[*?\[]"
    return re.sub(special, lambda found: _QUOTE + found[0], text)


def plain(pattern: str) -> str:
    """Return a glob without the marks that `quoted` put in it."""
    return pattern.replace(_QUOTE, "")


def as_path(pattern: str) -> str:
    """Return the path of a `file://` URI, or a path with `~` expanded. Other URIs are unchanged."""
    if not (prefix := _FILE_URI.match(pattern)):
        first_name = pattern.partition("/")[0]
        return pattern if _QUOTE in first_name else os.path.expanduser(pattern)
    path = pattern[prefix.end() :]
    if os.path.lexists(plain(path)):
        return path
    return _PERCENT_ESCAPES.sub(lambda escapes: quoted(unquote(escapes[0])), path)


def is_glob(argument: str) -> bool:
    """Whether an argument has wildcards, and is not itself the name of a local file."""
    argument = _with_path_last(as_path(argument))
    match storage.scheme_of(argument):
        case "":
            return bool(_WILDCARD.search(argument)) and not os.path.lexists(plain(argument))
        case "http" | "https":  # `?` starts a query, and there is no listing
            return False
    return bool(_WILDCARD.search(_AUTHORITY.sub("", argument, count=1)))


def _with_path_last(pattern: str) -> str:
    """Move the wildcards of a chained URI, such as `zip://*.pt::ARCHIVE`, to its end."""
    return uris.with_path_last(pattern) if storage.scheme_of(pattern) else pattern


def fnmatch_patterns(pattern: str, matches_anything: Callable[[str], bool]) -> list[str]:
    """Return the `fnmatch` patterns that a glob stands for. A name must match any one of them.

    Brackets may be part of a name, as in `lr[1]`, so they always match themselves. They are also
    a set of characters, but only if no name has them: `matches_anything` is asked about that.
    """
    brackets_as_set = re.sub(r"\0(.)", r"[\1]", pattern)
    brackets_as_text = re.sub(r"\0(.)|(\[)", r"[\1\2]", pattern)
    if brackets_as_text == brackets_as_set or matches_anything(brackets_as_text):
        return [brackets_as_text]
    return [brackets_as_text, brackets_as_set]


def expand_on_disk(pattern: str) -> list[str]:
    """Return the local paths that a glob matches, broken links included."""
    top = ShellFolder("/" if pattern.startswith("/") else "")
    matches = _expand(top, pattern)
    return [folder.path_of(name) for folder, name in matches if isinstance(folder, ShellFolder)]


def expand_in_store(pattern: str, open_uri: storage.OpenUri) -> list[Source | Folder]:
    """Return the files and folders that a URI with wildcards matches."""
    pattern = _with_path_last(pattern)
    authority = _AUTHORITY.match(pattern)
    first_wildcard = _WILDCARD.search(pattern, authority.end() if authority else 0)
    assert first_wildcard
    # The folders above the first wildcard may be closed to listing, so they are opened by URI.
    cut = pattern.rindex("/", 0, first_wildcard.start())
    top = open_uri(plain(pattern[:cut]))
    if not isinstance(top, Folder):
        return []
    return [folder.child(name) for folder, name in _expand(top, pattern[cut:])]


def _expand(top: Folder, pattern: str) -> list[tuple[Folder, str]]:
    """Return each match of a glob below a folder, as the folder that holds it and its name."""
    parts = [part for part in pattern.split("/") if part]
    if parts[-1] == "**":
        parts.append("*")
    folders = [top]
    for part in parts[:-1]:
        if part == "**":
            folders = _with_folders_below(folders)
        else:
            matches = _entries_matching(folders, part)
            folders = [folder.folder(name) for folder, name in matches if _is_folder(folder, name)]
    matches = _entries_matching(folders, parts[-1])
    if pattern.endswith("/"):
        return [(folder, name) for folder, name in matches if _is_folder(folder, name)]
    return matches


def _entries_matching(folders: Sequence[Folder], part: str) -> list[tuple[Folder, str]]:
    """Return the entries of some folders that match one name of a glob."""
    if exact := [(folder, plain(part)) for folder in folders if _exists(folder, plain(part))]:
        return exact
    wants_hidden = part.startswith(".")

    def matching(pattern: str) -> list[tuple[Folder, str]]:
        return [
            (folder, name)
            for folder in folders
            for name in fnmatch.filter(folder.entries, pattern)
            if wants_hidden or not name.startswith(".")
        ]

    patterns = fnmatch_patterns(part, lambda pattern: bool(matching(pattern)))
    return [entry for pattern in patterns for entry in matching(pattern)]


def _with_folders_below(tops: Sequence[Folder]) -> list[Folder]:
    """Return what `**` stands for: these folders and the visible ones below them, each once."""
    found: dict[Path | str, Folder] = {}
    for top in sorted(tops, key=_is_behind_a_link):
        found.setdefault(_identity(top), top)

    def new_subfolders(prefix: str, folder: Folder) -> dict[str, Folder]:
        subfolders = visible_subfolders(prefix, folder)
        return {name: below for name, below in subfolders.items() if _identity(below) not in found}

    for top in list(found.values()):
        for _, folder in walk(top, new_subfolders, enter_twice=False, in_threads=True):
            found[_identity(folder)] = folder
    return list(found.values())


def _identity(folder: Folder) -> Path | str:
    return real_path(folder) or folder.name


def _is_behind_a_link(folder: Folder) -> bool:
    if not isinstance(folder, ShellFolder):
        return False
    return os.path.realpath(folder.path) != os.path.abspath(folder.path)


# On disk, a name is looked up without a listing. That allows `..`, and parents that are closed.
def _exists(folder: Folder, name: str) -> bool:
    if isinstance(folder, ShellFolder):
        return os.path.exists(folder.path_of(name))
    return name in folder.entries


def _is_folder(folder: Folder, name: str) -> bool:
    if isinstance(folder, ShellFolder):
        return os.path.isdir(folder.path_of(name))
    return folder.entries[name] is None

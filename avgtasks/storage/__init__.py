"""Reading files by ranges from any store, each pinned to one version, and writing them atomically.

This module opens local paths. `stores.Stores` adds the remote schemes, so that a local average
imports no store's library.
"""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from urllib.parse import unquote

from avgtasks.storage.disk import open_local
from avgtasks.storage.source import Folder, Source

OpenUri = Callable[[str], Source | Folder]
# The function that opens each scheme's URIs. A plain path has the scheme "".
Schemes = Mapping[str, OpenUri]
# In a table of schemes, the opener for those that have no entry of their own.
ANY_SCHEME = "*"
# A scheme is followed by a slash, or by the `::` of a chain such as `zip::s3://bucket/run.zip`.
_SCHEME = re.compile(r"([a-z][\w+-]+)(:/|::.*://)", re.I)
_FILE_URI_PREFIX = re.compile(r"^file:(//(localhost(?=/))?)?", re.I)


def expand_home(path: str | os.PathLike[str]) -> Path:
    """Expand a leading `~` or `~USER` as a shell does. A name like `~old.pt` stays as it is."""
    return Path(os.path.expanduser(path))


def is_absolute(place: str) -> bool:
    """Whether a path or a URI means the same from every working directory."""
    return expand_home(place).is_absolute() or bool(scheme_of(place))


def literal(path: str) -> str:
    """Return a spelling of a path that `expand_home` leaves alone, such as `./~` for `~`."""
    return path if os.path.expanduser(path) == path else f"./{path}"


def _open_path(text: str) -> Source | Folder:
    path = expand_home(text)
    return open_local(path, literal(str(path)))  # opening its name must give the same file


def path_of_file_uri(uri: str) -> str:
    """Return the path that a `file://` URI names.

    Browsers and pathlib percent-encode such a path, and fsspec does not. So it is decoded, unless
    only the path as it is written exists.
    """
    written = _FILE_URI_PREFIX.sub("", uri)
    decoded = unquote(written)
    return written if os.path.lexists(written) and not os.path.lexists(decoded) else decoded


def _open_file_uri(uri: str) -> Source | Folder:
    return _open_path(path_of_file_uri(uri))


SCHEMES: Schemes = {"": _open_path, "file": _open_file_uri, ANY_SCHEME: _open_path}


def scheme_of(uri: str) -> str:
    """Return the scheme of a URI, or "" for a path. For a chain, return that of its first link."""
    match = _SCHEME.match(uri)
    if not match:
        return ""
    is_path_with_colon = "://" not in uri and os.path.lexists(uri)  # as in `try-2:/epoch_1.pt`
    return "" if is_path_with_colon else match[1].lower()


def open(uri: str, schemes: Schemes = SCHEMES) -> Source | Folder:
    """Return the file or folder at a path or a URI, opened by the function for its scheme."""
    opener = schemes.get(scheme_of(uri)) or schemes[ANY_SCHEME]
    return opener(uri)

"""Where bytes come from and where they go: ranged, version-pinned reads and atomic writes."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from urllib.parse import unquote

from avgtasks.storage.disk import open_local
from avgtasks.storage.source import Folder, Source

OpenUri = Callable[[str], Source | Folder]
Schemes = Mapping[str, OpenUri]
# In a table of schemes, the opener for those that have no entry of their own.
ANY_SCHEME = "*"


def expand_home(path: str | os.PathLike[str]) -> Path:
    """Expand a leading `~` or `~USER` as a shell does. Any other, as in `~old.pt`, is a name."""
    return Path(os.path.expanduser(path))


def is_absolute(place: str) -> bool:
    """Whether a path or a URI means the same from every folder."""
    return expand_home(place).is_absolute() or bool(scheme_of(place))


def literal(path: str) -> str:
    """Return a spelling of a path in which `expand_home` finds nothing to expand."""
    return path if os.path.expanduser(path) == path else f"./{path}"


def _open_path(text: str) -> Source | Folder:
    path = expand_home(text)
    return open_local(path, literal(str(path)))  # its name must open it again


def _open_file_uri(uri: str) -> Source | Folder:
    path = re.sub(r"(?i)^file:(//(localhost(?=/))?)?", "", uri)
    # Browsers and pathlib escape such a path, and fsspec does not.
    is_literal = os.path.lexists(path) and not os.path.lexists(unquote(path))
    return _open_path(path if is_literal else unquote(path))


SCHEMES: Schemes = {"": _open_path, "file": _open_file_uri, ANY_SCHEME: _open_path}


def scheme_of(uri: str) -> str:
    """The scheme of a URI, or "" for a path. That of a chain like `zip::s3://...` is its first."""
    match = re.match(r"(?i)([a-z][\w+-]+)(:/|::.*://)", uri)
    if not match:
        return ""
    is_odd_path = "://" not in uri and os.path.lexists(uri)  # as in `try-2:/epoch_1.pt`
    return "" if is_odd_path else match[1].lower()


def open(uri: str, schemes: Schemes = SCHEMES) -> Source | Folder:
    """The file or folder at a path or a URI. `stores.Stores` has the table of every scheme."""
    opener = schemes.get(scheme_of(uri)) or schemes[ANY_SCHEME]
    return opener(uri)

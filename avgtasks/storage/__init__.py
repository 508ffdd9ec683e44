"""Where bytes come from and where they go: ranged, version-pinned reads and atomic writes."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from urllib.parse import unquote, urlsplit

from avgtasks.storage.disk import open_local
from avgtasks.storage.source import Folder, Source

OpenUri = Callable[[str], Source | Folder]
Schemes = Mapping[str, OpenUri]
# In a table of schemes, the opener for those that have no entry of their own.
ANY_SCHEME = "*"


def _open_path(path: str) -> Source | Folder:
    return open_local(Path(path).expanduser())


def _open_file_uri(uri: str) -> Source | Folder:
    return _open_path(unquote(urlsplit(uri).path))


SCHEMES: Schemes = {"": _open_path, "file": _open_file_uri, ANY_SCHEME: _open_path}


def scheme_of(uri: str) -> str:
    """The scheme of a URI, or "" for a path."""
    match = re.match(r"([a-z][a-z0-9+-]+):/", uri)
    return match[1] if match else ""


def open(uri: str, schemes: Schemes = SCHEMES) -> Source | Folder:
    """The file or folder at a path or a URI. A session adds MLflow's schemes to the table."""
    opener = schemes.get(scheme_of(uri)) or schemes[ANY_SCHEME]
    return opener(uri)

"""The files and folders of a remote store, which need only list a path and open one."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Protocol

from avgtasks.errors import ChangedError
from avgtasks.storage.failures import DeniedError, MissingError
from avgtasks.storage.source import Folder, Source

# A name, and its file's size or None for a folder.
Entry = tuple[str, int | None]


class Tree(Protocol):
    """`path` is the store's own, and `name` is the URI that users know."""

    def list(self, path: str, name: str) -> Iterable[Entry]:
        """What is in a folder. Raises MissingError if there is no such folder."""

    def file(self, path: str, name: str, size: int | None) -> Source:
        """A file, with its size if that was listed. Raises MissingError if there is none."""


class RemoteFolder(Folder):
    """A folder that is listed once, when that is first needed."""

    def __init__(self, tree: Tree, path: str, name: str) -> None:
        self._tree, self._path, self.name = tree, path, name
        self._entries: dict[str, int | None] | None = None
        self._folders: dict[str, Folder] = {}

    @property
    def entries(self) -> dict[str, int | None]:
        # Not a cached_property: before Python 3.12 that takes one lock for every folder.
        if self._entries is None:
            self._entries = _without_markers(self._tree.list(self._path, self.name))
        return self._entries

    def _open(self, name: str) -> Source | Folder:
        path = f"{self._path.removesuffix('/')}/{name}" if self._path else name
        uri = f"{self.name.removesuffix('/')}/{name}"
        if (size := self.entries[name]) is None:
            return self._folders.setdefault(name, RemoteFolder(self._tree, path, uri))
        try:
            return self._tree.file(path, uri, size)
        except MissingError:
            raise ChangedError.of(uri) from None


def _without_markers(listed: Iterable[Entry]) -> dict[str, int | None]:
    """The entries by name, less the empty objects by which tools mark a folder."""
    entries: dict[str, int | None] = {}
    for name, size in listed:
        if name in ("", ".", "..") or name.endswith("_$folder$"):
            continue
        if name not in entries or size or entries[name] == 0:
            entries[name] = size
    return dict(sorted(entries.items()))


def listed_folder(tree: Tree, path: str, name: str) -> Folder:
    """A folder that is known to exist."""
    folder = RemoteFolder(tree, path, name)
    folder.entries  # noqa: B018 (it lists the folder)
    return folder


def open_in(tree: Tree, path: str, name: str) -> Source | Folder:
    """The file or the folder at a path, found without listing its parent, which may be closed."""
    if not path or path.endswith("/"):
        return listed_folder(tree, path.rstrip("/"), name.rstrip("/"))
    try:
        file = tree.file(path, name, None)
    except MissingError as missing:
        try:
            return listed_folder(tree, path, name)
        except DeniedError:
            raise missing from None
    except DeniedError as denied:  # which is also how S3 says "no such file" to some accounts
        try:
            return listed_folder(tree, path, name)
        except MissingError:
            raise denied from None
    if not file.size:  # it may only mark a folder
        with suppress(MissingError, DeniedError):
            return listed_folder(tree, path, name)
    return file


def missing(name: str) -> MissingError:
    return MissingError(f"{name} does not exist. Check the URI.")

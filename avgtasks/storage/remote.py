"""What each remote store implements: `RemoteObject` to read a file, and `FileTree` to find it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from typing import Any, Protocol, TypeVar

import tenacity
import urllib3

from avgtasks.errors import ChangedError, UnavailableError, root_cause
from avgtasks.storage.failures import CallContext, DeniedError, MissingError, TruncatedReplyError
from avgtasks.storage.source import Folder, Source

T = TypeVar("T")
# A download is passed on in pieces of this size, so that it needs little memory.
PIECE_BYTES = 2**20
# How long a store may take to accept a connection and to send more, and how often it is asked.
CONNECT_SECONDS, READ_SECONDS, ATTEMPTS = 5, 20, 3
# The seconds to wait before each new attempt at a reply that was cut short.
_PAUSES = (0.2, 1.0, 3.0)
# botocore's errors for such a reply. They are known by name, since it is optional.
_BROKEN_BODY = ("IncompleteReadError", "ResponseStreamingError", "ReadTimeoutError")


class RemoteObject(ABC):
    """One file in a remote store, read by ranges and pinned to one version."""

    # Whether the store can send a part of the object. If not, it is downloaded whole.
    ranges = True
    # When it was last written, by the store's clock; None where the store does not say.
    saved_at: float | None = None

    def __init__(self, name: str, size: int, calling: CallContext) -> None:
        self.name, self.size, self._calling = name, size, calling

    @abstractmethod
    def current_version(self) -> str | None:
        """Ask the store for the object's version. Also set `size`, `saved_at` and `ranges`."""

    @abstractmethod
    def _get(self, start: int, end: int) -> tuple[str | None, Any]:
        """Request a range. Return the version that the reply is from, and a stream of its bytes."""

    def pieces(self, start: int, end: int, version: str | None) -> Iterator[bytes]:
        """Yield the bytes from `start` to `end`. Raise if the object no longer has this version."""
        answered, stream = self._get(start, end)
        with closing(stream):
            if answered != version:
                raise ChangedError.of(self.name)
            while start < end:
                wanted = min(PIECE_BYTES, end - start)
                if len(piece := read_up_to(stream, wanted)) < wanted:
                    raise TruncatedReplyError(
                        f"the reply ended at byte {start + len(piece):,} of {end:,}"
                    )
                start += wanted
                yield piece
            if read_up_to(stream, 1):  # the reply is too long, so the object has grown
                raise ChangedError.of(self.name)

    def retrying(self, transfer: Callable[[], T], doing: str = "downloading") -> T:
        """Return what `transfer` returns, calling it again if its reply is cut short."""
        retry = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(TruncatedReplyError),
            wait=tenacity.wait_chain(*map(tenacity.wait_fixed, _PAUSES)),
            stop=tenacity.stop_after_attempt(len(_PAUSES) + 1),
            reraise=True,
        )
        try:
            with self._calling(f"{doing} {self.name}"):
                return retry(transfer)
        except TruncatedReplyError as error:
            raise UnavailableError(
                f"The download of {self.name} keeps being cut short: {error}. "
                "Check the network and the store, then run again."
            ) from None


def read_up_to(stream: Any, count: int) -> bytes:
    """Read `count` bytes, or fewer if the stream ends. Raise if the connection is lost."""
    data = b""
    try:
        while len(data) < count and (more := stream.read(count - len(data))):
            data = data + more if data else more
    except Exception as error:
        lost = isinstance(error, urllib3.exceptions.HTTPError | ConnectionError | TimeoutError)
        if lost or type(error).__name__ in _BROKEN_BODY:
            raise TruncatedReplyError(root_cause(error)) from None
        raise
    return data


# One entry of a listing: its name, and its size if it is a file or None if it is a folder.
Entry = tuple[str, int | None]


class FileTree(Protocol):
    """The files and folders in a bucket, a repository, an archive or the like.

    In both methods, `path` is the store's own, and `name` is the URI that users know.
    """

    def list(self, path: str, name: str) -> Iterable[Entry]:
        """Return the entries of a folder. Raise MissingError if there is no such folder."""

    def file(self, path: str, name: str, size: int | None) -> Source:
        """Open a file, given its size if that was listed. Raise MissingError if there is none."""


class RemoteFolder(Folder):
    """A folder in a `FileTree`. It is listed once, when that is first needed."""

    def __init__(self, tree: FileTree, path: str, name: str) -> None:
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
        except MissingError:  # it was there when the folder was listed
            raise ChangedError.of(uri) from None


def _without_markers(listed: Iterable[Entry]) -> dict[str, int | None]:
    """Return the entries by name, without the empty objects by which tools mark a folder."""
    entries: dict[str, int | None] = {}
    for name, size in listed:
        if name in ("", ".", "..") or name.endswith("_$folder$"):
            continue
        # A name may be listed twice. A file with content wins over a folder, and a folder over an
        # empty file.
        if name not in entries or size or entries[name] == 0:
            entries[name] = size
    return dict(sorted(entries.items()))


def listed_folder(tree: FileTree, path: str, name: str) -> Folder:
    """Return a folder after listing it, which raises MissingError if it does not exist."""
    folder = RemoteFolder(tree, path, name)
    folder.entries  # noqa: B018 (it lists the folder)
    return folder


def open_in(tree: FileTree, path: str, name: str) -> Source | Folder:
    """Return the file or folder at a path. Its parent is not listed, as that may be forbidden."""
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


def missing_error(name: str) -> MissingError:
    return MissingError(f"{name} does not exist. Check the URI.")

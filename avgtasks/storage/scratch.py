"""The cache's folder, and temporary folders that are cleaned up even after a kill."""

import fcntl
import os
import re
import shutil
import tempfile
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from avgtasks.errors import AvgtasksError, InputError
from avgtasks.storage import expand_home

# A sweep knows our folders by their names: a prefix that says avgtasks, and 128 random bits.
_RUN_PREFIX = "avgtasks-run-"
_RANDOM_PART = "[0-9a-f]{32}"


def cache_root() -> Path:
    """Return the folder that holds the downloads, the locks and the scratch space."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "avgtasks")
    return expand_home(os.environ.get("AVGTASKS_CACHE_DIR") or default).absolute()


def cache_bound() -> float:
    """Return AVGTASKS_CACHE_GB in bytes."""
    setting = os.environ.get("AVGTASKS_CACHE_GB", "20")
    if not re.fullmatch(r"\d+(\.\d+)?", setting):
        raise InputError(f"AVGTASKS_CACHE_GB is {setting!r}. Set it to a number, such as 20.")
    return float(setting) * 1e9


def entries_folder() -> Path:
    return cache_root() / "downloads-1"


def cache_files(folder: Path) -> Iterator[Path]:
    """Yield our files in one of the cache's folders. Each is named by a SHA-256."""
    return folder.glob("[0-9a-f]" * 64 + "*")


def require_space(folder: Path, needed: int, purpose: str) -> None:
    """Raise if a folder's disk has fewer than `needed` bytes free."""
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise AvgtasksError(
            f"Not enough disk space in {folder} {purpose}: {needed / 1e6:,.0f} MB are needed and "
            f"{free / 1e6:,.0f} MB are free. Free some space, or use another disk "
            "(AVGTASKS_CACHE_DIR moves the cache and the scratch space)."
        )


@contextmanager
def folder_lock(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold a lock on a folder, which filelock cannot do. The system frees it if we are killed."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


def sweep(parent: Path, prefix: str) -> None:
    """Remove the folders with this prefix that nobody has locked, since their owners are dead."""
    with suppress(FileNotFoundError):
        for path in parent.iterdir():
            if re.fullmatch(re.escape(prefix) + _RANDOM_PART, path.name):
                with suppress(OSError), folder_lock(path, wait=False):
                    shutil.rmtree(path)


@contextmanager
def owned_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """Yield a new folder that is removed on leaving, or by a later sweep if this process dies."""
    sweep(parent, prefix)
    while True:
        folder = parent.absolute() / f"{prefix}{uuid.uuid4().hex}"
        folder.mkdir(mode=0o700)
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            # Some network file systems have no locks; then no sweep can take the folder either.
            with suppress(OSError):
                stack.enter_context(folder_lock(folder))
            if folder.exists():  # another process may have swept it before it was locked
                yield folder
                return


class Scratch:
    """The temporary space of one run or command. Its folder is made on first use."""

    def __init__(self) -> None:
        self._parent = cache_root() / "scratch"
        self._lock = threading.Lock()
        self._cleanup = ExitStack()
        self._path: Path | None = None
        sweep(self._parent, _RUN_PREFIX)

    def path(self) -> Path:
        with self._lock:
            if self._path is None:
                self._parent.mkdir(parents=True, exist_ok=True)
                self._path = self._cleanup.enter_context(owned_folder(self._parent, _RUN_PREFIX))
            return self._path

    def new_folder(self) -> Path:
        """Return a new, empty folder that lasts until `close`."""
        return Path(tempfile.mkdtemp(dir=self.path()))

    def close(self) -> None:
        self._cleanup.close()

"""Temporary folders that are cleaned up even after their owner was killed."""

import atexit
import fcntl
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from avgtasks.errors import AvgtasksError

T = TypeVar("T")


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "avgtasks")
    return Path(os.environ.get("AVGTASKS_CACHE_DIR") or default).expanduser().absolute()


def require_space(folder: Path, needed: int, purpose: str) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise AvgtasksError(
            f"Not enough disk space in {folder} {purpose}: {needed / 1e6:,.0f} MB are needed and "
            f"{free / 1e6:,.0f} MB are free. Free some space, or use another disk "
            "(AVGTASKS_CACHE_DIR moves the cache and the scratch space)."
        )


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold a lock on a file or folder. The system releases it if this process dies."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


def file_lock(name: str) -> AbstractContextManager[None]:
    path = cache_root() / "locks" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return locked(path)


def sweep(parent: Path, prefix: str) -> None:
    """Remove the folders that dead processes left behind."""
    with suppress(FileNotFoundError):
        for path in parent.iterdir():
            if path.name.startswith(prefix):
                with suppress(OSError), locked(path, wait=False):
                    shutil.rmtree(path)


@contextmanager
def owned_folder(parent: Path, prefix: str) -> Iterator[Path]:
    sweep(parent, prefix)
    while True:
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            # Some network file systems have no locks; then no sweep can take the folder either.
            with suppress(OSError):
                stack.enter_context(locked(folder))
            if folder.exists():  # another process may have swept it before it was locked
                yield folder
                return


class _Workspace:
    """This process's scratch space: kept while a flow uses it, or else until exit."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stack = ExitStack()
        self._path: Path | None = None
        self._users = 0
        # Open checkpoints, fetched code and built models, which may depend on this space.
        self.opened: dict[str, Any] = {}
        atexit.register(self._stack.close)

    def __reduce__(self) -> str:
        """Prefect pickles a flow with its globals for Dask. Each process has its own space."""
        return "workspace"

    def path(self) -> Path:
        with self._lock:
            if self._path is None:
                parent = cache_root() / "scratch"
                parent.mkdir(parents=True, exist_ok=True)
                self._path = self._stack.enter_context(owned_folder(parent, "run-"))
            return self._path

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.path()))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        sweep(cache_root() / "scratch", "run-")
        with self._lock:
            # Tasks that were called outside a flow may still need what they left here.
            borrowed = self._path is not None and not self._users
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
            if not borrowed:
                self.clear()

    def clear(self) -> None:
        with self._lock:
            if not self._users:
                self.opened.clear()
                self._stack.close()
                self._path = None

    def kept(self, key: str, make: Callable[[], T]) -> T:
        if key not in self.opened:
            self.opened[key] = make()
        value: T = self.opened[key]
        return value


workspace = _Workspace()

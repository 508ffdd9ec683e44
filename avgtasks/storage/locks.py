"""Locks that keep one machine's processes and threads apart."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from avgtasks.errors import AvgtasksError
from avgtasks.storage.scratch import cache_root
from avgtasks.utils.progress import waiting_for


def lock_file(name: str) -> Path:
    """Return the path of the lock called `name`, and make its folder."""
    folder = cache_root() / "locks"
    folder.mkdir(parents=True, exist_ok=True)
    return folder / name


@contextmanager
def machine_lock(name: str, purpose: str, seconds: float) -> Iterator[None]:
    """Hold the lock called `name`, waiting at most `seconds`. Messages call it by its `purpose`."""
    lock = FileLock(lock_file(name))
    try:
        with waiting_for(f"{purpose}, which another run on this machine holds"):
            lock.acquire(timeout=seconds)
    except Timeout:
        raise AvgtasksError(
            f"Another run on this machine has held {purpose} for {seconds:g} s. If it is stuck, "
            f"stop it, which frees the lock; `fuser {lock.lock_file}` gives its process id."
        ) from None
    try:
        yield
    finally:
        lock.release()

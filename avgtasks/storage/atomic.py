"""Writing a file or a folder so that it appears whole or not at all."""

import ctypes
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from avgtasks.errors import AvgtasksError, InputError
from avgtasks.storage.scratch import owned_folder

Write = Callable[[int, memoryview], None]
_FLUSH_EVERY_SECONDS = 0.1
_SYNC_THREADS = 8
# os.posix_fallocate would write every block on a file system that lacks the call.
_fallocate = getattr(ctypes.CDLL(None), "fallocate64", None)


class OutputFile:
    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)

    def allocate(self, size: int) -> None:
        """Where the system can, so that a flush does not hold up the writers by finding blocks."""
        if _fallocate:
            _fallocate(self.descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))

    def write(self, offset: int, data: memoryview) -> None:
        while (count := os.pwrite(self.descriptor, data, offset)) < len(data):
            offset, data = offset + count, data[count:]

    def writer_at(self, start: int) -> Write:
        return lambda offset, data: self.write(start + offset, data)

    def fill(self, offset: int, buffer: memoryview) -> None:
        os.preadv(self.descriptor, [buffer], offset)

    def close(self) -> None:
        os.close(self.descriptor)


class Staging:
    """Files under a temporary name, flushed in the background so that the last fsync is short."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._files: list[OutputFile] = []
        self._closed: list[Path] = []
        self._failure: OSError | None = None
        self._done = threading.Event()
        self._flusher = threading.Thread(target=self._keep_flushing, daemon=True)
        self._flusher.start()

    def create(self, name: str = "") -> OutputFile:
        """The output itself, or a file in it."""
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        self._files.append(file := OutputFile(path))
        return file

    @contextmanager
    def create_briefly(self, name: str) -> Iterator[OutputFile]:
        """A file in the output that is written at once, and so need not stay open."""
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(OutputFile(path)) as file:
            yield file
        self._closed.append(path)

    def _flush(self) -> None:
        for file in list(self._files):
            os.fsync(file.descriptor)

    def _keep_flushing(self) -> None:
        try:
            while not self._done.wait(_FLUSH_EVERY_SECONDS):
                self._flush()
        except OSError as error:  # the system reports a failed write-back only once
            self._failure = error

    def _stop(self) -> None:
        self._done.set()
        self._flusher.join()

    def sync(self) -> None:
        self._stop()
        if self._failure:
            raise self._failure
        self._flush()
        with ThreadPoolExecutor(_SYNC_THREADS) as pool:  # the system then commits them in groups
            list(pool.map(_sync_file, self._closed))
        for folder, _, _ in os.walk(self.root):
            _sync_folder(Path(folder))

    def close(self) -> None:
        self._stop()
        for file in self._files:
            file.close()


def _sync_file(path: Path) -> None:
    with path.open("rb", buffering=0) as file:
        os.fsync(file.fileno())


def _sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    with suppress(OSError):  # not every file system can
        os.fsync(descriptor)
    os.close(descriptor)


def check_replaceable(output: Path, force: bool) -> None:
    if os.path.lexists(output) and not force:
        raise InputError(f"{output} already exists. Choose another name, or pass --force.")


@contextmanager
def staged(output: Path, force: bool) -> Iterator[Staging]:
    """Make a file or a folder appear whole, or not at all."""
    check_replaceable(output, force)
    with ExitStack() as stack:
        try:
            output.parent.mkdir(parents=True, exist_ok=True)
            prefix = f".{output.name[:64]}.avgtasks-partial-"
            scratch = stack.enter_context(owned_folder(output.parent, prefix))
        except OSError as error:
            raise InputError(
                f"{output} cannot be written: {error.strerror}. Choose another folder."
            ) from None
        staging = Staging(scratch / "new")
        stack.callback(staging.close)
        try:
            yield staging
            staging.sync()
            _publish(staging.root, output, force)
        except OSError as error:
            raise AvgtasksError(
                f"{output} was not written: {error}. Check the disk, then run again."
            ) from error


def _publish(new: Path, output: Path, force: bool) -> None:
    if not force:
        with suppress(OSError):  # a link cannot replace; folders and some file systems have none
            os.link(new, output)
            new.unlink()
    if new.exists():
        check_replaceable(output, force)
        if new.is_dir() and os.path.lexists(output):
            # A folder cannot be renamed over another. No sweep removes the old one's name.
            old = output.with_name(f"{output.name}.replaced-{new.parent.name[-8:]}")
            output.rename(old)
            new.rename(output)
            shutil.rmtree(old.rename(new), ignore_errors=True)
        else:
            new.replace(output)
    _sync_folder(output.parent)

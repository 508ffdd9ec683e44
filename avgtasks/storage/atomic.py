"""Writing a file or a folder so that it appears whole or not at all."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from avgtasks.errors import AvgtasksError, InputError
from avgtasks.storage.scratch import owned_folder

# Writes some bytes at an offset.
Write = Callable[[int, memoryview], None]
# Takes the new file or folder, and raises unless it may replace the output. If the output is a
# folder, it returns the files in it that are to be removed.
FindReplaced = Callable[[Path], list[Path]]
_FLUSH_EVERY_SECONDS = 0.1
_SYNC_THREADS = 8
# This much of the output's name goes into the temporary folder's, which must fit in 255 bytes.
_NAME_CHARACTERS = 48
# os.posix_fallocate would write every block on a file system that lacks the call.
_fallocate = getattr(ctypes.CDLL(None), "fallocate64", None)


class OutputFile:
    """A new file that several threads can write at any offset."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)

    def allocate(self, size: int) -> None:
        """Reserve disk space if the system can, so that a flush does not hold up the writers."""
        if _fallocate:
            _fallocate(self.descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))

    def write(self, offset: int, data: memoryview) -> None:
        while (count := os.pwrite(self.descriptor, data, offset)) < len(data):
            offset, data = offset + count, data[count:]

    def writer_at(self, start: int) -> Write:
        """Return a function that writes at offsets counted from `start`."""
        return lambda offset, data: self.write(start + offset, data)

    def fill(self, offset: int, buffer: memoryview) -> None:
        """Read back what was written."""
        os.preadv(self.descriptor, [buffer], offset)

    def close(self) -> None:
        os.close(self.descriptor)


class Staging:
    """An output under a temporary name. It is flushed as it grows, so the last fsync is short."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._files: list[OutputFile] = []
        self._closed: list[Path] = []
        self._failure: OSError | None = None
        self._done = threading.Event()
        self._flusher = threading.Thread(target=self._keep_flushing, daemon=True)
        self._flusher.start()

    def create(self, name: str = "") -> OutputFile:
        """Create a file in the output folder, or without a name the output file itself."""
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        self._files.append(file := OutputFile(path))
        return file

    @contextmanager
    def create_briefly(self, name: str) -> Iterator[OutputFile]:
        """Create a file in the output folder, and close it on leaving, to save descriptors."""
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
        """Make everything durable. Raise if any write has failed, even in the background."""
        self._stop()
        if self._failure:
            raise self._failure
        self._flush()
        # The system commits syncs that come together in one go, which is much faster.
        with ThreadPoolExecutor(_SYNC_THREADS) as pool:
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
    with suppress(OSError):  # some file systems cannot sync a folder
        os.fsync(descriptor)
    os.close(descriptor)


def files_below(folder: Path) -> Iterator[Path]:
    """Yield the relative path of each file and link below a folder. Links are not followed."""
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        yield from (Path(parent, name).relative_to(folder) for name in (*files, *links))


def check_free(output: Path) -> None:
    """Raise if anything is at the output's path, even a broken link."""
    if os.path.lexists(output):
        raise InputError(
            f"{output} already exists. Choose another name, or pass --force if it is an earlier "
            "result."
        )


@contextmanager
def staged(output: Path, find_replaced: FindReplaced | None = None) -> Iterator[Staging]:
    """Yield a place to write a file or a folder, and move it to `output` if all goes well.

    Without `find_replaced`, the output must not exist yet.
    """
    if find_replaced is None:
        check_free(output)
    place = Path(os.path.realpath(output))  # `.` has no name
    with ExitStack() as stack:
        try:
            place.parent.mkdir(parents=True, exist_ok=True)
            prefix = f".{place.name[:_NAME_CHARACTERS]}.avgtasks-partial-"
            scratch = stack.enter_context(owned_folder(place.parent, prefix))
        except OSError as error:
            raise InputError(
                f"{output} cannot be written: {error.strerror}. Choose another folder."
            ) from None
        staging = Staging(scratch / "new")
        stack.callback(staging.close)
        try:
            yield staging
            staging.sync()
            if find_replaced and os.path.lexists(output):
                _replace(place, staging.root, find_replaced(staging.root), scratch / "old")
            else:
                _create(place, staging.root)
            _sync_folder(place.parent)
        except OSError as error:
            raise AvgtasksError(
                f"{output} was not written: {error}. Check the disk, then run again."
            ) from error


def _create(output: Path, new: Path) -> None:
    """Move a new file or folder to the output's path, where nothing may be."""
    try:
        os.link(new, output)  # unlike a rename, it never replaces
    except OSError:  # folders, and some file systems, have no links
        check_free(output)
        new.rename(output)


def _replace(output: Path, new: Path, replaced: list[Path], trash: Path) -> None:
    """Put a new file or folder in the output's place. A folder's old files go into `trash`."""
    if not new.is_dir():
        new.replace(output)
        return
    old_folders = {parent for name in replaced for parent in name.parents}
    old = {*replaced, *old_folders}
    holds_nothing_else = all(path.relative_to(output) in old for path in output.rglob("*"))
    if holds_nothing_else:
        _rename_all([(output, trash), (new, output)])
        return
    # The folder holds other files, which never move. All of the old files leave before any new one
    # comes, so that a kill leaves no mix of two results.
    leaving = sorted(replaced, key=_hidden_then_by_size(output), reverse=True)
    coming = sorted(files_below(new), key=_hidden_then_by_size(new))
    _rename_all(
        [(output / name, trash / name) for name in leaving]
        + [(new / name, output / name) for name in coming]
    )
    for name in sorted(old_folders, reverse=True):
        with suppress(OSError):  # it is not empty
            (output / name).rmdir()
    for folder in {(output / name).parent for name in coming}:
        _sync_folder(folder)


def _hidden_then_by_size(folder: Path) -> Callable[[Path], tuple[bool, int]]:
    """Return the sort key by which files come into a folder. They leave in the reverse order.

    The manifest is hidden and comes first, so it lists whatever a kill leaves. The weights are
    largest and come last, so an unfinished result cannot be loaded.
    """
    return lambda name: (not str(name).startswith("."), (folder / name).stat().st_size)


def _rename_all(renames: list[tuple[Path, Path]]) -> None:
    """Rename each source to its target. After a failure or Ctrl-C, undo them all."""
    with ExitStack() as undo:
        for source, target in renames:
            target.parent.mkdir(parents=True, exist_ok=True)
            undo.callback(_undo_rename, source, target)
            source.rename(target)
        undo.pop_all()


def _undo_rename(source: Path, target: Path) -> None:
    if not source.exists():
        target.rename(source)

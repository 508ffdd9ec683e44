"""The checkpoints that one run has indexed, kept open from one stage to the next."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from avgtasks import storage
from avgtasks.discovery.series import OPENING_THREADS
from avgtasks.engine.digests import tensors_in
from avgtasks.engine.states import as_checkpoint
from avgtasks.errors import ChangedError, InputError, NoWeightsError
from avgtasks.formats import opening
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.formats.ziparchive import ZipReader
from avgtasks.records import Ref
from avgtasks.storage.disk import FileSource
from avgtasks.storage.scratch import entries_folder
from avgtasks.storage.source import Folder, Source


class OpenCheckpoints:
    """The checkpoints that one job has indexed.

    `open_uri` finds a URI's files, and `discard` drops the downloads of a file or a folder.
    """

    def __init__(
        self, open_uri: storage.OpenUri, discard: Callable[[str], None] | None = None
    ) -> None:
        self.open_uri, self._discard = open_uri, discard
        self._by_uri: dict[str, Checkpoint] = {}
        # The stamp here of each checkpoint that was chosen on another mount of its disk.
        self._local_stamps: dict[str | None, str | None] = {}

    def open(self, uri: str, locate: Callable[[], Source | Folder] | None = None) -> Checkpoint:
        """Index a checkpoint as it is now. `locate` saves looking up a URI that was just listed."""
        item = locate() if locate else self.open_uri(uri)
        try:
            checkpoint = opening.open_checkpoint(item)
        except InputError as error:
            # A bad download can look like any format.
            if self._discard and not isinstance(error, NoWeightsError):
                self._discard(item.name)
            raise
        self._by_uri[uri] = checkpoint
        return checkpoint

    def add(self, item: object, name: str = "") -> Checkpoint:
        """Open a path, a URI or a state dict as one checkpoint. `name` is for a state dict."""
        if isinstance(item, str | os.PathLike):
            known = self._by_uri.get(uri := os.fspath(item))
            checkpoint = known if known and not known.sources else self.open(uri)
        elif isinstance(item, Mapping):
            checkpoint = as_checkpoint(item, name)
            if not tensors_in(checkpoint.sections[()]):
                raise InputError(f"{name} holds no tensors. Pass a model's state_dict().")
        else:
            remedy = (
                "Pass its state_dict()." if hasattr(item, "state_dict") else "Pass one of those."
            )
            raise InputError(
                f"A {type(item).__name__} is neither a path nor a state dict. {remedy}"
            )
        self._by_uri[checkpoint.name] = checkpoint
        return checkpoint

    def is_open(self, ref: Ref) -> bool:
        """Whether the checkpoint is open, sound and unchanged since it was chosen."""
        checkpoint = self._by_uri.get(ref.uri)
        expected = self._local_stamps.get(ref.stamp, ref.stamp)
        if checkpoint is None or stamp_of(checkpoint) != expected:
            return False
        return not any(source.spoiled for source in checkpoint.sources)

    def chosen(self, ref: Ref) -> Checkpoint:
        """The checkpoint as it was when it was chosen."""
        checkpoint = self._by_uri[ref.uri] if self.is_open(ref) else self.open(ref.uri)
        if ref.stamp and not self.is_open(ref):
            if ref.signature and ref.signature == signature_of(checkpoint):
                self._local_stamps[ref.stamp] = checkpoint.stamp
            elif ref.stamp != checkpoint.stamp:
                raise ChangedError.of(ref.uri)
        return checkpoint

    def all_chosen(self, refs: Sequence[Ref]) -> list[Checkpoint]:
        if all(map(self.is_open, refs)):
            return [self._by_uri[ref.uri] for ref in refs]
        with ThreadPoolExecutor(OPENING_THREADS) as pool:
            return list(pool.map(self.chosen, refs))

    def clear(self) -> None:
        self._by_uri.clear()


# Configs and indexes are smaller than this.
_SMALL_BYTES = 2**20
_SAMPLES, _SAMPLE_BYTES = 16, 4096


def stamp_of(checkpoint: Checkpoint) -> str | None:
    """Return what changes when a checkpoint's files do. A state dict has no files."""
    return checkpoint.stamp if checkpoint.sources else None


def signature_of(checkpoint: Checkpoint) -> str | None:
    """A hash that two checkpoints share only if they are the same. None unless it is on disk."""
    files = [source for source in checkpoint.sources if isinstance(source, FileSource)]
    if len(files) < len(checkpoint.sources):
        return None
    described = [sorted(checkpoint.parts), *map(_describe, files)]
    signature = hashlib.sha256(repr(described).encode()).hexdigest()
    return None if _was_touched(checkpoint, signature) else signature


def _describe(file: FileSource) -> object:
    if file.size <= _SMALL_BYTES:
        return hashlib.sha256(file.read(0, file.size)).hexdigest()
    if file.read(0, 4) == b"PK\3\4" and (archive := ZipReader(file)).has_crcs:
        return int(file.saved_at or 0), archive.directory()
    # Nothing in the file vouches for its bytes, so only the change time, which no one can set,
    # shows an overwrite. The samples tell apart two files that were written at one moment.
    status = os.stat(file.path)
    file.check_unchanged()
    starts = [(file.size - _SAMPLE_BYTES) * at // (_SAMPLES - 1) for at in range(_SAMPLES)]
    samples = hashlib.sha256(b"".join(file.read(start, _SAMPLE_BYTES) for start in starts))
    return file.size, status.st_mtime_ns, status.st_ctime_ns, samples.hexdigest()


def _was_touched(checkpoint: Checkpoint, signature: str) -> bool:
    """Whether this machine has seen it change in place, though its checksums say otherwise."""
    key = hashlib.sha256(repr((checkpoint.name, signature)).encode()).hexdigest()
    memo = entries_folder() / f"{key}.stamp"
    with suppress(OSError):
        return memo.read_text() != checkpoint.stamp
    with suppress(OSError):
        memo.parent.mkdir(parents=True, exist_ok=True)
        memo.write_text(checkpoint.stamp or "")
    return False

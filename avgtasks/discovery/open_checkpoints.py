"""The checkpoints that one job has indexed, and how it tells that their files are unchanged.

A stamp is the version of a checkpoint's files as this machine sees them. A signature does the same
job for files on disk, but is equal on every machine that mounts the disk.
"""

import hashlib
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from avgtasks import storage
from avgtasks.discovery.series import OPENING_THREADS
from avgtasks.engine.digests import tensors_in
from avgtasks.engine.states import as_checkpoint
from avgtasks.errors import ChangedError, InputError, NoWeightsError
from avgtasks.formats import opening
from avgtasks.formats.checkpoint import Checkpoint, Opener
from avgtasks.formats.ziparchive import ZipReader
from avgtasks.records import Ref
from avgtasks.storage.disk import FileSource
from avgtasks.storage.failures import MissingError
from avgtasks.storage.scratch import entries_folder
from avgtasks.storage.source import Folder, Source
from avgtasks.utils.hashing import hash_of

# A file up to this size, such as a config or an index, is hashed whole.
_SMALL_BYTES = 2**20
# Of a larger file without checksums, this many evenly spread pieces are hashed.
_SAMPLES, _SAMPLE_BYTES = 16, 4096
_ZIP_MAGIC = b"PK\3\4"


class OpenCheckpoints:
    """The checkpoints that one job has indexed, kept open from one stage to the next.

    `open_uri` finds a URI's files, and `discard` drops the downloads of a file or a folder.
    """

    def __init__(
        self, open_uri: storage.OpenUri, discard: Callable[[str], None] | None = None
    ) -> None:
        self.open_uri, self._discard = open_uri, discard
        self._by_uri: dict[str, Checkpoint] = {}
        # The stamp here of each checkpoint that was chosen on another mount of its disk.
        self._local_stamps: dict[str | None, str | None] = {}
        self._held: list[Source] = []

    def open(
        self,
        uri: str,
        locate: Callable[[], Source | Folder] | None = None,
        without: Collection[str] = (),
    ) -> Checkpoint:
        """Index a checkpoint as it is now, `without` some paths in its folder.

        `locate` saves looking up a URI that was just listed.
        """
        item = locate() if locate else self.open_uri(uri)
        try:
            checkpoint = opening.open_checkpoint(item, without)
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
            uri = os.fspath(item)
            known = self._by_uri.get(uri)
            # A state dict that was added earlier is found by its name, and has no files to open.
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
        """Return a ref's checkpoint. Raise if its files have changed since it was chosen."""
        if self.is_open(ref):
            return self._by_uri[ref.uri]
        checkpoint = self.open(ref.uri, without=ref.without)
        if ref.stamp and not self.is_open(ref):
            if ref.signature and ref.signature == signature_of(checkpoint):
                self._local_stamps[ref.stamp] = checkpoint.stamp
            elif ref.stamp != checkpoint.stamp:
                raise ChangedError.of(ref.uri)
        return checkpoint

    def all_chosen(self, refs: Sequence[Ref]) -> list[Checkpoint]:
        """Return the checkpoints of several refs, opening them in parallel if need be."""
        if all(map(self.is_open, refs)):
            return [self._by_uri[ref.uri] for ref in refs]
        with ThreadPoolExecutor(OPENING_THREADS) as pool:
            return list(pool.map(self.chosen, refs))

    def hold(self, checkpoints: Iterable[Checkpoint]) -> None:
        """Keep checkpoints' files on a disk open until `clear`, as a trainer may delete them."""
        for checkpoint in checkpoints:
            files = list(checkpoint.sources)
            if any(isinstance(file, FileSource) for file in files):
                others = {**checkpoint.sidecars, **checkpoint.training_state}
                files += [open_file() for open_file in others.values()]
            for file in files:
                file.hold()
            self._held += files

    def is_deleted(self, ref: Ref) -> bool:
        """Whether the weights of a checkpoint that was chosen are no longer there."""
        try:
            opening.open_checkpoint(self.open_uri(ref.uri), ref.without)
        except (MissingError, FileNotFoundError, NoWeightsError):
            return True
        return False

    def clear(self) -> None:
        self._by_uri.clear()
        self._held.clear()


def stamp_of(checkpoint: Checkpoint) -> str | None:
    """Return what changes when a checkpoint's files do. A state dict has no files."""
    return checkpoint.stamp if checkpoint.sources else None


def signature_of(checkpoint: Checkpoint) -> str | None:
    """Return a hash that only copies of one checkpoint share, or None if there is none.

    Only a checkpoint on disk has one.
    """
    files = [source for source in checkpoint.sources if isinstance(source, FileSource)]
    if len(files) < len(checkpoint.sources):
        return None
    described = [sorted(checkpoint.parts), *map(_describe, files)]
    signature = hash_of(described)
    return None if _changed_in_place(checkpoint, signature) else signature


def hash_of_small_files(sidecars: Iterable[Mapping[str, Opener]]) -> str | None:
    """Return what changes with some checkpoints' configs and tokenizers, if they have any."""
    described = []
    for files in sidecars:
        for path, open_file in sorted(files.items()):
            file = open_file()
            if file.version and not isinstance(file, FileSource):  # no need to download it
                described.append((path, file.version))
            else:
                described.append((path, hashlib.sha256(file.read(0, file.size)).hexdigest()))
    return hash_of(described) if described else None


def _describe(file: FileSource) -> object:
    """Return what identifies a file's contents, without reading all of a large one."""
    if file.size <= _SMALL_BYTES:
        return hashlib.sha256(file.read(0, file.size)).hexdigest()
    is_zip = file.read(0, len(_ZIP_MAGIC)) == _ZIP_MAGIC
    if is_zip and (archive := ZipReader(file)).has_crcs:
        return int(file.saved_at or 0), archive.directory()
    # The file has no checksums, so only its change time, which no one can set, shows an
    # overwrite. The samples tell apart two files that were written at one moment.
    status = file.status
    file.check_unchanged()
    starts = [(file.size - _SAMPLE_BYTES) * at // (_SAMPLES - 1) for at in range(_SAMPLES)]
    samples = hashlib.sha256(b"".join(file.read(start, _SAMPLE_BYTES) for start in starts))
    return file.size, status.st_mtime_ns, status.st_ctime_ns, samples.hexdigest()


def _changed_in_place(checkpoint: Checkpoint, signature: str) -> bool:
    """Whether this machine has seen the checkpoint with this signature and another stamp.

    The first stamp that is seen is recorded in the cache folder.
    """
    key = hash_of((checkpoint.name, signature))
    stamp_file = entries_folder() / f"{key}.stamp"
    with suppress(OSError):
        return stamp_file.read_text() != checkpoint.stamp
    with suppress(OSError):
        stamp_file.parent.mkdir(parents=True, exist_ok=True)
        stamp_file.write_text(checkpoint.stamp or "")
    return False

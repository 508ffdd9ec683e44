"""The checkpoints that one run has indexed, kept open from one stage to the next."""

import hashlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from avgtasks.discovery.selection import from_one_run
from avgtasks.discovery.series import OPENING_THREADS
from avgtasks.engine.base_alignment import base_weights
from avgtasks.engine.lora.applied import full_models
from avgtasks.engine.merge import Statistics, plan_merge
from avgtasks.engine.names import weights_of
from avgtasks.engine.parts import one_model
from avgtasks.engine.plan import Plan
from avgtasks.errors import ChangedError, InputError, NoWeightsError
from avgtasks.formats import opening
from avgtasks.formats.checkpoint import Checkpoint, Weight
from avgtasks.formats.ziparchive import ZipReader
from avgtasks.records import Ref, Selection
from avgtasks.settings.options import Options
from avgtasks.storage import downloads
from avgtasks.storage.disk import FileSource
from avgtasks.storage.source import Folder, Source


class OpenCheckpoints:
    """`open_uri` finds a URI's files, and `discard` drops the downloads of a file or folder."""

    def __init__(
        self, open_uri: Callable[[str], Source | Folder], discard: Callable[[str], None]
    ) -> None:
        self._open_uri, self._discard = open_uri, discard
        self._by_uri: dict[str, Checkpoint] = {}
        # The stamp here of each checkpoint that was chosen on another mount of its disk.
        self._local_stamps: dict[str | None, str | None] = {}
        self._statistics = Statistics()

    def open(self, uri: str, locate: Callable[[], Source | Folder] | None = None) -> Checkpoint:
        """Index a checkpoint as it is now. `locate` saves looking up a URI that was just listed."""
        item = locate() if locate else self._open_uri(uri)
        try:
            checkpoint = opening.open_checkpoint(item)
        except InputError as error:
            if not isinstance(error, NoWeightsError):  # a bad download can look like any format
                self._discard(item.name)
            raise
        self._by_uri[uri] = checkpoint
        return checkpoint

    def is_open(self, ref: Ref) -> bool:
        """Whether the checkpoint is open, sound and unchanged since it was chosen."""
        checkpoint = self._by_uri.get(ref.uri)
        if checkpoint is None or checkpoint.stamp != self._local_stamps.get(ref.stamp, ref.stamp):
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
        with ThreadPoolExecutor(OPENING_THREADS) as pool:
            return list(pool.map(self.chosen, refs))

    def weights(self, selection: Selection, section: str | None) -> list[dict[str, Weight]]:
        """What a digest covers, for each of the selection's checkpoints and then for its base."""
        found = [weights_of(each, section) for each in self.all_chosen(selection.checkpoints)]
        if selection.base:
            found.append(base_weights(self.chosen(selection.base), section))
        return found

    def model(self, selection: Selection, ref: Ref, section: str | None) -> Checkpoint:
        """A chosen checkpoint; or with a base, the full model that an adapter stands for."""
        if selection.base is None:
            return self.chosen(ref)
        inputs, base = self.all_chosen((*selection.checkpoints, ref)), self.chosen(selection.base)
        return full_models(inputs, base, section, self._statistics)[0][-1]

    def template(self, selection: Selection, section: str | None) -> Checkpoint:
        """The checkpoint that gives the result its layout, config and tokenizer."""
        return self.model(selection, selection.checkpoints[-1], section)

    def plan(self, selection: Selection, options: Options) -> Plan:
        """The checked plan for merging a selection's checkpoints by their weights."""
        refs = selection.checkpoints
        plan = plan_merge(
            self.all_chosen(refs),
            [ref.weight for ref in refs],
            options,
            from_one_run(refs),
            selection.merge,
            self.chosen(selection.base) if selection.base else None,
            self._statistics,
        )
        one_model(plan)  # raises for shards, and for two copies of a model
        return plan

    def clear(self) -> None:
        self._by_uri.clear()
        self._statistics = Statistics()


# Configs and indexes are smaller than this.
_SMALL_BYTES = 2**20
_SAMPLES, _SAMPLE_BYTES = 16, 4096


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
    memo = downloads.entries_folder() / f"{key}.stamp"
    with suppress(OSError):
        return memo.read_text() != checkpoint.stamp
    with suppress(OSError):
        memo.parent.mkdir(parents=True, exist_ok=True)
        memo.write_text(checkpoint.stamp or "")
    return False

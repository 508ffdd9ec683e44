"""Recognising a checkpoint on another mount of its disk, without reading its weights.

The mount point, the inode and perhaps the change time differ there. The size and the modification
time do not, but they also survive an overwrite, so each file needs one more witness.
"""

import hashlib
import os
from contextlib import suppress

from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.formats.ziparchive import ZipReader
from avgtasks.storage import cache
from avgtasks.storage.disk import FileSource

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
    memo = cache.entries_folder() / f"{key}.stamp"
    with suppress(OSError):
        return memo.read_text() != checkpoint.stamp
    with suppress(OSError):
        memo.parent.mkdir(parents=True, exist_ok=True)
        memo.write_text(checkpoint.stamp or "")
    return False

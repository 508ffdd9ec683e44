"""The fetch stage: downloading the chosen checkpoints' weights, and taking their digests."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from avgtasks.engine.digests import Digests, tensors_in
from avgtasks.engine.loop import Pass
from avgtasks.formats.checkpoint import Weight
from avgtasks.formats.tensors import expect
from avgtasks.pipeline.session import Session
from avgtasks.records import Ref, Selection
from avgtasks.storage.downloads import missing_bytes
from avgtasks.storage.scratch import entries_folder, require_space
from avgtasks.utils.hashing import hash_of
from avgtasks.utils.progress import status

# A remembered digest of another length was cut short by a crash.
_DIGEST_LENGTH = len("sha256:") + 64
# The result is written once, and once more when it is exported or read back.
_COPIES_OF_RESULT = 2


def fetch(session: Session, section: str | None, selection: Selection, wait: bool) -> Selection:
    """Start the downloads. With `wait`, also finish them, verify them and take the digests."""
    selection = selection.map_refs(lambda ref: _with_known_digest(ref, section))
    with status("Fetching checkpoints"), session.downloading():
        by_input = [tensors_in(each) for each in session.workspace.weights(selection, section)]
        tensors = [tensor for named in by_input for tensor in named.values()]
        to_download = missing_bytes(extent for tensor in tensors for extent in tensor.extents())
        newest_and_base = by_input[len(selection.checkpoints) - 1 :]
        sizes = [sum(tensor.nbytes for tensor in named.values()) for named in newest_and_base]
        to_write = _COPIES_OF_RESULT * max(sizes)
        require_space(
            session.scratch.path(), to_download + to_write, "for the checkpoints and their average"
        )
        expect(tensors)
        return with_digests(session, section, selection, Digests()) if wait else selection


def with_digests(
    session: Session, section: str | None, selection: Selection, digests: Digests
) -> Selection:
    """Return the selection with every input's digest. Only what `digests` lacks is read."""

    def complete(ref: Ref, weights: dict[str, Weight]) -> Ref:
        if ref.digest:
            return ref
        digest = digests.of(weights)
        session.workspace.chosen(ref).check_unchanged()
        if ref.stamp:
            with suppress(OSError):
                entries_folder().mkdir(parents=True, exist_ok=True)
                _digest_file(ref, section).write_text(digest)
        return dataclasses.replace(ref, digest=digest)

    refs, weights = selection.with_base, session.workspace.weights(selection, section)
    with ThreadPoolExecutor(Pass().threads) as pool:
        completed = dict(zip(refs, pool.map(complete, refs, weights), strict=True))
    return selection.map_refs(completed.__getitem__)


def _digest_file(ref: Ref, section: str | None) -> Path:
    """Return the file in this machine's cache that remembers a checkpoint's digest."""
    key = hash_of((ref.uri, ref.stamp, section))
    return entries_folder() / f"{key}.digest"


def _with_known_digest(ref: Ref, section: str | None) -> Ref:
    """Return a ref with the digest that an earlier run took, which makes a rolling window cheap.

    That is safe only if checksums guard the bytes. Otherwise the digest must be taken from the very
    bytes that are read.
    """
    if not ref.verified:
        return ref
    with suppress(OSError):
        digest = _digest_file(ref, section).read_text()
        if len(digest) == _DIGEST_LENGTH:
            return dataclasses.replace(ref, digest=digest)
    return ref

"""Fetch: bringing the chosen checkpoints' weights here, and taking their digests."""

import dataclasses
import hashlib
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
from avgtasks.utils.progress import status

_DIGEST_LENGTH = len("sha256:") + 64


def fetch(session: Session, section: str | None, selection: Selection, wait: bool) -> Selection:
    """Start the downloads. With `wait`, also finish them, verify them and take the digests."""
    selection = selection.map_refs(lambda ref: _with_known_digest(ref, section))
    with status("Fetching checkpoints"), session.downloading():
        by_input = [tensors_in(each) for each in session.checkpoints.weights(selection, section)]
        tensors = [tensor for named in by_input for tensor in named.values()]
        to_download = missing_bytes(extent for tensor in tensors for extent in tensor.extents())
        # The result is written once, and once more when it is exported or read back.
        newest_and_base = by_input[len(selection.checkpoints) - 1 :]
        to_write = 2 * max(sum(t.nbytes for t in named.values()) for named in newest_and_base)
        require_space(
            session.scratch.path(), to_download + to_write, "for the checkpoints and their average"
        )
        expect(tensors)
        return with_digests(session, section, selection, Digests()) if wait else selection


def with_digests(
    session: Session, section: str | None, selection: Selection, digests: Digests
) -> Selection:
    """Hash, and check, whatever an earlier pass has not."""

    def complete(ref: Ref, weights: dict[str, Weight]) -> Ref:
        if ref.digest:
            return ref
        digest = digests.of(weights)
        session.checkpoints.chosen(ref).check_unchanged()
        if ref.stamp:
            with suppress(OSError):
                entries_folder().mkdir(parents=True, exist_ok=True)
                _memo(ref, section).write_text(digest)
        return dataclasses.replace(ref, digest=digest)

    refs, weights = selection.with_base, session.checkpoints.weights(selection, section)
    with ThreadPoolExecutor(Pass().threads) as pool:
        completed = dict(zip(refs, pool.map(complete, refs, weights), strict=True))
    return selection.map_refs(completed.__getitem__)


def _memo(ref: Ref, section: str | None) -> Path:
    key = hashlib.sha256(repr((ref.uri, ref.stamp, section)).encode()).hexdigest()
    return entries_folder() / f"{key}.digest"


def _with_known_digest(ref: Ref, section: str | None) -> Ref:
    """The checkpoint with the digest that an earlier run took, so that a rolling window is cheap.

    Only where checksums guard the bytes; otherwise the digest must be of those that are read.
    """
    with suppress(OSError):
        if ref.verified and len(digest := _memo(ref, section).read_text()) == _DIGEST_LENGTH:
            return dataclasses.replace(ref, digest=digest)
    return ref

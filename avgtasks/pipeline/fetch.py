"""The fetch stage: downloading the chosen checkpoints' weights, and taking their digests."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from avgtasks.core.search import FOR_A_SEARCH
from avgtasks.engine.digests import Digests, tensors_in
from avgtasks.engine.loop import Pass
from avgtasks.formats.checkpoint import Weight
from avgtasks.formats.tensors import StoredTensor, expect, keep_on_disk, remote_ranges
from avgtasks.pipeline.session import Session
from avgtasks.recipe.stage_config import AverageConfig
from avgtasks.records import Ref, Selection
from avgtasks.storage.scratch import cache_bound, entries_folder, require_space
from avgtasks.utils.hashing import hash_of
from avgtasks.utils.progress import status

# A remembered digest of another length was cut short by a crash.
_DIGEST_LENGTH = len("sha256:") + 64


def fetch(session: Session, config: AverageConfig, selection: Selection, wait: bool) -> Selection:
    """Start the downloads. With `wait`, also finish them, verify them and take the digests."""
    section = config.average.section
    selection = selection.map_refs(lambda ref: _with_known_digest(ref, section))
    with status("Fetching checkpoints"), session.downloading():
        by_input = [tensors_in(each) for each in session.workspace.weights(selection, section)]
        tensors = [tensor for named in by_input for tensor in named.values()]
        newest_and_base = by_input[len(selection.checkpoints) - 1 :]
        result_bytes = max(sum(t.nbytes for t in named.values()) for named in newest_and_base)
        searches, newest = config.settings.uses_evaluator, selection.checkpoints[-1]
        # An export, or a search's candidate, is written beside the result.
        if searches or config.model.factory or session.workspace.chosen(newest).config:
            result_bytes *= 2
        _require_space(session, tensors, result_bytes, searches)
        if searches:
            keep_on_disk(tensors, FOR_A_SEARCH)
        else:
            expect(tensors)
        return with_digests(session, section, selection, Digests()) if wait else selection


def _require_space(
    session: Session, tensors: list[StoredTensor], result_bytes: int, searches: bool
) -> None:
    """Raise if the disk cannot hold the result, and as much of the inputs as will be kept."""
    missing = {file: file.missing_bytes(ranges) for file, ranges in remote_ranges(tensors).items()}
    if searches:
        needed, purpose = sum(missing.values()) + result_bytes, FOR_A_SEARCH
    else:
        whole = sum(size for file, size in missing.items() if not file.can_stream)
        cached = min(sum(missing.values()) - whole, int(cache_bound()))
        needed = whole + cached + result_bytes
        purpose = "for the average and the download cache, which AVGTASKS_CACHE_GB bounds"
    require_space(session.scratch.path(), needed, purpose)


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

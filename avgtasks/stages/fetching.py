"""Validate and fetch: checking the chosen checkpoints, and bringing their weights here."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from avgtasks.engine.digests import Digests, tensors_in
from avgtasks.engine.loop import Pass
from avgtasks.engine.lora import plan_average
from avgtasks.engine.names import weights_of
from avgtasks.engine.plan import Plan
from avgtasks.formats.checkpoint import Checkpoint, Weight
from avgtasks.formats.tensors import expect
from avgtasks.progress import status
from avgtasks.recipe import Recipe
from avgtasks.records import Ref, Selection
from avgtasks.tracking import artifacts, cache

_OPENING_THREADS = 4


def open_all(refs: Sequence[Ref]) -> list[Checkpoint]:
    with ThreadPoolExecutor(_OPENING_THREADS) as pool:
        return list(pool.map(artifacts.open_ref, refs))


def from_one_run(refs: Sequence[Ref]) -> bool:
    return len({ref.run_id for ref in refs}) == 1 and refs[0].run_id is not None


def plan_for(recipe: Recipe, refs: Sequence[Ref]) -> Plan:
    weights = [ref.weight for ref in refs] if any(ref.weight for ref in refs) else [1.0] * len(refs)
    plan = plan_average(open_all(refs), weights, recipe.average.options, from_one_run(refs))
    plan.require_one_model()
    return plan


def validate(recipe: Recipe, selection: Selection) -> Selection:
    with artifacts.reading():
        plan = plan_for(recipe, selection.checkpoints)
    notices = plan.notices
    if unverified := sum(not ref.verified for ref in selection.checkpoints):
        notices.append(f"{unverified} inputs have no checksums, so their bytes are unverified.")
    return noted(selection, *notices)


def noted(selection: Selection, *notices: str) -> Selection:
    return dataclasses.replace(selection, notices=tuple(dict.fromkeys(selection.notices + notices)))


def named_weights(recipe: Recipe, ref: Ref) -> Mapping[str, Weight]:
    return weights_of(artifacts.open_ref(ref), recipe.average.section)


def fetch(recipe: Recipe, selection: Selection, wait: bool) -> Selection:
    refs = [recall_digest(recipe, ref) for ref in selection.checkpoints]
    with status("Fetching checkpoints"), artifacts.reading():
        open_all(refs)
        each = [tensors_in(named_weights(recipe, ref)) for ref in refs]
        tensors = [tensor for own in each for tensor in own.values()]
        # The result is written once, and once more when it is exported or read back.
        artifacts.require_room(tensors, also=2 * sum(t.nbytes for t in each[-1].values()))
        expect(tensors)
        if wait:
            refs = with_digests(recipe, refs, Digests())
    return dataclasses.replace(selection, checkpoints=tuple(refs))


def with_digests(recipe: Recipe, refs: Sequence[Ref], digests: Digests) -> list[Ref]:
    """Hash, and check, whatever an earlier pass has not."""

    def complete(ref: Ref) -> Ref:
        if ref.digest:
            return ref
        digest = digests.of(named_weights(recipe, ref))
        artifacts.open_ref(ref).check_unchanged()
        if ref.stamp:
            with suppress(OSError):
                _memo(recipe, ref).parent.mkdir(parents=True, exist_ok=True)
                _memo(recipe, ref).write_text(digest)
        return dataclasses.replace(ref, digest=digest)

    with ThreadPoolExecutor(Pass().threads) as pool:
        return list(pool.map(complete, refs))


def _memo(recipe: Recipe, ref: Ref) -> Path:
    key = hashlib.sha256(repr((ref.uri, ref.stamp, recipe.average.section)).encode()).hexdigest()
    return cache.entries_folder() / f"{key}.digest"


def recall_digest(recipe: Recipe, ref: Ref) -> Ref:
    """A rolling window hashes each checkpoint once.

    Only where checksums guard the bytes; otherwise the digest must be of those that are read.
    """
    with suppress(OSError):
        if ref.verified and len(digest := _memo(recipe, ref).read_text()) == len("sha256:") + 64:
            return dataclasses.replace(ref, digest=digest)
    return ref

"""Discover: from a recipe's source to the checkpoints that it means, and why not the others."""

import dataclasses
import json
import os
from collections.abc import Sequence

import tenacity

from avgtasks import storage
from avgtasks.discovery.choosing import Choice, Request, choose
from avgtasks.discovery.exclusions import open_base
from avgtasks.discovery.open_checkpoints import signature_of
from avgtasks.discovery.selection import weighted
from avgtasks.discovery.series import Listed
from avgtasks.errors import ChangedError
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.pipeline.discover.pool import Pool
from avgtasks.pipeline.discover.runs import why_empty
from avgtasks.pipeline.discover.shortage import shortage
from avgtasks.pipeline.session import Session
from avgtasks.recipe import AverageSection, Select, SourceSection
from avgtasks.recipe.stage_config import AverageConfig
from avgtasks.records import ConsideredRun, Ref, Selection, Skipped
from avgtasks.settings.merge import METHODS, numbers_after_ranking
from avgtasks.settings.options import Weighting, parse_weights
from avgtasks.storage.failures import MissingError
from avgtasks.utils import limits
from avgtasks.utils.progress import status

_LISTINGS = 3
_SCALING_KEYS = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")


def discover(session: Session, config: AverageConfig) -> Selection:
    return discover_in(session, config.source, config.select, config.average)


def discover_in(
    session: Session, source: SourceSection, select: Select, average: AverageSection
) -> Selection:
    """Choose the checkpoints. While training has too few, the selection's `waiting` says so."""
    # A trainer may delete an old checkpoint between our listing it and opening it.
    look = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type((MissingError, FileNotFoundError, ChangedError)),
        stop=tenacity.stop_after_attempt(_LISTINGS if source.paths else 1),
        reraise=True,
    )
    with status("Finding checkpoints"), session.downloading():
        return look(_select, session, source, select, average)


def _select(
    session: Session, source: SourceSection, select: Select, average: AverageSection
) -> Selection:
    weighting, merge = parse_weights(average.weights), average.merge
    base = _base(session, average.base) if average.base else None
    request = Request(
        select,
        weighting,
        average.section,
        mode=select.direction,
        rescore=select.rescore,
        windows=average.search == "window",
        one_series=True,
        remedy="Choose one series with source.pattern"
        + (" (or set source.resumed, if one folder resumes another)" if source.paths else ""),
        merge=merge,
        base=session.checkpoints.chosen(base) if base else None,
    )
    pool = Pool(session, source, select, request)
    choice = choose(pool.series, pool.refs, dataclasses.replace(request, running=pool.running))
    chosen, used = choice.refs, {ref.uri for ref in choice.refs}
    skipped, runs = _left_out(pool, choice), _considered_runs(pool, chosen)
    fewest = METHODS[merge.method].fewest_inputs if base else 2
    numbers = [len(each) for each in request.weightings if isinstance(each, tuple)]
    needed = select.best or select.last or max(numbers, default=fewest)
    if waiting := shortage(pool, choice, skipped, needed):
        return Selection(skipped=skipped, waiting=waiting, runs=runs)
    limits.check("The selection", "the number of checkpoints", len(chosen), limits.INPUTS)
    count = len(pool.series)
    if pool.of_runs and (unused := count - len({ref.origin for ref in chosen})):
        choice.notices.append(f"{unused} of the {count} runs gave no checkpoint.")
    for uri in (*pool.unfinished, *choice.unfinished):
        choice.notices.append(f"Left for the next run, as it is still being written: {uri}.")
    listed_of = {ref: listed for listed, ref in pool.refs.items()}
    members = [listed_of[ref] for ref in chosen]
    stamped = [_stamped(pool.refs[each], each.open(), bool(source.paths)) for each in members]
    if select.rescore:  # the recipe's weights are for those that the rescoring keeps
        places = tuple(map(float, range(len(members))))
        if request.has_numbers and _as_typed(places, members) != places:
            raise numbers_after_ranking("select.rescore")
        checkpoints = weighted(stamped, "uniform", merge)
    else:
        checkpoints = weighted(stamped, _as_typed(weighting, members), merge)
        merge = merge.reordered(lambda numbers: _as_typed(numbers, members))
    others = tuple(r for r in pool.refs.values() if r.metric is not None and r.uri not in used)
    selection = Selection(
        tuple(checkpoints),
        skipped,
        others=others,
        evidence=tuple(choice.evidence),
        runs=runs,
        base=base,
        merge=merge,
    )
    return selection.with_notices(*pool.notices, *choice.notices)


def _left_out(pool: Pool, choice: Choice) -> tuple[Skipped, ...]:
    used = {ref.uri for ref in choice.refs}
    first_reasons: dict[str, Skipped] = {}  # the first is the specific one
    for skip in (*pool.skipped, *choice.skipped):
        first_reasons.setdefault(skip.uri, skip)
    return tuple(skip for uri, skip in first_reasons.items() if uri not in used)


def _considered_runs(pool: Pool, chosen: Sequence[Ref]) -> tuple[ConsideredRun, ...]:
    used, considered = {ref.run_id for ref in chosen}, []
    for series in pool.of_runs:
        for run in series.all_runs:
            is_taken = run.info.run_id in used or (not used and run.info.run_id in pool.running)
            reason = None if is_taken else why_empty(series)
            considered.append(ConsideredRun(run.info.run_id, run.info.run_name or "", reason))
    taken = {run.run_id for run in considered}
    ignored = {run.run_id: run for run in pool.finder.ignored if run.run_id not in taken}
    return (*considered, *ignored.values())


def _as_typed(weighting: Weighting, members: Sequence[Listed]) -> Weighting:
    """Numbers for checkpoints that the recipe names one by one follow the order as typed."""
    if isinstance(weighting, str) or len(weighting) != len(members):
        return weighting
    if any(listed.typed_at is None for listed in members):
        return weighting
    typed = sorted(members, key=lambda listed: listed.typed_at or 0)
    weight_of = dict(zip(typed, weighting, strict=True))
    return tuple(weight_of[listed] for listed in members)


def _base(session: Session, uri: str) -> Ref:
    """The base, by a name that is the same on every worker and after its branch has moved."""
    is_path = not storage.scheme_of(uri)
    place = os.path.abspath(os.path.expanduser(uri)) if is_path else uri
    item = open_base(place, session.artifacts.open)
    checkpoint = session.checkpoints.open(item.name, lambda: item)
    return _stamped(Ref(item.name, label="the base"), checkpoint, is_path)


def _stamped(ref: Ref, checkpoint: Checkpoint, is_at_a_path: bool) -> Ref:
    signature = signature_of(checkpoint) if is_at_a_path else None
    return dataclasses.replace(
        ref,
        stamp=checkpoint.stamp,
        verified=checkpoint.verified,
        signature=signature,
        scaling=_scaling(checkpoint),
    )


def _scaling(checkpoint: Checkpoint) -> str | None:
    config = checkpoint.adapter_config or {}
    found = {key: config[key] for key in _SCALING_KEYS if config.get(key)}
    return json.dumps(found, sort_keys=True) if found else None

"""Discover: from a recipe's source to the checkpoints that it means, and why not the others."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from avgtasks import limits
from avgtasks.discovery.choosing import Request, choose, settle
from avgtasks.discovery.selection import weighted
from avgtasks.discovery.series import Listed, Series
from avgtasks.errors import InputError
from avgtasks.options import parse_weights
from avgtasks.progress import status
from avgtasks.recipe import AverageSection, Select, Source
from avgtasks.records import Ref, Selection, Skipped
from avgtasks.session import Session
from avgtasks.tracking.evidence import abandoned
from avgtasks.tracking.runs import find_runs
from avgtasks.tracking.scores import UnmatchedError, match_scores
from avgtasks.tracking.series import RunSeries, find_series

_RUN_THREADS = 4
_KEEP_MORE = (
    "To keep more checkpoints: ModelCheckpoint(save_top_k=-1) with MLFlowLogger(log_model='all') "
    "in Lightning; checkpoint_save_best_only=False in autolog; HF_MLFLOW_LOG_ARTIFACTS=1 for the "
    "Hugging Face Trainer; a new artifact path each time in a loop of your own."
)


def discover(
    session: Session, source: Source, select: Select, average: AverageSection
) -> Selection:
    """Choose the checkpoints. While training has too few, the selection's `waiting` says so."""
    with status("Finding checkpoints"), session.downloading():
        return _Discovery(session, source, select, average).select()


class _Discovery:
    def __init__(
        self, session: Session, source: Source, select: Select, average: AverageSection
    ) -> None:
        self._session, self._source, self._select = session, source, select
        self._average, self._weighting = average, parse_weights(average.weights)
        self._refs: dict[Listed, Ref] = {}
        self._running: set[str] = set()
        # Why a checkpoint has no score.
        self._skipped: list[Skipped] = []
        self._notices: list[str] = []
        self._unmatched: list[UnmatchedError] = []

    def select(self) -> Selection:
        all_series = [self._versions()] if self._source.models else self._runs()
        choice = choose(all_series, self._refs, self._request())
        chosen, used = choice.refs, {ref.uri for ref in choice.refs}
        first_reasons: dict[str, Skipped] = {}  # the first is the specific one
        for skip in (*self._skipped, *choice.skipped):
            first_reasons.setdefault(skip.uri, skip)
        skipped = tuple(skip for uri, skip in first_reasons.items() if uri not in used)
        if shortage := self._shortage(chosen, skipped):
            return Selection(skipped=skipped, waiting=shortage)
        limits.check("The selection", "the number of checkpoints", len(chosen), limits.INPUTS)
        runs = len(all_series)
        if runs > 1 and (unused := runs - len({ref.run_id for ref in chosen})):
            choice.notices.append(f"{unused} of the {runs} runs gave no checkpoint.")
        listed_of = {ref: listed for listed, ref in self._refs.items()}
        stamped = [_stamped(ref, listed_of[ref]) for ref in chosen]
        # The recipe's weights are for those that a rescoring keeps.
        checkpoints = weighted(stamped, "uniform" if self._select.rescore else self._weighting)
        scored = [ref for ref in self._refs.values() if ref.metric is not None]
        others = tuple(ref for ref in scored if ref.uri not in used)
        selection = Selection(
            tuple(checkpoints), skipped, others=others, evidence=tuple(choice.evidence)
        )
        return selection.with_notices(*self._notices, *choice.notices)

    def _request(self) -> Request:
        return Request(
            self._select,
            self._weighting,
            self._average.section,
            mode=self._select.direction,
            rescore=self._select.rescore,
            windows=self._average.search == "window",
            one_series=True,
            running=self._running,
            remedy="Choose one series with source.pattern",
        )

    def _versions(self) -> Series:
        if self._select.metric:
            raise InputError("Registered versions have no logged steps. Use select.rescore: true.")
        for uri in dict.fromkeys(map(self._session.artifacts.pinned, self._source.models)):
            opener = functools.partial(self._session.checkpoints.open, uri)
            label = uri.removeprefix("models:/")
            self._refs[Listed(uri, uri, opener, named=True)] = Ref(uri, label=label)
        return Series(listed=list(self._refs), basis="source.models", settled=True)

    def _runs(self) -> Sequence[Series]:
        session, source = self._session, self._source
        runs = find_runs(session.connection, source, all_matching=bool(self._select.per_run))
        series_of = functools.partial(
            find_series,
            session.artifacts,
            session.checkpoints,
            pattern=source.pattern,
            step_format=source.step_format,
        )
        with ThreadPoolExecutor(_RUN_THREADS) as pool:
            found = list(pool.map(series_of, runs))
        for series in found:
            self._add_refs(series, several=len(runs) > 1)
        return found

    def _add_refs(self, series: RunSeries, several: bool) -> None:
        info, select = series.run.info, self._select
        if series.running:
            self._running.add(info.run_id)
        settle(series, request := self._request())
        left_behind, reason = abandoned(series, select, by_age=request.needs_order)
        scores = self._scores(series) if select.metric and series.listed else {}
        series.skip(left_behind, reason)  # only now: their steps are evidence for the scores
        for listed in series.listed:
            score = scores.get(listed)
            if isinstance(score, str):  # the reason why it has none
                if select.best or select.per_run:
                    self._skipped.append(Skipped(listed.uri, score))
                score = None
            label = f"{info.run_name}/{listed.label()}" if several else listed.label()
            self._refs[listed] = Ref(listed.uri, info.run_id, listed.step, score, label=label)

    def _scores(self, series: RunSeries) -> Mapping[Listed, float | str]:
        try:
            matched = match_scores(series, self._select.metric or "", self._select.step_offset)
        except UnmatchedError as error:
            has_barely_begun = len(series.listed) < 2 or not series.run.data.metrics
            if not (series.running and has_barely_begun):
                self._unmatched.append(error)
            return dict.fromkeys(series.listed, str(error))
        self._notices.append(matched.rule)
        return matched.scores

    def _shortage(self, chosen: Sequence[Ref], skipped: Sequence[Skipped]) -> str | None:
        """Why there is nothing to average yet. Raises if waiting cannot help."""
        select, found = self._select, len(self._refs)
        explicit = len(self._weighting) if isinstance(self._weighting, tuple) else None
        needed = select.best or select.last or explicit or 2
        unscored = select.metric and all(ref.metric is None for ref in chosen)
        if self._unmatched and (len(chosen) < needed or unscored) and found > 1:
            raise self._unmatched[-1]
        if len(chosen) >= needed:
            return None
        message = f"{needed} checkpoints are needed, and {len(chosen)} can be used"
        if self._running:
            return f"Nothing yet: {message} while training goes on."
        lines = [f"{message}.", *(f"{skip.uri}: {skip.reason}" for skip in skipped[:10])]
        if self._source.pattern:
            lines.append(f"Check source.pattern ({self._source.pattern}).")
        if self._source.step_format:
            lines.append(f"Check source.step_format ({self._source.step_format}).")
        remedy = _KEEP_MORE if found < 2 else "Ask for fewer in select."
        if select.metric and found >= needed:
            remedy = "Ask for fewer in select, or rank them all with select.rescore: true."
        raise InputError("\n  ".join(lines) + f"\n{remedy}")


def _stamped(ref: Ref, listed: Listed) -> Ref:
    checkpoint = listed.open()
    return dataclasses.replace(ref, stamp=checkpoint.stamp, verified=checkpoint.verified)

"""Discover: from a recipe's source to the checkpoints that it means, and why not the others."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from avgtasks import limits
from avgtasks.discovery.screening import FileScreen
from avgtasks.discovery.selection import Chooser, weighted
from avgtasks.discovery.series import Listed
from avgtasks.errors import InputError, listing
from avgtasks.formats import filenames
from avgtasks.formats.sections import per_rank
from avgtasks.options import parse_weights
from avgtasks.progress import status
from avgtasks.recipe import AverageSection, Select, Source
from avgtasks.records import Ref, Selection, Skipped
from avgtasks.session import Session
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
        self._section, self._weighting = average.section, parse_weights(average.weights)
        self._listed: dict[str, Listed] = {}
        self._running: set[str] = set()
        self._skipped: list[Skipped] = []
        self._notices: list[str] = []
        self._unmatched: list[UnmatchedError] = []

    def select(self) -> Selection:
        runs = [self._versions()] if self._source.models else self._runs()
        chosen = self._choose(runs)
        used = {ref.uri for ref in chosen}
        first_reasons: dict[str, Skipped] = {}  # the first is the specific one
        for skip in self._skipped:
            first_reasons.setdefault(skip.uri, skip)
        skipped = tuple(skip for uri, skip in first_reasons.items() if uri not in used)
        if shortage := self._shortage(chosen, skipped):
            return Selection(skipped=skipped, waiting=shortage)
        limits.check("The selection", "the number of checkpoints", len(chosen), limits.INPUTS)
        if len(runs) > 1 and (unused := len(runs) - len({ref.run_id for ref in chosen})):
            self._notices.append(f"{unused} of the {len(runs)} runs gave no checkpoint.")
        # The recipe's weights are for those that a rescoring keeps.
        weighting = "uniform" if self._select.rescore else self._weighting
        checkpoints = weighted([self._stamped(ref) for ref in chosen], weighting)
        scored = [ref for run in runs for ref in run if ref.metric is not None]
        others = tuple(ref for ref in scored if ref.uri not in used)
        return Selection(tuple(checkpoints), skipped, others=others).with_notices(*self._notices)

    def _choose(self, runs: Sequence[Sequence[Ref]]) -> list[Ref]:
        explicit = isinstance(self._weighting, tuple)
        screen = FileScreen(
            self._listed, self._section, running=self._running, keep_copies=explicit
        )
        chooser = Chooser(self._select, self._select.direction, screen)
        in_range = [chooser.in_range(run) for run in runs]
        if self._select.rescore:  # the evaluator narrows these later
            chosen = chooser.take([ref for run in in_range for ref in run], None, ranked=False)
        else:
            chosen = chooser.choose(in_range)
        self._skipped += chooser.skipped
        self._notices += screen.notices
        return chosen

    def _versions(self) -> list[Ref]:
        if self._select.metric:
            raise InputError("Registered versions have no logged steps. Use select.rescore: true.")
        uris = list(dict.fromkeys(map(self._session.artifacts.pinned, self._source.models)))
        for uri in uris:
            opener = functools.partial(self._session.checkpoints.open, uri)
            self._listed[uri] = Listed(uri, uri, opener)
        return [Ref(uri, label=uri.removeprefix("models:/")) for uri in uris]

    def _runs(self) -> list[list[Ref]]:
        session, source = self._session, self._source
        runs = find_runs(session.connection, source, all_matching=bool(self._select.per_run))
        series_of = functools.partial(
            find_series, session.artifacts, session.checkpoints, pattern=source.pattern
        )
        with ThreadPoolExecutor(_RUN_THREADS) as pool:
            found = list(pool.map(series_of, runs))
        return [self._refs(series, several=len(runs) > 1) for series in found]

    def _refs(self, series: RunSeries, several: bool) -> list[Ref]:
        info, select = series.run.info, self._select
        self._skipped += series.skipped
        self._listed |= {listed.uri: listed for listed in series.listed}
        if series.running:
            self._running.add(info.run_id)
        self._check_series(series)
        scores = self._scores(series) if select.metric and series.listed else {}
        refs = []
        for listed in series.listed:
            score = scores.get(listed)
            if isinstance(score, str):  # the reason why it has none
                if select.best or select.per_run:
                    self._skipped.append(Skipped(listed.uri, score))
                score = None
            label = f"{info.run_name}/{listed.label()}" if several else listed.label()
            refs.append(Ref(listed.uri, info.run_id, listed.step, score, label=label))
        return refs

    def _check_series(self, series: RunSeries) -> None:
        run_id, select = series.run.info.run_id, self._select
        if ranks := filenames.rank_siblings([listed.path for listed in series.listed]):
            raise per_rank(f"Run {run_id}", listing(ranks, 2))
        taken_by_age = select.last
        if select.per_run and not (select.last or select.metric or select.rescore):
            taken_by_age = select.per_run
        unordered = [listed.path for listed in series.listed if listed.step is None]
        if taken_by_age and not series.models and len(unordered) > taken_by_age:
            raise InputError(
                f"The checkpoints of run {run_id} have no step in their names, so the newest "
                f"is unknown: {listing(unordered)}. Choose among them with source.pattern."
            )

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
        select, found = self._select, len(self._listed)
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
        remedy = _KEEP_MORE if found < 2 else "Ask for fewer in select."
        if select.metric and found >= needed:
            remedy = "Ask for fewer in select, or rank them all with select.rescore: true."
        raise InputError("\n  ".join(lines) + f"\n{remedy}")

    def _stamped(self, ref: Ref) -> Ref:
        checkpoint = self._listed[ref.uri].open()
        return dataclasses.replace(ref, stamp=checkpoint.stamp, verified=checkpoint.verified)

"""Every checkpoint that a source offers, with its run and its score, ready to be chosen from."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

from avgtasks.discovery import resuming
from avgtasks.discovery.choosing import Request, settle
from avgtasks.discovery.places import folder_of, trainings_of
from avgtasks.discovery.resuming import Stretch
from avgtasks.discovery.series import Listed, Series
from avgtasks.errors import InputError
from avgtasks.pipeline.discover import paths
from avgtasks.pipeline.discover.runs import RunFinder
from avgtasks.pipeline.session import Session
from avgtasks.recipe import Select, SourceSection
from avgtasks.records import Ref, Skipped
from avgtasks.tracking import runs
from avgtasks.tracking.evidence import abandoned
from avgtasks.tracking.resumed import Handover
from avgtasks.tracking.scores import UnmatchedError, match_scores
from avgtasks.tracking.series import RunSeries


class Pool:
    """A source's settled `series`, one for each training, and the `refs` of their members."""

    def __init__(
        self, session: Session, source: SourceSection, select: Select, request: Request
    ) -> None:
        self._session, self.source, self.select, self._request = session, source, select, request
        self.finder = RunFinder(session, source)
        self.refs: dict[Listed, Ref] = {}
        self.of_runs: list[RunSeries] = []
        # The runs that are going, and the URIs of the saves that are.
        self.running: set[str] = set()
        self.unfinished: list[str] = []
        # Why a checkpoint has no score.
        self.skipped: list[Skipped] = []
        self.notices: list[str] = []
        self.unmatched: list[UnmatchedError] = []
        self.series: Sequence[Series]
        if source.models:
            self.series = [self._versions()]
        else:
            self.series = self._runs() if source.has_runs else self._paths()

    def _versions(self) -> Series:
        if self.select.metric:
            raise InputError("Registered versions have no logged steps. Use select.rescore: true.")
        for uri in dict.fromkeys(map(self._session.artifacts.pinned, self.source.models)):
            opener = functools.partial(self._session.checkpoints.open, uri)
            label = uri.removeprefix("models:/")
            self.refs[Listed(uri, uri, opener, named=True)] = Ref(uri, label=label)
        return Series(listed=list(self.refs), basis="source.models", settled=True)

    def _paths(self) -> Sequence[Series]:
        source, select = self.source, self.select
        if select.metric:
            raise InputError(
                f"select.metric ({select.metric}) is read from a run, and the source has only "
                "paths. Add source.runs or source.experiment, or replace metric and mode with "
                "select.rescore: true to rank with the evaluator."
            )
        apart = source.resumed or bool(select.per_run)
        found = paths.series_without_a_run(self._session, source, apart, bool(self._request.base))
        for series in found:
            self.unfinished += paths.prepare(self._session, source, series)
            settle(series, self._request)
        stretches = [Stretch(folder_of(s.listed[0]), s.listed) for s in found if s.listed]
        if source.resumed and stretches:
            found = [resuming.join(found, stretches)]
        for series in found:
            trainings = trainings_of(series, vouched=apart or bool(source.step_format))
            is_mixed = len(stretches) > 1 or len(set(map(folder_of, series.listed))) > 1
            for listed in series.listed:
                label = listed.path if is_mixed else listed.label()
                training = stretches[0].name if source.resumed else trainings.get(listed)
                self.refs[listed] = Ref(
                    listed.uri, None, listed.step, label=label, training=training
                )
        return found

    def _runs(self) -> Sequence[Series]:
        source = self.source
        found = self.of_runs = self.finder.find(all_matching=bool(self.select.per_run))
        self.notices += self.finder.notices
        self.running |= {id for id, run in self.finder.parents.items() if runs.is_running(run)}
        job = sorted(
            (run for s in found for run in s.all_runs), key=lambda r: r.info.start_time or 0
        )
        savers = [run for series in found if series.listed for run in series.all_runs]
        for series in found:
            later = job[job.index(series.run) + 1 :] if source.resumed else []
            later = [run for run in later if run in savers]
            self._add_refs(series, later, several=len(job) > 1)
        if not source.resumed:
            self._mention_overlap(found)
            return found
        # A run that was killed never ends, but only the last can still be going.
        self.running -= {run.info.run_id for run in job[:-1]}
        listed = [each for series in found for each in series.listed]
        stretches = [
            Stretch(runs.title(run), [s for s in listed if self.refs[s].run_id == run.info.run_id])
            for run in job
        ]
        joined = resuming.join(found, stretches)
        self.refs = {
            each: dataclasses.replace(self.refs[each], training=job[0].info.run_id)
            for each in joined.listed
        }
        return [joined]

    def _mention_overlap(self, found: Sequence[RunSeries]) -> None:
        stretches = [Stretch(runs.title(series.run), series.listed) for series in found]
        start_alike = len({min(stretch.steps) for stretch in stretches if stretch.steps}) == 1
        is_sweep = self.finder.parents or (self.select.per_run and start_alike)
        if not is_sweep:
            self.notices += resuming.overlaps(stretches)

    def _add_refs(self, series: RunSeries, later: Sequence[runs.Run], several: bool) -> None:
        select = self.select
        if series.running:
            self.running.add(series.run.info.run_id)
        self.unfinished += series.unfinished
        settle(series, self._request)
        handover = Handover(series, later, select)
        left_behind, reason = list[Listed](), ""
        if not series.earlier:  # else the handover accounts for the files that lie beyond
            left_behind, reason = abandoned(series, select, by_age=self._request.needs_order)
        scores = self._scores(series) if select.metric and series.listed else {}
        series.skip(left_behind, reason)  # only now: their steps are evidence for the scores
        for listed, why in handover.replaced.items():
            series.skip([listed], why)
        for listed in series.listed:
            score = handover.unscored.get(listed, scores.get(listed))
            if isinstance(score, str):  # the reason why it has none
                if select.metric and (select.best or select.per_run):
                    self.skipped.append(Skipped(listed.uri, score))
                score = None
            info = handover.owners[listed].info
            label = f"{info.run_name}/{listed.label()}" if several else listed.label()
            self.refs[listed] = Ref(listed.uri, info.run_id, listed.step, score, label=label)

    def _scores(self, series: RunSeries) -> Mapping[Listed, float | str]:
        try:
            matched = match_scores(series, self.select.metric or "", self.select.step_offset)
        except UnmatchedError as error:
            has_barely_begun = len(series.listed) < 2 or not series.metrics
            if not (series.running and has_barely_begun):
                self.unmatched.append(error)
            return dict.fromkeys(series.listed, str(error))
        self.notices.append(matched.rule)
        return matched.scores

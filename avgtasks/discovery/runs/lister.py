"""Listing a source's registered versions, or its runs' checkpoints with their logged scores."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

from avgtasks.discovery import kept, paths, resuming
from avgtasks.discovery.choosing import SelectionRequest, resolve_ambiguities
from avgtasks.discovery.listers import Listing
from avgtasks.discovery.open_checkpoints import OpenCheckpoints
from avgtasks.discovery.resuming import Segment
from avgtasks.discovery.runs.finder import RunFinder, why_empty
from avgtasks.discovery.runs.guess_output_dir import logged_folders
from avgtasks.discovery.runs.logged_scores import UnmatchedError, match_scores
from avgtasks.discovery.runs.resumed import CheckpointOwners
from avgtasks.discovery.runs.series import RunSeries, sign_of_rotation, stale_checkpoints
from avgtasks.discovery.runs.tracker import Run, Tracker
from avgtasks.discovery.screening import set_aside_base
from avgtasks.discovery.series import Listed, Series
from avgtasks.errors import InputError, listing
from avgtasks.records import ConsideredRun, Ref, Skipped
from avgtasks.settings.job import Rules
from avgtasks.settings.sources import SourceSettings

_HOW_TO_UPLOAD = (
    "To upload them instead: MLFlowLogger(log_model='all') in Lightning, or "
    "HF_MLFLOW_LOG_ARTIFACTS=1 for the Hugging Face Trainer."
)
_HOW_TO_UPLOAD_MORE = (
    "To keep more checkpoints: ModelCheckpoint(save_top_k=-1) with MLFlowLogger(log_model='all') "
    "in Lightning; checkpoint_save_best_only=False in autolog; HF_MLFLOW_LOG_ARTIFACTS=1 for the "
    "Hugging Face Trainer; a new artifact path each time in a loop of your own."
)


@dataclasses.dataclass
class RunLister:
    """The checkpoints of `source.runs` or `source.experiment`: in the tracker, or at its paths."""

    source: SourceSettings
    tracker: Tracker
    # Whether a path may lead nowhere even though its run has ended.
    may_be_absent: bool = False

    def list(self, checkpoints: OpenCheckpoints, request: SelectionRequest) -> Listing:
        source, rules = self.source, request.settings.rules
        finder = RunFinder(self.tracker, checkpoints, source)
        found = finder.find(all_matching=bool(rules.per_run), may_be_absent=self.may_be_absent)
        result = Listing.for_recipe(source)
        result.notices += finder.notices
        result.running |= {run.id for run in finder.parents.values() if run.is_running}

        for series in found if source.kept else ():
            if not series.models:  # no trainer deletes a logged model
                own_runs = [run.id for run in series.all_runs] if len(found) > 1 else ()
                record = kept.KeptFolder.of(source, series.run.placeholder_values())
                kept.add_copies(series, record, checkpoints, series.started_at, own_runs)
        if len(found) == 1 and not source.kept:
            result.rotation = sign_of_rotation(found[0], rules)

        all_runs = [run for series in found for run in series.all_runs]
        all_runs.sort(key=lambda run: run.started_at)
        savers = [run for series in found if series.listed for run in series.all_runs]
        for series in found:
            later = all_runs[all_runs.index(series.run) + 1 :] if source.resumed else []
            later = [run for run in later if run in savers]
            _add_series(result, request, series, later, names_its_run=len(all_runs) > 1)
        if source.resumed:
            _join_as_one_training(result, all_runs)
        elif not finder.parents:
            result.notices += _overlap_notices(found, per_run=bool(rules.per_run))

        for series in found:
            result.runs += [ConsideredRun(r.id, r.name, why_empty(series)) for r in series.all_runs]
            result.missing += series.missing
        result.ignored_runs = finder.ignored
        if source.experiment and result.refs:
            result.hints.insert(0, f"Took {listing((series.run.title for series in found), 3)}.")
        if not source.paths:
            result.remedy_for_one = _HOW_TO_UPLOAD_MORE
        result.remedy_for_none = self._remedy_for_none(found, is_sweep=bool(finder.parents))
        return result

    def _remedy_for_none(self, found: Sequence[RunSeries], is_sweep: bool) -> str:
        """Return which runs were looked at, and where else their checkpoints may be."""
        source, newest = self.source, found[-1]
        titles = listing((series.run.title for series in reversed(found)), 3)
        if source.experiment:
            looked_at = f"No run of experiment {source.experiment!r} holds checkpoints"
        elif is_sweep:
            looked_at = "The run is a sweep's parent, and none of its children holds checkpoints"
        else:
            looked_at = "There are no checkpoints to take in these runs"

        if newest.missing:
            problem = f"For {newest.run.title}, {newest.missing[0]}"
            remedy = str(paths.missing_path_error(problem, source))
        elif source.paths:
            remedy = "Check source.paths, and that it leads to this run's own folder."
        elif newest.skipped:
            remedy = "Check the reasons above."
        else:
            remedy = "If they are on a disk or in a bucket, name their folder in source.paths"
            if folders := logged_folders(newest.run):
                remedy += f', such as "{{{next(iter(folders))}}}"'
            remedy += f"; `avgtasks init RUN_ID` looks for it. {_HOW_TO_UPLOAD}"
        return f"{looked_at}: {titles}. {remedy}"


@dataclasses.dataclass
class VersionLister:
    """The registered versions in `source.models`, in the order given."""

    source: SourceSettings
    tracker: Tracker

    def list(self, checkpoints: OpenCheckpoints, request: SelectionRequest) -> Listing:
        if request.settings.rules.metric:
            raise InputError("Registered versions have no logged steps. Use select.rescore: true.")
        result = Listing.for_recipe(self.source)
        for uri in dict.fromkeys(map(self.tracker.pinned, self.source.models)):
            listed = Listed(uri, uri, functools.partial(checkpoints.open, uri), named=True)
            result.refs[listed] = Ref(uri, label=uri.removeprefix("models:/"))
        result.series = [
            Series(listed=[*result.refs], ordered_by="source.models", order_is_fixed=True)
        ]
        result.remedy_for_none = result.remedy_for_one = "Give more versions."
        return result


def _add_series(
    result: Listing,
    request: SelectionRequest,
    series: RunSeries,
    later: Sequence[Run],
    names_its_run: bool,
) -> None:
    """Add one run's checkpoints to a listing. `later` are the runs that resumed it."""
    settings = request.settings
    rules = settings.rules
    if series.running:
        result.running.add(series.run.id)
    result.unfinished += series.unfinished
    if request.base:
        set_aside_base(series, request.base)
    resolve_ambiguities(series, settings)
    ownership = CheckpointOwners(series, later, rules)
    stale: list[Listed] = []
    why_stale = ""
    if not series.earlier:  # in a shared folder, `ownership.replaced` has the stale files
        stale, why_stale = stale_checkpoints(series, rules, by_age=settings.needs_order)
    scores = _logged_scores(result, series, rules) if rules.metric and series.listed else {}
    series.skip(stale, why_stale)  # only now: their steps are evidence for the scores
    for listed, why in ownership.replaced.items():
        series.skip([listed], why)

    for listed in series.listed:
        score = ownership.unscored.get(listed, scores.get(listed))
        if isinstance(score, str):  # the reason why it has none
            if rules.metric and (rules.best or rules.per_run):
                result.skipped.append(Skipped(listed.uri, score))
            score = None
        owner = ownership.owners[listed]
        label = f"{owner.name}/{listed.label()}" if names_its_run else listed.label()
        result.refs[listed] = Ref(listed.uri, owner.id, listed.step, score, label=label)
    result.series.append(series)


def _logged_scores(
    result: Listing, series: RunSeries, rules: Rules
) -> Mapping[Listed, float | str]:
    """Return each checkpoint's score, or the reason why it has none."""
    try:
        matched = match_scores(series, rules.metric or "", rules.step_offset)
    except UnmatchedError as error:
        has_barely_begun = len(series.listed) < 2 or not series.metrics
        if not (series.running and has_barely_begun):
            result.score_errors.append(error)
        return dict.fromkeys(series.listed, str(error))
    result.evidence.append(matched.rule)
    return matched.scores


def _join_as_one_training(result: Listing, runs: Sequence[Run]) -> None:
    """Replace a listing's series by one. `runs` resumed each other, in this order."""
    # A run that was killed never ends, but only the last can still be going.
    result.running -= {run.id for run in runs[:-1]}
    members = [listed for series in result.series for listed in series.listed]
    segments = [
        Segment(run.title, [each for each in members if result.refs[each].run_id == run.id])
        for run in runs
    ]
    joined = resuming.join(result.series, segments)
    result.series = [joined]
    result.refs = {
        each: dataclasses.replace(result.refs[each], training=runs[0].id) for each in joined.listed
    }


def _overlap_notices(found: Sequence[RunSeries], per_run: bool) -> list[str]:
    """Return the notice, if needed, that one of several runs may have resumed another."""
    segments = [Segment(series.run.title, series.listed) for series in found]
    start_alike = len({min(segment.steps) for segment in segments if segment.steps}) == 1
    is_sweep = per_run and start_alike
    return [] if is_sweep else resuming.overlaps(segments)

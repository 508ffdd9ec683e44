"""A run's series of checkpoints, from among its artifacts and its logged models."""

import functools
import itertools
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from avgtasks.discovery import ordering
from avgtasks.discovery.finding import find_matching, normalised_pattern, pattern_matcher
from avgtasks.discovery.names import step_in
from avgtasks.discovery.one_series import NO_STEP
from avgtasks.discovery.open_checkpoints import OpenCheckpoints
from avgtasks.discovery.runs.tracker import LoggedModel, Run, Tracker
from avgtasks.discovery.scores.evidence import Evidence, MetricHistory, MetricPoint
from avgtasks.discovery.scores.stale_after_resume import MOST_SAVES_SEARCHED, abandoned_branch
from avgtasks.discovery.series import Listed, Series
from avgtasks.discovery.step_format import StepFormat
from avgtasks.discovery.steps import steps_of
from avgtasks.errors import ChangedError, InputError, listing
from avgtasks.records import Skipped
from avgtasks.settings.job import Rules

# How the names of metrics on held-out data start.
HELD_OUT = re.compile(r"(?i)val|eval|dev")
# MLflow sends about this many values of a metric in a second.
_MANY_STEPS = 20_000
# A run that logged its highest step this recently is taken to be still there.
_RECENT_SECONDS = 60


@dataclass(kw_only=True, eq=False)
class RunSeries(Series):
    """The checkpoints of a run, or of several that resumed each other in one folder."""

    run: Run
    tracker: Tracker
    # Empty where the checkpoints are files.
    models: dict[Listed, LoggedModel] = field(default_factory=dict)
    # The runs that `run` resumed, oldest first, where they all saved to one folder.
    earlier: list[Run] = field(default_factory=list)
    # A sentence for each path that does not exist or matches nothing.
    missing: list[str] = field(default_factory=list)
    # The URIs of the saves that have begun, and are not listed yet.
    unfinished: list[str] = field(default_factory=list)
    _histories: dict[tuple[str, str], MetricHistory] = field(default_factory=dict)

    @property
    def running(self) -> bool:
        return self.run.is_running

    @property
    def all_runs(self) -> list[Run]:
        return [*self.earlier, self.run]

    @property
    def started_at(self) -> float:
        return self.all_runs[0].started_at

    @property
    def metrics(self) -> dict[str, float]:
        """The latest value of each metric."""
        return {name: value for run in self.all_runs for name, value in run.metrics.items()}

    def history(self, metric: str) -> MetricHistory:
        """Return a metric's values. A later run's replace an earlier's from its first step on."""
        if not self.earlier:
            return self.history_of(self.run, metric)
        points: list[MetricPoint] = []
        for run in self.all_runs:
            own = self.history_of(run, metric)
            if (start := first_step(own)) is not None:
                kept = [point for point in points if point.step < start]
                points = kept + [point for point in own.points if point.step >= start or not kept]
        return MetricHistory(points)

    def history_of(self, run: Run, metric: str) -> MetricHistory:
        """Return one run's values of a metric, which are requested only once."""
        if (key := (run.id, metric)) not in self._histories:
            self._histories[key] = self.tracker.history(run, metric)
        return self._histories[key]


def first_step(history: MetricHistory) -> int | None:
    """Return the step where a run's training began.

    A value at step 0, far before the others, is a summary that was logged without a step.
    """
    steps = history.steps
    if not steps:
        return None
    if steps[0] != 0 or len(steps) == 1:
        return steps[0]
    first_gap_is_longer = len(steps) > 2 and steps[1] > steps[2] - steps[1]
    return steps[1] if history.step_zero_is_unreliable or first_gap_is_longer else 0


def find_series(
    tracker: Tracker,
    opened: OpenCheckpoints,
    run: Run,
    pattern: str | None,
    step_format: str | None = None,
) -> RunSeries:
    """Return a run's files or its logged models, whichever are more, oldest first."""
    pattern = normalised_pattern(pattern)
    by_format = StepFormat(step_format) if step_format else None
    series = RunSeries(run=run, tracker=tracker)
    root = tracker.folder(run.artifact_uri, f"runs:/{run.id}")
    findings = find_matching(root, pattern, by_format)
    findings.add_notes_to(series)
    files = [
        Listed(
            node.uri, node.path, functools.partial(opened.open, node.uri, node.locate), node=node
        )
        for node in findings.checkpoints
    ]
    models = _logged_models(opened, series, pattern, by_format)

    series.listed = [*files, *models]
    if len(files) >= len(models):
        series.skip(models, "a logged model beside the run's checkpoints; see source.pattern")
    else:
        series.skip(files, "a file beside the run's logged models; see source.pattern")
        series.models, series.ambiguities = models, []
    if series.models and not by_format:
        _set_steps_of_models(series)
    else:
        ordering.put_in_order(series, by_format)
        take_steps_from_headers(series)
    skip_those_without_steps(series)
    if series.running and series.newest_lacks_files():
        series.skip(series.listed[-1:], "it is still being uploaded")
    return series


def skip_those_without_steps(series: RunSeries) -> None:
    """Leave out what lies beside a run's series, unless it was named."""
    for listed in series.unplaced() if series.placed() and not series.ambiguities else ():
        listed.outlier_reason = listed.outlier_reason or NO_STEP
    series.skip_outliers()


def take_steps_from_headers(series: RunSeries) -> None:
    """Give each file without a step in its name that of its header, as scores go by step."""
    if series.placed():
        ordering.place_beside_the_numbered(series)
    else:
        series.skip_outliers()
        ordering.place_by_headers(series)


def _logged_models(
    opened: OpenCheckpoints,
    series: RunSeries,
    pattern: str | None,
    step_format: StepFormat | None,
) -> dict[Listed, LoggedModel]:
    """Return the run's logged models that are ready and match, and note why others are not."""
    logged = series.tracker.logged_models(series.run)
    matches, models = pattern_matcher(pattern, [model.name for model in logged]), {}
    for model in logged:
        uri = f"models:/{model.id}"
        if model.status != "READY":
            series.skipped.append(Skipped(uri, f"its upload is {model.status.lower()}"))
        elif not matches(model.name):
            series.skipped.append(Skipped(uri, "it does not match source.pattern"))
        elif step_format and not step_format.find(model.name):
            series.skipped.append(Skipped(uri, "it does not match step_format"))
        else:
            locate = functools.partial(series.tracker.folder, model.location, uri)
            models[Listed(uri, model.name, functools.partial(opened.open, uri, locate))] = model
    return models


def _set_steps_of_models(series: RunSeries) -> None:
    """Order logged models by the first numbering that tells them apart, or else by time."""
    declared, models = series.run.model_steps(), list(series.models.values())
    numberings: dict[str, Sequence[int | None]] = {
        "the steps that the models were logged with": [declared.get(m.id) for m in models],
        "the numbers in the models' names": steps_of([model.name for model in models]),
        "the steps of the models' metrics": [
            max((metric.step for metric in model.metrics), default=None) for model in models
        ],
    }
    series.ordered_by = "the times at which the models were logged"
    for ordered_by, steps in numberings.items():
        # Step 0 throughout is only MLflow's default.
        tells_them_apart = len(set(steps) - {None}) >= min(2, len(models))
        if any(steps) and tells_them_apart:
            for listed, step in zip(series.models, steps, strict=True):
                listed.set_step(step)
            series.ordered_by = ordered_by
            series.sort()
            return


class _ListedSave:
    """A listed checkpoint, which is opened only when its header or its time is asked for."""

    def __init__(self, listed: Listed) -> None:
        self._listed, self.step = listed, listed.step

    @property
    def counts_batches(self) -> bool:
        return step_in(self._listed.path) is not None

    @functools.cached_property
    def counters(self) -> dict[str, int]:
        return self._listed.counters()

    @functools.cached_property
    def saved_at(self) -> float | None:
        try:
            return self._listed.open().saved_at
        except (InputError, ChangedError):  # reported if the checkpoint is chosen
            return None


def evidence_of(series: RunSeries, metric: str | None) -> Evidence:
    """Return what the rules that match checkpoints to scores need to know of a run."""
    earlier = [series.history_of(run, metric) for run in series.earlier] if metric else []
    return Evidence(
        [_ListedSave(listed) for listed in series.listed],
        series.history(metric) if metric else MetricHistory(()),
        finished=series.run.status == "FINISHED",
        ended_at=series.run.end_time,
        replaced_steps=frozenset(step for history in earlier for step in history.steps),
    )


def stale_checkpoints(series: RunSeries, rules: Rules, by_age: bool) -> tuple[list[Listed], str]:
    """Return the checkpoints left over from before a run went back, and the reason to give.

    Raise if there may be some, unless `select.steps` says which to take. `by_age` says that the
    newest checkpoints are wanted, since weak signs matter only then.
    """
    listed = series.listed
    if len(listed) < 2 or any(saved.step is None for saved in listed):
        return [], ""
    metric = metric_for_rewinds(series, rules.metric)
    is_read_anyway = metric == rules.metric
    if (
        metric
        and not is_read_anyway
        and _may_be_long(series, metric)
        and _has_not_gone_back(series, metric)
    ):
        return [], ""
    evidence = evidence_of(series, metric)
    if not (branch := abandoned_branch(evidence, metric or "", by_age, bool(rules.metric))):
        return [], ""
    beyond = listed[branch.start :]
    if branch.certain:
        return beyond, f"it is from a branch that the run left: {branch.reason}"
    if rules.steps is not None:
        series.order_is_fixed = True  # or else the same save times would fail the order's check
        return [], ""
    first = listed[0].step
    head = listed[max(0, branch.start - 1)].step
    raise InputError(
        f"Run {series.run.id} may have been resumed from an earlier checkpoint: "
        f"{branch.reason}. Then {listing([saved.path for saved in beyond], 3)} would be from a "
        f'branch that it left. Set select.steps: "{first}:{head}" to leave that out, or '
        f'"{first}:" to keep it.'
    )


def _may_be_long(series: RunSeries, metric: str) -> bool:
    """Whether a metric may have a value for each of many batches. MLflow takes long to send it."""
    if HELD_OUT.match(metric):
        return False
    return any(run.metric_steps().get(metric, 0) > _MANY_STEPS for run in series.all_runs)


def _has_not_gone_back(series: RunSeries, metric: str) -> bool:
    """Whether times alone show that a run is at its highest step, without the metric's history."""
    *times, highest = (_ListedSave(each).saved_at for each in series.listed[-MOST_SAVES_SEARCHED:])
    if highest is None:
        return False
    run = series.run
    if run.status == "FINISHED":  # had it gone back, it would have saved again before its end
        return all(saved and saved <= highest for saved in times)
    since_highest_step = min(run.ended_at, time.time()) - run.metric_times().get(metric, 0)
    is_at_highest_step = abs(since_highest_step) < _RECENT_SECONDS
    return is_at_highest_step and all(saved and saved < highest for saved in times)


def metric_for_rewinds(series: RunSeries, ranked_by: str | None) -> str | None:
    """Return the metric in whose steps to look for a run going back.

    Any metric would show it. Prefer the one that is fetched anyway, and then a validation metric,
    which has few values.
    """
    steps = (pair for run in series.all_runs for pair in run.metric_steps().items())
    return min(
        # One that is only at step 0 is a summary.
        (name for name, step in steps if step and not name.startswith("system/")),
        key=lambda name: (name != ranked_by, not HELD_OUT.match(name), name),
        default=None,
    )


def sign_of_rotation(series: RunSeries, rules: Rules) -> str | None:
    """Return what shows that a running trainer will never have as many saves as the rules need."""
    needed = rules.saves_needed
    if not series.running or len(series.listed) >= needed:
        return None
    limit = series.run.params.get("save_total_limit", "")
    if limit.isdecimal() and 0 < int(limit) < needed:
        return f"its save_total_limit is {limit}"
    steps = [listed.step for listed in series.listed if listed.step is not None]
    interval = max((later - step for step, later in itertools.pairwise(steps)), default=0)
    if not interval:
        return None
    # A resumed run has its first step where its metrics begin.
    metric = metric_for_rewinds(series, rules.metric)
    start = (first_step(series.history(metric)) if metric else None) or 0
    if (steps[-1] - start) // interval < needed:
        return None
    return f"it has trained from step {start} to {steps[-1]}, and has only {listing(steps, 4)}"

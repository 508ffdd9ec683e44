"""A run's checkpoints, from among its artifacts and its logged models."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

from mlflow.entities import LoggedModel, Run

from avgtasks.discovery import ordering
from avgtasks.discovery.ambiguity import About
from avgtasks.discovery.finding import find_matching, matcher, normalised_pattern
from avgtasks.discovery.open_checkpoints import OpenCheckpoints
from avgtasks.discovery.ordering import put_in_order, skip_earlier_saves
from avgtasks.discovery.scores.evidence import MetricHistory, MetricPoint
from avgtasks.discovery.series import Listed, Series
from avgtasks.discovery.step_format import StepFormat
from avgtasks.discovery.steps import steps_of
from avgtasks.records import Skipped
from avgtasks.tracking import runs
from avgtasks.tracking.artifacts import Artifacts
from avgtasks.tracking.connection import Connection


@dataclass(kw_only=True, eq=False)
class RunSeries(Series):
    run: Run
    connection: Connection
    # Empty where the checkpoints are files.
    models: dict[Listed, LoggedModel] = field(default_factory=dict)
    # The runs that `run` resumed, oldest first, where they all saved to one folder.
    earlier: list[Run] = field(default_factory=list)
    # Why each path that leads nowhere does so.
    missing: list[str] = field(default_factory=list)
    # The URIs of the saves that have begun, and are not listed yet.
    unfinished: list[str] = field(default_factory=list)
    _histories: dict[tuple[str, str], MetricHistory] = field(default_factory=dict)

    @property
    def running(self) -> bool:
        return runs.is_running(self.run)

    @property
    def all_runs(self) -> list[Run]:
        return [*self.earlier, self.run]

    @property
    def metrics(self) -> dict[str, float]:
        """The latest value of each metric."""
        return {name: value for run in self.all_runs for name, value in run.data.metrics.items()}

    def history(self, metric: str) -> MetricHistory:
        """A metric's points. A later run's replace an earlier one's, from its first step on."""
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
        if (key := (run.info.run_id, metric)) not in self._histories:
            self._histories[key] = runs.history(self.connection, run, metric)
        return self._histories[key]

    def declared_steps(self) -> dict[str, int]:
        return runs.declared_steps(self.connection, self.run)


def first_step(history: MetricHistory) -> int | None:
    """Where a run's training began. A value at step 0 far before the rest is a summary."""
    steps = history.steps
    if len(steps) > 1 and steps[0] == 0 and history.zero_is_doubtful:
        return steps[1]
    if len(steps) > 2 and steps[0] == 0 and steps[1] > steps[2] - steps[1]:
        return steps[1]
    return steps[0] if steps else None


def find_series(
    artifacts: Artifacts,
    opened: OpenCheckpoints,
    run: Run,
    pattern: str | None,
    step_format: str | None = None,
) -> RunSeries:
    """The run's files or its logged models, whichever are more, oldest first."""
    pattern = normalised_pattern(pattern)
    by_format = StepFormat(step_format) if step_format else None
    series = RunSeries(run=run, connection=artifacts.connection)
    root = artifacts.root_folder(run.info.artifact_uri, f"runs:/{run.info.run_id}")
    findings = find_matching(root, pattern, by_format)
    series.take_over(findings)
    files = [
        Listed(
            node.uri, node.path, functools.partial(opened.open, node.uri, node.locate), node=node
        )
        for node in findings.checkpoints
    ]
    models = _logged_models(artifacts, opened, series, pattern, by_format)

    series.listed = [*files, *models]
    if len(files) >= len(models):
        series.skip(models, "a logged model beside the run's checkpoints; see source.pattern")
    else:
        series.skip(files, "a file beside the run's logged models; see source.pattern")
        series.models, series.doubts = models, []
    if series.models and not by_format:
        _number_models(series)
    else:
        put_in_order(series, by_format)
        number_the_rest(series)
    keep_the_numbered(series)
    if series.running and series.newest_lacks_files():
        series.skip(series.listed[-1:], "it is still being uploaded")
    return series


def keep_the_numbered(series: RunSeries) -> None:
    """Leave out what has no step beside a series that has, unless the user named it."""
    if series.placed() and not any(doubt.about is About.SERIES for doubt in series.doubts):
        series.skip([each for each in series.unplaced() if not each.named], "it has no step")
    skip_earlier_saves(series)


def number_the_rest(series: RunSeries) -> None:
    """Scores are logged by step, so a file without one in its name gets that of its header."""
    if not series.placed():
        ordering.place_by_headers(series)
    elif not any(doubt.about is About.SERIES for doubt in series.doubts):
        ordering.place_beside_the_numbered(series)


def _logged_models(
    artifacts: Artifacts,
    opened: OpenCheckpoints,
    series: RunSeries,
    pattern: str | None,
    step_format: StepFormat | None,
) -> dict[Listed, LoggedModel]:
    logged = list(runs.logged_models(series.connection, series.run))
    matches, models = matcher(pattern, [model.name for model in logged]), {}
    for model in logged:
        uri = f"models:/{model.model_id}"
        if str(model.status) != "READY":
            series.skipped.append(Skipped(uri, f"its upload is {str(model.status).lower()}"))
        elif not matches(model.name):
            series.skipped.append(Skipped(uri, "it does not match source.pattern"))
        elif step_format and not step_format.find(model.name):
            series.skipped.append(Skipped(uri, "it does not match step_format"))
        else:
            locate = functools.partial(artifacts.root_folder, model.artifact_location, uri)
            models[Listed(uri, model.name, functools.partial(opened.open, uri, locate))] = model
    return models


def _number_models(series: RunSeries) -> None:
    declared, models = series.declared_steps(), list(series.models.values())
    numberings: dict[str, Sequence[int | None]] = {
        "the steps that the models were logged with": [declared.get(m.model_id) for m in models],
        "the numbers in the models' names": steps_of([model.name for model in models]),
        "the steps of the models' metrics": [
            max((metric.step for metric in model.metrics or ()), default=None) for model in models
        ],
    }
    series.basis = "the times at which the models were logged"
    for basis, steps in numberings.items():
        # Step 0 throughout is only MLflow's default.
        if any(steps) and len(set(steps) - {None}) >= min(2, len(models)):
            for listed, step in zip(series.models, steps, strict=True):
                listed.set_step(step)
            series.basis = basis
            series.sort()
            return

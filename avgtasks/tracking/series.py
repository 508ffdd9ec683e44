"""A run's checkpoints, from among its artifacts and its logged models."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

from mlflow.entities import LoggedModel, Run

from avgtasks.discovery.opened import OpenCheckpoints
from avgtasks.discovery.patterns import find_matching, matches, normalised_pattern
from avgtasks.discovery.series import Listed, Series
from avgtasks.discovery.steps import steps_of
from avgtasks.records import Skipped
from avgtasks.tracking import runs
from avgtasks.tracking.artifacts import Artifacts
from avgtasks.tracking.connection import Connection


@dataclass(kw_only=True)
class RunSeries(Series):
    run: Run
    connection: Connection
    # Empty where the checkpoints are files.
    models: dict[Listed, LoggedModel] = field(default_factory=dict)

    @property
    def running(self) -> bool:
        return self.run.info.status in ("RUNNING", "SCHEDULED")

    def history(self, metric: str) -> runs.History:
        return runs.history(self.connection, self.run, metric)

    def declared_steps(self) -> dict[str, int]:
        return runs.declared_steps(self.connection, self.run)


def find_series(
    artifacts: Artifacts, opened: OpenCheckpoints, run: Run, pattern: str | None
) -> RunSeries:
    """The run's files or its logged models, whichever are more, oldest first."""
    pattern = normalised_pattern(pattern)
    series = RunSeries(run=run, connection=artifacts.connection)
    root = artifacts.root_folder(run.info.artifact_uri, f"runs:/{run.info.run_id}")
    files = []
    for found in find_matching(root, pattern):
        uri = f"{root.name}/{found.path}"
        opener = functools.partial(opened.open, uri, found.open)
        files.append(Listed(uri, found.path, opener, folder=found.folder))
    models = _logged_models(artifacts, opened, series, pattern)

    series.listed = [*files, *models]
    if len(files) >= len(models):
        series.skip(models, "a logged model beside the run's checkpoints; see source.pattern")
        series.number_by_names()
    else:
        series.skip(files, "a file beside the run's logged models; see source.pattern")
        series.models = models
        _number_models(series)
    series.put_in_order()
    if series.running:
        series.skip_partial_upload()
    return series


def _logged_models(
    artifacts: Artifacts, opened: OpenCheckpoints, series: RunSeries, pattern: str | None
) -> dict[Listed, LoggedModel]:
    models = {}
    for model in runs.logged_models(series.connection, series.run):
        uri = f"models:/{model.model_id}"
        if str(model.status) != "READY":
            series.skipped.append(Skipped(uri, f"its upload is {str(model.status).lower()}"))
        elif matches(model.name, pattern):
            locate = functools.partial(artifacts.root_folder, model.artifact_location, uri)
            models[Listed(uri, model.name, functools.partial(opened.open, uri, locate))] = model
    return models


def _number_models(series: RunSeries) -> None:
    declared, models = series.declared_steps(), list(series.models.values())
    numberings: list[Sequence[int | None]] = [
        [declared.get(model.model_id) for model in models],
        steps_of([model.name for model in models]),
        [max((metric.step for metric in model.metrics or ()), default=None) for model in models],
    ]
    for steps in numberings:
        # Step 0 throughout is only MLflow's default.
        if any(steps) and len(set(steps) - {None}) >= min(2, len(models)):
            for listed, step in zip(series.models, steps, strict=True):
                listed.step = step
            return

"""MLflow's training runs, as the plain records that `discovery/runs/` reads."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from mlflow import MlflowClient, entities

from avgtasks.discovery.runs.tracker import LinkedMetric, LoggedModel, Run
from avgtasks.discovery.scores.evidence import MetricHistory, MetricPoint
from avgtasks.errors import InputError, listing, suggestion
from avgtasks.storage.source import Folder
from avgtasks.tracking import runs, tags
from avgtasks.tracking.artifacts import Artifacts
from avgtasks.tracking.connection import every_page
from avgtasks.tracking.mlflow_private import latest_steps, latest_times

T = TypeVar("T")

_PARENT_TAG = "mlflow.parentRunId"
_SMALL_PAGE, _LARGEST_PAGE = 20, 1000


class MlflowTracker:
    """The `Tracker` of one MLflow server."""

    def __init__(self, artifacts: Artifacts) -> None:
        self._artifacts, self._connection = artifacts, artifacts.connection

    def run(self, run_id: str) -> Run:
        return self._as_run(runs.get_run(self._connection, run_id))

    def newest_first(self, experiment: str, filter: str | None, *, lazily: bool) -> Iterator[Run]:
        doing = f"searching experiment {experiment!r}"
        with self._connection.client(doing) as client:
            experiment_id = _experiment_id(client, experiment)
        page = _SMALL_PAGE if lazily else _LARGEST_PAGE
        found = self._search(doing, experiment_id, filter or "", page)
        if (newest := next(found, None)) is None:
            matching = f" that matches {filter!r}" if filter else ""
            raise InputError(
                f"Experiment {experiment!r} has no run{matching}. Check the name and the filter."
            )
        return itertools.chain([newest], found)

    def neighbours(self, run: Run) -> list[Run]:
        found = self._search("searching the run's experiment", run.experiment_id, "", _LARGEST_PAGE)
        return list(itertools.islice(found, _LARGEST_PAGE))

    def children(self, run: Run) -> list[Run]:
        doing, nested = (
            f"searching the children of run {run.id}",
            f"tags.`{_PARENT_TAG}` = '{run.id}'",
        )
        return list(self._search(doing, run.experiment_id, nested, _LARGEST_PAGE))[::-1]

    def history(self, run: Run, metric: str) -> MetricHistory:
        with self._connection.client(f"reading the metrics of run {run.id}") as client:
            points = client.get_metric_history(run.id, metric)
        return MetricHistory(MetricPoint(p.step, p.value, p.timestamp / 1000) for p in points)

    def logged_models(self, run: Run) -> list[LoggedModel]:
        return [
            LoggedModel(
                model.model_id,
                model.name,
                str(model.status),
                model.artifact_location,
                [LinkedMetric(m.key, m.value, m.step, m.timestamp) for m in model.metrics or ()],
            )
            for model in runs.models_of(self._connection, run.experiment_id, run.id)
        ]

    def folder(self, location: str, name: str) -> Folder:
        return self._artifacts.root_folder(location, name)

    def pinned(self, uri: str) -> str:
        return self._artifacts.pinned(uri)

    def experiment_name(self, run: Run) -> str:
        with self._connection.client("reading the run's experiment") as client:
            return str(client.get_experiment(run.experiment_id).name)

    def _search(self, doing: str, experiment_id: str, condition: str, page: int) -> Iterator[Run]:
        """Yield training runs, newest first. The client is held only while a page is fetched."""

        def fetch(page_token: str | None) -> Any:
            with self._connection.client(doing) as client:
                return client.search_runs(
                    [experiment_id],
                    condition,
                    order_by=["attributes.start_time DESC"],
                    max_results=page,
                    page_token=page_token,
                )

        return (self._as_run(run) for run in every_page(fetch) if tags.SCHEMA not in run.data.tags)

    def _as_run(self, run: entities.Run) -> Run:
        info, data = run.info, run.data
        return Run(
            id=info.run_id,
            name=info.run_name or "",
            experiment_id=info.experiment_id,
            parent_id=data.tags.get(_PARENT_TAG),
            status=info.status,
            started_at=(info.start_time or 0) / 1000,
            end_time=info.end_time / 1000 if info.end_time else None,
            artifact_uri=info.artifact_uri,
            params=data.params,
            tags=data.tags,
            metrics=_without_ours(data.metrics),
            metric_steps=lambda: _without_ours(latest_steps(data)),
            metric_times=lambda: latest_times(data),
            model_steps=functools.partial(self._model_steps, run),
        )

    def _model_steps(self, run: entities.Run) -> dict[str, int]:
        # A search's results may come without their outputs.
        outputs = run.outputs or runs.get_run(self._connection, run.info.run_id).outputs
        if not outputs:
            return {}
        return {output.model_id: output.step for output in outputs.model_outputs or ()}


def _without_ours(by_metric: Mapping[str, T]) -> dict[str, T]:
    """Return the trainer's metrics, without those that `follow` has logged."""
    return {name: v for name, v in by_metric.items() if not name.startswith(tags.CURVE_PREFIX)}


def _experiment_id(client: MlflowClient, name: str) -> str:
    experiment = client.get_experiment_by_name(name)
    if experiment is None or experiment.lifecycle_stage != "active":
        known = [found.name for found in every_page(client.search_experiments)]
        raise InputError(
            f"There is no experiment {name!r}. Choose one of: {listing(known)}."
            + suggestion(name, known)
        )
    return str(experiment.experiment_id)

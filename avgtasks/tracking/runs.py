"""Finding training runs, and reading what they logged."""

import itertools
from collections.abc import Iterator
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import LoggedModel
from mlflow.entities import Run as Run
from mlflow.exceptions import MlflowException

from avgtasks.discovery.scores.evidence import MetricHistory, MetricPoint
from avgtasks.errors import InputError, listing, suggestion
from avgtasks.recipe import SourceSection
from avgtasks.tracking import tags
from avgtasks.tracking.connection import Connection, every_page, is_missing

PARENT = "mlflow.parentRunId"
LARGEST_PAGE = 1000


def get_run(connection: Connection, run_id: str) -> Run:
    with connection.client(f"reading run {run_id}") as client:
        try:
            return client.get_run(run_id)
        except MlflowException as error:
            if not (is_missing(error) or error.error_code == "INVALID_PARAMETER_VALUE"):
                raise
    raise InputError(
        f"There is no run {run_id} in {connection.address.tracking_uri}. Copy the run's id "
        "from the MLflow UI, and check MLFLOW_TRACKING_URI."
    )


def check_source(connection: Connection, source: SourceSection) -> None:
    """Fail now if the address or a run id is wrong."""
    connection.check()
    for run_id in source.runs:
        get_run(connection, run_id)


def experiment_name(connection: Connection, run: Run) -> str:
    with connection.client("reading the run's experiment") as client:
        return str(client.get_experiment(run.info.experiment_id).name)


def is_running(run: Run) -> bool:
    return run.info.status in ("RUNNING", "SCHEDULED")


def title(run: Run) -> str:
    """What a message calls a run."""
    return f"run {run.info.run_id} ({run.info.run_name})"


def newest_first(connection: Connection, source: SourceSection, page: int) -> Iterator[Run]:
    """The training runs that match in a source's experiment. Raises if there are none."""
    name, doing = source.experiment or "", f"searching experiment {source.experiment!r}"
    with connection.client(doing) as client:
        experiment = _experiment_id(client, name)
    runs = _search(connection, doing, experiment, source.filter or "", page)
    if (newest := next(runs, None)) is None:
        matching = f" that matches {source.filter!r}" if source.filter else ""
        raise InputError(
            f"Experiment {name!r} has no run{matching}. Check the name and the filter."
        )
    return itertools.chain([newest], runs)


def children(connection: Connection, parent: Run) -> list[Run]:
    """The runs that are nested directly in a run, oldest first."""
    info = parent.info
    nested = f"tags.`{PARENT}` = '{info.run_id}'"
    doing = f"searching the children of run {info.run_id}"
    return list(_search(connection, doing, info.experiment_id, nested, LARGEST_PAGE))[::-1]


def latest_in(connection: Connection, experiment_id: str) -> list[Run]:
    """An experiment's latest training runs: as many as one request gives."""
    runs = _search(connection, "searching the run's experiment", experiment_id, "", LARGEST_PAGE)
    return list(itertools.islice(runs, LARGEST_PAGE))


def _search(
    connection: Connection, doing: str, experiment_id: str, condition: str, page: int
) -> Iterator[Run]:
    """Runs, newest first. The client is held only while a page is fetched."""

    def fetch(page_token: str | None) -> Any:
        with connection.client(doing) as client:
            return client.search_runs(
                [experiment_id],
                condition,
                order_by=["attributes.start_time DESC"],
                max_results=page,
                page_token=page_token,
            )

    # Our own results are no training runs.
    return (run for run in every_page(fetch) if tags.SCHEMA not in run.data.tags)


def placeholder_values(run: Run) -> dict[str, str]:
    """What each placeholder in `source.paths` stands for. Those that are blank are left out."""
    values = {"run_id": run.info.run_id, "run_name": run.info.run_name or ""}
    values |= {f"params.{key}": value for key, value in run.data.params.items()}
    values |= {f"tags.{key}": value for key, value in run.data.tags.items()}
    return {name: value for name, value in values.items() if value.strip() and "\0" not in value}


def _experiment_id(client: MlflowClient, name: str) -> str:
    experiment = client.get_experiment_by_name(name)
    if experiment is None or experiment.lifecycle_stage != "active":
        known = [found.name for found in every_page(client.search_experiments)]
        raise InputError(
            f"There is no experiment {name!r}. Choose one of: {listing(known)}."
            + suggestion(name, known)
        )
    return str(experiment.experiment_id)


def find_run(connection: Connection, run_id: str) -> Run | None:
    """The run, or None if a person has deleted it and `mlflow gc` has run since."""
    with connection.client(f"reading run {run_id}") as client:
        try:
            return client.get_run(run_id)
        except MlflowException as error:
            if not is_missing(error):
                raise
            return None


def logged_models(connection: Connection, run: Run) -> list[LoggedModel]:
    """The models that a run logged, oldest first."""
    info = run.info
    with connection.client(f"listing the models of run {info.run_id}") as client:
        of_this_run = f"source_run_id = '{info.run_id}'"
        models = list(every_page(client.search_logged_models, [info.experiment_id], of_this_run))
    return sorted(models, key=lambda model: model.creation_timestamp)


def declared_steps(connection: Connection, run: Run) -> dict[str, int]:
    """The `step=` of each `log_model` call, by model id."""
    outputs = run.outputs or get_run(connection, run.info.run_id).outputs
    if not outputs:
        return {}
    return {output.model_id: output.step for output in outputs.model_outputs or ()}


def history(connection: Connection, run: Run, metric: str) -> MetricHistory:
    run_id = run.info.run_id
    with connection.client(f"reading the metrics of run {run_id}") as client:
        logged = client.get_metric_history(run_id, metric)
    return MetricHistory(
        MetricPoint(point.step, point.value, point.timestamp / 1000) for point in logged
    )

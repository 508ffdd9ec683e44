"""Finding training runs, and reading what they logged."""

from mlflow import MlflowClient
from mlflow.entities import LoggedModel, Run
from mlflow.exceptions import MlflowException

from avgtasks.discovery.scores.history import History, Point
from avgtasks.errors import InputError, listing, redact, suggestion
from avgtasks.recipe import Source
from avgtasks.tracking import tags
from avgtasks.tracking.connection import Connection, every_page, is_missing


def get_run(connection: Connection, run_id: str) -> Run:
    with connection.client(f"reading run {run_id}") as client:
        try:
            return client.get_run(run_id)
        except MlflowException as error:
            if not (is_missing(error) or error.error_code == "INVALID_PARAMETER_VALUE"):
                raise
    raise InputError(
        redact(
            f"There is no run {run_id} in {connection.address.tracking_uri}. Copy the run's id "
            "from the MLflow UI, and check MLFLOW_TRACKING_URI."
        )
    )


def check_source(connection: Connection, source: Source) -> None:
    """Fail now if the address or a run id is wrong."""
    connection.check()
    for run_id in source.runs:
        get_run(connection, run_id)


def experiment_name(connection: Connection, run: Run) -> str:
    with connection.client("reading the run's experiment") as client:
        return str(client.get_experiment(run.info.experiment_id).name)


def find_runs(connection: Connection, source: Source, all_matching: bool) -> list[Run]:
    """The runs that a source names; or its experiment's latest, or all of those, oldest first."""
    if source.experiment is None:
        return [get_run(connection, run_id) for run_id in dict.fromkeys(source.runs)]
    runs = []
    with connection.client(f"searching experiment {source.experiment!r}") as client:
        newest_first = every_page(
            client.search_runs,
            [_experiment_id(client, source.experiment)],
            source.filter or "",
            order_by=["attributes.start_time DESC"],
            max_results=1000 if all_matching else 20,
        )
        for run in newest_first:
            if tags.SCHEMA not in run.data.tags:  # our own results are no training runs
                runs.append(run)
                if not all_matching:
                    break
    if not runs:
        matching = f" that matches {source.filter!r}" if source.filter else ""
        raise InputError(
            f"Experiment {source.experiment!r} has no run{matching}. Check the name and the filter."
        )
    return runs[::-1]


def _experiment_id(client: MlflowClient, name: str) -> str:
    experiment = client.get_experiment_by_name(name)
    if experiment is None or experiment.lifecycle_stage != "active":
        known = [found.name for found in every_page(client.search_experiments)]
        raise InputError(
            f"There is no experiment {name!r}. Choose one of: {listing(known)}."
            + suggestion(name, known)
        )
    return str(experiment.experiment_id)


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


def history(connection: Connection, run: Run, metric: str) -> History:
    run_id = run.info.run_id
    with connection.client(f"reading the metrics of run {run_id}") as client:
        logged = client.get_metric_history(run_id, metric)
    return History(Point(point.step, point.value, point.timestamp / 1000) for point in logged)

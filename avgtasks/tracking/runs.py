"""Looking up a run and its logged models."""

from mlflow.entities import LoggedModel, Run
from mlflow.exceptions import MlflowException

from avgtasks.errors import InputError
from avgtasks.recipe import SourceSection
from avgtasks.tracking.connection import Connection, every_page, is_missing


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
    """Return the models that a run logged, oldest first."""
    return models_of(connection, run.info.experiment_id, run.info.run_id)


def models_of(connection: Connection, experiment_id: str, run_id: str) -> list[LoggedModel]:
    with connection.client(f"listing the models of run {run_id}") as client:
        of_this_run = f"source_run_id = '{run_id}'"
        models = list(every_page(client.search_logged_models, [experiment_id], of_this_run))
    return sorted(models, key=lambda model: model.creation_timestamp)

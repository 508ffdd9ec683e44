"""Whether MLflow can register a result, found out before the work and without writing."""

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from avgtasks.errors import InputError
from avgtasks.tracking.connection import Connection, is_missing, is_server

_NO_MODEL = "m-" + "0" * 32


def check_can_register(connection: Connection) -> None:
    with connection.client("asking for logged models") as client:
        try:
            client.get_logged_model(_NO_MODEL)
        except MlflowException as error:
            if error.error_code == "ENDPOINT_NOT_FOUND" or error.get_http_status_code() >= 500:
                raise
    registry = connection.address.registry_uri
    if registry and is_server(registry) and not _shares_database(connection, registry):
        raise InputError(
            f"The registry at {registry} is a server with a database of its own. It registers "
            f"only models that were logged there, not at {connection.address.tracking_uri}. "
            "Unset MLFLOW_REGISTRY_URI, or set it to the registry's database."
        )


def _shares_database(connection: Connection, registry: str) -> bool:
    """Whether the registry's server knows the tracking server's newest experiment."""
    with connection.client("comparing the registry with the tracking server") as client:
        for ours in client.search_experiments(max_results=1):
            try:
                theirs = MlflowClient(registry, registry).get_experiment(ours.experiment_id)
            except MlflowException as error:
                if not is_missing(error):
                    raise
                return False
            return bool(theirs.creation_time == ours.creation_time)
    return True

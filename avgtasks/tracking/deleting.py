"""Deleting results with their files, which MLflow would keep until `mlflow gc`."""

import logging
import time

from avgtasks.redaction import redact
from avgtasks.tracking import tags
from avgtasks.tracking.connection import Connection, every_page
from avgtasks.tracking.repositories import calling_location
from avgtasks.tracking.runs import find_run, logged_models

# A temporary model that is older belongs to a run that was killed.
_MAILBOX_SECONDS = 7 * 24 * 3600


def abandoned_models(connection: Connection, experiment_id: str) -> list[str]:
    """The ids of the temporary models that killed runs left in an experiment."""
    long_ago = int((time.time() - _MAILBOX_SECONDS) * 1000)
    abandoned = f"tags.`{tags.TEMPORARY}` = 'true' AND creation_time < {long_ago}"
    with connection.client("looking for abandoned temporary models") as client:
        found = every_page(client.search_logged_models, [experiment_id], abandoned)
        return [model.model_id for model in found]


def delete_model(connection: Connection, model_id: str) -> None:
    """Delete a logged model. Its record goes last, so that a failure can be tried again."""
    with connection.client("deleting a logged model") as client:
        _delete_files(connection, client.get_logged_model(model_id).artifact_location)
        client.delete_logged_model(model_id)


def delete_run(connection: Connection, run_id: str) -> None:
    """Delete a result's run and the models that it logged."""
    if (run := find_run(connection, run_id)) is None:
        return
    with connection.client("deleting a run") as client:
        for model in logged_models(connection, run):
            delete_model(connection, model.model_id)
        _delete_files(connection, run.info.artifact_uri)
        if run.info.lifecycle_stage == "active":
            client.delete_run(run_id)


def _delete_files(connection: Connection, location: str) -> None:
    try:
        with calling_location(connection, location)(f"deleting the files in {location}"):
            repository = connection.repository(location)
            if repository.list_artifacts():
                repository.delete_artifacts()
    except NotImplementedError:  # as on abfss://
        warning = f"Warning: MLflow cannot delete files in this store, so {location} stays."
        logging.getLogger("avgtasks").warning("%s", redact(warning))

"""The MLflow run and the logged model that hold one result."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from mlflow.entities import LoggedModelOutput, Metric, Param, RunStatus
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from avgtasks.errors import AvgtasksError, InputError
from avgtasks.tracking import tags
from avgtasks.tracking.connection import client, explained, tracking_uri

_ABANDONED_AFTER_SECONDS = 7 * 24 * 3600


def experiment_id(name: str) -> str:
    with explained(f"opening experiment {name!r}"):
        if (experiment := client().get_experiment_by_name(name)) is None:
            try:
                return client().create_experiment(name)
            except MlflowException:
                if (experiment := client().get_experiment_by_name(name)) is None:
                    raise  # otherwise another run has just created it
    if experiment.lifecycle_stage != "active":
        raise InputError(f"Experiment {name!r} is deleted. Restore it, or set register.experiment.")
    return str(experiment.experiment_id)


def start_run(experiment: str, name: str) -> str:
    with explained("starting a run"):
        marks = {tags.SCHEMA: str(tags.CURRENT_SCHEMA), "mlflow.source.name": "avgtasks"}
        return str(
            client().create_run(experiment_id(experiment), tags=marks, run_name=name).info.run_id
        )


def end_run(run_id: str, status: str = "FINISHED") -> None:
    with explained("ending a run"):
        # set_terminated would print the run's address on standard output.
        client()._tracking_client.store.update_run_info(
            run_id, RunStatus.from_string(status), int(time.time() * 1000), None
        )


def delete_run(run_id: str) -> None:
    with explained("deleting a run"):
        client().delete_run(run_id)


@contextmanager
def failing_on_error(run_id: str) -> Iterator[None]:
    try:
        yield
    except (InputError, KeyboardInterrupt):
        with suppress(AvgtasksError):
            end_run(run_id, "FAILED")
        raise


def log(
    run_id: str,
    *,
    metrics: Mapping[str, float] | None = None,
    params: Mapping[str, object] | None = None,
    folder: Path | None = None,
    note: str | None = None,
) -> None:
    now = int(time.time() * 1000)
    with explained(f"logging to run {run_id}"):
        client().log_batch(
            run_id,
            [Metric(k, v, now, 0) for k, v in (metrics or {}).items() if not math.isinf(v)],
            [Param(key, str(value)[:6000]) for key, value in (params or {}).items()],
            synchronous=True,
        )
        if note:
            client().set_tag(run_id, "mlflow.note.content", note, synchronous=True)
        if folder:
            client().log_artifacts(run_id, str(folder))


def new_model(run_id: str, name: str) -> str:
    with explained("creating a logged model"):
        experiment = client().get_run(run_id).info.experiment_id
        plain = "".join(c if c not in "/:.%\"'" else "_" for c in name)
        model_id: str = client().create_logged_model(experiment, plain, run_id).model_id
    return model_id


def upload_model(model_id: str, folder: Path) -> None:
    with explained("uploading the model"):
        client().log_model_artifacts(model_id, str(folder))


def finalize_model(run_id: str, model_id: str) -> None:
    with explained("finalizing the model"):
        client().finalize_logged_model(model_id, "READY")
        client().log_outputs(run_id, [LoggedModelOutput(model_id, 0)])


def delete_model(model_id: str) -> None:
    """With its files, which MLflow itself would keep until `mlflow gc`."""
    with explained("deleting a logged model"):
        location = client().get_logged_model(model_id).artifact_location
        get_artifact_repository(location, tracking_uri=tracking_uri()).delete_artifacts()
        client().delete_logged_model(model_id)


@contextmanager
def mailbox(experiment: str) -> Iterator[str]:
    """A place in MLflow where machines that share no disk leave files for each other."""
    with explained("creating a temporary logged model"):
        where, marks = experiment_id(experiment), {tags.TEMPORARY: "true"}
        long_ago = int((time.time() - _ABANDONED_AFTER_SECONDS) * 1000)
        abandoned = f"tags.`{tags.TEMPORARY}` = 'true' AND creation_time < {long_ago}"
        for model in client().search_logged_models([where], abandoned):
            delete_model(model.model_id)
        model_id = client().create_logged_model(where, "avgtasks-temporary", tags=marks).model_id
    try:
        yield model_id
    finally:
        with suppress(AvgtasksError):  # then a later run removes it
            delete_model(model_id)


def stored_code(experiment: str, digest: str, folder: Path) -> str:
    """The id of a run that holds this folder; the same code is stored once."""
    with explained("looking for the recipe's code"):
        same = f"tags.`{tags.CODE}` = '{digest}'"
        if found := client().search_runs([experiment_id(experiment)], same, max_results=1):
            return str(found[0].info.run_id)
    log(run_id := start_run(experiment, f"code-{digest[:8]}"), folder=folder)
    end_run(run_id)
    with explained("tagging the recipe's code"):
        client().set_tag(run_id, tags.CODE, digest, synchronous=True)
    return run_id

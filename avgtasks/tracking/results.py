"""The MLflow run and the logged model that hold one result."""

import math
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from mlflow.entities import LoggedModelOutput, Metric, Param, RunStatus
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from avgtasks.errors import AvgtasksError, InputError, UnavailableError
from avgtasks.tracking import tags
from avgtasks.tracking.connection import client, create, explained, tracking_uri

_ABANDONED_AFTER_SECONDS = 7 * 24 * 3600


def _now() -> int:
    return int(time.time() * 1000)


def experiment_id(name: str) -> str:
    def existing() -> str | None:
        experiment = client().get_experiment_by_name(name)
        if experiment and experiment.lifecycle_stage != "active":
            raise InputError(
                f"Experiment {name!r} is deleted. Restore it, or set register.experiment."
            )
        return str(experiment.experiment_id) if experiment else None

    with explained(doing := f"opening experiment {name!r}"):
        return existing() or create(doing, lambda: client().create_experiment(name), existing)


def start_run(experiment: str, name: str) -> str:
    where = experiment_id(experiment)
    marks = {tags.SCHEMA: str(tags.CURRENT_SCHEMA), "mlflow.source.name": "avgtasks"}
    run = create("starting a run", lambda: client().create_run(where, tags=marks, run_name=name))
    return str(run.info.run_id)


def end_run(run_id: str, status: str = "FINISHED") -> None:
    with explained("ending a run"):
        # set_terminated would print the run's address on standard output.
        store = client()._tracking_client.store
        store.update_run_info(run_id, RunStatus.from_string(status), _now(), None)


def delete_run(run_id: str) -> None:
    with explained("deleting a run"):
        client().delete_run(run_id)


@contextmanager
def failing_on_error(run_id: str) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if not isinstance(error, UnavailableError):  # then this call would only wait as long again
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
    with explained(f"logging to run {run_id}"):
        client().log_batch(
            run_id,
            [Metric(k, v, _now(), 0) for k, v in (metrics or {}).items() if not math.isinf(v)],
            [Param(key, str(value)[:6000]) for key, value in (params or {}).items()],
            synchronous=True,
        )
        if note:
            client().set_tag(run_id, "mlflow.note.content", note, synchronous=True)
        if folder:
            client().log_artifacts(run_id, str(folder))


def new_model(
    experiment: str, name: str, run_id: str | None = None, marks: dict[str, str] | None = None
) -> str:
    where, legal = experiment_id(experiment), re.sub(r"""[/:.%"']""", "_", name)
    model = create(
        "creating a logged model", lambda: client().create_logged_model(where, legal, run_id, marks)
    )
    return str(model.model_id)


def upload_model(model_id: str, folder: Path) -> None:
    with explained("uploading the model"):
        client().log_model_artifacts(model_id, str(folder))


def finalize_model(run_id: str, model_id: str) -> None:
    with explained("finalizing the model"):
        client().finalize_logged_model(model_id, "READY")
    outputs = [LoggedModelOutput(model_id, 0)]
    create("linking the model to its run", lambda: client().log_outputs(run_id, outputs))


def delete_model(model_id: str) -> None:
    """With its files, which MLflow itself would keep until `mlflow gc`."""
    with explained("deleting a logged model"):
        location = client().get_logged_model(model_id).artifact_location
        get_artifact_repository(location, tracking_uri=tracking_uri()).delete_artifacts()
        client().delete_logged_model(model_id)


@contextmanager
def mailbox(experiment: str) -> Iterator[str]:
    """A place in MLflow where machines that share no disk leave files for each other."""
    long_ago = _now() - 1000 * _ABANDONED_AFTER_SECONDS
    abandoned = f"tags.`{tags.TEMPORARY}` = 'true' AND creation_time < {long_ago}"
    with explained("removing abandoned temporary models"):
        for model in client().search_logged_models([experiment_id(experiment)], abandoned):
            delete_model(model.model_id)
    model_id = new_model(experiment, "avgtasks-temporary", marks={tags.TEMPORARY: "true"})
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

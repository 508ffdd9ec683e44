"""The MLflow runs and logged models that hold results."""

import math
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlencode

from mlflow.entities import LoggedModelOutput, Metric, Param, RunStatus, RunTag

from avgtasks.errors import AvgtasksError, InputError, UnavailableError
from avgtasks.records import Verdict, Version
from avgtasks.tracking import tags, timeouts
from avgtasks.tracking.cleanup import abandoned_models, delete_model
from avgtasks.tracking.connection import Connection, best_effort, is_server

_PARAM_CHARACTERS = 6000


def _now() -> int:
    return int(time.time() * 1000)


class Results:
    """What avgtasks keeps in one experiment, which is created on first use."""

    def __init__(self, connection: Connection, experiment: str) -> None:
        self._connection, self._experiment = connection, experiment

    def find_experiment(self) -> str | None:
        """The experiment's id, if it exists. Raises if it has been deleted."""
        name = self._experiment
        with self._connection.client(f"opening experiment {name!r}") as client:
            experiment = client.get_experiment_by_name(name)
        if experiment and experiment.lifecycle_stage != "active":
            raise InputError(
                f"Experiment {name!r} is deleted. Restore it, or set register.experiment."
            )
        return str(experiment.experiment_id) if experiment else None

    def _experiment_id(self) -> str:
        return self.find_experiment() or self._connection.create(
            f"creating experiment {self._experiment!r}",
            lambda client: client.create_experiment(self._experiment),
            self.find_experiment,
        )

    @contextmanager
    def new_run(self, name: str, model: str | None = None) -> Iterator[str]:
        """Start a run and give its id. It ends as finished or, after an error, as failed."""
        experiment = self._experiment_id()
        marks = {tags.SCHEMA: str(tags.CURRENT_SCHEMA), "mlflow.source.name": "avgtasks"}
        if model:
            marks[tags.MODEL] = model
        run = self._connection.create(
            "starting a run",
            lambda client: client.create_run(experiment, tags=marks, run_name=name),
        )
        try:
            yield run.info.run_id
        except UnavailableError:  # ending the run would only wait as long again
            raise
        except BaseException:
            with suppress(AvgtasksError):
                self._end_run(run.info.run_id, "FAILED")
            raise
        self._end_run(run.info.run_id, "FINISHED")

    def _end_run(self, run_id: str, status: str) -> None:
        with self._connection.client("ending a run") as client:
            # set_terminated would print the run's address on standard output.
            store = client._tracking_client.store
            store.update_run_info(run_id, RunStatus.from_string(status), _now(), None)

    def log(
        self,
        run_id: str,
        *,
        metrics: Mapping[str, float] | None = None,
        params: Mapping[str, object] | None = None,
        folder: Path | None = None,
        note: str | None = None,
    ) -> None:
        finite = {name: value for name, value in (metrics or {}).items() if not math.isinf(value)}
        texts = {name: str(value)[:_PARAM_CHARACTERS] for name, value in (params or {}).items()}
        with self._connection.client(f"logging to run {run_id}") as client:
            client.log_batch(
                run_id,
                [Metric(name, value, _now(), 0) for name, value in finite.items()],
                [Param(name, text) for name, text in texts.items()],
                synchronous=True,
            )
            if note:
                client.set_tag(run_id, "mlflow.note.content", note, synchronous=True)
            if folder:
                self._upload(client.get_run(run_id).info.artifact_uri, folder)

    def _upload(self, location: str, folder: Path) -> None:
        # The client's own calls keep one store for each id, whichever server it came from.
        with timeouts.uploading():
            self._connection.repository(location).log_artifacts(str(folder))

    def new_model(
        self, name: str, run_id: str | None = None, marks: dict[str, str] | None = None
    ) -> str:
        experiment, legal = self._experiment_id(), re.sub(r"""[/:.%"']""", "_", name)
        model = self._connection.create(
            "creating a logged model",
            lambda client: client.create_logged_model(experiment, legal, run_id, marks),
        )
        return str(model.model_id)

    def upload_model(self, model_id: str, folder: Path) -> None:
        with self._connection.client("uploading the model") as client:
            self._upload(client.get_logged_model(model_id).artifact_location, folder)

    def finalize_model(self, run_id: str, model_id: str) -> None:
        with self._connection.client("finalizing the model") as client:
            client.finalize_logged_model(model_id, "READY")
        outputs = [LoggedModelOutput(model_id, 0)]
        self._connection.create(
            "linking the model to its run", lambda client: client.log_outputs(run_id, outputs)
        )

    @contextmanager
    def mailbox(self) -> Iterator[str]:
        """A logged model where machines that share no disk leave files for each other."""
        experiment = self._experiment_id()
        with best_effort():
            for abandoned in abandoned_models(self._connection, experiment):
                delete_model(self._connection, abandoned)
        model_id = self.new_model("avgtasks-temporary", marks={tags.TEMPORARY: "true"})
        try:
            yield model_id
        finally:
            with best_effort():  # a later run tries again
                delete_model(self._connection, model_id)

    def stored_code(self, digest: str, folder: Path) -> str:
        """The id of a run that holds this folder. The same code is stored once."""
        with self._connection.client("looking for the recipe's code") as client:
            same = f"tags.`{tags.CODE}` = '{digest}'"
            if found := client.search_runs([self._experiment_id()], same, max_results=1):
                return str(found[0].info.run_id)
        with self.new_run(f"code-{digest[:8]}") as run_id:
            self.log(run_id, folder=folder)
        with self._connection.client("tagging the recipe's code") as client:
            client.set_tag(run_id, tags.CODE, digest, synchronous=True)
        return run_id


def outcome_label(verdict: Verdict, alias: str | None) -> str:
    """A verdict in a few words."""
    if verdict.needs:
        return f"waiting for {verdict.needs}"
    if verdict.repeated:
        return "nothing new"
    if alias is None:
        return "registered"
    return f"promoted to {alias}" if verdict.promoted else f"not promoted to {alias}"


def run_name(model: str, number: int | None, outcome: str) -> str:
    return f"{model} v{number}: {outcome}" if number else f"{model}: {outcome}"


def label_run(
    connection: Connection, version: Version, outcome: str, links: dict[str, str] | None = None
) -> None:
    """Say on a version's run what became of it. A name that a person has given it stays."""
    if not version.run_id:
        return
    with best_effort(), connection.client(f"labelling run {version.run_id}") as client:
        run = client.get_run(version.run_id)
        found = run.data.tags
        if tags.SCHEMA not in found:  # another tool's
            return
        labels = {tags.MODEL: version.name, tags.VERSION: str(version.version)}
        labels |= {tags.OUTCOME: outcome, **(links or {})}
        earlier = run_name(version.name, version.version, found.get(tags.OUTCOME, ""))
        if run.info.run_name in (f"{version.name}-average", earlier):
            labels["mlflow.runName"] = run_name(version.name, version.version, outcome)[:250]
        batch = [RunTag(tag, value) for tag, value in labels.items()]
        client.log_batch(version.run_id, tags=batch, synchronous=True)


def run_url(connection: Connection, run_id: str) -> str | None:
    """A run's page in MLflow's UI. None where MLflow is a database."""
    address = connection.address
    if not (address.public_uri and is_server(address.public_uri)):
        return None
    with connection.client(f"reading run {run_id}") as client:
        experiment = client.get_run(run_id).info.experiment_id
    query = f"?{urlencode({'workspace': address.workspace})}" if address.workspace else ""
    return f"{address.public_uri.rstrip('/')}/#/experiments/{experiment}/runs/{run_id}{query}"

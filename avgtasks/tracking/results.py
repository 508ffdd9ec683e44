"""Creating the MLflow runs and logged models that hold results, and labelling those runs."""

import math
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import quote, urlencode

from mlflow.entities import LoggedModelInput, LoggedModelOutput, Metric, Param, RunTag

from avgtasks.errors import AvgtasksError, InputError, UnavailableError
from avgtasks.records import Evaluation, OutcomeName, Selection, Version
from avgtasks.tracking import mlflow_private, tags, timeouts
from avgtasks.tracking.cleanup import abandoned_models, delete_model
from avgtasks.tracking.connection import Connection, best_effort, is_server
from avgtasks.tracking.registry import Registry
from avgtasks.tracking.runs import find_run

# The most that MLflow stores of a description, of a param's value, and of a run's name.
_DESCRIPTION_CHARACTERS = 5000
_PARAM_CHARACTERS = 6000
_RUN_NAME_CHARACTERS = 250
_TRAINING_RUNS_SHOWN = 5
# What a version's description and its run's name can say has become of it.
ShownOutcome = OutcomeName | Literal["rolled_back"]


class TrainingRun(NamedTuple):
    """A run that a result's inputs come from, as a report shows it."""

    name: str
    status: str
    # Its page in MLflow's UI, if there is a server.
    url: str | None


def _now_in_milliseconds() -> int:
    return int(time.time() * 1000)


def _as_text(params: Mapping[str, object]) -> dict[str, str]:
    return {name: str(value)[:_PARAM_CHARACTERS] for name, value in params.items()}


class Results:
    """The runs and logged models that avgtasks keeps in one experiment, created on first use."""

    def __init__(self, connection: Connection, experiment: str) -> None:
        self._connection, self._experiment = connection, experiment

    def find_experiment(self) -> str | None:
        """Return the experiment's id, or None if there is none yet. Raise if it is deleted."""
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
        """Start a run and yield its id. It ends as finished or, after an error, as failed."""
        experiment = self._experiment_id()
        run_tags = {tags.SCHEMA: str(tags.CURRENT_SCHEMA), "mlflow.source.name": "avgtasks"}
        if model:
            run_tags[tags.MODEL] = model
        run = self._connection.create(
            "starting a run",
            lambda client: client.create_run(experiment, tags=run_tags, run_name=name),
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
            mlflow_private.end_run(client, run_id, status, _now_in_milliseconds())

    def log_scores(self, run_id: str, model_id: str | None, evaluation: Evaluation) -> None:
        """Add all scores to a run, and the result's own to its logged model too."""
        now = _now_in_milliseconds()
        metrics = []
        for name, score in evaluation.metrics.items():
            # Older servers show a logged model's NaN as 0, which would look like a perfect loss.
            is_of_model = name in evaluation.average and not math.isnan(score)
            if not math.isinf(score):
                metrics.append(Metric(name, score, now, 0, model_id if is_of_model else None))
        with self._connection.client(f"logging to run {run_id}") as client:
            client.log_batch(run_id, metrics, synchronous=True)

    def log_params(self, run_id: str, params: Mapping[str, object]) -> None:
        batch = [Param(name, text) for name, text in _as_text(params).items()]
        with self._connection.client(f"logging to run {run_id}") as client:
            client.log_batch(run_id, params=batch, synchronous=True)

    def log_files(self, run_id: str, folder: Path) -> None:
        with self._connection.client(f"logging to run {run_id}") as client:
            self._upload(client.get_run(run_id).info.artifact_uri, folder)

    def log_input_models(self, run_id: str, model_ids: Iterable[str]) -> None:
        if inputs := [LoggedModelInput(model_id) for model_id in dict.fromkeys(model_ids)]:
            self._connection.create(
                "linking the run to its inputs",
                lambda client: client.log_inputs(run_id, models=inputs),
            )

    def _upload(self, location: str, folder: Path) -> None:
        # `client.log_artifacts` caches a store for each id, and would mix up two servers' runs.
        with timeouts.uploading():
            self._connection.repository(location).log_artifacts(str(folder))

    def new_model(
        self,
        name: str,
        run_id: str | None = None,
        model_tags: dict[str, str] | None = None,
        params: Mapping[str, object] | None = None,
    ) -> str:
        """Create an empty logged model, and return its id."""
        experiment = self._experiment_id()
        legal_name = re.sub(r"""[/:.%"']""", "_", name)  # MLflow refuses these characters
        model = self._connection.create(
            "creating a logged model",
            lambda client: client.create_logged_model(
                experiment, legal_name, run_id, model_tags, _as_text(params or {})
            ),
        )
        return str(model.model_id)

    def upload_model(self, model_id: str, folder: Path) -> None:
        with self._connection.client("uploading the model") as client:
            self._upload(client.get_logged_model(model_id).artifact_location, folder)

    def finalize_model(self, run_id: str, model_id: str) -> None:
        """Mark a logged model as ready, and as an output of its run."""
        with self._connection.client("finalizing the model") as client:
            client.finalize_logged_model(model_id, "READY")
        outputs = [LoggedModelOutput(model_id, 0)]
        self._connection.create(
            "linking the model to its run", lambda client: client.log_outputs(run_id, outputs)
        )

    @contextmanager
    def mailbox(self) -> Iterator[str]:
        """Yield the id of a temporary logged model, through which two machines exchange files."""
        experiment = self._experiment_id()
        with best_effort():
            for abandoned in abandoned_models(self._connection, experiment):
                delete_model(self._connection, abandoned)
        model_id = self.new_model("avgtasks-temporary", model_tags={tags.TEMPORARY: "true"})
        try:
            yield model_id
        finally:
            with best_effort():  # a later run tries again
                delete_model(self._connection, model_id)

    def stored_code(self, digest: str, folder: Path) -> str:
        """Return the id of a run that holds this folder of code. The same code is stored once."""
        with self._connection.client("looking for the recipe's code") as client:
            same = f"tags.`{tags.CODE}` = '{digest}'"
            if found := client.search_runs([self._experiment_id()], same, max_results=1):
                return str(found[0].info.run_id)
        with self.new_run(f"code-{digest[:8]}") as run_id:
            self.log_files(run_id, folder)
        with self._connection.client("tagging the recipe's code") as client:
            client.set_tag(run_id, tags.CODE, digest, synchronous=True)
        return run_id


def outcome_label(outcome: ShownOutcome, alias: str | None = None) -> str:
    """Return what became of a version in a few words, which name the alias if it is given."""
    words, preposition = {
        "promoted": ("promoted", "to"),
        "lost": ("not promoted", "to"),
        "blocked": ("blocked", "from"),
        "rolled_back": ("rolled back", "from"),
        "waiting": ("waiting for approval", None),
        "registered": ("registered", None),
        "unchanged": ("nothing new", None),
        "nothing_yet": ("nothing yet", None),
    }[outcome]
    return f"{words} {preposition} {alias}" if preposition and alias else words


def run_name(model: str, number: int | None, outcome: str) -> str:
    return f"{model} v{number}: {outcome}" if number else f"{model}: {outcome}"


def label_run(
    connection: Connection, version: Version, outcome: str, links: dict[str, str] | None = None
) -> None:
    """Tag and rename a version's run after its outcome. A name that a person gave it stays."""
    if not version.run_id:
        return
    with best_effort(), connection.client(f"labelling run {version.run_id}") as client:
        run = client.get_run(version.run_id)
        found = run.data.tags
        if tags.SCHEMA not in found:  # another tool's run
            return
        labels = {tags.MODEL: version.name, tags.VERSION: str(version.version)}
        labels |= {tags.OUTCOME: outcome, **(links or {})}
        earlier_name = run_name(version.name, version.version, found.get(tags.OUTCOME, ""))
        if run.info.run_name in (f"{version.name}-average", earlier_name):
            new_name = run_name(version.name, version.version, outcome)
            labels["mlflow.runName"] = new_name[:_RUN_NAME_CHARACTERS]
        batch = [RunTag(tag, value) for tag, value in labels.items()]
        client.log_batch(version.run_id, tags=batch, synchronous=True)


def rewrite_description(registry: Registry, number: int, rewrite: Callable[[str], str]) -> None:
    """Pass our part of a version's description through a function.

    The version's run has a copy of our part. What a person has written around it stays. If they
    have edited the part itself, nothing changes. If they have deleted the run, nothing shows which
    part is ours, so the new text goes on top.
    """
    record, connection = registry.read(number), registry.connection
    run = find_run(connection, record.version.run_id) if record.version.run_id else None
    if run and run.info.lifecycle_stage != "active":  # its copy can no longer be kept current
        run = None
    whole = record.description or ""
    ours = run.data.tags.get(tags.DESCRIPTION, whole).strip() if run else ""
    if ours not in whole:
        return
    if ours:
        before, _, after = whole.partition(ours)
    else:
        before, after = "", f"\n\n{whole}"
    room = _DESCRIPTION_CHARACTERS - len(before + after)
    if room < 1:
        return
    new = rewrite(ours).strip()
    if len(new) > room:
        new = new[: room - 1] + "…"
    registry.describe(number, (before + new + after).strip())
    if run:
        with connection.client(f"describing run {run.info.run_id}") as client:
            client.set_tag(run.info.run_id, tags.DESCRIPTION, new, synchronous=True)


def page_url(connection: Connection, page: str, **query: str) -> str | None:
    """Return the URL of a page in MLflow's UI, or None if there is no server."""
    address = connection.address
    if not (address.public_uri and is_server(address.public_uri)):
        return None
    if address.workspace:
        query["workspace"] = address.workspace
    url = f"{address.public_uri.rstrip('/')}/#/{page}"
    return f"{url}?{urlencode(query, quote_via=quote)}" if query else url


def run_url(connection: Connection, run_id: str) -> str | None:
    """Return the URL of a run's page in MLflow's UI, or None if there is no server."""
    with connection.client(f"reading run {run_id}") as client:
        experiment = client.get_run(run_id).info.experiment_id
    return page_url(connection, f"experiments/{experiment}/runs/{run_id}")


def training_runs(connection: Connection, selection: Selection) -> list[TrainingRun]:
    """Return the first few runs that a result's inputs come from, except those that are gone."""
    run_ids = dict.fromkeys(ref.run_id for ref in selection.used if ref.run_id)
    found = []
    for run_id in list(run_ids)[:_TRAINING_RUNS_SHOWN]:
        with best_effort():
            if run := find_run(connection, run_id):
                url = run_url(connection, run_id)
                found.append(TrainingRun(run.info.run_name or run_id, run.info.status, url))
    return found

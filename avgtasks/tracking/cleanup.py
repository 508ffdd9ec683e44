"""Finding the runs and logged models that only avgtasks uses, and deleting them with their files.

A run stays if any version has its files, or if someone else has added anything to it.
"""

import logging
import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import LoggedModel, Run
from mlflow.entities.model_registry import ModelVersion

from avgtasks.errors import DamagedError
from avgtasks.records import SCORE_PREFIXES
from avgtasks.redaction import redact
from avgtasks.storage.source import Folder, read_json
from avgtasks.storage.walk import walk
from avgtasks.tracking import mlflow_private, tags
from avgtasks.tracking.artifacts import Artifacts
from avgtasks.tracking.connection import Connection, every_page
from avgtasks.tracking.read_tags import PrunedRecord, VersionRecord
from avgtasks.tracking.repositories import calling_location
from avgtasks.tracking.runs import find_run, logged_models

# A temporary model that is older belongs to a run that was killed.
_MAILBOX_SECONDS = 7 * 24 * 3600
# A younger upload that has not failed may belong to a run that is still going.
UPLOAD_HOURS = 24
# A server may have thousands of experiments, so they are searched in groups.
_EXPERIMENTS_IN_A_SEARCH = 100
_SEARCHING = "searching the versions of all models"
# The ids of runs and logged models are part of their files' location, however that is spelt.
_ID = re.compile(r"(?<![0-9a-f])[0-9a-f]{32}(?![0-9a-f])")

# What avgtasks itself puts in a result's run.
_OUR_RUN_FILES = re.compile(r"recipe\.yaml|avgtasks\.json|(report|verdicts/\d+)/report\.(md|png)")
# What a model from before 0.2.0 may hold. The lineage of later ones lists their files.
_UNLISTED_MODEL_FILES = re.compile(
    r"MLmodel|avgtasks\.json|conda\.yaml|python_env\.yaml|requirements\.txt"
    r"|(serving_)?input_example\.json|weights\.(safetensors|pt)"
    r"|data/(model\.pt[2h]|pickle_module_info\.txt|inputs\.json)"
    r"|(model|adapter|components|code|serving)/.+"
)
# Loading a model in place, from a local store, leaves these.
_LEFT_BY_LOADING = re.compile(r"registered_model_meta|(.+/)?__pycache__/.+")


def abandoned_models(connection: Connection, experiment_id: str) -> list[str]:
    """Return the ids of the temporary models that killed runs left in an experiment."""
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
    """Delete the files of a run or a model. MLflow itself would keep them until `mlflow gc`."""
    try:
        with calling_location(connection, location)(f"deleting the files in {location}"):
            repository = connection.repository(location)
            if repository.list_artifacts():
                repository.delete_artifacts()
    except NotImplementedError:  # as on abfss://
        warning = f"Warning: MLflow cannot delete files in this store, so {location} stays."
        logging.getLogger("avgtasks").warning("%s", redact(warning))


@dataclass(frozen=True)
class Leftovers:
    """The uploads that never became a version, or whose version prune has deleted."""

    # The ids of what may be deleted.
    runs: tuple[str, ...]
    temporary_models: tuple[str, ...]
    # The runs that stay because their upload may still be going on.
    recent_runs: tuple[str, ...]
    # The runs that stay because others have added to them, with what they added.
    added_to: dict[str, tuple[str, ...]]


def find_leftovers(
    connection: Connection, inspector: "RunInspector", model: str, pruned: Sequence[PrunedRecord]
) -> Leftovers:
    """Return what a model's killed and failed runs left, and what an interrupted prune left."""
    scores_of_pruned = {record.run_id: record.scores for record in pruned}
    added_to = {}
    runs: list[str] = []
    recent: list[str] = []
    experiments = set()
    for run in _result_runs(connection, model):
        info, run_tags = run.info, run.data.tags
        experiments.add(info.experiment_id)
        is_of_pruned = info.run_id in scores_of_pruned
        # Such a run has a version, or a person deleted that version and may want the files.
        was_registered = tags.VERSION in run_tags or tags.DESCRIPTION in run_tags
        if was_registered and not is_of_pruned:
            continue
        usage = inspector.usage_of(info.run_id, scores_of_pruned.get(info.run_id, ()), None)
        if usage.versions:
            continue
        if usage.additions:
            added_to[info.run_id] = usage.additions
            continue
        is_over = is_of_pruned or info.status in ("FAILED", "KILLED")
        is_old = time.time() - info.start_time / 1000 > UPLOAD_HOURS * 3600
        (runs if is_over or is_old else recent).append(info.run_id)
    temporary = []
    for experiment_id in sorted(experiments):
        temporary += abandoned_models(connection, experiment_id)
    return Leftovers(tuple(runs), tuple(temporary), tuple(recent), added_to)


def _result_runs(connection: Connection, model: str) -> Iterator[Run]:
    """Yield the model's runs from every experiment, since prune has no recipe that names one."""
    with connection.client("looking for what killed runs left") as client:
        ids = [each.experiment_id for each in every_page(client.search_experiments)]
        runs = [
            run
            for start in range(0, len(ids), _EXPERIMENTS_IN_A_SEARCH)
            for run in every_page(
                client.search_runs,
                ids[start : start + _EXPERIMENTS_IN_A_SEARCH],
                f"tags.`{tags.SCHEMA}` LIKE '%'",
            )
        ]
    for run in runs:
        # The first release named the model only in the run's name.
        if run.data.tags.get(tags.MODEL) == model or run.info.run_name == f"{model}-average":
            yield run


@dataclass(frozen=True)
class RunUsage:
    """Who uses a result's run."""

    # The URIs of the versions that come from the run or have its files.
    versions: frozenset[str]
    # Whether avgtasks did not start the run.
    is_foreign: bool = False
    # What others have put in the run, such as an ONNX export.
    additions: tuple[str, ...] = ()


class RunInspector:
    """Finds out who uses a result's run. It lists the versions of all models when it is made."""

    def __init__(self, artifacts: Artifacts) -> None:
        self._artifacts, self._connection = artifacts, artifacts.connection
        self._versions: dict[str, ModelVersion] = {}
        # The URIs of the versions that use each run or logged model, by its id.
        self._versions_by_id: defaultdict[str, set[str]] = defaultdict(set)
        with self._connection.client(_SEARCHING) as client:
            self._add(client, every_page(client.search_model_versions))

    def versions_of(self, name: str) -> list[VersionRecord]:
        """Return the records of one model's versions, oldest first."""
        records = (VersionRecord(each) for each in self._versions.values() if each.name == name)
        return sorted(records, key=lambda record: record.number)

    def catch_up(self) -> None:
        """Take in the versions that have been registered or copied since, in any model."""
        since = max((each.creation_timestamp for each in self._versions.values()), default=0)
        with self._connection.client(_SEARCHING) as client:
            newest_first = every_page(
                client.search_model_versions, max_results=5, order_by=["creation_timestamp DESC"]
            )
            self._add(client, takewhile(lambda v: v.creation_timestamp >= since, newest_first))

    def usage_of(self, run_id: str, scores: Collection[str], description: str | None) -> RunUsage:
        """Return who uses a run.

        `scores` are the names of its version's latest scores, and `description` is that version's.
        avgtasks gives both to the run as well, so they are no additions.
        """
        if (run := find_run(self._connection, run_id)) is None:
            return RunUsage(frozenset(self._versions_by_id[run_id]))
        models = logged_models(self._connection, run)
        ids = [run_id, *(model.model_id.removeprefix("m-") for model in models)]
        versions = frozenset(uri for each in ids for uri in self._versions_by_id[each])
        if tags.SCHEMA not in run.data.tags:
            return RunUsage(versions, is_foreign=True)
        added = _additions(self._artifacts, run, models, scores, description)
        return RunUsage(versions, additions=tuple(added))

    def _add(self, client: MlflowClient, versions: Iterable[ModelVersion]) -> None:
        for version in versions:
            name, number, location = version.name, version.version, str(version.source)
            if location.startswith("models:/"):  # only the registry knows where that led
                location += f" {client.get_model_version_download_uri(name, number)}"
            self._versions[uri := f"models:/{name}/{number}"] = version
            for each in _ID.findall(f"{version.run_id} {location}"):
                self._versions_by_id[each].add(uri)


def _additions(
    artifacts: Artifacts,
    run: Run,
    models: list[LoggedModel],
    scores: Collection[str],
    description: str | None,
) -> list[str]:
    """Describe each model, file, metric, param and tag in a run that avgtasks did not put there.

    `models` are the run's, oldest first.
    """
    folder = artifacts.root_folder(run.info.artifact_uri, f"runs:/{run.info.run_id}")
    try:
        has_lineage = tags.LINEAGE_FILE in folder.files
        lineage = read_json(folder.file(tags.LINEAGE_FILE)) if has_lineage else {}
    except DamagedError:
        return [f"a changed {tags.LINEAGE_FILE}"]
    added = list(_added_models(artifacts, models, lineage))
    added += [f"the file {p}" for p in _files_in(folder) if not _OUR_RUN_FILES.fullmatch(p)]
    added += [f"the tag {name}" for name in run.data.tags if not name.startswith(tags.OUR_PREFIXES)]
    if run.inputs:
        added += [f"the dataset {used.dataset.name}" for used in run.inputs.dataset_inputs]
    # Only the lineage tells which values are ours. It is gone where a prune was interrupted.
    if lineage:
        added += _added_values(run, lineage, scores, description)
    return added


def _added_values(
    run: Run, lineage: dict[str, Any], scores: Collection[str], description: str | None
) -> Iterator[str]:
    """Describe the metrics, the params and the description that are not ours."""
    evaluation = lineage.get("evaluation") or {}
    first_scores = [*(evaluation.get("average") or ()), *(evaluation.get("network") or ())]
    prefixes = "", *SCORE_PREFIXES
    our_metrics = {prefix + name for name in (*scores, *first_scores) for prefix in prefixes}
    for name, step in mlflow_private.latest_steps(run.data).items():
        if name not in our_metrics or step != 0:
            yield f"the metric {name}"

    our_params = _our_params(lineage)
    yield from (f"the param {name}" for name in run.data.params if name not in our_params)

    note = run.data.tags.get(tags.DESCRIPTION)
    if note and description and note != description:
        yield "an edited description"


def _our_params(lineage: dict[str, Any]) -> set[str]:
    """Return the names of the params that avgtasks may have given a run or its model."""
    names = {tags.INPUT_COUNT, tags.CHOSEN_CANDIDATE}
    for section, keys in lineage.get("recipe", {}).items():
        if isinstance(keys, dict):
            names.update(f"{section}.{key}" for key in keys)
    return names


def _added_models(
    artifacts: Artifacts, models: list[LoggedModel], lineage: dict[str, Any]
) -> Iterator[str]:
    """Describe the models that were logged after ours, and what was added to ours."""
    if not lineage:
        # The upload did not finish. Its model was created along with the run, so it is the first.
        yield from (f"the model {model.name}" for model in models[1:])
        return
    uris = [f"models:/{model.model_id}" for model in models]
    our_uri = lineage.get("average", {}).get("uri")
    # Any before ours are empty duplicates, from a request that was repeated.
    count = uris.index(our_uri) + 1 if our_uri in uris else 0
    yield from (f"the model {model.name}" for model in models[count:])
    if count:
        yield from _added_to_model(artifacts, models[count - 1], lineage)


def _added_to_model(
    artifacts: Artifacts, model: LoggedModel, lineage: dict[str, Any]
) -> Iterator[str]:
    """Describe the files, metrics, params and tags in our logged model that are not ours."""
    our_files, our_params = lineage.get("files"), _our_params(lineage)
    for path in _files_in(artifacts.root_folder(model.artifact_location, model.model_uri)):
        is_ours = path in our_files if our_files else _UNLISTED_MODEL_FILES.fullmatch(path)
        if not (is_ours or _LEFT_BY_LOADING.fullmatch(path)):
            yield f"the model's file {path}"
    for metric in model.metrics or ():
        if metric.run_id != model.source_run_id:  # those of our own run are checked with it
            yield f"the model's metric {metric.key}"
    yield from (f"the model's param {name}" for name in model.params if name not in our_params)
    for name in model.tags:
        if not name.startswith(tags.OUR_PREFIXES):
            yield f"the model's tag {name}"


def _files_in(root: Folder) -> Iterator[str]:
    for prefix, folder in walk(root, enter_twice=True):
        yield from (prefix + name for name in folder.files)

"""Writing and reading avgtasks.json, the file in each version that says how it was made."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from avgtasks.errors import InputError
from avgtasks.records import (
    Average,
    Build,
    Evaluation,
    RegisteredAverage,
    Selection,
    UploadedAverage,
    Version,
)
from avgtasks.storage.atomic import files_below
from avgtasks.storage.source import Folder, read_json
from avgtasks.tracking import tags
from avgtasks.tracking.artifacts import Artifacts

_AVERAGE = TypeAdapter(Average)
# The fields of a result that are stored under their own names.
_SHARED_FIELDS = ("key", "uri", "selection", "best_input", "refreshed", "trials", "device")


def to_document(average: UploadedAverage | RegisteredAverage) -> dict[str, Any]:
    """Return a result as versions store it, and as a GPU job exchanges it."""
    fields = dataclasses.asdict(average)
    document = {name: fields[name] for name in _SHARED_FIELDS} | {"seen": average.cache_keys}
    if isinstance(average, UploadedAverage):
        build = average.build
        document |= {"flavor": build.flavor, "build": build.id, "weights": build.weights}
        return document | {"run_id": average.run_id, "version": None}
    version = average.version
    return document | {
        "flavor": None,
        "run_id": version.run_id,
        "version": version.version,
        "rechecked": average.is_rechecked,
    }


def from_document(document: dict[str, Any], name: str) -> UploadedAverage | RegisteredAverage:
    """Return the result that `to_document` stored. `name` is its registered model's."""
    average = _AVERAGE.validate_python(document | {"cache_keys": document["seen"]})
    if document["version"] is not None:
        version = Version(name, document["version"], False, document["run_id"])
        return dataclasses.replace(average.registered(version), is_rechecked=document["rechecked"])
    model_id = document["uri"].removeprefix("models:/")
    # The first release stored neither the build nor the hash of the weights.
    build = Build(document["flavor"], document.get("build"), document.get("weights"))
    return average.uploaded(model_id, document["run_id"], build)


def write(
    folder: Path, recipe: dict[str, Any], average: UploadedAverage, evaluation: Evaluation | None
) -> None:
    """Add the lineage file to a model's folder. It lists the folder's files, for prune."""
    document = {
        "schema": tags.CURRENT_SCHEMA,
        "recipe": recipe,
        "average": to_document(average),
        "evaluation": evaluation and dataclasses.asdict(evaluation),
        "files": sorted({tags.LINEAGE_FILE, *map(str, files_below(folder))}),
    }
    (folder / tags.LINEAGE_FILE).write_text(json.dumps(document, indent=1))


def read(artifacts: Artifacts, version: Version) -> RegisteredAverage:
    """Return how a version was made. One that avgtasks did not make has no inputs."""
    if (document := _document_of(artifacts, version)) is None:
        return RegisteredAverage(key="", selection=Selection(), best_input=None, version=version)
    return from_document(document["average"], version.name).registered(version)


def recipe_section(artifacts: Artifacts, version: Version, name: str) -> dict[str, Any] | None:
    """Return a section of the recipe that made a version, if avgtasks made it."""
    document = _document_of(artifacts, version)
    return None if document is None else dict(document["recipe"].get(name) or {})


def examples_in_interval(artifacts: Artifacts, version: Version) -> int | None:
    """Return how many examples a version's first interval had. Before 0.2.0, only that says."""
    evaluation = (_document_of(artifacts, version) or {}).get("evaluation") or {}
    count: int | None = (evaluation.get("interval") or {}).get("examples")
    return count


def _document_of(artifacts: Artifacts, version: Version) -> dict[str, Any] | None:
    folder = artifacts.open(version.uri)
    if not (isinstance(folder, Folder) and tags.LINEAGE_FILE in folder.files):
        return None
    document = read_json(folder.file(tags.LINEAGE_FILE))
    if document["schema"] > tags.CURRENT_SCHEMA:
        raise InputError(f"{version.uri} was made by a later avgtasks. Upgrade this one.")
    return document

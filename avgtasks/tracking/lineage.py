"""The file in each version that says where it came from."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from avgtasks.errors import InputError
from avgtasks.records import (
    Average,
    Evaluation,
    RegisteredAverage,
    Selection,
    UploadedAverage,
    Version,
)
from avgtasks.storage.source import Folder, read_json
from avgtasks.tracking import tags
from avgtasks.tracking.artifacts import Artifacts

_AVERAGE = TypeAdapter(Average)
_SHARED_FIELDS = ("key", "uri", "selection", "best_input", "refreshed", "trials")


def to_document(average: UploadedAverage | RegisteredAverage) -> dict[str, Any]:
    """A result as versions store it, and as a GPU job exchanges it."""
    fields = dataclasses.asdict(average)
    document = {name: fields[name] for name in _SHARED_FIELDS} | {"seen": average.marks}
    if isinstance(average, UploadedAverage):
        return document | {"flavor": average.flavor, "run_id": average.run_id, "version": None}
    version = average.version
    return document | {"flavor": None, "run_id": version.run_id, "version": version.version}


def from_document(document: dict[str, Any], name: str) -> UploadedAverage | RegisteredAverage:
    """The reverse of `to_document`, for a result of the registered model `name`."""
    average = _AVERAGE.validate_python(document | {"marks": document["seen"]})
    if document["version"] is not None:
        return average.registered(Version(name, document["version"], False, document["run_id"]))
    model_id = document["uri"].removeprefix("models:/")
    return average.uploaded(model_id, document["run_id"], document["flavor"])


def write(
    folder: Path, recipe: dict[str, Any], average: UploadedAverage, evaluation: Evaluation | None
) -> None:
    document = {
        "schema": tags.CURRENT_SCHEMA,
        "recipe": recipe,
        "average": to_document(average),
        "evaluation": evaluation and dataclasses.asdict(evaluation),
    }
    (folder / tags.LINEAGE_FILE).write_text(json.dumps(document, indent=1))


def read(artifacts: Artifacts, version: Version) -> RegisteredAverage:
    """How a version was made. One that avgtasks did not make has no inputs."""
    folder = artifacts.open(version.uri)
    if not (isinstance(folder, Folder) and tags.LINEAGE_FILE in folder.files):
        return RegisteredAverage(key="", selection=Selection(), best_input=None, version=version)
    document = read_json(folder.file(tags.LINEAGE_FILE))
    if document["schema"] > tags.CURRENT_SCHEMA:
        raise InputError(f"{version.uri} was made by a later avgtasks. Upgrade this one.")
    return from_document(document["average"], version.name).registered(version)

"""The file in each version that says where it came from."""

import dataclasses
import json
from pathlib import Path

from pydantic import TypeAdapter

from avgtasks.errors import InputError
from avgtasks.recipe import Recipe
from avgtasks.records import Average, Evaluation, Selection, Version
from avgtasks.storage.source import Folder, read_json
from avgtasks.tracking import artifacts, tags

_AVERAGE = TypeAdapter(Average)


def write(folder: Path, recipe: Recipe, average: Average, evaluation: Evaluation | None) -> None:
    document = {
        "schema": tags.CURRENT_SCHEMA,
        "recipe": recipe.model_dump(mode="json", exclude_defaults=True),
        "average": dataclasses.asdict(average),
        "evaluation": evaluation and dataclasses.asdict(evaluation),
    }
    (folder / tags.LINEAGE_FILE).write_text(json.dumps(document, indent=1))


def read(version: Version) -> Average:
    """A version that avgtasks did not make has no inputs."""
    folder = artifacts.open_uri(version.uri)
    average = Average("", version.uri, Selection(), None)
    if isinstance(folder, Folder) and tags.LINEAGE_FILE in folder.files:
        document = read_json(folder.file(tags.LINEAGE_FILE))
        if document["schema"] > tags.CURRENT_SCHEMA:
            raise InputError(f"{version.uri} was made by a later avgtasks. Upgrade this one.")
        average = _AVERAGE.validate_python(document["average"])
    return dataclasses.replace(
        average, uri=version.uri, run_id=version.run_id, version=version.version
    )

"""Which registered versions, of any model, depend on the files of a run."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from mlflow.exceptions import MlflowException

from avgtasks.tracking import tags
from avgtasks.tracking.connection import Connection, every_page, is_missing
from avgtasks.tracking.runs import logged_models

# The ids of runs and logged models are part of their files' location, however that is spelt.
_ID = re.compile(r"(?<![0-9a-f])[0-9a-f]{32}(?![0-9a-f])")


@dataclass(frozen=True)
class Use:
    # The URIs of the versions that come from the run or have its files.
    versions: frozenset[str]
    # Whether avgtasks did not start the run.
    is_foreign: bool = False
    # Whether a model was logged to it beside the result, such as an ONNX export.
    has_other_models: bool = False


class Usage:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def of_run(self, run_id: str) -> Use:
        with self._connection.client(f"reading run {run_id}") as client:
            try:
                run = client.get_run(run_id)
            except MlflowException as error:
                if not is_missing(error):
                    raise
                return Use(frozenset(self._versions_by_id[run_id]))
        models = logged_models(self._connection, run)
        ids = [run_id, *(model.model_id.removeprefix("m-") for model in models)]
        return Use(
            frozenset(uri for id in ids for uri in self._versions_by_id[id]),
            is_foreign=tags.SCHEMA not in run.data.tags,
            has_other_models=len({model.name for model in models}) > 1,
        )

    @cached_property
    def _versions_by_id(self) -> defaultdict[str, set[str]]:
        found: defaultdict[str, set[str]] = defaultdict(set)
        with self._connection.client("searching the versions of all models") as client:
            for version in every_page(client.search_model_versions):
                name, number, location = version.name, version.version, str(version.source)
                if location.startswith("models:/"):  # only the registry knows where that led
                    location += f" {client.get_model_version_download_uri(name, number)}"
                for id in _ID.findall(f"{version.run_id} {location}"):
                    found[id].add(f"models:/{name}/{number}")
        return found

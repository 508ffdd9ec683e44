"""Who else uses a result's run: the versions that have its files, and those who added to it."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from avgtasks.tracking import tags
from avgtasks.tracking.additions import additions
from avgtasks.tracking.artifacts import Artifacts
from avgtasks.tracking.connection import every_page
from avgtasks.tracking.runs import find_run, logged_models

# The ids of runs and logged models are part of their files' location, however that is spelt.
_ID = re.compile(r"(?<![0-9a-f])[0-9a-f]{32}(?![0-9a-f])")


@dataclass(frozen=True)
class Use:
    # The URIs of the versions that come from the run or have its files.
    versions: frozenset[str]
    # Whether avgtasks did not start the run.
    is_foreign: bool = False
    # What others have put in the run, such as an ONNX export.
    additions: tuple[str, ...] = ()


class Usage:
    def __init__(self, artifacts: Artifacts) -> None:
        self._artifacts, self._connection = artifacts, artifacts.connection

    def of_run(self, run_id: str, scores: Collection[str], description: str | None) -> Use:
        """Look at a run. `additions` explains `scores` and `description`."""
        if (run := find_run(self._connection, run_id)) is None:
            return Use(frozenset(self._versions_by_id[run_id]))
        models = logged_models(self._connection, run)
        ids = [run_id, *(model.model_id.removeprefix("m-") for model in models)]
        versions = frozenset(uri for id in ids for uri in self._versions_by_id[id])
        if tags.SCHEMA not in run.data.tags:
            return Use(versions, is_foreign=True)
        added = additions(self._artifacts, run, models, scores, description)
        return Use(versions, additions=tuple(added))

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

"""The versions and aliases of a registered model.

MLflow has no idempotent create and no compare-and-swap, so writers hold the model's lock.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from mlflow.entities.model_registry import ModelVersion, RegisteredModel
from mlflow.exceptions import MlflowException

from avgtasks.errors import InputError, suggestion
from avgtasks.records import Evaluation, UploadedAverage, Version
from avgtasks.tracking import tags
from avgtasks.tracking.connection import Connection, best_effort, every_page, is_missing
from avgtasks.tracking.runs import find_run

TAG_CHARACTERS = 5000


@dataclass(frozen=True)
class VersionRecord:
    """A version as the registry lists it."""

    version: Version
    tags: Mapping[str, str]
    created: datetime
    source: str
    # Of MLflow's older way to mark versions, such as "Production". None if it has none.
    stage: str | None
    description: str | None

    @property
    def number(self) -> int:
        return self.version.version

    @property
    def is_ours(self) -> bool:
        return tags.KEY in self.tags and not self.is_copy

    @property
    def is_copy(self) -> bool:
        """Whether it is MLflow's copy of one of our versions, with its tags and no files."""
        return tags.KEY in self.tags and self.source.startswith("models:/")


class Registry:
    def __init__(self, connection: Connection, name: str) -> None:
        self.connection, self.name = connection, name

    def version(self, number: int) -> Version:
        return _as_version(self._get(number))

    def tags_of(self, number: int) -> Mapping[str, str]:
        found: Mapping[str, str] = self._get(number).tags
        return found

    def set_tag(self, number: int, tag: str, value: str) -> None:
        with self.connection.client(f"tagging version {number} of {self.name}") as client:
            client.set_model_version_tag(self.name, str(number), tag, value)

    def delete_tag(self, number: int, tag: str) -> None:
        with self.connection.client(f"tagging version {number} of {self.name}") as client:
            client.delete_model_version_tag(self.name, str(number), tag)

    def describe(self, number: int, description: str) -> None:
        with self.connection.client(f"describing version {number} of {self.name}") as client:
            client.update_model_version(self.name, str(number), description)

    def holder(self, alias: str) -> int | None:
        """The number of the version that has the alias."""
        # get_model_version_by_alias reports a free alias with the code of a bad request.
        return self.holders().get(alias)

    def holders(self) -> dict[str, int]:
        model = self._model()
        return (
            {alias: int(model.aliases[alias]) for alias in sorted(model.aliases)} if model else {}
        )

    def exists(self) -> bool:
        return self._model() is not None

    def has(self, number: int) -> bool:
        with self.connection.client(f"reading version {number} of {self.name}") as client:
            try:
                client.get_model_version(self.name, str(number))
            except MlflowException as error:
                if not is_missing(error):
                    raise
                return False
        return True

    def listing(self) -> list[VersionRecord]:
        """Every version, whoever made it, oldest first."""
        # A filter cannot quote every name, so a wildcard stands for each unusual character.
        pattern = re.sub(r"[^A-Za-z0-9 .-]", "_", self.name)
        return list(map(_as_listed, self._search(f"name LIKE '{pattern}'")))

    def delete(self, number: int) -> None:
        with self.connection.client(f"deleting version {number} of {self.name}") as client:
            client.delete_model_version(self.name, str(number))

    def check_exists(self) -> None:
        if self.exists():
            return
        with self.connection.client("listing the registered models") as client:
            names = [model.name for model in client.search_registered_models(max_results=1000)]
        raise InputError(
            f"There is no registered model {self.name!r}."
            + (suggestion(self.name, names) or " Check the name, and MLFLOW_TRACKING_URI.")
        )

    def set_alias(self, alias: str, number: int) -> None:
        with self.connection.client(f"moving {self.name}@{alias}") as client:
            client.set_registered_model_alias(self.name, alias, str(number))

    def model_tags(self) -> Mapping[str, str]:
        model = self._model()
        return model.tags if model else {}

    def set_model_tag(self, tag: str, value: str) -> None:
        with self.connection.client(f"tagging {self.name}") as client:
            client.set_registered_model_tag(self.name, tag, value)

    def delete_model_tag(self, tag: str) -> None:
        with self.connection.client(f"tagging {self.name}") as client:
            client.delete_registered_model_tag(self.name, tag)

    def with_tag(self, tag: str, value: str | None = None) -> list[Version]:
        """The versions whose tag has this value, or any, oldest first."""
        return list(map(_as_version, self._tagged(tag, value)))

    def with_mark(self, marks: Sequence[str]) -> Version | None:
        """The version that is known to be the result for one of these marks."""
        for mark in marks:
            if found := self.with_tag(tags.mark(mark)):
                return found[-1]
        return None

    def remember(self, version: Version, marks: Sequence[str]) -> None:
        """Make this the one version that has these marks."""
        for tag in _mark_tags(marks):
            numbers = {marked.version for marked in self.with_tag(tag)}
            if version.version not in numbers:
                self.set_tag(version.version, tag, "true")
            for other in numbers - {version.version}:  # a forced run has found another result
                self.delete_tag(other, tag)

    def version_of(self, average: UploadedAverage) -> Version | None:
        """The version of an upload's build, which may have come from another run's upload."""
        return next(map(_as_version, self._of_build(average.key, average.build.id)), None)

    def create(
        self, average: UploadedAverage, evaluation: Evaluation | None, description: str
    ) -> Version:
        """Register an uploaded result. Of several versions of its build, the lowest stays."""
        name, doing = self.name, f"registering a version of {self.name}"
        with self.connection.client(doing) as client:
            location = client.get_logged_model(average.model_id).artifact_location
        if self._model() is None:
            self.connection.create(
                doing, lambda client: client.create_registered_model(name), self._model
            )
        self.connection.create(
            doing,
            lambda client: client.create_model_version(
                name,
                location,
                run_id=average.run_id,
                tags=_first_tags(average, evaluation),
                description=description,
                model_id=average.model_id,
            ),
            lambda: self.version_of(average),
        )
        kept = self._of_build(average.key, average.build.id)[0]
        return _as_version(kept, created=kept.source == location)

    def is_settled(self, version: Version, marks: Sequence[str]) -> bool:
        """Whether `remove_copies` and `remember` would find nothing to do."""
        has_marks = all(self.with_tag(tag) == [version] for tag in _mark_tags(marks))
        return has_marks and not self._copies_of(version)

    def _copies_of(self, version: Version) -> list[ModelVersion]:
        """The later versions of a version's build, but none that a person made with its tags."""
        marks = self.tags_of(version.version)
        later = self._of_build(marks[tags.KEY], marks.get(tags.BUILD))[1:]
        return [found for found in later if self._is_from_our_upload(found)]

    def _is_from_our_upload(self, found: ModelVersion) -> bool:
        if _as_listed(found).is_copy or not found.run_id:
            return False
        run = find_run(self.connection, found.run_id)
        return run is not None and tags.SCHEMA in run.data.tags

    def remove_copies(self, version: Version) -> None:
        """Delete what a retried request or a race registered again, unless it has an alias."""
        copies = self._copies_of(version)
        doing = f"removing a repeated version of {self.name}"
        with best_effort(), self.connection.client(doing) as client:
            for copy in copies:
                try:
                    if not client.get_model_version(self.name, copy.version).aliases:
                        client.delete_model_version(self.name, copy.version)
                except MlflowException as error:
                    if not is_missing(error):
                        raise

    def uses(self, average: UploadedAverage) -> bool:
        """Whether a version has this upload's files."""
        versions = self._tagged(tags.KEY, average.key)
        return any(version.run_id == average.run_id for version in versions)

    def _get(self, number: int) -> ModelVersion:
        with self.connection.client(f"reading version {number} of {self.name}") as client:
            return client.get_model_version(self.name, str(number))

    def _model(self) -> RegisteredModel | None:
        with self.connection.client(f"reading the registered model {self.name}") as client:
            try:
                return client.get_registered_model(self.name)
            except MlflowException as error:
                if not is_missing(error):
                    raise
                return None

    def _of_build(self, key: str, build: str | None) -> list[ModelVersion]:
        return [
            found for found in self._tagged(tags.KEY, key) if found.tags.get(tags.BUILD) == build
        ]

    def _tagged(self, tag: str, value: str | None) -> list[ModelVersion]:
        condition = "LIKE '%'" if value is None else f"= '{value}'"
        return self._search(f"tags.`{tag}` {condition}")

    def _search(self, condition: str) -> list[ModelVersion]:
        # A filter cannot quote every name, so the name is compared here.
        with self.connection.client(f"searching the versions of {self.name}") as client:
            found = every_page(client.search_model_versions, condition)
            ours = [version for version in found if version.name == self.name]
        return sorted(ours, key=lambda version: int(version.version))


def _as_version(found: ModelVersion, created: bool = False) -> Version:
    return Version(found.name, int(found.version), created, found.run_id or None)


def _as_listed(found: ModelVersion) -> VersionRecord:
    created = datetime.fromtimestamp(found.creation_timestamp // 1000, UTC)
    stage = None if found.current_stage in ("None", "Archived") else found.current_stage
    source, description = str(found.source), found.description
    return VersionRecord(_as_version(found), found.tags, created, source, stage, description)


def _mark_tags(marks: Sequence[str]) -> dict[str, str]:
    return dict.fromkeys(map(tags.mark, marks), "true")


def _first_tags(average: UploadedAverage, evaluation: Evaluation | None) -> dict[str, str]:
    used = average.selection.used
    inputs = json.dumps([{"uri": r.uri, "digest": r.digest, "weight": r.weight} for r in used])
    first = {
        tags.SCHEMA: str(tags.CURRENT_SCHEMA),
        tags.KEY: average.key,
        tags.FLAVOR: average.build.flavor,
        tags.VERIFIED: "true" if all(ref.verified for ref in used) else "unverified",
        tags.INPUTS: inputs if len(inputs) <= TAG_CHARACTERS else f"see {tags.LINEAGE_FILE}",
    }
    if base := average.selection.base:
        first[tags.BASE] = json.dumps({"uri": base.uri, "digest": base.digest})
        if not base.verified:
            first[tags.VERIFIED] = "unverified"
    if average.build.id and average.build.weights:
        first |= {tags.BUILD: average.build.id, tags.WEIGHTS: average.build.weights}
    if evaluation:
        first[tags.SCORES] = scores_tag(evaluation)
    return first | _mark_tags(average.marks)


def scores_tag(evaluation: Evaluation) -> str:
    """As many of the scores as a tag holds. The run has them all."""
    scores = evaluation.metrics
    while len(text := json.dumps(scores)) > TAG_CHARACTERS:
        scores.popitem()
    return text

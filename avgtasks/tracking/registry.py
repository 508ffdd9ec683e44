"""Finding, creating and deleting the versions of a registered model, and moving its aliases.

MLflow has no idempotent create and no compare-and-swap, so writers hold the model's lock.
"""

import dataclasses
import re
from collections.abc import Sequence

from mlflow.entities.model_registry import RegisteredModel
from mlflow.exceptions import MlflowException

from avgtasks.errors import InputError, suggestion
from avgtasks.records import UploadedAverage, Version
from avgtasks.tracking import read_tags, tags
from avgtasks.tracking.connection import (
    Connection,
    best_effort,
    check_registry_kind,
    every_page,
    is_missing,
)
from avgtasks.tracking.read_tags import ModelRecord, PrunedRecord, VersionRecord
from avgtasks.tracking.runs import find_run

# The most that one request returns. They serve only to suggest a name.
_MODELS_LISTED = 1000


class Registry:
    """One registered model in MLflow. Nothing is cached: each method asks the server.

    Lists of versions come oldest first.
    """

    def __init__(self, connection: Connection, name: str) -> None:
        check_registry_kind(connection.address)
        self.connection, self.name = connection, name

    def model(self) -> ModelRecord:
        """Return the registered model's record, which is empty if there is no such model."""
        return ModelRecord(self._registered_model())

    def check_exists(self) -> None:
        """Raise if there is no such registered model."""
        if self.model().exists:
            return
        with self.connection.client("listing the registered models") as client:
            models = client.search_registered_models(max_results=_MODELS_LISTED)
        advice = suggestion(self.name, [model.name for model in models])
        raise InputError(
            f"There is no registered model {self.name!r}."
            + (advice or " Check the name, and MLFLOW_TRACKING_URI.")
        )

    def holder(self, alias: str) -> int | None:
        """Return the number of the version that has the alias."""
        # get_model_version_by_alias reports a free alias with the code of a bad request.
        return self.model().holders.get(alias)

    def set_alias(self, alias: str, number: int) -> None:
        with self.connection.client(f"moving {self.name}@{alias}") as client:
            client.set_registered_model_alias(self.name, alias, str(number))

    def read(self, number: int) -> VersionRecord:
        """Return a version's record. Raise if there is no such version."""
        with self.connection.client(f"reading version {number} of {self.name}") as client:
            return VersionRecord(client.get_model_version(self.name, str(number)))

    def read_all(self) -> list[VersionRecord]:
        """Return the record of every version, whoever registered it."""
        # A filter cannot quote every name, so a wildcard stands for each unusual character.
        pattern = re.sub(r"[^A-Za-z0-9 .-]", "_", self.name)
        return self._search(f"name LIKE '{pattern}'")

    def version(self, number: int) -> Version:
        return self.read(number).version

    def has(self, number: int) -> bool:
        with self.connection.client(f"reading version {number} of {self.name}") as client:
            try:
                client.get_model_version(self.name, str(number))
            except MlflowException as error:
                if not is_missing(error):
                    raise
                return False
        return True

    def with_key(self, key: str) -> list[Version]:
        return self._versions(read_tags.has_key(key))

    def with_any_key(self) -> list[Version]:
        return self._versions(read_tags.HAS_ANY_KEY)

    def with_build(self, key: str, build: str | None) -> Version | None:
        """Return the first version of one export of a result."""
        records = self._of_build(key, build)
        return records[0].version if records else None

    def all_with_cache_key(self, cache_key: str) -> list[Version]:
        conditions = read_tags.has_cache_key(cache_key)
        found = {version for condition in conditions for version in self._versions(condition)}
        return sorted(found, key=lambda version: version.version)

    def with_cache_key(self, cache_keys: Sequence[str]) -> Version | None:
        """Return the version that is known to be the result for one of these cache keys."""
        for cache_key in cache_keys:
            if found := self.all_with_cache_key(cache_key):
                return found[-1]
        return None

    def rolled_back_from(self, alias: str) -> list[Version]:
        return self._versions(read_tags.was_rolled_back(alias))

    def pruned(self, number: int) -> PrunedRecord | None:
        """Return what is kept of a version, if prune has deleted it."""
        record = next((each for each in self.model().pruned if each.version == number), None)
        return record if record and not self.has(number) else None

    def find_pruned(self, cache_keys: Sequence[str], key: str | None) -> PrunedRecord | None:
        """Return the pruned version with one of these cache keys, or the last with this key."""
        for record in reversed(self.model().pruned):
            is_same = not set(cache_keys).isdisjoint(record.cache_keys)
            if not is_same and key and record.key == key:
                is_same = not self.with_key(key)
            if is_same and not self.has(record.version):
                return record
        return None

    def uses(self, average: UploadedAverage) -> bool:
        """Whether a version has this upload's files."""
        return any(version.run_id == average.run_id for version in self.with_key(average.key))

    def create(
        self, average: UploadedAverage, first_tags: dict[str, str], description: str
    ) -> Version:
        """Register an uploaded result. If its build now has several versions, return the oldest."""
        name, doing = self.name, f"registering a version of {self.name}"
        with self.connection.client(doing) as client:
            location = client.get_logged_model(average.model_id).artifact_location
        if self._registered_model() is None:
            self.connection.create(
                doing, lambda client: client.create_registered_model(name), self._registered_model
            )
        self.connection.create(
            doing,
            lambda client: client.create_model_version(
                name,
                location,
                run_id=average.run_id,
                tags=first_tags,
                description=description,
                model_id=average.model_id,
            ),
            lambda: self.with_build(average.key, average.build.id),
        )
        oldest = self._of_build(average.key, average.build.id)[0]
        return dataclasses.replace(oldest.version, created=oldest.source == location)

    def describe(self, number: int, description: str) -> None:
        with self.connection.client(f"describing version {number} of {self.name}") as client:
            client.update_model_version(self.name, str(number), description)

    def delete(self, number: int) -> None:
        with self.connection.client(f"deleting version {number} of {self.name}") as client:
            client.delete_model_version(self.name, str(number))

    def is_settled(self, version: Version, cache_keys: Sequence[str]) -> bool:
        """Whether the version alone has these cache keys, and has no duplicates."""
        has_cache_keys = all(
            self.all_with_cache_key(cache_key) == [version]
            for cache_key in dict.fromkeys(cache_keys)
        )
        return has_cache_keys and not self._duplicates_of(version)

    def remove_duplicates(self, version: Version) -> None:
        """Delete what a retried request or a race registered again, unless it has an alias."""
        duplicates = self._duplicates_of(version)
        doing = f"removing a repeated version of {self.name}"
        with best_effort(), self.connection.client(doing) as client:
            for number in map(str, duplicates):
                try:
                    if not client.get_model_version(self.name, number).aliases:
                        client.delete_model_version(self.name, number)
                except MlflowException as error:
                    if not is_missing(error):
                        raise

    def _duplicates_of(self, version: Version) -> list[int]:
        """Return the later versions of a version's build that avgtasks itself registered."""
        record = self.read(version.version)
        later = self._of_build(record.key, record.build)[1:] if record.key else []
        return [other.number for other in later if self._is_from_our_upload(other)]

    def _is_from_our_upload(self, record: VersionRecord) -> bool:
        # Anyone can copy a version's tags, so its run has to be ours too.
        if record.is_copy or not record.version.run_id:
            return False
        run = find_run(self.connection, record.version.run_id)
        return run is not None and tags.SCHEMA in run.data.tags

    def _of_build(self, key: str, build: str | None) -> list[VersionRecord]:
        return [each for each in self._search(read_tags.has_key(key)) if each.build == build]

    def _versions(self, condition: str) -> list[Version]:
        return [record.version for record in self._search(condition)]

    def _search(self, condition: str) -> list[VersionRecord]:
        # A filter cannot quote every name, so the name is compared here.
        with self.connection.client(f"searching the versions of {self.name}") as client:
            found = every_page(client.search_model_versions, condition)
            records = [VersionRecord(version) for version in found if version.name == self.name]
        return sorted(records, key=lambda record: record.number)

    def _registered_model(self) -> RegisteredModel | None:
        with self.connection.client(f"reading the registered model {self.name}") as client:
            try:
                return client.get_registered_model(self.name)
            except MlflowException as error:
                if not is_missing(error):
                    raise
                return None

"""Versions and aliases. MLflow has no idempotent create and no compare-and-swap."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from mlflow.entities.model_registry import ModelVersion, RegisteredModel
from mlflow.exceptions import MlflowException

from avgtasks.errors import InputError
from avgtasks.records import Average, Evaluation, Verdict, Version
from avgtasks.tracking import connection, tags
from avgtasks.tracking.connection import client, explained, is_missing
from avgtasks.tracking.discovery import every_page

_TAG_CHARACTERS = 5000


def _version(found: ModelVersion, created: bool = False) -> Version:
    return Version(found.name, int(found.version), created, found.run_id or None)


def _tagged(name: str, tag: str, value: str) -> list[ModelVersion]:
    # A filter cannot quote every name, so the name is compared here.
    with explained(f"searching the versions of {name}"):
        found = every_page(client().search_model_versions, f"tags.`{tag}` = '{value}'")
        return sorted((v for v in found if v.name == name), key=lambda v: int(v.version))


def find(name: str, key: str | None, seen: Sequence[str]) -> Version | None:
    wanted = {**({tags.KEY: key} if key else {}), **_seen_tags(seen)}
    found = (version for tag, value in wanted.items() for version in _tagged(name, tag, value))
    return next(map(_version, found), None)


def _seen_tags(seen: Sequence[str]) -> dict[str, str]:
    return dict.fromkeys(map(tags.seen, seen), "true")


def remember(version: Version, seen: Sequence[str]) -> None:
    for tag in _seen_tags(seen).keys() - get(version.name, version.version).tags.keys():
        set_tag(version.name, version.version, tag, "true")


def get(name: str, number: int) -> ModelVersion:
    with explained(f"reading version {number} of {name}"):
        return client().get_model_version(name, str(number))


def version_of(name: str, number: int) -> Version:
    return _version(get(name, number))


def set_tag(name: str, number: int, tag: str, value: str) -> None:
    with explained(f"tagging version {number} of {name}"):
        client().set_model_version_tag(name, str(number), tag, value)


def create(name: str, average: Average, evaluation: Evaluation | None, description: str) -> Version:
    """Register an uploaded result. Of several versions with its key, the lowest stays."""
    doing = f"registering a version of {name}"
    with explained(doing):
        model = client().get_logged_model(average.uri.removeprefix("models:/"))
        is_new = _registered_model(name) is None
    if is_new:
        connection.create(
            doing, lambda: client().create_registered_model(name), lambda: _registered_model(name)
        )
    marks = _lineage_tags(average) | ({tags.SCORES: _scores_tag(evaluation)} if evaluation else {})
    connection.create(
        doing,
        lambda: client().create_model_version(
            name,
            model.artifact_location,
            run_id=average.run_id,
            tags=marks,
            description=description,
            model_id=model.model_id,
        ),
        lambda: next(iter(_tagged(name, tags.KEY, average.key)), None),
    )
    kept, *_ = _tagged(name, tags.KEY, average.key)
    remove_copies(version := _version(kept, created=kept.source == model.artifact_location))
    return version


def remove_copies(version: Version) -> None:
    """Delete what a retried request or a racing run registered again, unless it has an alias."""
    name = version.name
    key = get(name, version.version).tags[tags.KEY]
    with explained(f"removing a repeated version of {name}"):
        for copy in _tagged(name, tags.KEY, key)[1:]:
            try:
                if not client().get_model_version(name, copy.version).aliases:
                    client().delete_model_version(name, copy.version)
            except MlflowException as error:
                if not is_missing(error):
                    raise


def _lineage_tags(average: Average) -> dict[str, str]:
    used = [ref for ref in average.selection.checkpoints if ref.weight]
    inputs = json.dumps([{"uri": r.uri, "digest": r.digest, "weight": r.weight} for r in used])
    return {
        tags.SCHEMA: str(tags.CURRENT_SCHEMA),
        tags.KEY: average.key,
        tags.FLAVOR: average.flavor or "",
        tags.VERIFIED: "true" if all(ref.verified for ref in used) else "unverified",
        tags.INPUTS: inputs if len(inputs) <= _TAG_CHARACTERS else f"see {tags.LINEAGE_FILE}",
    } | _seen_tags(average.seen)


def _registered_model(name: str) -> RegisteredModel | None:
    try:
        return client().get_registered_model(name)
    except MlflowException as error:
        if not is_missing(error):
            raise
        return None


def holder(name: str, alias: str) -> int | None:
    # get_model_version_by_alias reports a free alias with the code of a bad request.
    with explained(f"reading the aliases of {name}"):
        model = _registered_model(name)
    number = model.aliases.get(alias) if model else None
    return None if number is None else int(number)


def stored_verdict(version: Version, alias: str | None) -> dict[str, Any]:
    verdict: dict[str, Any] = json.loads(
        get(version.name, version.version).tags.get(tags.verdict(alias), "{}")
    )
    return verdict


def was_rolled_back(version: Version, alias: str) -> bool:
    return tags.rolled_back(alias) in get(version.name, version.version).tags


def record_verdict(
    version: Version,
    alias: str | None,
    verdict: Verdict,
    evaluation: Evaluation | None,
    settings: str,
) -> None:
    if evaluation:
        set_tag(version.name, version.version, tags.SCORES, _scores_tag(evaluation))
    stored = {
        "promoted": verdict.promoted,
        "reason": verdict.reason[:1500],
        "final": verdict.final,
        "holder": evaluation and evaluation.holder_version,
        "settings": settings,
    }
    set_tag(version.name, version.version, tags.verdict(alias), json.dumps(stored))


def _scores_tag(evaluation: Evaluation) -> str:
    scores = evaluation.metrics
    while len(text := json.dumps(scores)) > _TAG_CHARACTERS:  # the run has them all
        scores.popitem()
    return text


def stored_scores(version: Version) -> dict[str, float]:
    return dict(json.loads(get(version.name, version.version).tags.get(tags.SCORES, "{}")))


def describe(version: Version, description: str) -> None:
    with explained(f"describing version {version.version} of {version.name}"):
        client().update_model_version(version.name, str(version.version), description)


def move_alias(version: Version, alias: str, previous: int | None) -> None:
    name, number = version.name, version.version
    # Written first: a kill in between must not leave a holder that cannot be rolled back.
    set_tag(name, number, tags.previous(alias), str(previous or "none"))
    with explained(f"moving {name}@{alias}"):
        if was_rolled_back(version, alias):
            client().delete_model_version_tag(name, str(number), tags.rolled_back(alias))
        client().set_registered_model_alias(name, alias, str(number))


def roll_back(name: str, alias: str) -> tuple[int, int]:
    """Give the alias back to its previous holder. Returns the old and the new holder."""
    if (current := holder(name, alias)) is None:
        raise InputError(f"There is no {name}@{alias}. Check the model's name and the alias.")
    marks: Mapping[str, str] = get(name, current).tags
    if not (previous := marks.get(tags.previous(alias), "")).isdigit():
        raise InputError(
            f"Version {current} of {name} has no recorded predecessor as {alias}: it was the "
            "first, or avgtasks did not promote it. Set the alias in MLflow instead."
        )
    get(name, int(previous))  # it may have been deleted since
    set_tag(name, current, tags.rolled_back(alias), previous)
    with explained(f"moving {name}@{alias}"):
        client().set_registered_model_alias(name, alias, previous)
    return current, int(previous)


def uses_run(name: str, key: str, run_id: str) -> bool:
    return any(version.run_id == run_id for version in _tagged(name, tags.KEY, key))

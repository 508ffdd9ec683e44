"""What the registry records of verdicts, promotions and rollbacks."""

import json
from typing import Any

from avgtasks.errors import InputError
from avgtasks.records import Evaluation, Verdict
from avgtasks.tracking import tags
from avgtasks.tracking.registry import Registry, scores_tag


def stored_verdict(registry: Registry, number: int, alias: str | None) -> dict[str, Any]:
    return dict(json.loads(registry.tags_of(number).get(tags.verdict(alias), "{}")))


def stored_scores(registry: Registry, number: int) -> dict[str, float]:
    return dict(json.loads(registry.tags_of(number).get(tags.SCORES, "{}")))


def was_rolled_back(registry: Registry, number: int, alias: str) -> bool:
    return tags.rolled_back(alias) in registry.tags_of(number)


def record_verdict(
    registry: Registry,
    number: int,
    alias: str | None,
    verdict: Verdict,
    evaluation: Evaluation | None,
    settings: str,
) -> None:
    if evaluation:
        registry.set_tag(number, tags.SCORES, scores_tag(evaluation))
    stored = {
        "promoted": verdict.promoted,
        "reason": verdict.reason[:1500],
        "final": verdict.final,
        "holder": evaluation and evaluation.holder_version,
        "settings": settings,
    }
    registry.set_tag(number, tags.verdict(alias), json.dumps(stored))


def move_alias(registry: Registry, number: int, alias: str, previous: int | None) -> None:
    # Written first: a kill in between must not leave a holder that cannot be rolled back.
    registry.set_tag(number, tags.previous(alias), str(previous or "none"))
    if was_rolled_back(registry, number, alias):
        registry.delete_tag(number, tags.rolled_back(alias))
    registry.set_alias(alias, number)


def roll_back(registry: Registry, alias: str) -> tuple[int, int]:
    """Give the alias back to its previous holder. Returns the old and the new holder."""
    name = registry.name
    if (current := registry.holder(alias)) is None:
        raise InputError(f"There is no {name}@{alias}. Check the model's name and the alias.")
    previous = registry.tags_of(current).get(tags.previous(alias), "")
    if not previous.isdigit():
        raise InputError(
            f"Version {current} of {name} has no recorded predecessor as {alias}: it was the "
            "first, or avgtasks did not promote it. Set the alias in MLflow instead."
        )
    registry.version(int(previous))  # it may have been deleted since
    registry.set_tag(current, tags.rolled_back(alias), previous)
    registry.set_alias(alias, int(previous))
    return current, int(previous)

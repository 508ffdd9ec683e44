"""A model's history as text for a terminal, and as a JSON document."""

import dataclasses
import os
from typing import Any

from avgtasks.errors import listing
from avgtasks.tracking import tags
from avgtasks.tracking.history import Event, History, Story
from avgtasks.utils.tables import number

_MOST_SCORES, _MOST_INPUTS = 6, 12
_NO_RECORD = "It was set in MLflow, or by another tool."


def document(history: History) -> dict[str, Any]:
    return {
        "name": history.name,
        "aliases": history.holders,
        "reasons": {alias: _why(history, alias) for alias in history.holders},
        "versions": [_version_document(history, story) for story in history.versions],
        "pruned": list(history.pruned),
    }


def _version_document(history: History, story: Story) -> dict[str, Any]:
    listed = story.listed
    fields = "event", "time", "alias", "promoted", "reason", "holder", "scores"
    entries = [dataclasses.asdict(event.entry) for event in story.events]
    return {
        "version": listed.number,
        "created": listed.created.isoformat(),
        "aliases": _aliases_of(history, story),
        "ours": listed.is_ours,
        "run_id": listed.version.run_id,
        "flavor": listed.tags.get(tags.FLAVOR),
        "inputs": story.inputs,
        "base": story.base,
        "scores": story.scores,
        "events": [{field: entry[field] for field in fields} for entry in entries],
    }


def describe(history: History) -> str:
    """The versions, oldest first, and then the aliases, which so stay on the screen."""
    blocks = [_describe_version(history, story) for story in history.versions]
    if history.pruned:
        blocks.append(f"Pruned versions: {listing(history.pruned, 30)}.")
    for alias, holder in history.holders.items():
        move = history.latest_move(alias)
        since = f", since {_when(move)}" if move and move.entry.time else ""
        blocks.append(
            f"{history.name}@{alias} is version {holder}{since}.\n  {_why(history, alias)}"
        )
    if not history.holders:
        blocks.append(f"No version of {history.name} has an alias.")
    return "\n\n".join(blocks)


def _why(history: History, alias: str) -> str:
    move = history.latest_move(alias)
    return move.entry.reason if move else _NO_RECORD


def _aliases_of(history: History, story: Story) -> list[str]:
    return [alias for alias, holder in history.holders.items() if holder == story.listed.number]


def _when(event: Event) -> str:
    return f"{event.time:%Y-%m-%d %H:%M} UTC" if event.entry.time else "Undated"


def _describe_version(history: History, story: Story) -> str:
    listed = story.listed
    held = "".join(f" @{alias}" for alias in _aliases_of(history, story))
    origin = "" if listed.is_ours else ", not by avgtasks"
    lines = [
        f"Version {listed.number}{held}, registered {listed.created:%Y-%m-%d %H:%M} UTC{origin}"
    ]
    if story.inputs is None:
        lines.append("Inputs: its lineage file cannot be read")
    elif story.inputs:
        lines.append(f"Inputs: {_describe_inputs(story.inputs)}")
    if story.base:
        lines.append(f"Base: {story.base['uri']}")
    if story.scores:
        scores = (f"{name} {number(score)}" for name, score in story.scores.items())
        lines.append(f"Scores: {listing(scores, _MOST_SCORES)}")
    for event in story.events:
        is_confirmed = event.entry.event == "confirmed"
        what = "The code changed, and the scores did not." if is_confirmed else event.entry.reason
        lines.append(f"{_when(event)}: {what}")
    return "\n  ".join(lines)


def _describe_inputs(inputs: list[dict[str, Any]]) -> str:
    shared = os.path.commonprefix([each["uri"] for each in inputs]).rpartition("/")[0]
    folder = f"{shared}/" if shared.rstrip("/") and not shared.rstrip("/").endswith(":") else ""
    names = [each["uri"].removeprefix(folder) for each in inputs]
    if len({number(each["weight"]) for each in inputs}) > 1:
        names = [f"{name} ({each['weight']:.3g})" for name, each in zip(names, inputs, strict=True)]
    return listing(names, _MOST_INPUTS) + (f" in {folder}" if folder else "")

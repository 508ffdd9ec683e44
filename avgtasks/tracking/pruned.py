"""What a registered model keeps of each pruned version, so that its result is not made again."""

import dataclasses
import json
import textwrap
from collections.abc import Sequence
from typing import Any

from pydantic import TypeAdapter

from avgtasks.records import Evaluation, RegisteredAverage, Selection, Version
from avgtasks.tracking import tags, verdicts
from avgtasks.tracking.registry import TAG_CHARACTERS, Registry, VersionRecord
from avgtasks.tracking.verdicts import Entry

_MOST_MARKS, _MOST_MOVES, _REASON_CHARACTERS = 60, 6, 300


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pruned:
    version: int
    created: str
    run_id: str | None = None
    scores: dict[str, float]
    # The events by which it won or lost an alias, which the model's history needs.
    moves: tuple[Entry, ...]
    # The newest last.
    marks: tuple[str, ...] = ()
    # Stands in for the marks of a version from the first release, until a run has met it. It
    # says nothing of the model's code, so it would hide a corrected factory.
    key: str | None = None

    def as_average(self, name: str, marks: tuple[str, ...]) -> RegisteredAverage:
        """A stand-in for the result, which the later stages hand on untouched."""
        version = Version(name, self.version, False, None)
        return RegisteredAverage(
            key=self.key or "", selection=Selection(), best_input=None, marks=marks, version=version
        )

    def as_evaluation(self) -> Evaluation:
        return Evaluation(self.scores, None)


_PRUNED = TypeAdapter(Pruned)


def records(registry: Registry) -> list[Pruned]:
    """Oldest first. If pruning was cut off, the version of one may still be there."""
    texts = [text for tag, text in registry.model_tags().items() if tag.startswith(tags.PRUNED)]
    found = [_PRUNED.validate_python(json.loads(text)) for text in texts]
    return sorted(found, key=lambda record: record.version)


def record_of(registry: Registry, number: int) -> Pruned | None:
    """The record of a version, if pruning has deleted it."""
    record = next((each for each in records(registry) if each.version == number), None)
    return record if record and not registry.has(number) else None


def find(registry: Registry, marks: Sequence[str], key: str | None) -> Pruned | None:
    """The pruned version that these marks stand for, or that was the last to have this key."""
    for record in reversed(records(registry)):
        is_known = not set(marks).isdisjoint(record.marks)
        is_same = is_known or (key and record.key == key and not registry.with_tag(tags.KEY, key))
        if is_same and not registry.has(record.version):
            return record
    return None


def write(registry: Registry, listed: VersionRecord) -> None:
    stored = json.loads(listed.tags.get(tags.SCORES, "{}"))
    scores = {
        n: score for n, score in stored.items() if not n.startswith(("best_input/", "holder/"))
    }
    events = verdicts.own_events(listed)
    moves = [_brief(entry) for entry in events if entry.promoted or entry.event == "rollback"]
    record = Pruned(
        version=listed.number,
        created=listed.created.isoformat(),
        run_id=listed.version.run_id,
        scores=scores,
        moves=tuple(moves[-_MOST_MOVES:]),
    )
    # A result that never got its verdict is not held back, so that a later run can give it one.
    if verdicts.is_judged(listed):
        has_current_marks = tags.BUILD in listed.tags or any(entry.code for entry in events)
        key = None if has_current_marks else listed.tags[tags.KEY]
        marks = tuple(tags.suffixes(listed.tags, tags.mark("")))
        record = dataclasses.replace(record, marks=marks, key=key)
    _store(registry, record)


def _brief(entry: Entry) -> Entry:
    reason = textwrap.shorten(entry.reason, _REASON_CHARACTERS, placeholder=" …")
    hashes: dict[str, Any] = dict.fromkeys(("settings", "code", "model", "model_code"))
    return dataclasses.replace(entry, reason=reason, **hashes)


def remember(registry: Registry, record: Pruned, marks: Sequence[str]) -> None:
    if new := [mark for mark in dict.fromkeys(marks) if mark not in record.marks]:
        _store(registry, dataclasses.replace(record, marks=(*record.marks, *new), key=None))


def _store(registry: Registry, record: Pruned) -> None:
    document = _PRUNED.dump_python(record, exclude_none=True)
    document["marks"] = list(record.marks[-_MOST_MARKS:])
    while len(text := json.dumps(document, ensure_ascii=False)) > TAG_CHARACTERS:
        if document["scores"]:
            document["scores"].popitem()
        else:
            document["moves"] = document["moves"][1:]
    registry.set_model_tag(tags.pruned(record.version), text)

"""A version's record: each verdict, override and rollback is appended, and none is rewritten."""

import dataclasses
import itertools
import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Literal

from pydantic import TypeAdapter

from avgtasks.records import Evaluation, Version
from avgtasks.tracking import tags
from avgtasks.tracking.registry import Registry, VersionRecord, scores_tag

_REASON_CHARACTERS = 2500


@dataclasses.dataclass(frozen=True, kw_only=True)
class Entry:
    """One event in a version's history. docs/lineage.md describes the fields."""

    event: Literal["verdict", "override", "confirmed", "rollback"] = "verdict"
    time: str | None = dataclasses.field(default=None, compare=False)
    alias: str | None = None
    promoted: bool
    reason: str
    final: bool = True
    holder: int | None = None
    scores: dict[str, float] = dataclasses.field(default_factory=dict)
    device: str | None = None
    settings: str | None = None
    code: str | None = None
    model: str | None = None
    model_code: str | None = None


_ENTRY = TypeAdapter(Entry)


def rollback_entry(version: Version, alias: str, previous: int) -> Entry:
    subject = f"Version {version.version} of {version.name}"
    reason = f"{subject} was rolled back: {alias} is version {previous} again."
    return Entry(event="rollback", alias=alias, promoted=False, reason=reason, holder=previous)


def history(registry: Registry, number: int) -> list[Entry]:
    """A version's events, oldest first."""
    return events_in(registry.tags_of(number))


def events_in(marks: Mapping[str, str]) -> list[Entry]:
    return [*_appended(marks), *_unappended(marks)]


def own_events(listed: VersionRecord) -> list[Entry]:
    """All that has happened to a version, and nothing that came with copied tags."""
    entries = events_in(listed.tags)
    if listed.is_copy:
        return [entry for entry in entries if _came_after_the_copy(entry, listed)]
    # The first release noted a rollback only in this tag, and so does one that is killed.
    for alias in tags.suffixes(listed.tags, tags.rolled_back("")):
        if not any(entry.event == "rollback" and entry.alias == alias for entry in entries):
            previous = int(listed.tags[tags.rolled_back(alias)])
            entries.append(rollback_entry(listed.version, alias, previous))
    return entries


def _came_after_the_copy(entry: Entry, listed: VersionRecord) -> bool:
    if entry.time and (time := datetime.fromisoformat(entry.time)) != listed.created:
        return time > listed.created
    # Times are in whole seconds, and the first release kept none.
    return entry.reason.startswith(f"Version {listed.number} of {listed.version.name} ")


def is_judged(listed: VersionRecord) -> bool:
    return any(entry.final for entry in own_events(listed))


def _appended(marks: Mapping[str, str]) -> list[Entry]:
    names = [name for name in marks if name.startswith(tags.HISTORY)]
    names.sort(key=lambda name: int(name.removeprefix(tags.HISTORY)))
    return [_ENTRY.validate_python(json.loads(marks[name])) for name in names]


def _unappended(marks: Mapping[str, str]) -> list[Entry]:
    """The standing verdicts that the first release wrote, or a run that was then killed."""
    appended = [_as_text(entry) for entry in _appended(marks)]
    standing = [_standing(marks, alias) for alias in tags.aliases_with_verdicts(marks)]
    return [entry for entry in standing if entry and _as_text(entry) not in appended]


def _standing(marks: Mapping[str, str], alias: str | None) -> Entry | None:
    text = marks.get(tags.verdict(alias))
    return _ENTRY.validate_python(json.loads(text) | {"alias": alias}) if text else None


def _as_text(entry: Entry) -> str:
    return json.dumps(dataclasses.asdict(entry), ensure_ascii=False)


def standing_verdict(registry: Registry, number: int, alias: str | None) -> Entry | None:
    """Why a version won the alias that it holds, or else its latest verdict."""
    return _standing(registry.tags_of(number), alias)


def latest_verdict(registry: Registry, number: int, alias: str | None) -> Entry | None:
    entries = reversed(history(registry, number))
    return next((e for e in entries if e.alias == alias and e.event != "rollback"), None)


def latest_scored(registry: Registry, number: int) -> Entry | None:
    """The latest event that says which model a version was scored as."""
    return next((entry for entry in reversed(history(registry, number)) if entry.model), None)


def next_place(registry: Registry, number: int) -> int:
    return len(history(registry, number)) + 1


def stored_scores(registry: Registry, number: int) -> dict[str, float]:
    return dict(json.loads(registry.tags_of(number).get(tags.SCORES, "{}")))


def record(
    registry: Registry, number: int, entry: Entry, evaluation: Evaluation | None, stands: bool
) -> None:
    """Append an event. With `stands`, it also becomes the version's standing verdict."""
    marks = registry.tags_of(number)
    appended = _appended(marks)
    places = itertools.count(len(appended) + 1)
    for earlier in _unappended(marks):
        registry.set_tag(number, tags.history(next(places)), _as_text(earlier))
        appended.append(earlier)
    if evaluation:
        registry.set_tag(number, tags.SCORES, scores_tag(evaluation))
    now = datetime.now(UTC).isoformat(timespec="seconds")
    entry = dataclasses.replace(entry, time=now, reason=entry.reason[:_REASON_CHARACTERS])
    if not entry.final and appended[-1:] == [entry]:  # each tick finds the same obstacle
        return
    if stands:
        registry.set_tag(number, tags.verdict(entry.alias), _as_text(entry))
    registry.set_tag(number, tags.history(next(places)), _as_text(entry))

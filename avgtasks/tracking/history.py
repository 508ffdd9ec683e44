"""A registered model's past, put together from the tags of its versions."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from avgtasks.errors import InputError
from avgtasks.tracking import lineage, pruned, tags, verdicts
from avgtasks.tracking.artifacts import Artifacts
from avgtasks.tracking.registry import Registry, VersionRecord
from avgtasks.tracking.verdicts import Entry


@dataclass(frozen=True)
class Event:
    version: int
    # For what the first release recorded, the time at which the version was registered.
    time: datetime
    entry: Entry
    # The version that got the alias through this event, if it moved.
    moved_to: int | None


@dataclass(frozen=True)
class Story:
    """One version. `inputs` is None if they cannot be read."""

    listed: VersionRecord
    inputs: list[dict[str, Any]] | None
    base: dict[str, Any] | None
    scores: dict[str, float]
    events: list[Event]


@dataclass(frozen=True)
class History:
    name: str
    holders: dict[str, int]
    versions: list[Story]
    # The moves of aliases that each pruned version took part in.
    pruned: dict[int, list[Event]]

    def events(self, alias: str) -> list[Event]:
        """What concerns an alias, oldest first."""
        records = [*(story.events for story in self.versions), *self.pruned.values()]
        return _in_order(records, alias)

    def latest_move(self, alias: str) -> Event | None:
        """The event that gave the alias to its holder. None if avgtasks has no record of one."""
        moves = [event for event in self.events(alias) if event.moved_to]
        if not moves:
            return None
        # Times are in whole seconds, and the first release kept none.
        latest = [e for e in moves if e.time == moves[-1].time or e.entry.time is None]
        return next((e for e in reversed(latest) if e.moved_to == self.holders[alias]), None)


def read(registry: Registry, artifacts: Artifacts) -> History:
    registry.check_exists()
    versions = registry.listing()
    stories = [_story(artifacts, listed) for listed in versions]
    return History(registry.name, registry.holders(), stories, _of_pruned(registry, versions))


def rollback_order(
    registry: Registry, versions: Sequence[VersionRecord], alias: str, holder: int
) -> Iterator[int]:
    """Yield the versions that one rollback after another would give the alias to.

    Each is the one that the holder replaced. If that one has been rolled back or pruned since, it
    is the latest holder before that which has not. After 1, 2, 3 and 2 again, they give 3 and 1.
    """
    by_number, gone = {listed.number: listed for listed in versions}, _of_pruned(registry, versions)
    events = _in_order([*map(_events_of, versions), *gone.values()], alias)
    skipped = {holder, *gone}
    skipped |= {listed.number for listed in versions if tags.rolled_back(alias) in listed.tags}
    while holder in by_number and (previous := _predecessor(by_number[holder], alias)):
        earlier = (
            [previous, *_holders_before(holder, events)] if previous in skipped else [previous]
        )
        if not (eligible := [number for number in earlier if number not in skipped]):
            return
        holder = eligible[0]
        skipped.add(holder)
        yield holder


def _predecessor(listed: VersionRecord, alias: str) -> int | None:
    """Return the version that this one replaced when it last won the alias."""
    previous = listed.tags.get(tags.previous(alias), "")
    # A copy brings along the original's predecessor, whose number may be another model's.
    won_here = any(e.promoted and e.alias == alias for e in verdicts.own_events(listed))
    return int(previous) if previous.isdigit() and (won_here or not listed.is_copy) else None


def _holders_before(number: int, events: Sequence[Event]) -> list[int]:
    """Return who held an alias before a version last won it, the latest first.

    If that promotion is not on record, as after a kill, every holder counts as earlier.
    """
    holders: list[int | None] = []
    end = None
    for event in events:
        if event.moved_to == event.version:  # a promotion
            holders += [event.entry.holder, event.version]
            if event.version == number:
                end = len(holders)
    return [holder for holder in reversed(holders[:end]) if holder]


def _in_order(records: Iterable[list[Event]], alias: str) -> list[Event]:
    found = [event for events in records for event in events if event.entry.alias == alias]
    return sorted(found, key=lambda event: (event.time, event.version))


def _of_pruned(registry: Registry, versions: Sequence[VersionRecord]) -> dict[int, list[Event]]:
    present = {listed.number for listed in versions}
    return {
        record.version: _events(
            record.version, datetime.fromisoformat(record.created), record.moves
        )
        for record in pruned.records(registry)
        if record.version not in present
    }


def _events_of(listed: VersionRecord) -> list[Event]:
    return _events(listed.number, listed.created, verdicts.own_events(listed))


def _story(artifacts: Artifacts, listed: VersionRecord) -> Story:
    found = listed.tags
    base = json.loads(found[tags.BASE]) if tags.BASE in found else None
    scores = json.loads(found.get(tags.SCORES, "{}"))
    return Story(listed, _inputs(artifacts, listed), base, scores, _events_of(listed))


def _inputs(artifacts: Artifacts, listed: VersionRecord) -> list[dict[str, Any]] | None:
    text = listed.tags.get(tags.INPUTS, "[]")
    if text.startswith("["):
        return list(json.loads(text))
    try:  # there are more than a tag holds
        used = lineage.read(artifacts, listed.version).selection.used
    except InputError:
        return None
    return [{"uri": ref.uri, "digest": ref.digest, "weight": ref.weight} for ref in used] or None


def _events(number: int, created: datetime, entries: Iterable[Entry]) -> list[Event]:
    events: list[Event] = []
    for entry in entries:
        moved_to = entry.holder if entry.event == "rollback" else None
        if entry.event in ("verdict", "override") and entry.promoted:
            # A holder that is judged again stays where it is.
            won_before = any(e.moved_to and e.entry.alias == entry.alias for e in events)
            moved_to = None if entry.holder == number and won_before else number
        time = datetime.fromisoformat(entry.time) if entry.time else created
        events.append(Event(number, time, entry, moved_to))
    return events

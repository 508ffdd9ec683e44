"""A registered model's past: the events of all its versions in order, and where rollbacks lead."""

from collections.abc import Iterator, Sequence
from typing import Any

from avgtasks.errors import InputError
from avgtasks.tracking import lineage
from avgtasks.tracking.artifacts import Artifacts
from avgtasks.tracking.read_tags import DatedEvent, ModelRecord, VersionRecord
from avgtasks.tracking.registry import Registry


class ModelHistory:
    """A registered model's versions, aliases and events, as they were at one time."""

    def __init__(self, name: str, versions: Sequence[VersionRecord], model: ModelRecord) -> None:
        self.name, self.holders = name, model.holders
        self.versions = {record.number: record for record in versions}
        self.pruned = {r.version: r for r in model.pruned if r.version not in self.versions}

    @classmethod
    def read(cls, registry: Registry) -> "ModelHistory":
        """Read a model's history. Raise if there is no such model."""
        registry.check_exists()
        return cls(registry.name, registry.read_all(), registry.model())

    def aliases_of(self, number: int) -> list[str]:
        return [alias for alias, holder in self.holders.items() if holder == number]

    def events(self, alias: str) -> list[DatedEvent]:
        """Return the events that concern an alias, oldest first, with those of pruned versions."""
        events = [event for record in self.versions.values() for event in record.dated_events]
        events += [event for record in self.pruned.values() for event in record.dated_events]
        of_alias = [event for event in events if event.stored.alias == alias]
        return sorted(of_alias, key=lambda event: (event.time, event.version))

    def scores_at(self, event: DatedEvent) -> dict[str, float]:
        record = self.versions.get(event.version)
        return record.scores_at(event.stored) if record else event.stored.scores

    def latest_move(self, alias: str) -> DatedEvent | None:
        """Return the event that gave the alias to its holder, or None if none is on record."""
        moves = [event for event in self.events(alias) if event.moved_to]
        for move in reversed(moves):
            # Times are in whole seconds, so several moves may share the latest.
            may_be_latest = move.time == moves[-1].time or not move.has_own_time
            if may_be_latest and move.moved_to == self.holders[alias]:
                return move
        return None

    def rollback_order(self, alias: str) -> Iterator[int]:
        """Yield the versions that one rollback after another would give the alias to.

        Each is the one that the holder replaced. If that one has been rolled back or pruned
        since, it is the latest holder before that which has not. If the holders were 1, 2, 3 and
        2 again, the rollbacks give 3 and 1.
        """
        holder, events = self.holders[alias], self.events(alias)
        skipped = {holder, *self.pruned}
        skipped |= {n for n, record in self.versions.items() if alias in record.rolled_back_from}
        while holder in self.versions and (previous := self.versions[holder].predecessor(alias)):
            candidates = [previous]
            if previous in skipped:
                candidates = [n for n in _holders_before(holder, events) if n not in skipped]
            if not candidates:
                return
            holder = candidates[0]
            skipped.add(holder)
            yield holder


def _holders_before(number: int, events: Sequence[DatedEvent]) -> list[int]:
    """Return who held an alias before a version last won it, the latest first.

    If that promotion is not on record, as after a kill, every holder counts as earlier.
    """
    holders: list[int | None] = []
    end = None
    for event in events:
        is_promotion = event.moved_to == event.version
        if is_promotion:
            holders += [event.stored.holder, event.version]
            if event.version == number:
                end = len(holders)
    return [holder for holder in reversed(holders[:end]) if holder]


def inputs_of(artifacts: Artifacts, record: VersionRecord) -> list[dict[str, Any]] | None:
    """Return each input's `uri`, `digest` and `weight`, or None if they cannot be read."""
    if (inputs := record.inputs) is not None:
        return inputs
    try:
        used = lineage.read(artifacts, record.version).selection.used
    except InputError:
        return None
    return [{"uri": ref.uri, "digest": ref.digest, "weight": ref.weight} for ref in used] or None

"""Reading the tags of a registered model and its versions into records. `write_tags` writes them.

docs/lineage.md describes the tags. Only this module knows the ways in which they may be incomplete:

- Two releases had the number 0.1.0, and the first of them kept no history. It has a standing
  verdict for each alias, without a time or scores, and it noted a rollback only in a tag. Its
  versions have no build. The second has a tag for each of its hashes.
- A run that was killed may have written a standing verdict or a rollback's tag, and no event.
- MLflow's copy of a version has the original's tags, with a past that is not its own.

A tag is parsed only when it is asked for, so a damaged one breaks only what needs it.
"""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, Literal

from mlflow.entities.model_registry import ModelVersion, RegisteredModel
from pydantic import TypeAdapter

from avgtasks.records import Evaluation, RegisteredAverage, Selection, Version
from avgtasks.tracking.tags import OUR_PREFIXES
from avgtasks.tracking.tags import RegistryTag as Tag

# An event's `by`, if the alias was moved without avgtasks.
BY_HAND = "a move in MLflow"


@dataclass(frozen=True, kw_only=True)
class Event:
    """One event in a version's history, as it is stored. docs/lineage.md describes the fields."""

    # Only 0.1.0 wrote "confirmed".
    event: Literal[
        "verdict", "override", "request", "approval", "refusal", "rollback", "confirmed"
    ] = "verdict"
    time: str | None = field(default=None, compare=False)
    alias: str | None = None
    promoted: bool
    reason: str
    # False if the version is blocked, or waits for approval.
    final: bool = True
    holder: int | None = None
    scores: dict[str, float] = field(default_factory=dict)
    examples: int | None = None
    device: str | None = None
    settings: str | None = None
    # Who approved, refused or rolled back.
    by: str | None = None
    # The alias that the version comes from, under `promote.then`.
    from_alias: str | None = None
    # The flow run that asked for approval, if that was on a Prefect server.
    flow_run: str | None = field(default=None, compare=False)
    # A hash of the model's code, which only 0.1.0 wrote.
    model_code: str | None = None

    @classmethod
    def of_rollback(
        cls, version: Version, alias: str, new_holder: int | None, by: str | None = None
    ) -> "Event":
        subject = f"Version {version.version} of {version.name}"
        reason = f"{subject} was rolled back: {alias} is version {new_holder} again."
        if by == BY_HAND:
            move = f"moved {alias} to version {new_holder}" if new_holder else f"removed {alias}"
            reason = f"{subject} counts as rolled back: someone {move} in MLflow."
        return cls(
            event="rollback", alias=alias, promoted=False, reason=reason, holder=new_holder, by=by
        )

    @property
    def is_rollback(self) -> bool:
        return self.event == "rollback"

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), ensure_ascii=False)


_EVENT = TypeAdapter(Event)


@dataclass(frozen=True)
class DatedEvent:
    """An event with what is needed to put it in order among those of other versions."""

    version: int
    # If the event has no time of its own, this is when the version was registered.
    time: datetime
    stored: Event
    # The version that got the alias through this event, if the alias moved.
    moved_to: int | None

    @property
    def has_own_time(self) -> bool:
        return self.stored.time is not None


def _dated(number: int, created: datetime, events: Iterable[Event]) -> list[DatedEvent]:
    dated: list[DatedEvent] = []
    for event in events:
        moved_to = None
        if event.is_rollback:
            moved_to = event.holder
        elif event.promoted and event.event != "confirmed":
            has_moved_before = any(e.moved_to and e.stored.alias == event.alias for e in dated)
            is_holder_judged_again = event.holder == number and has_moved_before
            moved_to = None if is_holder_judged_again else number
        time = datetime.fromisoformat(event.time) if event.time else created
        dated.append(DatedEvent(number, time, event, moved_to))
    return dated


def _suffixes(tags: Iterable[str], prefix: str) -> list[str]:
    """Return what follows a prefix in each tag that has it, in alphabetical order."""
    return [tag.removeprefix(prefix) for tag in sorted(tags) if tag.startswith(prefix)]


@dataclass(frozen=True)
class Hashes:
    """The hashes by which a run recognises a version. docs/architecture.md explains each."""

    build: str | None = None
    weights: str | None = None
    # The cache keys that lead to the version, with the newest at the end.
    seen: tuple[str, ...] = ()


_HASHES = TypeAdapter(Hashes)


class VersionRecord:
    """What the registry holds on one version, whoever registered it."""

    def __init__(self, found: ModelVersion) -> None:
        self._tags: Mapping[str, str] = found.tags
        self.number = int(found.version)
        self.version = Version(found.name, self.number, False, found.run_id or None)
        self.created = datetime.fromtimestamp(found.creation_timestamp // 1000, UTC)
        self.source = str(found.source)
        self.description: str | None = found.description
        # Stages, such as "Production", are MLflow's older way to mark versions.
        is_staged = found.current_stage not in ("None", "Archived")
        self.stage: str | None = found.current_stage if is_staged else None

        self.key = self._tags.get(Tag.KEY)
        self.flavor = self._tags.get(Tag.FLAVOR)

    def is_unchanged_since(self, earlier: "VersionRecord") -> bool:
        ours, theirs = ((each._tags, each.description, each.stage) for each in (self, earlier))
        return ours == theirs

    @cached_property
    def hashes(self) -> Hashes:
        """What its one tag for hashes holds. A version from 0.1.0 has more in other tags."""
        return _HASHES.validate_json(self._tags.get(Tag.HASHES, "{}"))

    @property
    def build(self) -> str | None:
        return self.hashes.build or self._tags.get(Tag.OLD_BUILD)

    @property
    def weights_hash(self) -> str | None:
        return self.hashes.weights or self._tags.get(Tag.OLD_WEIGHTS_HASH)

    @property
    def is_copy(self) -> bool:
        """Whether it is MLflow's copy of one of our versions, with its tags and no files."""
        return self.key is not None and self.source.startswith("models:/")

    @property
    def is_ours(self) -> bool:
        return self.key is not None and not self.is_copy

    @property
    def is_from_first_release(self) -> bool:
        return self.key is not None and self.build is None

    @property
    def users_tags(self) -> dict[str, str]:
        tags = sorted(self._tags.items())
        return {name: value for name, value in tags if not name.startswith(OUR_PREFIXES)}

    @property
    def scores(self) -> dict[str, float]:
        """The latest scores."""
        return dict(json.loads(self._tags.get(Tag.SCORES, "{}")))

    @property
    def inputs(self) -> list[dict[str, Any]] | None:
        """Each input's `uri`, `digest` and `weight`, or None if only the lineage file has them."""
        text = self._tags.get(Tag.INPUTS, "[]")
        return list(json.loads(text)) if text.startswith("[") else None

    @property
    def base(self) -> dict[str, Any] | None:
        """The `uri` and `digest` of a merge's base."""
        return dict(json.loads(self._tags[Tag.BASE])) if Tag.BASE in self._tags else None

    @property
    def old_cache_keys(self) -> list[str]:
        """The cache keys that have a tag of their own."""
        return _suffixes(self._tags, Tag.OLD_CACHE_KEY)

    @property
    def cache_keys(self) -> list[str]:
        return [*self.old_cache_keys, *self.hashes.seen]

    @property
    def promoted_to(self) -> list[str]:
        """The aliases that avgtasks has ever given to it."""
        return _suffixes(self._tags, Tag.PREVIOUS)

    @property
    def rolled_back_from(self) -> list[str]:
        """The aliases that a rollback took from it, and that it has not won again."""
        return _suffixes(self._tags, Tag.ROLLED_BACK)

    def predecessor(self, alias: str) -> int | None:
        """Return the version that this one replaced when it last won the alias."""
        previous = self._tags.get(Tag.PREVIOUS + alias, "")
        if not previous.isdigit():
            return None
        # A copy brings along the original's predecessor, whose number may be another model's.
        has_won_here = any(event.promoted and event.alias == alias for event in self.own_events)
        return int(previous) if has_won_here or not self.is_copy else None

    @cached_property
    def appended_events(self) -> tuple[Event, ...]:
        """The events that have a history tag, oldest first."""
        positions = sorted(_suffixes(self._tags, Tag.HISTORY), key=int)
        texts = (self._tags[Tag.HISTORY + position] for position in positions)
        return tuple(_EVENT.validate_python(json.loads(text)) for text in texts)

    @cached_property
    def unappended_events(self) -> tuple[Event, ...]:
        """The standing verdicts that have no history tag."""
        # Compared as text, so that the time counts and a score of NaN equals itself.
        appended = {event.to_json() for event in self.appended_events}
        standing = map(self.standing_verdict, [None, *_suffixes(self._tags, Tag.VERDICT_FOR)])
        return tuple(event for event in standing if event and event.to_json() not in appended)

    @property
    def events(self) -> tuple[Event, ...]:
        """Every event in the tags, oldest first. A copy has those of its original too."""
        return self.appended_events + self.unappended_events

    @property
    def own_events(self) -> list[Event]:
        """All that has happened to this very version, oldest first."""
        events = list(self.events)
        if self.is_copy:
            return list(filter(self._came_after_the_copy, events))
        for alias in self.rolled_back_from:
            if not any(event.is_rollback and event.alias == alias for event in events):
                new_holder = self._tags[Tag.ROLLED_BACK + alias]
                number = int(new_holder) if new_holder.isdigit() else None
                events.append(Event.of_rollback(self.version, alias, number))
        return events

    def _came_after_the_copy(self, event: Event) -> bool:
        if event.time and (time := datetime.fromisoformat(event.time)) != self.created:
            return time > self.created
        # Times are in whole seconds, and the first release kept none.
        return event.reason.startswith(f"Version {self.number} of {self.version.name} ")

    @property
    def dated_events(self) -> list[DatedEvent]:
        return _dated(self.number, self.created, self.own_events)

    @property
    def has_final_verdict(self) -> bool:
        return any(event.final for event in self.own_events)

    def standing_verdict(self, alias: str | None) -> Event | None:
        """Return why the version won the alias that it holds, or else its latest verdict."""
        text = self._tags.get(Tag.verdict(alias))
        return _EVENT.validate_python(json.loads(text) | {"alias": alias}) if text else None

    def latest_verdict(self, alias: str | None) -> Event | None:
        verdicts = [e for e in self.events if e.alias == alias and not e.is_rollback]
        return verdicts[-1] if verdicts else None

    def open_request(self, alias: str) -> Event | None:
        """Return the request for approval that no one has answered, if it is the latest event."""
        events = [event for event in self.own_events if event.alias == alias]
        return events[-1] if events and events[-1].event == "request" else None

    def judged_on(self, alias: str | None, settings: str) -> dict[str, float]:
        """Return the scores that it was last judged on, unless that was under other settings."""
        scored = [event for event in self.events if event.alias == alias and self.scores_at(event)]
        return self.scores_at(scored[-1]) if scored and scored[-1].settings == settings else {}

    def rechecked_at(self, alias: str | None) -> datetime:
        """Return when a run last measured that it is a recipe's result, or made it."""
        text = self._tags.get(Tag.rechecked(alias))
        return datetime.fromisoformat(text) if text else self.created

    def scored_at(self, alias: str | None) -> datetime:
        """Return when it was last scored for an alias."""
        times = [e.time for e in self.dated_events if e.stored.alias == alias and e.stored.scores]
        return max([self.rechecked_at(alias), *times])

    def scores_at(self, event: Event) -> dict[str, float]:
        """Return the scores of one of its events. The first release kept only the latest."""
        is_from_first_release = event.time is None and event.event == "verdict"
        return self.scores if is_from_first_release else event.scores


@dataclass(frozen=True, kw_only=True)
class PrunedRecord:
    """What a registered model keeps of a pruned version, so that its result is not made again."""

    version: int
    created: str
    run_id: str | None = None
    scores: dict[str, float]
    # The events by which it won or lost an alias, which the model's history needs.
    moves: tuple[Event, ...]
    # The newest comes last. They are stored as `marks`.
    cache_keys: tuple[str, ...] = ()
    # A version from the first release is found by its key, until a run has added cache keys.
    key: str | None = None

    @property
    def dated_events(self) -> list[DatedEvent]:
        return _dated(self.version, datetime.fromisoformat(self.created), self.moves)

    def as_average(self, name: str, cache_keys: tuple[str, ...]) -> RegisteredAverage:
        """Return a stand-in for the result, which the later stages hand on untouched."""
        version = Version(name, self.version, False, None)
        return RegisteredAverage(
            key=self.key or "",
            selection=Selection(),
            best_input=None,
            cache_keys=cache_keys,
            version=version,
        )

    def as_evaluation(self) -> Evaluation:
        return Evaluation(self.scores, None)


PRUNED_RECORD = TypeAdapter(PrunedRecord)


@dataclass(frozen=True)
class KnownHolder:
    """Where avgtasks left an alias. If it is elsewhere now, a person has moved it."""

    # One version, or None for no version. During a move, the old holder and the new one.
    versions: tuple[int | None, ...]
    since: datetime


_KNOWN_HOLDER = TypeAdapter(KnownHolder)


class ModelRecord:
    """What the registry holds on a registered model itself. It outlives the model's versions."""

    def __init__(self, found: RegisteredModel | None) -> None:
        self.exists = found is not None
        self._tags: Mapping[str, str] = found.tags if found else {}
        aliases = found.aliases if found else {}
        # The number of the version that has each alias.
        self.holders: dict[str, int] = {alias: int(aliases[alias]) for alias in sorted(aliases)}

    @cached_property
    def pruned(self) -> list[PrunedRecord]:
        """The pruned versions, oldest first. One may still exist, if prune was interrupted."""
        records = []
        for number in _suffixes(self._tags, Tag.PRUNED):
            document = json.loads(self._tags[Tag.PRUNED + number])
            document["cache_keys"] = document.pop("marks", ())
            records.append(PRUNED_RECORD.validate_python(document))
        return sorted(records, key=lambda record: record.version)

    def held_back_as(self, alias: str, weights_hash: str, is_refused: bool = False) -> str | None:
        """Return the number under which these weights were rolled back, or refused, if any."""
        return self._tags.get(Tag.held_back(alias, weights_hash, is_refused))

    def known_holder(self, alias: str) -> KnownHolder | None:
        """Return which version avgtasks last saw with an alias. 0.1.0 did not note that."""
        text = self._tags.get(Tag.HOLDER + alias)
        return _KNOWN_HOLDER.validate_json(text) if text else None


# Filters for MLflow's search of versions.
HAS_ANY_KEY = f"tags.`{Tag.KEY}` LIKE '%'"


def has_key(key: str) -> str:
    return f"tags.`{Tag.KEY}` = '{key}'"


def has_cache_key(cache_key: str) -> tuple[str, str]:
    """Return a filter for each form in which a cache key is stored, since MLflow has no OR."""
    return (
        f"tags.`{Tag.HASHES}` LIKE '%{cache_key}%'",
        f"tags.`{Tag.OLD_CACHE_KEY}{cache_key}` LIKE '%'",
    )


def was_rolled_back(alias: str) -> str:
    return f"tags.`{Tag.ROLLED_BACK}{alias}` LIKE '%'"

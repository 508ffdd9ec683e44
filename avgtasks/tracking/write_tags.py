"""Writing the tags of a registered model and its versions. `read_tags` reads them.

Hold the model's lock. Later releases must read these tags, so their names and JSON never change.
"""

import dataclasses
import itertools
import json
import textwrap
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from avgtasks.records import SCORE_PREFIXES, Evaluation, UploadedAverage, Version
from avgtasks.tracking import tags
from avgtasks.tracking.read_tags import PRUNED_RECORD, Event, Hashes, PrunedRecord, VersionRecord
from avgtasks.tracking.registry import Registry
from avgtasks.tracking.tags import RegistryTag as Tag

# The longest value that every one of MLflow's databases takes for a tag.
_TAG_CHARACTERS = 5000
# These limits keep an event, a version's hashes and a pruned version's record each within one tag.
_REASON_CHARACTERS = 2500
_PRUNED_REASON_CHARACTERS = 300
_PRUNED_MOVES = 6
_CACHE_KEYS = 60


def first_tags(average: UploadedAverage, evaluation: Evaluation | None) -> dict[str, str]:
    """Return the tags with which a new version is created."""
    used, base, build = average.selection.used, average.selection.base, average.build
    inputs = json.dumps([{"uri": r.uri, "digest": r.digest, "weight": r.weight} for r in used])
    is_verified = all(ref.verified for ref in used) and (base is None or base.verified)
    first = {
        tags.SCHEMA: str(tags.CURRENT_SCHEMA),
        Tag.KEY: average.key,
        Tag.FLAVOR: build.flavor,
        Tag.VERIFIED: "true" if is_verified else "unverified",
        Tag.INPUTS: inputs if len(inputs) <= _TAG_CHARACTERS else f"see {tags.LINEAGE_FILE}",
    }
    if base:
        first[Tag.BASE] = json.dumps({"uri": base.uri, "digest": base.digest})
    if evaluation:
        first[Tag.SCORES] = _scores_json(evaluation)
    return first | {Tag.HASHES: _hashes_json(Hashes(build.id, build.weights), average.cache_keys)}


def _hashes_json(hashes: Hashes, cache_keys: Iterable[str]) -> str:
    """Return the hashes with these cache keys. If they are too many, the first are dropped."""
    seen = list(dict.fromkeys(cache_keys))[-_CACHE_KEYS:]
    return json.dumps({"build": hashes.build, "weights": hashes.weights, "seen": seen})


def _scores_json(evaluation: Evaluation) -> str:
    """Return as many of the scores as a tag holds. The version's run has them all."""
    scores = evaluation.metrics
    while len(text := json.dumps(scores)) > _TAG_CHARACTERS:
        scores.popitem()
    return text


def assign_cache_keys(registry: Registry, version: Version, cache_keys: Sequence[str]) -> None:
    """Make this the one version that has these cache keys."""
    found = {each.version for key in cache_keys for each in registry.all_with_cache_key(key)}
    for number in sorted(found | {version.version}):
        record = registry.read(number)
        other_keys = [key for key in record.hashes.seen if key not in cache_keys]
        if number != version.version:  # a forced run has found another result
            _set(registry, number, Tag.HASHES, _hashes_json(record.hashes, other_keys))
            for key in set(cache_keys).intersection(record.old_cache_keys):
                _delete(registry, number, Tag.OLD_CACHE_KEY + key)
        elif not set(cache_keys) <= set(record.cache_keys):
            text = _hashes_json(record.hashes, [*other_keys, *cache_keys])
            _set(registry, number, Tag.HASHES, text)


def append_event(
    registry: Registry,
    number: int,
    event: Event,
    evaluation: Evaluation | None = None,
    stands: bool = False,
) -> None:
    """Add an event to a version's history, and keep `evaluation` as its latest scores.

    With `stands`, the event also becomes the version's standing verdict.
    """
    record = registry.read(number)
    positions = itertools.count(len(record.appended_events) + 1)

    def append(event: Event) -> None:
        _set(registry, number, f"{Tag.HISTORY}{next(positions):04}", event.to_json())

    # First save the standing verdicts that are not in the history, as one may be replaced below.
    for earlier in record.unappended_events:
        append(earlier)
    if evaluation:
        _set(registry, number, Tag.SCORES, _scores_json(evaluation))
    event = dataclasses.replace(event, time=_now(), reason=event.reason[:_REASON_CHARACTERS])
    is_repeated = record.events[-1:] == (event,)
    if is_repeated and not event.final:  # each scheduled run meets the same obstacle
        return
    if stands:
        _set(registry, number, Tag.verdict(event.alias), event.to_json())
    append(event)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def set_rechecked(registry: Registry, number: int, alias: str | None) -> None:
    """Note that a run has just made sure that this version is its recipe's result."""
    _set(registry, number, Tag.rechecked(alias), _now())


def set_predecessor(registry: Registry, number: int, alias: str, previous: int | None) -> None:
    """Note which version this one replaces as the alias's holder."""
    _set(registry, number, Tag.PREVIOUS + alias, str(previous or "none"))


def set_known_holder(
    registry: Registry, alias: str, *versions: int | None, since: datetime | None = None
) -> None:
    """Note which version has an alias, so that a move by hand shows."""
    document = {"versions": versions, "since": since.isoformat() if since else _now()}
    _set_on_model(registry, Tag.HOLDER + alias, json.dumps(document))


def set_rolled_back(registry: Registry, number: int, alias: str, new_holder: int | None) -> None:
    _set(registry, number, Tag.ROLLED_BACK + alias, str(new_holder or "none"))


def clear_rolled_back(registry: Registry, number: int, alias: str) -> None:
    _delete(registry, number, Tag.ROLLED_BACK + alias)


def hold_back(
    registry: Registry, number: int, alias: str, hashes: Iterable[str], is_refused: bool = False
) -> None:
    """Note on the registered model that a version's weights were rolled back, or refused."""
    for weights_hash in hashes:
        _set_on_model(registry, Tag.held_back(alias, weights_hash, is_refused), str(number))


def clear_held_back(registry: Registry, alias: str, hashes: Iterable[str]) -> None:
    """Undo `hold_back` for these weights, if it was done."""
    model = registry.model()
    for weights_hash, is_refused in itertools.product(hashes, (False, True)):
        if model.held_back_as(alias, weights_hash, is_refused) is not None:
            _delete_on_model(registry, Tag.held_back(alias, weights_hash, is_refused))


def record_pruned(registry: Registry, record: VersionRecord) -> None:
    """Keep on the registered model what must outlive a version that is about to be deleted."""
    own_scores = {
        name: score for name, score in record.scores.items() if not name.startswith(SCORE_PREFIXES)
    }
    moves = [_shortened(e) for e in record.own_events if e.promoted or e.is_rollback]
    pruned = PrunedRecord(
        version=record.number,
        created=record.created.isoformat(),
        run_id=record.version.run_id,
        scores=own_scores,
        moves=tuple(moves[-_PRUNED_MOVES:]),
    )
    # A result that never got its verdict may be made again, so that a later run can judge it.
    if record.has_final_verdict:
        key = record.key if record.is_from_first_release else None
        pruned = dataclasses.replace(pruned, cache_keys=tuple(record.cache_keys), key=key)
    _store_pruned(registry, pruned)


def _shortened(event: Event) -> Event:
    """Return an event with a short reason, and without its hashes."""
    reason = textwrap.shorten(event.reason, _PRUNED_REASON_CHARACTERS, placeholder=" …")
    return dataclasses.replace(event, reason=reason, settings=None, model_code=None)


def add_cache_keys_to_pruned(
    registry: Registry, pruned: PrunedRecord, cache_keys: Sequence[str]
) -> None:
    together = tuple(dict.fromkeys((*pruned.cache_keys, *cache_keys)))
    if together != pruned.cache_keys:
        _store_pruned(registry, dataclasses.replace(pruned, cache_keys=together, key=None))


def _store_pruned(registry: Registry, pruned: PrunedRecord) -> None:
    """Write the record. If it is too long, its last scores go first, and then its oldest moves."""
    document = PRUNED_RECORD.dump_python(pruned, exclude_none=True)
    document["marks"] = list(document.pop("cache_keys")[-_CACHE_KEYS:])
    while len(text := json.dumps(document, ensure_ascii=False)) > _TAG_CHARACTERS:
        if document["scores"]:
            document["scores"].popitem()
        else:
            document["moves"] = document["moves"][1:]
    _set_on_model(registry, f"{Tag.PRUNED}{pruned.version}", text)


def _set(registry: Registry, number: int, tag: str, value: str) -> None:
    with registry.connection.client(f"tagging version {number} of {registry.name}") as client:
        client.set_model_version_tag(registry.name, str(number), tag, value)


def _delete(registry: Registry, number: int, tag: str) -> None:
    with registry.connection.client(f"tagging version {number} of {registry.name}") as client:
        client.delete_model_version_tag(registry.name, str(number), tag)


def _set_on_model(registry: Registry, tag: str, value: str) -> None:
    with registry.connection.client(f"tagging {registry.name}") as client:
        client.set_registered_model_tag(registry.name, tag, value)


def _delete_on_model(registry: Registry, tag: str) -> None:
    with registry.connection.client(f"tagging {registry.name}") as client:
        client.delete_registered_model_tag(registry.name, tag)

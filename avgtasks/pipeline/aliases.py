"""Moving an alias and rolling it back. Call the functions that write under the model's lock.

A rollback also holds back the version's weights: the gate does not give them that alias again,
under any version, until a person does. A move by hand, in MLflow, counts as a rollback of the
version that lost the alias.
"""

from collections.abc import Iterable
from datetime import datetime

from avgtasks.errors import InputError
from avgtasks.pipeline import identity
from avgtasks.records import Version
from avgtasks.reports import text
from avgtasks.storage.failures import NoAccessError
from avgtasks.tracking import lineage, write_tags
from avgtasks.tracking.artifacts import Artifacts
from avgtasks.tracking.connection import best_effort
from avgtasks.tracking.history import ModelHistory
from avgtasks.tracking.read_tags import BY_HAND, Event, KnownHolder
from avgtasks.tracking.registry import Registry
from avgtasks.tracking.results import ShownOutcome, label_run, outcome_label, rewrite_description


def move(
    registry: Registry, artifacts: Artifacts, version: Version, alias: str, previous: int | None
) -> None:
    """Give a version the alias that `previous` holds. This lifts any rollback of its weights."""
    # Written first, so that a kill cannot leave a holder that has nothing to roll back to.
    write_tags.set_predecessor(registry, version.version, alias, previous)
    _lift_rollback(registry, artifacts, version, alias)
    _set_alias(registry, alias, previous, version.version)


def _set_alias(registry: Registry, alias: str, old: int | None, new: int) -> None:
    # Both are noted first, so that a kill cannot make this look like a move by hand.
    write_tags.set_known_holder(registry, alias, old, new)
    registry.set_alias(alias, new)
    write_tags.set_known_holder(registry, alias, new)


def _lift_rollback(registry: Registry, artifacts: Artifacts, version: Version, alias: str) -> None:
    if alias in registry.read(version.version).rolled_back_from:
        write_tags.clear_rolled_back(registry, version.version, alias)
    write_tags.clear_held_back(registry, alias, weight_hashes(registry, artifacts, version))


def roll_back(registry: Registry, artifacts: Artifacts, alias: str, by: str) -> tuple[int, int]:
    """Give the alias back to its previous holder. Return the old holder and the new one."""
    name = registry.name
    if (current := registry.holder(alias)) is None:
        raise InputError(f"There is no {name}@{alias}. Check the model's name and the alias.")
    if (previous := next(ModelHistory.read(registry).rollback_order(alias), None)) is None:
        raise InputError(
            f"Version {current} of {name} has no recorded predecessor as {alias}: it was the "
            "first, those before it were rolled back, or avgtasks did not promote it. Set the "
            "alias in MLflow instead."
        )
    version = registry.version(current)
    restored = registry.version(previous)  # raises if a person has deleted it
    write_tags.set_rolled_back(registry, current, alias, previous)
    _set_alias(registry, alias, current, previous)
    # The rest comes after the move, which must not wait for the artifact store.
    write_tags.append_event(registry, current, Event.of_rollback(version, alias, previous, by))
    _lift_rollback(registry, artifacts, restored, alias)
    hold_back(registry, artifacts, version, alias)
    return current, previous


def show_outcome(registry: Registry, version: Version, outcome: ShownOutcome) -> None:
    """Put a version's latest event at the top of its description, and name its run after it."""
    record = registry.read(version.version)
    if not record.key:  # another tool's version keeps its own description and run
        return
    event = record.own_events[-1]

    def with_event(report: str) -> str:
        return text.with_verdict(report, outcome_label(outcome), event.reason)

    if record.description:
        with best_effort():  # the event is on record already
            rewrite_description(registry, version.version, with_event)
    label_run(registry.connection, version, outcome_label(outcome, event.alias))


def held_since(registry: Registry, alias: str) -> tuple[int | None, datetime] | None:
    """Return the holder of an alias and since when it has it. None if that is not on record."""
    model = registry.model()
    known, holder = model.known_holder(alias), model.holders.get(alias)
    return (holder, known.since) if known and known.versions == (holder,) else None


def record_move_by_hand(registry: Registry, artifacts: Artifacts, alias: str) -> Version | None:
    """Put the alias's holder on record. Return the version that a person took it from, if any."""
    if held_since(registry, alias):
        return None
    holder, known = registry.holder(alias), _last_known(registry, alias)
    if loser := lost_by_hand(registry, alias):
        rollback = Event.of_rollback(loser, alias, holder, BY_HAND)
        write_tags.append_event(registry, loser.version, rollback)
        write_tags.set_rolled_back(registry, loser.version, alias, holder)
        hold_back(registry, artifacts, loser, alias)
    since = known.since if known and holder in known.versions else None
    if holder and since is None:  # a person has chosen it
        _lift_rollback(registry, artifacts, registry.version(holder), alias)
    write_tags.set_known_holder(registry, alias, holder, since=since)
    return loser


def lost_by_hand(registry: Registry, alias: str) -> Version | None:
    """Return the version from which a person has taken the alias, if that is not on record yet."""
    known = _last_known(registry, alias)
    if known is None or registry.holder(alias) in known.versions:
        return None
    loser = known.versions[-1]
    return registry.version(loser) if loser and registry.has(loser) else None


def _last_known(registry: Registry, alias: str) -> KnownHolder | None:
    """Return where avgtasks left an alias. For a model from 0.1.0, only the events tell."""
    model = registry.model()
    if known := model.known_holder(alias):
        return known
    history = ModelHistory(registry.name, registry.read_all(), model)
    if not (moves := [event for event in history.events(alias) if event.moved_to]):
        return None
    last, holder = moves[-1], history.versions.get(model.holders.get(alias, 0))
    former = history.versions.get(last.moved_to or 0)
    # The events may lack a move, after a kill, and the first release's have no times to sort by.
    # So other tags have to show whether avgtasks moved the alias on to its holder.
    if holder:
        # If it was rolled back, only a person can have given it the alias again.
        is_in_good_standing = alias not in holder.rolled_back_from
        by_promotion = is_in_good_standing and holder.predecessor(alias) == last.moved_to
        by_rollback = former and alias in former.rolled_back_from
        if by_promotion or by_rollback:
            return KnownHolder((holder.number,), last.time)
    return KnownHolder((last.moved_to,), last.time)


def hold_back(
    registry: Registry, artifacts: Artifacts, version: Version, alias: str, is_refused: bool = False
) -> None:
    """Keep the gate from giving the alias to these weights again, under any version."""
    hashes = weight_hashes(registry, artifacts, version)
    write_tags.hold_back(registry, version.version, alias, hashes, is_refused)


def why_not_eligible(
    registry: Registry, artifacts: Artifacts, version: Version, aliases: Iterable[str | None]
) -> str | None:
    """Return a clause if a person has kept a version, or its weights, from one of these aliases."""
    hashes, record = weight_hashes(registry, artifacts, version), registry.read(version.version)
    for alias in filter(None, aliases):
        if alias in record.rolled_back_from or lost_by_hand(registry, alias) == record.version:
            return f"it was rolled back from {alias}"
        if clause := why_held_back(registry, artifacts, hashes, alias):
            return clause
    return None


def why_held_back(
    registry: Registry, artifacts: Artifacts, hashes: Iterable[str | None], alias: str
) -> str | None:
    """Return a clause that says how a person has kept some weights from the alias, if one has."""
    known, model = set(filter(None, hashes)), registry.model()
    for weights_hash in sorted(known):
        if number := model.held_back_as(alias, weights_hash):
            return f"the same weights were rolled back from {alias}, as version {number}"
        if number := model.held_back_as(alias, weights_hash, is_refused=True):
            return f"the same weights were refused for {alias}, as version {number}"
    # A rollback may not have held back its version's weights yet.
    for other in filter(None, (*registry.rolled_back_from(alias), lost_by_hand(registry, alias))):
        if known.intersection(weight_hashes(registry, artifacts, other)):
            return f"the same weights were rolled back from {alias}, as version {other.version}"
    return None


def weight_hashes(registry: Registry, artifacts: Artifacts, version: Version) -> list[str]:
    """Return the hashes that identify a version's weights: of their bits, and of their inputs."""
    record = registry.read(version.version)
    if record.key is None:  # another tool's
        return []
    hashes = [record.weights_hash]
    try:
        hashes.append(identity.of_mix(lineage.read(artifacts, version)))
    except NoAccessError:
        raise
    except InputError:  # its files are gone
        pass
    return list(dict.fromkeys(filter(None, hashes)))

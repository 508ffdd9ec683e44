"""Prune: choosing the versions of a model that may go, and deleting them with their files."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from avgtasks.errors import listing
from avgtasks.pipeline import aliases
from avgtasks.pipeline.session import Session
from avgtasks.storage.failures import MissingError
from avgtasks.tracking import lineage, write_tags
from avgtasks.tracking.artifacts import Artifacts
from avgtasks.tracking.cleanup import (
    Leftovers,
    RunInspector,
    delete_model,
    delete_run,
    find_leftovers,
)
from avgtasks.tracking.history import ModelHistory
from avgtasks.tracking.read_tags import BY_HAND, VersionRecord
from avgtasks.tracking.registry import Registry
from avgtasks.utils.progress import status

ModelLock = Callable[[], AbstractContextManager[None]]
# The next run completes a verdict that was killed.
_TIME_FOR_A_VERDICT = timedelta(days=2)
# Looking into a version's run and files takes several requests. A listing looks into this many.
_MOST_INSPECTED = 20
_NOT_OURS = "was not registered by avgtasks"


@dataclass(frozen=True)
class PrunePlan:
    """What prune would delete, and why it keeps the rest."""

    to_delete: tuple[VersionRecord, ...]
    # Why each of the other versions stays, by its number.
    kept: dict[int, str]
    leftovers: Leftovers
    # How many of the oldest in `to_delete` have not been looked into, and so may yet be kept.
    uninspected: int = 0


@status("Looking at the versions")
def plan(session: Session, name: str, keep: int) -> PrunePlan:
    """Decide what to delete, sparing the `keep` newest versions that lost. This writes nothing."""
    registry = Registry(session.connection, name)
    inspector = RunInspector(session.artifacts)
    versions, model = inspector.versions_of(name), registry.model()
    kept = _needed_by_aliases(ModelHistory(name, versions, model))
    losers: list[VersionRecord] = []
    for record in reversed(versions):
        reason = kept.get(record.number) or _why_it_has_not_lost(record)
        if not reason and len(losers) < keep + _MOST_INSPECTED:
            reason = _why_it_is_wanted(session.artifacts, inspector, record)
        if reason:
            kept[record.number] = reason
        else:
            losers.append(record)
    newest = "is the newest" if keep == 1 else f"is among the {keep} newest"
    kept |= {record.number: f"{newest} that lost" for record in losers[:keep]}
    left = find_leftovers(session.connection, inspector, name, model.pruned)
    if not (versions or left.runs or left.recent_runs or left.added_to):
        registry.check_exists()
    to_delete = tuple(record for record in versions if record.number not in kept)
    uninspected = max(0, len(to_delete) - _MOST_INSPECTED)
    return PrunePlan(to_delete, dict(sorted(kept.items())), left, uninspected)


def _needed_by_aliases(history: ModelHistory) -> dict[int, str]:
    """Return the versions that have an alias or may yet get it, each with that reason."""
    reasons: dict[int, str] = {}
    for alias in history.holders:
        reached = history.rollback_order(alias)
        reasons |= dict.fromkeys(reached, f"a rollback of {alias} can reach it")
    # For each alias, an older request has given way to the latest.
    asking = {
        event.alias: number
        for number, record in history.versions.items()
        for event in record.events
        if event.alias and record.open_request(event.alias)
    }
    reasons |= {number: f"waits for approval as {alias}" for alias, number in asking.items()}
    for holder in history.holders.values():
        reasons[holder] = f"holds {listing(history.aliases_of(holder))}"
    return {number: why for number, why in reasons.items() if number in history.versions}


def _why_it_has_not_lost(record: VersionRecord) -> str | None:
    """Return why a version does not count as one of ours that lost, or None if it does."""
    if not record.is_ours:
        return _NOT_OURS
    if record.stage:
        return f"is in the stage {record.stage}"
    for alias in record.promoted_to:
        if alias not in record.rolled_back_from:
            return f"won {alias}, and was not rolled back"
    # Such a move may be a release of the team's own, after which they may want this one back.
    if by_hand := [event.alias for event in record.own_events if event.by == BY_HAND]:
        return f"lost {by_hand[-1]} by a move in MLflow"
    is_recent = datetime.now(UTC) - record.created < _TIME_FOR_A_VERDICT
    if is_recent and not record.has_final_verdict:
        return "has no final verdict yet"
    return None


def _why_it_is_wanted(
    artifacts: Artifacts, inspector: RunInspector, record: VersionRecord
) -> str | None:
    """Return why a version that lost stays all the same. This looks into its run and its files."""
    return _why_it_is_not_ours_alone(inspector, record) or _why_a_person_wants_it(artifacts, record)


def _why_it_is_not_ours_alone(inspector: RunInspector, record: VersionRecord) -> str | None:
    """Return why a version is not ours alone, or None if it is."""
    # Anyone can copy a version's tags, so its run has to show that.
    if not (run_id := record.version.run_id):
        return _NOT_OURS
    usage = inspector.usage_of(run_id, record.scores, record.description)
    if usage.is_foreign:
        return _NOT_OURS
    if others := sorted(usage.versions - {record.version.uri}):
        return f"shares its files with {listing(others, 3)}"
    if usage.additions:
        return f"has a run that also holds {listing(usage.additions, 3)}"
    return None


def _why_a_person_wants_it(artifacts: Artifacts, record: VersionRecord) -> str | None:
    """Return which tags a version has beyond those of its recipe's `register.tags`, if any."""
    if not record.users_tags:
        return None
    register = None
    with suppress(MissingError):  # its files are gone
        register = lineage.recipe_section(artifacts, record.version, "register")
    from_recipe = (register or {}).get("tags", {})
    added = [name for name, value in record.users_tags.items() if from_recipe.get(name) != value]
    return f"is tagged with {listing(added, 3)}" if added else None


def carry_out(session: Session, name: str, pruning: PrunePlan, lock: ModelLock) -> PrunePlan:
    """Delete what a plan lists, and return what was done. If cut off, the next prune goes on.

    Each version or run is looked into again, under the model's lock. That is held for one at a
    time, so that a promotion or a rollback gets its turn.
    """
    registry, connection = Registry(session.connection, name), session.connection
    inspector, kept = RunInspector(session.artifacts), dict(pruning.kept)
    for record in pruning.to_delete:
        with status(f"Deleting version {record.number}"):
            with lock():
                reason = _delete_version(session.artifacts, registry, inspector, record)
            if reason:
                kept[record.number] = reason
            elif record.version.run_id:
                delete_run(connection, record.version.run_id)

    left, deleted_runs = pruning.leftovers, []
    added_to = dict(left.added_to)
    scores = {record.run_id: record.scores for record in registry.model().pruned}
    with status("Deleting what killed runs left"):
        for run_id in left.runs:
            with lock():
                inspector.catch_up()
                usage = inspector.usage_of(run_id, scores.get(run_id, ()), None)
                if usage.additions:
                    added_to[run_id] = usage.additions
                elif not usage.versions:
                    delete_run(connection, run_id)
                    deleted_runs.append(run_id)
        for model_id in left.temporary_models:
            delete_model(connection, model_id)
    deleted = tuple(record for record in pruning.to_delete if record.number not in kept)
    left = replace(left, runs=tuple(deleted_runs), added_to=added_to)
    return PrunePlan(deleted, dict(sorted(kept.items())), left)


def _delete_version(
    artifacts: Artifacts, registry: Registry, inspector: RunInspector, record: VersionRecord
) -> str | None:
    """Delete a version from the registry, or return why it has to stay after all."""
    if not registry.has(record.number):
        return "was deleted by someone else, who may want its files"
    inspector.catch_up()
    if reason := _why_it_is_wanted(artifacts, inspector, record):
        return reason
    if record.number in registry.model().holders.values():
        return "has just got an alias"
    if not registry.read(record.number).is_unchanged_since(record):
        return "has changed since it was listed"
    for alias in record.rolled_back_from:
        aliases.hold_back(registry, artifacts, record.version, alias)
    write_tags.record_pruned(registry, record)
    registry.delete(record.number)
    return None

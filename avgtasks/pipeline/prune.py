"""Prune: which of a model's versions may go, and deleting them. Delete under the model's lock."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from avgtasks.errors import AvgtasksError, listing
from avgtasks.pipeline import aliases
from avgtasks.pipeline.session import Session
from avgtasks.tracking import cleanup, history, pruned, tags, verdicts
from avgtasks.tracking.cleanup import Usage, delete_model, delete_run
from avgtasks.tracking.registry import Registry, VersionRecord
from avgtasks.utils.progress import status

# An approval may take a day, and the next run completes one that was killed.
_TIME_FOR_A_VERDICT = timedelta(days=2)
_NOT_OURS = "was not registered by avgtasks"


@dataclass(frozen=True)
class Pruning:
    doomed: tuple[VersionRecord, ...]
    # Why each of the other versions stays, by its number.
    kept: dict[int, str]
    leftovers: cleanup.Leftovers


@status("Looking at the versions")
def plan(session: Session, name: str, keep: int) -> Pruning:
    registry = Registry(session.connection, name)
    versions = registry.listing()
    kept = _within_reach(registry, versions)
    usage = Usage(session.artifacts)
    for listed in versions:
        if listed.number not in kept:
            reason = _why_it_has_not_lost(listed) or _why_its_files_stay(usage, listed)
            if reason:
                kept[listed.number] = reason
    losers = [listed for listed in reversed(versions) if listed.number not in kept]
    newest = "is the newest" if keep == 1 else f"is among the {keep} newest"
    kept |= {listed.number: f"{newest} that lost" for listed in losers[:keep]}
    left = cleanup.find(session.connection, usage, name, pruned.records(registry))
    if not (versions or left.runs or left.recent_runs or left.added_to):
        registry.check_exists()
    doomed = tuple(listed for listed in versions if listed.number not in kept)
    return Pruning(doomed, dict(sorted(kept.items())), left)


def _within_reach(registry: Registry, versions: Sequence[VersionRecord]) -> dict[int, str]:
    """The holders of aliases, and the versions that one rollback after another would reach."""
    holders = registry.holders()
    reasons: dict[int, str] = {}
    for alias, holder in holders.items():
        reached = history.rollback_order(registry, versions, alias, holder)
        reasons |= dict.fromkeys(reached, f"a rollback of {alias} can reach it")
    for holder in holders.values():
        reasons[holder] = f"holds {listing(a for a, held in holders.items() if held == holder)}"
    return {each.number: reasons[each.number] for each in versions if each.number in reasons}


def _why_it_has_not_lost(listed: VersionRecord) -> str | None:
    if not listed.is_ours:
        return _NOT_OURS
    if listed.stage:
        return f"is in the stage {listed.stage}"
    for alias in tags.suffixes(listed.tags, tags.previous("")):
        if tags.rolled_back(alias) not in listed.tags:
            return f"won {alias}, and was not rolled back"
    if not verdicts.is_judged(listed) and datetime.now(UTC) - listed.created < _TIME_FOR_A_VERDICT:
        return "has no final verdict yet"
    return None


def _why_its_files_stay(usage: Usage, listed: VersionRecord) -> str | None:
    """Anyone can copy a version's tags, so its run has to show that the files are ours alone."""
    run_id, scores = listed.version.run_id, json.loads(listed.tags.get(tags.SCORES, "{}"))
    if not run_id or (use := usage.of_run(run_id, scores, listed.description)).is_foreign:
        return _NOT_OURS
    if others := sorted(use.versions - {listed.version.uri}):
        return f"shares its files with {listing(others, 3)}"
    return f"has a run that also holds {listing(use.additions, 3)}" if use.additions else None


def carry_out(session: Session, name: str, pruning: Pruning) -> None:
    """Delete what a plan lists. If this is cut off, the next prune finishes it."""
    registry, connection = Registry(session.connection, name), session.connection
    for listed in pruning.doomed:
        with status(f"Deleting version {listed.number}"):
            if listed.number in registry.holders().values():  # MLflow's UI takes no lock
                raise AvgtasksError(f"Version {listed.number} has just got an alias. Prune again.")
            for alias in tags.suffixes(listed.tags, tags.rolled_back("")):
                aliases.hold_back(registry, session.artifacts, listed.version, alias)
            pruned.write(registry, listed)
            registry.delete(listed.number)
            if listed.version.run_id:
                delete_run(connection, listed.version.run_id)
    with status("Deleting what killed runs left"):
        for run_id in pruning.leftovers.runs:
            delete_run(connection, run_id)
        for model_id in pruning.leftovers.temporary_models:
            delete_model(connection, model_id)

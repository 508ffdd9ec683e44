"""Judging a version and rolling one back under the model's lock, with Prefect's events for both."""

import dataclasses

from prefect import runtime

from avgtasks.orchestration.artifacts import publish_report
from avgtasks.orchestration.events import announce_rollback, announce_verdict
from avgtasks.orchestration.locks import model_lock
from avgtasks.orchestration.server import server_url
from avgtasks.pipeline import aliases, promote
from avgtasks.pipeline.session import Session
from avgtasks.recipe.stage_config import GateConfig
from avgtasks.records import Evaluation, Verdict, Version
from avgtasks.tracking.registry import Registry

# A run holds the lock for seconds, and whoever rolls back is in a hurry.
_ROLLBACK_LOCK_SECONDS = 30


def promote_and_announce(
    session: Session,
    config: GateConfig,
    version: Version,
    scores: Evaluation | None,
    options: promote.PromoteOptions,
) -> Verdict:
    """Reach a verdict on a version, and move the alias if it wins."""
    registry = Registry(session.connection, version.name)
    if server_url():
        options = dataclasses.replace(options, flow_run=runtime.flow_run.id)
    with model_lock(version.name):
        if config.alias:
            notice_move_by_hand(session, registry, config.alias)
        verdict = promote.promote(session, config, version, scores, options)
    publish_report(version.name, verdict.report)
    announce_verdict(version, verdict, config.alias)
    return verdict


def roll_back_and_announce(session: Session, name: str, alias: str, by: str) -> tuple[int, int]:
    """Give an alias back to its previous holder. Return the old holder and the new one."""
    registry = Registry(session.connection, name)
    with model_lock(name, _ROLLBACK_LOCK_SECONDS):
        if registry.holder(alias):
            notice_move_by_hand(session, registry, alias)
        old, new = aliases.roll_back(registry, session.artifacts, alias, by)
        _announce(registry, registry.version(old), alias)
    return old, new


def notice_move_by_hand(session: Session, registry: Registry, alias: str) -> None:
    """Record and announce it if a person has moved an alias. Call this under the lock."""
    if loser := aliases.record_move_by_hand(registry, session.artifacts, alias):
        _announce(registry, loser, alias)


def _announce(registry: Registry, version: Version, alias: str) -> None:
    """Make known that a version has just been rolled back. Call this under the lock."""
    aliases.show_outcome(registry, version, "rolled_back")
    announce_rollback(version, alias, registry.read(version.version).own_events[-1].reason)

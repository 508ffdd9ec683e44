"""Send the Prefect events that users' automations can wait for."""

from prefect.events import emit_event

from avgtasks.orchestration.server import server_url
from avgtasks.records import Verdict, Version

_EVENT_OF_OUTCOME = {
    "promoted": "promoted",
    "lost": "rejected",
    "blocked": "blocked",
    "waiting": "approval-requested",
}


def resource_id(name: str) -> str:
    """Return the id of a registered model in events. Its deployments and runs have it as a tag."""
    return f"avgtasks.model.{name}"


def announce(what: str, version: Version, **payload: str | None) -> None:
    """Emit the event `avgtasks.version.WHAT` for a version, if there is a server to hear it."""
    if not server_url():
        return
    emit_event(
        f"avgtasks.version.{what}",
        {"prefect.resource.id": resource_id(version.name), "prefect.resource.name": version.name},
        payload={
            "name": version.name,
            "version": version.version,
            "run_id": version.run_id,
            **payload,
        },
    )


def announce_verdict(version: Version, verdict: Verdict, alias: str | None) -> None:
    """Emit an event if the verdict is new."""
    outcome = verdict.outcome(alias)
    if outcome in _EVENT_OF_OUTCOME and not (verdict.repeated or verdict.needs == "scores"):
        announce(_EVENT_OF_OUTCOME[outcome], version, alias=alias, reason=verdict.reason)


def announce_rollback(version: Version, alias: str, reason: str) -> None:
    announce("rolled-back", version, alias=alias, reason=reason)

"""Telling Prefect what happened: events for users' automations, and the report as an artifact."""

from prefect.artifacts import create_markdown_artifact
from prefect.context import TaskRunContext
from prefect.events import emit_event

from avgtasks.orchestration.locks import limit_name
from avgtasks.orchestration.triggers import resource_id
from avgtasks.records import Verdict, Version


def announce(what: str, version: Version, **payload: str | None) -> None:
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
    if verdict.report and TaskRunContext.get():
        create_markdown_artifact(verdict.report, limit_name(version.name), "The avgtasks report")
    if alias and not (verdict.needs or verdict.repeated):
        what = "promoted" if verdict.promoted else "rejected"
        announce(what, version, alias=alias, reason=verdict.reason)

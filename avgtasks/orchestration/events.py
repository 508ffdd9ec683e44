"""Telling Prefect what happened: events for users' automations, and the report as an artifact."""

from prefect.artifacts import create_markdown_artifact
from prefect.client.schemas.filters import DeploymentFilter, DeploymentFilterTags
from prefect.context import TaskRunContext
from prefect.events import Event, Resource, emit_event

from avgtasks.errors import InputError
from avgtasks.orchestration.locks import limit_name
from avgtasks.orchestration.server import prefect_server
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


EVENT = "avgtasks.training.finished"


def resource_id(name: str) -> str:
    return f"avgtasks.model.{name}"


def trigger(name: str, run_id: str) -> None:
    """Have a model's deployments average a run, in place of their recipes' source.

    Args:
        name: The registered model, as in the recipe's `register.name`.
        run_id: The MLflow run that has just finished.

    Raises:
        InputError: PREFECT_API_URL is not set, or no deployment registers that model.
        AvgtasksError: Prefect does not answer.
    """
    with prefect_server("A trigger") as client:
        listening = DeploymentFilter(tags=DeploymentFilterTags(all_=[resource_id(name)]))
        if not client.read_deployments(deployment_filter=listening):
            raise InputError(
                f"No deployment registers a model called {name!r}. Give the recipe's "
                "register.name, and run `avgtasks deploy` or `avgtasks serve` first."
            )
        resource = Resource({"prefect.resource.id": resource_id(name)})
        event = Event(event=EVENT, resource=resource, payload={"run_id": run_id})
        # emit_event works in the background, and a job that then exits may lose the event.
        client.request("POST", "/events", json=[event.model_dump(mode="json")]).raise_for_status()

"""Send Prefect events: the one that starts a deployment, and those for users' automations.

A training job imports this for `trigger`, so it must import neither torch nor MLflow.
"""

from prefect.artifacts import create_markdown_artifact
from prefect.client.schemas.filters import DeploymentFilter, DeploymentFilterTags
from prefect.context import TaskRunContext
from prefect.events import Event, Resource, emit_event

from avgtasks.errors import InputError
from avgtasks.orchestration.locks import limit_name
from avgtasks.orchestration.prefect_private import send_event
from avgtasks.orchestration.server import server_client, server_url, waiting_for_prefect
from avgtasks.records import Verdict, Version

TRAINING_FINISHED = "avgtasks.training.finished"
_EVENT_OF_OUTCOME = {
    "promoted": "promoted",
    "lost": "rejected",
    "blocked": "blocked",
    "waiting": "approval-requested",
}


def resource_id(name: str) -> str:
    """Return the id of a registered model in events. Its deployments and runs have it as a tag."""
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
    with server_client("A trigger") as client:
        of_this_model = DeploymentFilter(tags=DeploymentFilterTags(all_=[resource_id(name)]))
        if not client.read_deployments(deployment_filter=of_this_model):
            raise InputError(
                f"No deployment registers a model called {name!r}. Give the recipe's "
                "register.name, and run `avgtasks deploy` or `avgtasks serve` first."
            )
        resource = Resource({"prefect.resource.id": resource_id(name)})
        event = Event(event=TRAINING_FINISHED, resource=resource, payload={"run_id": run_id})
        send_event(client, event)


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
    """Attach the report to the current task, and emit an event if the verdict is new."""
    if verdict.report and TaskRunContext.get():
        key = limit_name(version.name)  # a model's name may hold characters that a key may not
        with waiting_for_prefect():
            create_markdown_artifact(verdict.report, key, "The avgtasks report")
    outcome = verdict.outcome(alias)
    if outcome in _EVENT_OF_OUTCOME and not (verdict.repeated or verdict.needs == "scores"):
        announce(_EVENT_OF_OUTCOME[outcome], version, alias=alias, reason=verdict.reason)


def announce_rollback(version: Version, alias: str, reason: str) -> None:
    announce("rolled-back", version, alias=alias, reason=reason)

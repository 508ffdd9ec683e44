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
from avgtasks.orchestration.server import server_client, waiting_for_prefect
from avgtasks.records import Verdict, Version

TRAINING_FINISHED = "avgtasks.training.finished"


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
    """Emit the event `avgtasks.version.WHAT` for a version."""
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
    """Attach the report to the current task, and emit an event if the verdict is final and new."""
    if verdict.report and TaskRunContext.get():
        key = limit_name(version.name)  # a model's name may hold characters that a key may not
        with waiting_for_prefect():
            create_markdown_artifact(verdict.report, key, "The avgtasks report")
    is_new_decision = not (verdict.needs or verdict.repeated)
    if alias and is_new_decision:
        what = {"lost": "rejected"}.get(outcome := verdict.outcome(alias), outcome)
        announce(what, version, alias=alias, reason=verdict.reason)

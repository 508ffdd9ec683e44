"""Starting a deployment from the end of a training job. Imports neither torch nor MLflow."""

from prefect.client.schemas.filters import DeploymentFilter, DeploymentFilterTags
from prefect.events import Event, Resource

from avgtasks.errors import InputError
from avgtasks.orchestration.server import prefect_server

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

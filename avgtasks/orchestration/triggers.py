"""Start a model's deployments when a training ends.

A training job imports this, so it must import neither torch nor MLflow.
"""

from prefect.client.schemas.filters import DeploymentFilter, DeploymentFilterTags
from prefect.events import Event, Resource

from avgtasks.errors import InputError
from avgtasks.orchestration.events import resource_id
from avgtasks.orchestration.prefect_private import send_event
from avgtasks.orchestration.server import server_client

TRAINING_FINISHED = "avgtasks.training.finished"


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

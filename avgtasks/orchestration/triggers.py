"""Start a model's deployments when a training ends.

A training job imports this, so it must import neither torch nor MLflow.
"""

import itertools
import logging
from collections.abc import Iterable, Iterator

from prefect import runtime
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import (
    DeploymentFilter,
    DeploymentFilterTags,
    FlowFilter,
    FlowFilterName,
)
from prefect.client.schemas.responses import DeploymentResponse
from prefect.events import Automation, Event, Resource

from avgtasks.errors import InputError, listing
from avgtasks.orchestration.events import resource_id
from avgtasks.orchestration.prefect_private import send_event
from avgtasks.orchestration.server import server_client

FLOW_NAME = "average-checkpoints"
TRAINING_FINISHED = "avgtasks.training.finished"
# The most that Prefect's server returns by default.
_PAGE = 200


def trigger(name: str, run_id: str) -> None:
    """Have a model's deployments average a run, in place of their recipes' source.

    A deployment whose recipe is a file says which model it is for by the tag
    `avgtasks.model.NAME`, or else by its own name. A deployment of your own flow needs that tag,
    and an automation for the event `avgtasks.training.finished`.

    Args:
        name: The registered model, as in the recipe's `register.name`.
        run_id: The MLflow run that has just finished.

    Raises:
        InputError: PREFECT_API_URL is not set, no deployment registers that model, or their
            automations are all turned off.
        AvgtasksError: Prefect does not answer.
    """
    tag = resource_id(name)
    with server_client("A trigger") as client:
        deployments = list(_deployments(client))
        of_model = [each for each in deployments if name in _models_of(each)]
        # A flow of the user's own may have the tag, and wait for the event.
        tagged = DeploymentFilter(tags=DeploymentFilterTags(all_=[tag]))
        if not (of_model or client.read_deployments(deployment_filter=tagged)):
            raise InputError(_not_found(name, deployments))
        resource = Resource({"prefect.resource.id": tag})
        event = Event(event=TRAINING_FINISHED, resource=resource, payload={"run_id": run_id})
        send_event(client, event)
        turned_off = []
        for deployment in of_model:
            automations = _automations_for_the_event(client, deployment)
            if not automations:
                client.create_flow_run_from_deployment(
                    deployment.id, parameters={"run_id": run_id}, tags=[tag]
                )
            elif not any(automation.enabled for automation in automations):
                turned_off.append(deployment.name)
    if turned_off:
        problem = f"The automation that starts {listing(turned_off)} is turned off in Prefect"
        if len(turned_off) == len(of_model):
            raise InputError(f"{problem}, so nothing runs. Turn it on, and trigger again.")
        logging.getLogger("avgtasks").warning("Warning: %s, so only the others run.", problem)


def check_triggered_for(name: str) -> None:
    """Raise if the current run of a deployment was meant for another model than its recipe's."""
    meant_for = _models_in(runtime.flow_run.tags) if runtime.deployment.id else []
    if meant_for and name not in meant_for:
        raise InputError(
            f"This deployment's tag or name says {meant_for[0]!r}, and its recipe registers "
            f"{name!r}. Give it the tag {resource_id(name)}, and deploy it again."
        )


def _deployments(client: SyncPrefectClient) -> Iterator[DeploymentResponse]:
    """Yield every deployment of our flow."""
    ours = FlowFilter(name=FlowFilterName(any_=[FLOW_NAME]))
    for offset in itertools.count(step=_PAGE):
        page = client.read_deployments(flow_filter=ours, offset=offset, limit=_PAGE)
        yield from page
        if len(page) < _PAGE:
            return


def _models_in(tags: Iterable[str]) -> list[str]:
    prefix = resource_id("")
    return [tag.removeprefix(prefix) for tag in tags if tag.startswith(prefix)]


def _models_of(deployment: DeploymentResponse) -> list[str]:
    """Return the model that a deployment says it registers. Only its worker can read a file."""
    recipe = deployment.parameters.get("recipe")
    if isinstance(recipe, dict):
        return [recipe.get("register", {}).get("name")]
    return _models_in(deployment.tags) or [deployment.name]


def _automations_for_the_event(
    client: SyncPrefectClient, deployment: DeploymentResponse
) -> list[Automation]:
    """Return the automations that start a deployment at our event. `deploy` creates one."""
    automations = client.read_resource_related_automations(f"prefect.deployment.{deployment.id}")
    return [
        each for each in automations if TRAINING_FINISHED in getattr(each.trigger, "expect", ())
    ]


def _not_found(name: str, deployments: list[DeploymentResponse]) -> str:
    names = listing(deployment.name for deployment in deployments)
    return (
        f"No deployment registers a model called {name!r}. Give the recipe's register.name, and "
        "run `avgtasks deploy` or `avgtasks serve` first. In prefect.yaml, name the deployment "
        f"after its model, or give it the tag {resource_id(name)}."
        + (f" The deployments are: {names}." if deployments else "")
    )

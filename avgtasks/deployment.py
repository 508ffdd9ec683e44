"""A recipe as Prefect deployments, which need nothing but the installed package."""

import re
from typing import Any

import prefect
from prefect.deployments.runner import RunnerDeployment
from prefect.events import DeploymentEventTrigger
from prefect.exceptions import InvalidNameError, ObjectNotFound
from prefect.types.entrypoint import EntrypointType
from pydantic import ValidationError

from avgtasks import flows, triggers
from avgtasks.errors import InputError, listing
from avgtasks.orchestration.connecting import MlflowAddress, prefect_server, without_credentials
from avgtasks.recipe import Recipe
from avgtasks.stages import code
from avgtasks.storage.scratch import workspace
from avgtasks.tracking import connection as mlflow_connection
from avgtasks.tracking import discovery


def prepare(
    recipe: Recipe,
    *,
    name: str | None,
    cron: str | None,
    connection: str | None,
    dask: str | None,
    pool: str | None = None,
    gpu_pool: str | None = None,
    gpu_timeout: float | None = None,
) -> list[RunnerDeployment]:
    """Check the recipe and its imports, and store its modules. The main deployment is last."""
    name = name or re.sub(r"[%&<>/]", "-", recipe.registry.name)
    with prefect_server("A deployment") as client:
        client.hello()
        for wanted in filter(None, (pool, gpu_pool)):
            try:
                client.read_work_pool(wanted)
            except ObjectNotFound:
                raise InputError(
                    f"There is no work pool {wanted!r}, only: "
                    f"{listing(found.name for found in client.read_work_pools())}. "
                    "Create it with `prefect work-pool create`."
                ) from None
    with MlflowAddress(connection).in_effect(), workspace.in_use():
        mlflow_connection.client()
        for run_id in recipe.source.runs:
            discovery.get_run(run_id)
        address = None if connection else without_credentials(mlflow_connection.tracking_uri())
        travelling = code.portable(recipe).model_dump(mode="json", exclude_defaults=True)

    parameters: dict[str, Any] = {
        "recipe": travelling,
        "connection": connection,
        "tracking_uri": address,
        "dask": dask,
    }
    deployments = []
    if gpu_pool:
        deployments.append(_deployment(flows.gpu_job, name, gpu_pool))
        parameters["gpu_deployment"] = f"{flows.gpu_job.name}/{name}"
        parameters |= {"gpu_timeout": gpu_timeout} if gpu_timeout else {}
    resource = triggers.resource_id(recipe.registry.name)
    after_training = DeploymentEventTrigger(
        expect={triggers.EVENT},
        match={"prefect.resource.id": resource},
        parameters={
            "run_id": {"__prefect_kind": "jinja", "template": "{{ event.payload.run_id }}"}
        },
    )
    options = {"parameters": parameters, "triggers": [after_training], "tags": [resource]}
    # A slow run delays the next tick instead of racing it.
    main = _deployment(
        flows.average_checkpoints, name, pool, cron=cron, concurrency_limit=1, **options
    )
    return [*deployments, main]


def serve(deployments: list[RunnerDeployment]) -> None:
    prefect.serve(*deployments, print_starting_message=False)


def _deployment(flow: Any, name: str, pool: str | None, **options: Any) -> RunnerDeployment:
    try:
        return RunnerDeployment.from_flow(
            flow, name, work_pool_name=pool, entrypoint_type=EntrypointType.MODULE_PATH, **options
        )
    except (ValueError, InvalidNameError) as error:
        problem = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
        raise InputError(
            f"The deployment is not valid: {problem}. Check --cron and --name."
        ) from None

"""A recipe as Prefect deployments, which need nothing but the installed package."""

import hashlib
import logging
import os
import re
import shutil
from pathlib import Path
from typing import Any

import prefect
from prefect.deployments.runner import RunnerDeployment
from prefect.events import DeploymentEventTrigger
from prefect.exceptions import InvalidNameError, ObjectNotFound
from prefect.types.entrypoint import EntrypointType
from pydantic import ValidationError

from avgtasks.errors import InputError, listing
from avgtasks.evaluators.command import check_script
from avgtasks.evaluators.scripts import script_files
from avgtasks.models.import_closure import bundle
from avgtasks.models.user_code import module_of
from avgtasks.orchestration import events
from avgtasks.orchestration.approval import check_server_can_pause
from avgtasks.orchestration.parameters import check_storable
from avgtasks.orchestration.server import prefect_server
from avgtasks.orchestration.sessions import open_session
from avgtasks.pipeline.session import Session
from avgtasks.recipe import Recipe
from avgtasks.recipe.stage_config import Code
from avgtasks.tracking.address import WORKSPACE
from avgtasks.tracking.connection import check_can_register
from avgtasks.tracking.results import Results
from avgtasks.tracking.runs import check_source
from avgtasks.utils.live_functions import LiveFunction


def for_recipe(
    recipe: Recipe,
    main_flow: prefect.Flow[..., Any],
    gpu_flow: prefect.Flow[..., Any],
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
    check_storable({"recipe": recipe.model_dump(), "dask": dask}, "A deployment")
    name = name or re.sub(r"[%&<>/]", "-", recipe.registry.name)
    needs_approval = bool(recipe.promote and recipe.promote.approval)
    with prefect_server("A deployment") as client:
        client.hello()
        if needs_approval:
            check_server_can_pause(client)
        for wanted in filter(None, (pool, gpu_pool)):
            try:
                client.read_work_pool(wanted)
            except ObjectNotFound:
                raise InputError(
                    f"There is no work pool {wanted!r}, only: "
                    f"{listing(found.name for found in client.read_work_pools())}. "
                    "Create it with `prefect work-pool create`."
                ) from None
    with open_session(connection) as session:
        check_source(session.connection, recipe.source)
        check_can_register(session.connection)
        address = _travelling_address(session)
        code = store_code(session, Code.of(recipe), recipe.registry.experiment)
    travelling = recipe.model_copy(update={"code": code.location})

    parameters: dict[str, Any] = {
        "recipe": travelling.model_dump(mode="json", exclude_defaults=True),
        "connection": connection,
        "dask": dask,
        **address,
    }
    deployments = []
    if gpu_pool:
        deployments.append(_deployment(gpu_flow, name, gpu_pool))
        parameters["gpu_deployment"] = f"{gpu_flow.name}/{name}"
        if gpu_timeout:
            parameters["gpu_timeout"] = gpu_timeout
    resource = events.resource_id(recipe.registry.name)
    after_training = DeploymentEventTrigger(
        expect={events.EVENT},
        match={"prefect.resource.id": resource},
        parameters={
            "run_id": {"__prefect_kind": "jinja", "template": "{{ event.payload.run_id }}"}
        },
    )
    options = {"parameters": parameters, "triggers": [after_training], "tags": [resource]}
    # A slow run delays the next tick instead of racing it. A paused one keeps a slot of its own.
    slots = 2 if needs_approval else 1
    main = _deployment(main_flow, name, pool, cron=cron, concurrency_limit=slots, **options)
    return [*deployments, main]


def _travelling_address(session: Session) -> dict[str, str | None]:
    """The flow's parameters that name MLflow. What a block says is left to the block."""
    address = session.connection.address
    named: dict[str, str | None] = {"tracking_uri": None, **address.for_other_machines()}
    if session.block:
        named["tracking_uri"] = None
    if "MLFLOW_REGISTRY_URI" in address.variables:
        named.pop("registry_uri", None)
    elif address.registry_uri and "registry_uri" not in named:
        logging.getLogger("avgtasks").warning(
            "MLFLOW_REGISTRY_URI has a secret, so the deployment does not store it. Set it on the "
            "workers, or in a connection block's environment."
        )
    if WORKSPACE in address.variables:
        named.pop("workspace", None)
    return named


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


def store_code(session: Session, code: Code, experiment: str) -> Code:
    """The same code, from a copy in MLflow that is known to import. None needs no copy."""
    if code.is_stored:
        return code
    parts, folder = code.parts, session.code(code).folder
    for function in parts.functions:
        if isinstance(function, LiveFunction) and not function.is_importable:
            raise InputError(
                f"Other machines cannot import {function}. Define it at the top level of a module "
                "in the recipe's code folder."
            )
    copy = session.scratch.new_folder() / "code"
    bundle(folder, map(module_of, parts.functions), copy)
    for script in script_files(folder, parts.commands, parts.task_paths):
        if (inside := Path(os.path.normpath(script))).is_relative_to(folder):
            (target := copy / inside.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(script, target)
    session.code(Code(str(copy), parts)).check()
    for command in parts.commands:
        check_script(copy, command, "below the recipe's code folder, which workers get")
    if not (files := sorted(file for file in copy.rglob("*") if _is_source(file))):
        return Code(None, parts)
    contents = [(str(file.relative_to(copy)), file.read_bytes()) for file in files]
    digest = hashlib.sha256(repr(contents).encode()).hexdigest()
    run_id = Results(session.connection, experiment).stored_code(digest, copy.parent)
    return Code(f"runs:/{run_id}/code", parts)


def _is_source(file: Path) -> bool:
    return file.is_file() and file.suffix != ".pyc"

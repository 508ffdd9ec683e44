"""Turn a recipe into Prefect deployments, whose workers need only the installed package.

The recipe is stored in the deployment's parameters, so it may hold no secret. Its code is stored
in MLflow.
"""

import logging
import os
import re
import shutil
from collections.abc import Iterable
from contextlib import chdir, suppress
from pathlib import Path
from typing import Any

import prefect
import prefect.runtime
from prefect.deployments.runner import RunnerDeployment
from prefect.events import DeploymentEventTrigger
from prefect.exceptions import InvalidNameError, ObjectNotFound
from prefect.types.entrypoint import EntrypointType
from pydantic import ValidationError

from avgtasks.errors import InputError, listing
from avgtasks.evaluators.command import check_script
from avgtasks.evaluators.scripts import script_files
from avgtasks.models.import_closure import bundle
from avgtasks.models.user_code import UserCode, blamed, module_of
from avgtasks.orchestration.events import resource_id
from avgtasks.orchestration.server import server_client
from avgtasks.orchestration.sessions import open_session
from avgtasks.orchestration.triggers import TRAINING_FINISHED
from avgtasks.pipeline.driver import Stages
from avgtasks.pipeline.session import Session
from avgtasks.recipe import Model, Recipe, placeholders, yaml_file
from avgtasks.recipe.stage_config import Code
from avgtasks.redaction import secrets_in
from avgtasks.storage import expand_home, is_absolute
from avgtasks.tracking.address import WORKSPACE
from avgtasks.tracking.connection import check_can_register
from avgtasks.tracking.results import Results
from avgtasks.tracking.runs import check_source
from avgtasks.utils import limits
from avgtasks.utils.hashing import hash_of
from avgtasks.utils.lazy import torch
from avgtasks.utils.live_functions import LiveFunction

# Prefect refuses these in a deployment's name.
_FORBIDDEN_IN_NAMES = re.compile(r"[%&<>/]")


def build_deployments(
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
    """Check the recipe and the servers, store the recipe's code, and return its deployments.

    The main deployment is last. With `gpu_pool`, that of the GPU job comes before it.
    """
    check_storable({"recipe": recipe.model_dump(), "dask": dask}, "A deployment")
    name = name or _FORBIDDEN_IN_NAMES.sub("-", recipe.registry.name)
    _check_server([wanted for wanted in (pool, gpu_pool) if wanted])
    with open_session(connection) as session:
        check_source(session.connection, recipe.source)
        check_can_register(session.connection, recipe.registry.name)
        address = _address_parameters(session)
        stored_recipe = with_stored_code(session, recipe, _model_to_try(session, recipe))

    parameters: dict[str, Any] = {
        "recipe": stored_recipe.model_dump(mode="json", exclude_defaults=True),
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
    resource = resource_id(recipe.registry.name)
    main = _deployment(
        main_flow,
        name,
        pool,
        cron=cron,
        concurrency_limit=1,  # a slow run delays the next tick instead of racing it
        parameters=parameters,
        triggers=[_after_training(resource)],
        tags=[resource],
    )
    return [*deployments, main]


def serve(deployments: list[RunnerDeployment]) -> None:
    """Run the deployments on this machine until Ctrl-C."""
    prefect.serve(*deployments, print_starting_message=False)


def check_storable(parameters: dict[str, Any], needed_by: str) -> None:
    """Raise if there is a secret in parameters that Prefect must store unmasked, for a worker."""
    keys = dict.fromkeys(key.removeprefix("recipe.") for key, _ in secrets_in(parameters))
    if keys:
        raise InputError(
            f"{needed_by} stores its recipe in Prefect, and there is a password or a token in "
            f"{listing(keys)}. Put it in the `environment` of an MLflow Connection block, name "
            "that with --connection, and have your code read the variable. A command can pass it "
            """on as in: sh -c 'python eval.py "$1" --api-key "$API_KEY"' sh {path}\n"""
            "If it is no secret, give its flag or key another name."
        )


def _check_server(pools: list[str]) -> None:
    """Raise unless Prefect answers, and has these work pools."""
    with server_client("A deployment") as client:
        client.hello()
        for pool in pools:
            try:
                client.read_work_pool(pool)
            except ObjectNotFound:
                raise InputError(
                    f"There is no work pool {pool!r}, only: "
                    f"{listing(found.name for found in client.read_work_pools())}. "
                    "Create it with `prefect work-pool create`."
                ) from None


def _address_parameters(session: Session) -> dict[str, str | None]:
    """Return the flow's parameters that say where MLflow is, except what a block says."""
    address = session.connection.address
    parameters: dict[str, str | None] = {"tracking_uri": None, **address.for_other_machines()}
    if session.block:
        parameters["tracking_uri"] = None
    if "MLFLOW_REGISTRY_URI" in address.variables:
        parameters.pop("registry_uri", None)
    elif address.registry_uri and "registry_uri" not in parameters:
        logging.getLogger("avgtasks").warning(
            "MLFLOW_REGISTRY_URI has a secret, so the deployment does not store it. Set it on the "
            "workers, or in a connection block's environment."
        )
    if WORKSPACE in address.variables:
        parameters.pop("workspace", None)
    return parameters


def _after_training(resource: str) -> DeploymentEventTrigger:
    """Return the trigger that starts a flow run for the event that `avgtasks trigger` sends."""
    run_id = {"__prefect_kind": "jinja", "template": "{{ event.payload.run_id }}"}
    return DeploymentEventTrigger(
        expect={TRAINING_FINISHED},
        match={"prefect.resource.id": resource},
        parameters={"run_id": run_id},
    )


def _deployment(flow: Any, name: str, pool: str | None, **options: Any) -> RunnerDeployment:
    """Return a deployment whose workers import the flow from the installed package."""
    try:
        return RunnerDeployment.from_flow(
            flow, name, work_pool_name=pool, entrypoint_type=EntrypointType.MODULE_PATH, **options
        )
    except (ValueError, InvalidNameError) as error:
        problem = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
        raise InputError(
            f"The deployment is not valid: {problem}. Check --cron and --name."
        ) from None


def _model_to_try(session: Session, recipe: Recipe) -> Model | None:
    """Return the `model` section with its placeholders filled in, or None if no run can yet."""
    if not placeholders.names_in(recipe.model.args):
        return recipe.model
    stages = Stages(session, recipe)
    with suppress(InputError):
        if not (selection := stages.discover()).waiting:
            return stages.average_config.for_selection(selection).model
    return None


def check_keep_is_absolute(recipe: Recipe, file: Path | None) -> None:
    """Raise if a deployment's run would keep `follow`'s copies in a folder that goes with the run.

    The recipe's `file`, if it has one, is read again, since `from_yaml` made `keep` absolute.
    """
    if not (recipe.follow and prefect.runtime.deployment.id):
        return
    keep = yaml_file.read(expand_home(file))["follow"]["keep"] if file else recipe.follow.keep
    if not is_absolute(keep):
        raise InputError(
            f"follow.keep is the relative path {keep!r}, and a worker may delete a run's folder "
            "when the run ends. Give an absolute path, outside the repository."
        )


def with_stored_code(session: Session, recipe: Recipe, model: Model | None = None) -> Recipe:
    """Store a recipe's code as `store_code` does, and return the recipe that uses that copy."""
    code = store_code(session, Code.of(recipe), recipe.registry.experiment, model)
    return recipe.model_copy(update={"code": code.location})


def store_code(session: Session, code: Code, experiment: str, model: Model | None = None) -> Code:
    """Copy a recipe's modules and scripts to MLflow, and return the code that other machines use.

    The copy is imported first, and `model` is built from it, to show that it is complete. If the
    recipe has no files of its own, nothing is stored.
    """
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
    scripts = script_files(folder, parts.commands, parts.task_paths)
    _copy_files([*scripts, *_named_files(folder, parts.files)], folder, copy)
    session.code(code).check()
    _check_complete(session.code(code), session.code(Code(str(copy), parts)), model)
    for command in parts.commands:
        check_script(copy, command, "below the recipe's code folder, which workers get")

    files = sorted(file for file in copy.rglob("*") if file.is_file() and file.suffix != ".pyc")
    if not files:
        return Code(None, parts)
    contents = [(str(file.relative_to(copy)), file.read_bytes()) for file in files]
    run_id = Results(session.connection, experiment).stored_code(hash_of(contents), copy.parent)
    return Code(f"runs:/{run_id}/code", parts)


def _named_files(folder: Path, globs: Iterable[str]) -> list[Path]:
    """Return the files that a recipe's `files` names. A folder stands for all that is in it."""
    files: list[Path] = []
    for glob in globs:
        if not (matches := list(folder.glob(glob))):
            raise InputError(f"files: nothing in {folder} matches {glob!r}. Correct or remove it.")
        below = (path for match in matches for path in (match, *match.rglob("*")))
        files += filter(Path.is_file, below)
    if sum(file.stat().st_size for file in files) > limits.CODE_BYTES:
        raise InputError(
            f"files names over {limits.CODE_BYTES // 2**20} MiB. Read larger data from a path or a "
            "store that the workers can reach."
        )
    return files


def _copy_files(files: Iterable[Path], folder: Path, copy: Path) -> None:
    """Copy the files that lie below `folder` to the same places below `copy`."""
    for file in files:
        path = Path(os.path.normpath(file))
        if path.is_relative_to(folder):
            target = copy / path.relative_to(folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)


def _check_complete(original: UserCode, copy: UserCode, model: Model | None) -> None:
    """Raise if the code works where it is, and fails as the copy that workers get."""
    with chdir(copy.folder):
        failure = _failure_of(copy, model)
    if failure is None:
        return
    here = _failure_of(original, model)
    # What fails here in the same way may need a GPU, or a path that only the workers have.
    if here is None or type(here.__cause__) is not type(failure.__cause__):
        raise InputError(
            f"The recipe's code fails with only the files that travel to workers. {failure}\n"
            "Name what it reads at the top level of the recipe, as in `files: [config.yaml]`."
        )


def _failure_of(code: UserCode, model: Model | None) -> InputError | None:
    """Import some code, and call the factory and the example. Return the error, if there is one."""
    try:
        code.check()
        if model and model.factory:
            # On the meta device, a model of any size takes no memory.
            with code.active(), blamed(f"The factory {model.factory}"), torch.device("meta"):
                code.call(model.factory, model.args)
        if model and model.example:
            with code.active(), blamed(f"The example {model.example}"):
                code.resolve(model.example)()
    except InputError as error:
        return error
    return None

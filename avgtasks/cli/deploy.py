"""`deploy`: a recipe as a deployment on a work pool."""

import shlex
from argparse import Namespace
from typing import Any

from avgtasks.cli import Printed, options_of
from avgtasks.cli.libraries import quiet_libraries
from avgtasks.recipe import Recipe


def prepare(arguments: Namespace) -> tuple[list[Any], str]:
    """The deployments, and a sentence that says how they are started."""
    recipe = Recipe.from_yaml(arguments.recipe)
    quiet_libraries()
    from avgtasks.orchestration.server import require_server

    require_server(f"avgtasks {arguments.command}")  # before the slow imports
    from avgtasks import flows
    from avgtasks.orchestration.deployments import build_deployments

    options = options_of(arguments, without="recipe")
    deployments = build_deployments(recipe, flows.average_checkpoints, flows.gpu_job, **options)
    name = f"{deployments[-1].flow_name}/{deployments[-1].name}"
    schedule = f"on the schedule {arguments.cron!r} (UTC), " if arguments.cron else ""
    how = (
        f"{name} runs {schedule}on `avgtasks trigger {shlex.quote(recipe.registry.name)} RUN_ID`, "
        f"and on `prefect deployment run {shlex.quote(name)}`."
    )
    return deployments, how


def command(arguments: Namespace) -> Printed:
    deployments, how = prepare(arguments)
    for deployment in deployments:
        deployment.apply()
    pools = dict.fromkeys(deployment.work_pool_name for deployment in reversed(deployments))
    workers = [f"  prefect worker start --pool {shlex.quote(pool)}" for pool in pools]
    return "\n".join([f"Deployed. {how}", "Each pool needs a worker:", *workers]), None

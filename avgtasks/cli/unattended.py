"""`deploy` and `serve`."""

import shlex
from argparse import Namespace
from typing import Any

from avgtasks.cli import Printed
from avgtasks.cli.logs import quiet_libraries
from avgtasks.recipe import Recipe


def _prepare(arguments: Namespace) -> tuple[list[Any], str]:
    recipe = Recipe.from_yaml(arguments.recipe)
    quiet_libraries()
    from avgtasks.orchestration.connecting import require_server

    require_server(f"avgtasks {arguments.command}")  # before the slow imports
    from avgtasks import deployment

    options = {
        k: v for k, v in vars(arguments).items() if k not in ("command", "handler", "recipe")
    }
    deployments = deployment.prepare(recipe, **options)
    name = f"{deployments[-1].flow_name}/{deployments[-1].name}"
    schedule = f"on the schedule {arguments.cron!r} (UTC), " if arguments.cron else ""
    how = (
        f"{name} runs {schedule}on `avgtasks trigger {shlex.quote(recipe.registry.name)} RUN_ID`, "
        f"and on `prefect deployment run {shlex.quote(name)}`."
    )
    return deployments, how


def deploy(arguments: Namespace) -> Printed:
    deployments, how = _prepare(arguments)
    for deployment in deployments:
        deployment.apply()
    pools = dict.fromkeys(deployment.work_pool_name for deployment in reversed(deployments))
    workers = [f"  prefect worker start --pool {shlex.quote(pool)}" for pool in pools]
    return "\n".join([f"Deployed. {how}", "Each pool needs a worker:", *workers]), None


def serve(arguments: Namespace) -> Printed:
    deployments, how = _prepare(arguments)
    from avgtasks import deployment

    print(f"Serving until Ctrl-C. {how}", flush=True)
    deployment.serve(deployments)
    return "Stopped. The schedule is paused.", None

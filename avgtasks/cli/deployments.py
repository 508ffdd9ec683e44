"""The commands that run a recipe unattended: deploy, serve and trigger."""

import shlex
from argparse import Namespace
from typing import Any

from avgtasks.cli import Printed, options_of
from avgtasks.cli.libraries import configure_mlflow, importing


def deploy(arguments: Namespace) -> Printed:
    """Deploy a recipe to a Prefect work pool."""
    deployments, how_to_start = _build(arguments)
    for deployment in deployments:
        deployment.apply()
    # The main deployment is last, and its pool is named first.
    pools = dict.fromkeys(deployment.work_pool_name for deployment in reversed(deployments))
    workers = [f"  prefect worker start --pool {shlex.quote(pool)}" for pool in pools]
    return "\n".join([f"Deployed. {how_to_start}", "Each pool needs a worker:", *workers]), None


def serve(arguments: Namespace) -> Printed:
    """Make a recipe a deployment that this process runs, until Ctrl-C."""
    deployments, how_to_start = _build(arguments)
    from avgtasks.orchestration.deployments import serve as serve_deployments

    print(f"Serving until Ctrl-C. {how_to_start}", flush=True)
    serve_deployments(deployments)
    return "Stopped. The schedule is paused.", None


def trigger(arguments: Namespace) -> Printed:
    """Have a deployment average a run that has just finished. It is a training job's last line."""
    with importing():
        from avgtasks.orchestration import triggers

    triggers.trigger(arguments.name, arguments.run_id)
    return f"Asked the deployment of {arguments.name} to average run {arguments.run_id}.", None


def _build(arguments: Namespace) -> tuple[list[Any], str]:
    """Return a recipe's deployments, and a sentence that says how their runs are started."""
    with importing():
        from avgtasks.recipe import Recipe

    recipe = Recipe.from_yaml(arguments.recipe)
    configure_mlflow()
    from avgtasks.orchestration.server import require_server

    require_server(f"avgtasks {arguments.command}")  # before the slow imports
    from avgtasks import flows
    from avgtasks.orchestration.deployments import build_deployments

    options = options_of(arguments, without="recipe")
    deployments = build_deployments(recipe, flows.average_checkpoints, flows.gpu_job, **options)
    main = deployments[-1]
    name = f"{main.flow_name}/{main.name}"
    schedule = f"on the schedule {arguments.cron!r} (UTC), " if arguments.cron else ""
    how_to_start = (
        f"{name} runs {schedule}on `avgtasks trigger {shlex.quote(recipe.registry.name)} RUN_ID`, "
        f"and on `prefect deployment run {shlex.quote(name)}`."
    )
    return deployments, how_to_start

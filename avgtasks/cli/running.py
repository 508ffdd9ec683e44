"""`run`: a recipe through the Prefect flow."""

import dataclasses
import os
from argparse import Namespace

from avgtasks.cli import Printed
from avgtasks.cli.logs import quiet_libraries, quiet_prefect
from avgtasks.progress import status
from avgtasks.recipe import Recipe
from avgtasks.records import Outcome
from avgtasks.storage.scratch import workspace

# Prefect's own limit of 20 s is too short for its first start on a small machine.
_EMBEDDED = {
    "PREFECT_SERVER_EPHEMERAL_ENABLED": "true",
    "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "180",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_LOGGING_LEVEL": "CRITICAL",
}


def run(arguments: Namespace) -> Printed:
    recipe = Recipe.from_yaml(arguments.recipe)
    return printed(run_flow(recipe, arguments.dask, arguments.verbose))


def printed(outcome: Outcome) -> Printed:
    document = dataclasses.asdict(outcome)
    return "\n".join(filter(None, (document.pop("summary"), outcome.reason))), document


def prepare_libraries(verbose: bool = False) -> None:
    quiet_libraries()
    if not verbose:
        quiet_prefect()
    os.environ.update(_EMBEDDED | os.environ)


def run_flow(recipe: Recipe, dask: str | None = None, verbose: bool = False) -> Outcome:
    prepare_libraries(verbose)
    with workspace.in_use():
        with status("Checking the recipe"):
            from avgtasks.stages import code
            from avgtasks.tracking import connection, discovery

            # The commonest mistakes show before Prefect takes its seconds to start.
            connection.client()
            for run_id in recipe.source.runs:
                discovery.get_run(run_id)
            code.activate(recipe)
        with status("Starting Prefect"):
            from avgtasks.flows import average_checkpoints
            from avgtasks.orchestration.connecting import prefect_explained, reach_prefect

            reach_prefect()
        with prefect_explained():
            return average_checkpoints(recipe, dask=dask)

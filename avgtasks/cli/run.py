"""`run`: a recipe through the Prefect flow."""

import dataclasses
import os
from argparse import Namespace

from avgtasks.cli import Printed
from avgtasks.cli.libraries import importing, prepare_libraries
from avgtasks.progress import status
from avgtasks.recipe import Recipe
from avgtasks.records import Outcome


def command(arguments: Namespace) -> Printed:
    recipe = Recipe.from_yaml(arguments.recipe)
    return printed(run_flow(recipe, arguments.dask, arguments.verbose, arguments.force))


def printed(outcome: Outcome) -> Printed:
    document = dataclasses.asdict(outcome)
    return "\n".join(filter(None, (document.pop("summary"), outcome.reason))), document


def run_flow(
    recipe: Recipe, dask: str | None = None, verbose: bool = False, force: bool = False
) -> Outcome:
    prepare_libraries(verbose)
    with status("Importing MLflow"), importing():
        from avgtasks.recipe.needs import Code
        from avgtasks.session import Session
        from avgtasks.stages.idle import outcome_if_idle
        from avgtasks.tracking.runs import check_source

    with Session() as session:
        check_source(session.connection, recipe.source)
        # A server that the user has named gets a record of every run, even an idle one.
        needs_flow = force or os.environ.get("PREFECT_API_URL")
        if not needs_flow and (outcome := outcome_if_idle(session, recipe)):
            return outcome
        with status("Importing Prefect"), importing():
            from avgtasks.orchestration.embedded import embedded_server
            from avgtasks.orchestration.server import prefect_for_flows, server_url

            if not server_url():
                embedded_server()
            from avgtasks.flows import average_checkpoints
            from avgtasks.orchestration.sessions import used_by_tasks

        with status("Checking the recipe"):
            session.check_code(Code.of(recipe))
        with prefect_for_flows(), used_by_tasks(session):
            return average_checkpoints(recipe, dask=dask, force=force)

"""`run`: a recipe through the Prefect flow."""

import dataclasses
import os
from argparse import Namespace

from avgtasks.cli import Printed
from avgtasks.cli.libraries import importing, prepare_libraries, quiet_libraries
from avgtasks.errors import InputError
from avgtasks.recipe import Recipe
from avgtasks.records import Outcome
from avgtasks.utils.progress import status


def command(arguments: Namespace) -> Printed:
    recipe = Recipe.from_yaml(arguments.recipe)
    if arguments.dry_run:
        return _dry_run(recipe, arguments)
    return printed(run_flow(recipe, arguments.dask, arguments.verbose, arguments.force))


def printed(outcome: Outcome) -> Printed:
    document = dataclasses.asdict(outcome)
    return "\n".join(filter(None, (document.pop("summary"), outcome.reason))), document


def _dry_run(recipe: Recipe, arguments: Namespace) -> Printed:
    if arguments.dask:
        raise InputError(
            "Dask's workers exchange files through MLflow. Leave out --dask or --dry-run."
        )
    quiet_libraries()
    with status("Importing MLflow and torch"), importing():
        from avgtasks.pipeline import driver
        from avgtasks.pipeline.dry_run import DryRunStages
        from avgtasks.pipeline.session import Session
        from avgtasks.recipe.stage_config import Code
        from avgtasks.tracking.runs import check_source

    with Session() as session:
        with status("Checking the recipe"):
            check_source(session.connection, recipe.source)
            session.check_code(Code.of(recipe))
        stages = DryRunStages(session, recipe, force=arguments.force)
        text, document = printed(driver.run(stages))
    would = {"would_register": stages.would_register, "would_promote": stages.would_promote}
    return f"{text}\nThis was a dry run, so nothing was written to MLflow.", document | would


def run_flow(
    recipe: Recipe, dask: str | None = None, verbose: bool = False, force: bool = False
) -> Outcome:
    prepare_libraries(verbose)
    with status("Importing MLflow"), importing():
        from avgtasks.pipeline.driver import outcome_if_idle
        from avgtasks.pipeline.session import Session
        from avgtasks.recipe.stage_config import Code
        from avgtasks.tracking.connection import check_can_register
        from avgtasks.tracking.runs import check_source

    with Session() as session:
        check_source(session.connection, recipe.source)
        # A server that the user has named gets a record of every run, even an idle one.
        needs_flow = force or os.environ.get("PREFECT_API_URL")
        if not needs_flow and (outcome := outcome_if_idle(session, recipe)):
            return outcome
        check_can_register(session.connection)
        with status("Importing Prefect"), importing():
            from avgtasks.orchestration.server import embedded_server, prefect_for_flows, server_url

            if not server_url():
                embedded_server()
            from avgtasks.flows import average_checkpoints
            from avgtasks.orchestration.sessions import used_by_tasks

        with status("Checking the recipe"):
            session.check_code(Code.of(recipe))
        with prefect_for_flows(), used_by_tasks(session):
            return average_checkpoints(recipe, dask=dask, force=force)

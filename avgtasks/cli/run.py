"""`run`: a recipe through the Prefect flow."""

import dataclasses
from argparse import Namespace

from avgtasks.cli import Printed
from avgtasks.cli.libraries import prepare_libraries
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
    with status("Importing MLflow and torch"):
        from avgtasks.recipe.needs import Code
        from avgtasks.session import Session
        from avgtasks.tracking.runs import check_source

    with Session() as session:
        # The commonest mistakes show before Prefect takes its seconds to start.
        with status("Checking the recipe"):
            check_source(session.connection, recipe.source)
            session.check_code(Code.of(recipe))
        with status("Starting Prefect"):
            from avgtasks.flows import average_checkpoints
            from avgtasks.orchestration.server import prefect_explained, reach_prefect
            from avgtasks.orchestration.sessions import used_by_tasks

            reach_prefect()
        with prefect_explained(), used_by_tasks(session):
            return average_checkpoints(recipe, dask=dask, force=force)

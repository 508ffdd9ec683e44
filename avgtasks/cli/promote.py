"""`promote`: run the gate on an existing version, under the same lock as the flow."""

from argparse import Namespace

from avgtasks.cli import Printed
from avgtasks.cli.libraries import prepare_libraries
from avgtasks.cli.run import printed
from avgtasks.errors import AvgtasksError, InputError
from avgtasks.recipe import Recipe


def command(arguments: Namespace) -> Printed:
    recipe = Recipe.from_yaml(arguments.recipe)
    if recipe.promote is None:
        raise InputError(
            f"{arguments.recipe} has no promote section. Add one that names the alias."
        )
    prepare_libraries()
    from avgtasks.orchestration.events import announce_verdict
    from avgtasks.orchestration.locks import model_lock
    from avgtasks.orchestration.server import server_url
    from avgtasks.recipe.needs import Judging
    from avgtasks.session import Session
    from avgtasks.stages.evaluate import evaluate
    from avgtasks.stages.promote import outcome_of, promote
    from avgtasks.tracking import lineage
    from avgtasks.tracking.registry import Registry

    judging = Judging.of(recipe)
    with Session() as session:
        version = Registry(session.connection, recipe.registry.name).version(arguments.version)
        session.code(judging.code).check()
        scores = evaluate(session, judging, lineage.read(session.artifacts, version))
        with model_lock(version.name):
            verdict = promote(session, judging, version, scores, by_hand=True)
        if verdict.needs:
            raise AvgtasksError(f"{judging.alias} moved during the scoring. Run this again.")
        if server_url():
            announce_verdict(version, verdict, judging.alias)
        return printed(outcome_of(session, version, verdict))

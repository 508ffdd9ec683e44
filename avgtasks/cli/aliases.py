"""`promote` and `rollback`: moving an alias by hand, under the same lock as the flow."""

from argparse import Namespace

from avgtasks.cli import Printed
from avgtasks.cli.running import prepare_libraries, printed
from avgtasks.errors import AvgtasksError, InputError
from avgtasks.recipe import Recipe
from avgtasks.storage.scratch import workspace


def promote(arguments: Namespace) -> Printed:
    recipe = Recipe.from_yaml(arguments.recipe)
    if recipe.promote is None:
        raise InputError(
            f"{arguments.recipe} has no promote section. Add one that names the alias."
        )
    prepare_libraries()
    from avgtasks.orchestration.announcing import announce_verdict
    from avgtasks.orchestration.connecting import server_url
    from avgtasks.orchestration.locks import model_lock
    from avgtasks.stages import judging, promoting
    from avgtasks.tracking import lineage, registry

    with workspace.in_use():
        version = registry.version_of(recipe.registry.name, arguments.version)
        scores = judging.evaluate(recipe, lineage.read(version))
        with model_lock(version.name):
            verdict = promoting.promote(recipe, version, scores, by_hand=True)
    if verdict.needs:
        raise AvgtasksError(f"{recipe.promote.alias} moved during the scoring. Run this again.")
    if server_url():
        announce_verdict(version, verdict, recipe.promote.alias)
    return printed(promoting.outcome_of(version, verdict))


def rollback(arguments: Namespace) -> Printed:
    prepare_libraries()
    from avgtasks.orchestration.locks import model_lock
    from avgtasks.tracking import registry

    with model_lock(arguments.name):
        old, new = registry.roll_back(arguments.name, arguments.alias)
    return (
        f"{arguments.name}@{arguments.alias} is version {new} again. Version {old} stays "
        "registered, and only `avgtasks promote` can give it the alias back."
    ), None

"""`promote`: run the gate on an existing version, under the same lock as the flow."""

import sys
from argparse import Namespace

from avgtasks.cli import Printed
from avgtasks.cli.libraries import prepare_libraries
from avgtasks.cli.run import printed
from avgtasks.errors import AvgtasksError, InputError
from avgtasks.recipe import Recipe
from avgtasks.redaction import redact

_REASON_CHARACTERS = 1000


def command(arguments: Namespace) -> Printed:
    recipe = Recipe.from_yaml(arguments.recipe)
    if recipe.promote is None:
        raise InputError(
            f"{arguments.recipe} has no promote section. Add one that names the alias."
        )
    override = arguments.override and " ".join(redact(arguments.override).split())
    if override is not None and not 0 < len(override) <= _REASON_CHARACTERS:
        raise InputError(f"--override needs a reason, of at most {_REASON_CHARACTERS} characters.")
    prepare_libraries()
    from avgtasks.orchestration.events import announce_verdict
    from avgtasks.orchestration.locks import model_lock
    from avgtasks.orchestration.server import server_url
    from avgtasks.pipeline.evaluate import evaluate
    from avgtasks.pipeline.promote import PromoteOptions, outcome_of, promote
    from avgtasks.pipeline.session import Session
    from avgtasks.recipe.stage_config import GateConfig
    from avgtasks.tracking import lineage
    from avgtasks.tracking.registry import Registry

    config = GateConfig.of(recipe)
    with Session() as session:
        version = Registry(session.connection, recipe.registry.name).version(arguments.version)
        average, scores = lineage.read(session.artifacts, version), None
        try:
            session.check_code(config.code)
            scores = evaluate(session, config, average)
        except InputError as error:
            if not override:
                raise
            print(f"Warning: {version.uri} could not be scored. {error}", file=sys.stderr)
        with model_lock(version.name):
            verdict = promote(
                session, config, version, scores, PromoteOptions(by_hand=True, override=override)
            )
        if verdict.needs:
            raise AvgtasksError(f"{config.alias} moved during the scoring. Run this again.")
        if server_url():
            announce_verdict(version, verdict, config.alias)
        return printed(outcome_of(session, version, verdict))

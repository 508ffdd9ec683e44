"""The commands for a registered model's versions: from promote and approve to prune.

Those that write hold the same lock as the flow.
"""

import getpass
import os
import sys
from argparse import Namespace
from typing import TYPE_CHECKING

from pydantic import ValidationError

from avgtasks.cli import Printed
from avgtasks.cli.libraries import configure_mlflow, configure_mlflow_and_prefect, importing
from avgtasks.cli.recipes import format_outcome
from avgtasks.errors import AvgtasksError, InputError, listing
from avgtasks.recipe import Promote, Recipe
from avgtasks.recipe.fields import explain
from avgtasks.redaction import redact
from avgtasks.utils.tables import table

if TYPE_CHECKING:
    from avgtasks.pipeline.prune import PrunePlan

# The reason for an override is stored in a tag, whose length MLflow limits.
_REASON_CHARACTERS = 1000
_NAME_CHARACTERS = 100


def promote(arguments: Namespace) -> Printed:
    """Run the gate on an existing version. With --override it wins, even without scores."""
    recipe = Recipe.from_yaml(arguments.recipe)
    if recipe.promote is None:
        raise InputError(
            f"{arguments.recipe} has no promote section. Add one that names the alias."
        )
    override = None if arguments.override is None else _override_reason(arguments.override)
    configure_mlflow_and_prefect()
    from avgtasks.orchestration.promotion import promote_and_announce
    from avgtasks.pipeline import promote as promote_stage
    from avgtasks.pipeline.evaluate import evaluate
    from avgtasks.pipeline.session import Session
    from avgtasks.recipe.stage_config import GateConfig
    from avgtasks.tracking import lineage
    from avgtasks.tracking.registry import Registry

    config = GateConfig.of(
        recipe._for_alias(_checked_alias(arguments.alias or recipe.promote.alias))
    )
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
        options = promote_stage.PromoteOptions(person=_who(), override=override)
        verdict = promote_and_announce(session, config, version, scores, options)
        if verdict.needs:
            raise AvgtasksError(f"{config.alias} moved during the scoring. Run this again.")
        return format_outcome(promote_stage.outcome_of(session, version, verdict, config.alias))


def approve(arguments: Namespace) -> Printed:
    """Give the alias to a version that waits for approval."""
    return _answer(arguments, approves=True)


def refuse(arguments: Namespace) -> Printed:
    """Keep the alias from a version that waits for approval, for good."""
    return _answer(arguments, approves=False)


def _answer(arguments: Namespace, approves: bool) -> Printed:
    configure_mlflow_and_prefect()
    from avgtasks.orchestration.approval import answer_by_command
    from avgtasks.pipeline.session import Session
    from avgtasks.tracking.registry import Registry

    with Session() as session:
        version = Registry(session.connection, arguments.name).version(arguments.version)
        verdict = answer_by_command(session, version, arguments.alias, approves, _who(arguments.by))
    return verdict.reason, None


def _who(given: str | None = None) -> str:
    """Return the name to put on record for the person who runs this command."""
    try:
        return " ".join(redact(given or getpass.getuser()).split())[:_NAME_CHARACTERS]
    except (KeyError, OSError):  # a container's user may have no name
        return f"user {os.getuid()}"


def _checked_alias(alias: str) -> str:
    try:
        return Promote(alias=alias).alias
    except ValidationError as error:
        raise InputError(f"--{explain(error)[0]}") from None


def _override_reason(text: str) -> str:
    """Return the reason on one line and without secrets. Raise if it is empty or too long."""
    reason = " ".join(redact(text).split())
    if not 0 < len(reason) <= _REASON_CHARACTERS:
        raise InputError(f"--override needs a reason, of at most {_REASON_CHARACTERS} characters.")
    return reason


def history(arguments: Namespace) -> Printed:
    """Show who holds each of a model's aliases and why, and the record of each version."""
    with importing():
        from avgtasks.reports.drawing import picture_path

    picture = arguments.plot and picture_path(arguments.plot)
    configure_mlflow()
    with importing():
        from avgtasks.pipeline.session import Session
        from avgtasks.reports import history as report
        from avgtasks.tracking.history import ModelHistory, inputs_of
        from avgtasks.tracking.registry import Registry

    with Session() as session:
        found = ModelHistory.read(Registry(session.connection, arguments.name))
        inputs = {
            number: inputs_of(session.artifacts, record)
            for number, record in found.versions.items()
        }
    text = report.describe(found, inputs)
    if picture:
        report.draw(found, picture)
        text += f"\n\nDrew {picture}."
    return text, report.document(found, inputs)


def rollback(arguments: Namespace) -> Printed:
    """Give an alias back to its previous holder."""
    configure_mlflow_and_prefect()
    from avgtasks.orchestration.promotion import roll_back_and_announce
    from avgtasks.pipeline.session import Session

    with Session() as session:
        old, new = roll_back_and_announce(session, arguments.name, arguments.alias, _who())
    return (
        f"{arguments.name}@{arguments.alias} is version {new} again. Version {old} stays "
        "registered, and only `avgtasks promote` can give it the alias back."
    ), None


def prune(arguments: Namespace) -> Printed:
    """List old losing versions and what killed runs left, and with --yes delete them."""
    name, keep = arguments.name, arguments.keep
    if keep < 0:
        raise InputError(f"--keep is {keep}. Give 0 or more.")
    configure_mlflow_and_prefect()
    from avgtasks.pipeline.prune import carry_out, plan
    from avgtasks.pipeline.session import Session

    with Session() as session:
        pruning = plan(session, name, keep)
        if arguments.yes:
            from avgtasks.orchestration.locks import model_lock

            pruning = carry_out(session, name, pruning, lambda: model_lock(name))
    document = {
        "name": name,
        "deleted": arguments.yes,
        "versions": [record.number for record in pruning.to_delete],
        "runs": pruning.leftovers.runs,
        "temporary_models": pruning.leftovers.temporary_models,
        "kept": [{"version": number, "reason": why} for number, why in pruning.kept.items()],
    }
    return _describe_pruning(name, pruning, arguments.yes), document


def _describe_pruning(name: str, pruning: "PrunePlan", is_done: bool) -> str:
    from avgtasks.tracking.cleanup import UPLOAD_HOURS

    left = pruning.leftovers
    verb = "deleted" if is_done else "to delete"
    rows = [(number, "kept", why) for number, why in pruning.kept.items()]
    rows += [
        (each.number, verb, f"registered on {each.created:%Y-%m-%d}") for each in pruning.to_delete
    ]
    lines = [f"The versions of {name}:", table(*sorted(rows))] if rows else []
    remains = [("run", run_id, verb) for run_id in left.runs]
    remains += [("temporary model", model_id, verb) for model_id in left.temporary_models]
    if remains:
        lines += ["What killed or failed runs left:", table(*remains)]
    if left.recent_runs:
        lines.append(
            f"An upload under {UPLOAD_HOURS} hours old may still be going on, so these runs stay: "
            f"{listing(left.recent_runs)}."
        )
    for run_id, added in left.added_to.items():
        lines.append(f"The run {run_id} stays, as it also holds {listing(added, 3)}.")
    if pruning.uninspected:
        lines.append(
            f"The runs and files of the oldest {pruning.uninspected:,} to delete were not looked "
            "into yet. Each is before it goes, and stays if it holds anything of yours."
        )
    if not (pruning.to_delete or remains):
        lines.append("There is nothing to delete.")
    elif not is_done:
        lines.append("Nothing was deleted. Add --yes to delete these, with their files.")
    return "\n".join(lines)

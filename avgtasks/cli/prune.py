"""`prune`: list, or delete, old losing versions and what killed runs left."""

from argparse import Namespace
from typing import TYPE_CHECKING

from avgtasks.cli import Printed
from avgtasks.cli.libraries import prepare_libraries
from avgtasks.errors import InputError, listing
from avgtasks.utils.tables import table

if TYPE_CHECKING:
    from avgtasks.pipeline.prune import Pruning


def command(arguments: Namespace) -> Printed:
    name, keep = arguments.name, arguments.keep
    if keep < 0:
        raise InputError(f"--keep is {keep}. Give 0 or more.")
    prepare_libraries()
    from avgtasks.pipeline.prune import carry_out, plan
    from avgtasks.pipeline.session import Session

    with Session() as session:
        if arguments.yes:
            from avgtasks.orchestration.locks import model_lock

            with model_lock(name):
                carry_out(session, name, pruning := plan(session, name, keep))
        else:
            pruning = plan(session, name, keep)
    document = {
        "name": name,
        "deleted": arguments.yes,
        "versions": [listed.number for listed in pruning.doomed],
        "runs": pruning.leftovers.runs,
        "temporary_models": pruning.leftovers.temporary_models,
        "kept": [{"version": number, "reason": why} for number, why in pruning.kept.items()],
    }
    return _describe(name, pruning, arguments.yes), document


def _describe(name: str, pruning: "Pruning", is_done: bool) -> str:
    from avgtasks.tracking.cleanup import UPLOAD_HOURS

    left, verb = pruning.leftovers, "deleted" if is_done else "to delete"
    rows = [(number, "kept", why) for number, why in pruning.kept.items()]
    rows += [
        (each.number, verb, f"registered on {each.created:%Y-%m-%d}") for each in pruning.doomed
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
    if not (pruning.doomed or remains):
        lines.append("There is nothing to delete.")
    elif not is_done:
        lines.append("Nothing was deleted. Add --yes to delete these, with their files.")
    return "\n".join(lines)

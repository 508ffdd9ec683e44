"""`plan`: what a recipe would average. It writes nothing to MLflow, and starts no flow."""

import dataclasses
import sys
from argparse import Namespace
from collections.abc import Sequence

from avgtasks.cli import Printed
from avgtasks.cli.accounting import accounting
from avgtasks.cli.libraries import quiet_libraries
from avgtasks.recipe import Recipe
from avgtasks.records import ConsideredRun, Selection
from avgtasks.utils.tables import table

_FIELDS = ("uri", "run_id", "step", "metric", "weight")


def command(arguments: Namespace) -> Printed:
    recipe = Recipe.from_yaml(arguments.recipe)
    quiet_libraries()
    from avgtasks.pipeline.driver import plan
    from avgtasks.pipeline.session import Session

    with Session() as session:
        selection = plan(session, recipe)
    document = {
        "checkpoints": [
            {key: getattr(ref, key) for key in _FIELDS} for ref in selection.checkpoints
        ],
        "skipped": [dataclasses.asdict(skip) for skip in selection.skipped],
        "evidence": selection.evidence,
        "merge": selection.merged and dataclasses.asdict(selection.merged),
        "runs": [dataclasses.asdict(run) for run in selection.runs],
    }
    text = _describe(recipe, selection)
    if arguments.json:
        print(*filter(None, (selection.waiting, *selection.notices)), sep="\n", file=sys.stderr)
    return text, document


def _describe(recipe: Recipe, selection: Selection) -> str:
    refs, search = selection.checkpoints, recipe.average.search
    verb = "average" if search == "none" else f"search ({search}) for the best mix of"
    lines = [selection.waiting or f"Would {verb} {len(refs)} checkpoints, oldest first:"]
    if refs:
        rows = [
            (r.label, r.step, r.metric, r.weight if search == "none" else None, r.uri) for r in refs
        ]
        lines.append(
            table(("checkpoint", "step", recipe.select.metric or "score", "weight", "uri"), *rows)
        )
    if merged := selection.merged:
        lines.append(merged.describe(before_search=search == "auto"))
    lines += _runs(selection.runs)
    runs = {ref.run_id for ref in refs}
    only_run = f"runs:/{runs.pop()}/" if len(runs) == 1 else ""
    lines += accounting(selection.evidence, selection.skipped, only_run)
    return "\n".join([*lines, *(f"Note: {notice}" for notice in selection.notices)])


def _runs(runs: Sequence[ConsideredRun]) -> list[str]:
    """A line for each run that was taken, and then for each that was ignored."""
    return [
        f"Ignored run {run.run_id} ({run.name}): {run.ignored}."
        if run.ignored
        else f"Took run {run.run_id} ({run.name})."
        for run in sorted(runs, key=lambda run: bool(run.ignored))
    ]

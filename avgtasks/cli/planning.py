"""`init` and `plan`: they write nothing to MLflow, and start no flow."""

import dataclasses
import sys
from argparse import Namespace
from collections import defaultdict

from avgtasks.cli import Printed
from avgtasks.cli.logs import quiet_libraries
from avgtasks.errors import listing
from avgtasks.recipe import Recipe
from avgtasks.records import Selection
from avgtasks.tables import table

_FIELDS = ("uri", "run_id", "step", "metric", "weight")


def init(arguments: Namespace) -> Printed:
    quiet_libraries()
    from avgtasks.stages import drafting

    return drafting.draft(arguments.run_id), None


def plan(arguments: Namespace) -> Printed:
    recipe = Recipe.from_yaml(arguments.recipe)
    quiet_libraries()
    from avgtasks.stages import averaging, choosing, code, searching
    from avgtasks.storage.scratch import workspace

    with workspace.in_use():
        code.activate(recipe)
        if not (selection := choosing.discover(recipe)).waiting:
            selection = averaging.validate(recipe, selection)
            if recipe.select.rescore:
                selection = searching.rescored(recipe, selection)
    document = {
        "checkpoints": [
            {key: getattr(ref, key) for key in _FIELDS} for ref in selection.checkpoints
        ],
        "skipped": [dataclasses.asdict(skip) for skip in selection.skipped],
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
    by_reason = defaultdict(list)
    runs = {ref.run_id for ref in refs}
    own_run = f"runs:/{runs.pop()}/" if len(runs) == 1 else ""
    for skip in selection.skipped:
        by_reason[skip.reason].append(skip.uri.removeprefix(own_run))
    if by_reason:
        lines.append(f"Left out {len(selection.skipped)}:")
        lines += [
            f"  {reason}: {listing(uris, 3)}" for reason, uris in list(by_reason.items())[:20]
        ]
    return "\n".join([*lines, *(f"Note: {notice}" for notice in selection.notices)])

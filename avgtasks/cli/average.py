"""`average`: files on this machine, with neither MLflow nor Prefect."""

import dataclasses
import sys
from argparse import Namespace

from avgtasks.api.average import average
from avgtasks.cli import Printed, options_of
from avgtasks.cli.accounting import accounting
from avgtasks.reports.search_summary import candidate_rows
from avgtasks.utils.tables import table


def command(arguments: Namespace) -> Printed:
    options = options_of(arguments, without="json")
    result = average(**options)
    for notice in result.notices:
        print(f"Note: {notice}", file=sys.stderr)
    rows = [(used.path, used.step, used.weight) for used in result.inputs]
    lines = [f"Wrote {result.output} from:", table(("checkpoint", "step", "weight"), *rows)]
    if result.merge:
        is_open = arguments.dry_run and arguments.search == "auto"
        lines.append(result.merge.describe(before_search=is_open))
    if arguments.dry_run:
        lines[0] = f"Would average {len(rows)} checkpoints, oldest first:"
        lines += accounting(result.evidence, result.skipped)
    if result.candidates:
        header = "candidate", "checkpoints", arguments.metric or "score"
        scored = table(header, *candidate_rows(result.candidates))
        lines.insert(0, f"Scored {len(result.candidates)} candidates:\n{scored}")
        offer = "For a picture, run this again with --plot FILE.png --force; the scores are kept."
        lines.append(f"Drew {arguments.plot}." if arguments.plot else offer)
    document = dataclasses.asdict(result)
    del document["state_dict"]
    return "\n".join(lines), document

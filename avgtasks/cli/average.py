"""`average`: files on this machine, with neither MLflow nor Prefect."""

import dataclasses
import sys
from argparse import Namespace

from avgtasks.cli import Printed, options_of
from avgtasks.local.average import average
from avgtasks.tables import table


def command(arguments: Namespace) -> Printed:
    options = options_of(arguments, without="json")
    result = average(**options)
    for notice in result.notices:
        print(f"Note: {notice}", file=sys.stderr)
    rows = [(used.path, used.step, used.weight) for used in result.inputs]
    text = f"Wrote {result.output} from:\n{table(('checkpoint', 'step', 'weight'), *rows)}"
    return text, dataclasses.asdict(result)

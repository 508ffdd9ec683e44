"""`init`: print a recipe for a run, or for some paths."""

import os
import re
from argparse import Namespace

from avgtasks.cli import Printed
from avgtasks.cli.libraries import quiet_libraries
from avgtasks.errors import InputError


def command(arguments: Namespace) -> Printed:
    run_ids = [text for text in arguments.targets if _is_run_id(text)]
    paths = [text for text in arguments.targets if text not in run_ids] + (arguments.paths or [])
    if len(run_ids) > 1:
        raise InputError(
            f"{run_ids[0]} and {run_ids[1]} are no paths here, and init takes one run. Check the "
            "paths, or give one run and add the others to source.runs."
        )
    quiet_libraries()
    from avgtasks.pipeline.drafting import draft_for_paths, draft_for_run
    from avgtasks.pipeline.session import Session

    with Session() as session:
        if not run_ids:
            return draft_for_paths(session, paths), None
        return draft_for_run(session, run_ids[0], paths), None


def _is_run_id(text: str) -> bool:
    """Whether an argument is a run's id. A folder may be named after its run."""
    if re.fullmatch(r"[\da-f]{32}", text):
        return True
    return bool(re.fullmatch(r"[\w-]+", text)) and not os.path.lexists(text)

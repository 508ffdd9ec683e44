"""`avgtasks follow` on a path, which needs a server only to log to a run."""

import dataclasses
import os
from contextlib import nullcontext
from pathlib import Path

from avgtasks import storage
from avgtasks.api.evaluator import command_scorer
from avgtasks.api.stores import any_store
from avgtasks.core.follow import Following, RunLog, follow
from avgtasks.discovery.kept import KeptFolder
from avgtasks.discovery.listers import PathLister
from avgtasks.errors import InputError
from avgtasks.evaluators.command import check_command
from avgtasks.records import Followed
from avgtasks.redaction import masked
from avgtasks.reports.curves import drawing_to
from avgtasks.reports.drawing import replaceable_picture
from avgtasks.settings.evaluation import Mode, usual_mode
from avgtasks.settings.job import Settings, check_positive
from avgtasks.settings.options import Options, parse_windows
from avgtasks.settings.sources import SourceSettings, escaped


def follow_path(
    path: str,
    *,
    keep: str,
    windows: str,
    evaluate: str | None,
    metric: str | None,
    mode: Mode | None,
    timeout: float | None,
    section: str | None,
    step_format: str | None,
    run: str | None,
    plot: str | None,
    once: bool,
) -> Followed:
    """Follow the training that saves to a path, a glob or a URI. The arguments are the flags."""
    about_scores = {"metric": metric, "mode": mode, "timeout": timeout, "plot": plot}
    for name, value in (about_scores | {"section": section}).items():
        if value is not None and not evaluate:
            raise InputError(f"--{name} needs --evaluate. Add that, or remove it.")
    if storage.scheme_of(keep):
        raise InputError(f"--keep is the URI {keep}. Give a folder on this machine.")
    check_positive("timeout", timeout)
    settings = Settings(options=Options(section=section), metric=metric, mode=mode)
    folder, here = Path(os.path.abspath(storage.expand_home(keep))), Path.cwd()
    source = SourceSettings(paths=(escaped(path),), step_format=step_format)

    scorer = None
    if evaluate:
        check_command(here, evaluate)
        # Candidates are written beside the copies, whose disk has room for one more.
        scorer = command_scorer(evaluate, settings, timeout, folder)
    run_log = _mlflow() if run else None
    has_ended = bool(run_log and run and run_log.has_ended(run))
    kept = KeptFolder.of(dataclasses.replace(source, kept=str(folder)))
    may_be_absent = bool(kept.saves) or (not has_ended if run else not once)
    job = Following(
        lister=PathLister(source, of_recipe=True, may_be_absent=may_be_absent),
        stores=any_store,
        kept=kept,
        windows=parse_windows(windows),
        settings=settings,
        scorer=(lambda *_: nullcontext(scorer)) if scorer else None,
        evaluator=masked(evaluate),
        run_log=run_log,
        run_id=run,
        show=drawing_to(
            replaceable_picture(plot) if plot else None, mode or usual_mode(metric or "")
        ),
    )
    return follow(job, once=once)


def _mlflow() -> RunLog:
    """Return the runs on the server that the environment names. MLflow is imported only now."""
    from avgtasks.tracking.address import Address
    from avgtasks.tracking.connection import Connection
    from avgtasks.tracking.curves import MlflowCurves

    return MlflowCurves(Connection(Address.of_process()))

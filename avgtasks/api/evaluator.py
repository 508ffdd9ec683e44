"""The evaluator of `avgtasks.average`: a command, or a function of a candidate's path."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from avgtasks.core.search import Scorer, SearchResult, kept_scores, search
from avgtasks.core.workspace import Workspace
from avgtasks.errors import InputError
from avgtasks.evaluators.command import CommandEvaluator
from avgtasks.models.score import Scores, legal_key, read_scores
from avgtasks.models.user_code import UserCode, blamed
from avgtasks.records import Selection
from avgtasks.settings.evaluation import USUAL_TIMEOUT_SECONDS
from avgtasks.settings.job import Settings
from avgtasks.utils.live_functions import LiveFunction


def search_with(
    evaluate: str | Callable[[Path], Any],
    workspace: Workspace,
    selection: Selection,
    settings: Settings,
    *,
    timeout: float | None,
    folder: Path,
) -> SearchResult:
    """Search with this evaluator. Each candidate is written into `folder`, and then removed."""
    metric, here = metric_of(settings), Path.cwd()
    if isinstance(evaluate, str):
        scorer = command_scorer(evaluate, settings, timeout, folder)
        kept = kept_scores(workspace, selection, settings, [evaluate, str(here)])
    else:
        scorer = Scorer(evaluate=functools.partial(_call, evaluate, metric), folder=folder)
        kept = kept_scores(workspace, selection, settings, None)
    result = search(workspace, selection, settings, scorer, kept)
    # A recipe has its gate to stop such a result.
    if result.winner and not math.isfinite(result.winner.score):
        raise InputError(f"No candidate has a finite {metric}. Check the evaluator.")
    return result


def command_scorer(command: str, settings: Settings, timeout: float | None, folder: Path) -> Scorer:
    """Return the scorer that runs a command here, on candidates that it writes into `folder`."""
    seconds = timeout or USUAL_TIMEOUT_SECONDS
    evaluator = CommandEvaluator(UserCode(Path.cwd()), command, metric_of(settings), seconds)
    return Scorer(evaluate=evaluator, folder=folder)


def metric_of(settings: Settings) -> str:
    """Return the name of the score that counts, as an evaluator's results spell it."""
    return legal_key(settings.metric_name)


def _call(function: Callable[[Path], Any], metric: str, path: Path, candidate: str) -> Scores:
    """Score the candidate at a path with the user's function."""
    what = f"The evaluator {LiveFunction(function)}, given {candidate},"
    with blamed(what):
        return read_scores(function(path), metric, what)

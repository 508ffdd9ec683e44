"""Scoring one mix of checkpoints with the user's evaluator, and keeping its scores."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from avgtasks.core.workspace import Workspace
from avgtasks.errors import TooLargeError
from avgtasks.models.score import Scores
from avgtasks.records import Mix, Selection
from avgtasks.search.candidates import Candidate
from avgtasks.search.kept_scores import KeptScores, can_keep
from avgtasks.search.trials import Measure
from avgtasks.settings.job import Settings

if TYPE_CHECKING:
    from avgtasks.models.load import ModelLoader


@dataclass(frozen=True, kw_only=True)
class Scorer:
    """A function, a command or lm-evaluation-harness, as a search calls it."""

    # Takes a candidate's model or its path, and what errors call the candidate.
    evaluate: Callable[[Any, str], Scores]
    # Where a candidate is written for an evaluator of files. None for one of models.
    folder: Path | None = None
    # Needed for an evaluator of models, and to refresh BatchNorm.
    loader: ModelLoader | None = None

    def score(self, candidate: Candidate) -> Scores:
        if self.folder is None:
            return self.evaluate(candidate.model(), candidate.name)
        with candidate.path(self.folder) as path:
            return self.evaluate(path, candidate.name)


def score_mix(
    workspace: Workspace, selection: Selection, settings: Settings, scorer: Scorer, mix: Mix
) -> Measure:
    """Score a mix of a selection's checkpoints. A merge that overflows gets NaN."""
    batches = settings.refresh_batchnorm if mix.refreshed else None
    try:
        plan = workspace.plan(selection.as_mix(mix).only_used(), settings.options)
        candidate = Candidate(plan, f"the candidate {mix.name!r}", scorer.loader, batches)
        return Measure.of(scorer.score(candidate), settings.metric or "score")
    except TooLargeError:
        return Measure(math.nan)


def kept_scores(
    workspace: Workspace,
    selection: Selection,
    settings: Settings,
    evaluator: object,
    named_files: Sequence[Path] = (),
    *,
    recheck: bool = False,
) -> KeptScores:
    """Return the scores that earlier searches of these files have kept.

    `evaluator` is any JSON value that changes when the evaluator does, or None if there is no
    telling; nothing is kept then. `KeptScores` explains `named_files` and `recheck`.
    """
    if evaluator is None or not can_keep(selection.with_base):
        return KeptScores(None)
    config, base = workspace.template(selection, settings.options.section).config, selection.base
    base_identity = base and (base.digest or (base.uri, base.stamp))
    context = [evaluator, settings.metric, repr(settings.options), config, base_identity]
    return KeptScores(context, named_files, recheck=recheck)

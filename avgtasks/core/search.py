"""Search: letting an evaluator rank the checkpoints, and choose the best mix of them."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from avgtasks.core.workspace import Workspace
from avgtasks.discovery.choosing import Selector, best_first, weighted
from avgtasks.engine import outputs
from avgtasks.engine.digests import tensors_in
from avgtasks.errors import InputError, NonFiniteError, TooLargeError
from avgtasks.formats.tensors import keep_on_disk
from avgtasks.models.score import Scores
from avgtasks.records import Mix, Ref, Selection, Skipped, Trial, from_one_training, single_scores
from avgtasks.search import strategies
from avgtasks.search.candidates import Candidate
from avgtasks.search.kept_scores import KeptScores, can_keep
from avgtasks.search.merges import FixedMerge
from avgtasks.search.strategies import SearchSettings, SearchSpace, single
from avgtasks.search.trials import Measure, ScoreMixes
from avgtasks.settings.evaluation import Mode, rank
from avgtasks.settings.job import Settings
from avgtasks.settings.merge import METHODS
from avgtasks.utils.progress import Progress, counting

if TYPE_CHECKING:
    from avgtasks.models.load import ModelLoader

# Two candidates may well score the same. More suggest that the evaluator ignores its weights.
_SUSPICIOUS_TIES = 3
FOR_A_SEARCH = "for a search, which holds all of its inputs"
# Hands a selection to other machines, and gives the function that has them score its mixes.
RemoteScoring = Callable[[Selection], AbstractContextManager[ScoreMixes]]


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
        return Measure.of(scorer.score(candidate), settings.metric_name)
    except TooLargeError:
        return Measure(math.nan)


def keep_inputs(workspace: Workspace, selection: Selection, settings: Settings) -> None:
    """Start to download remote inputs, which each mix reads again. Raise if they do not fit."""
    by_input = workspace.weights(selection, settings.options.section)
    keep_on_disk((t for weights in by_input for t in tensors_in(weights).values()), FOR_A_SEARCH)


def kept_scores(
    workspace: Workspace, selection: Selection, settings: Settings, evaluator: object
) -> KeptScores:
    """Return the scores that earlier searches of these files have kept.

    `evaluator` is any JSON value that names the evaluator. With None, nothing is kept.
    """
    if evaluator is None or not can_keep(selection.with_base):
        return KeptScores(None)
    config, base = workspace.template(selection, settings.options).config, selection.base
    base_identity = base and (base.digest or (base.uri, base.stamp))
    options = settings.options
    if options.like and selection.small_files:  # its files count, since its path may be a clone's
        options = dataclasses.replace(options, like=selection.small_files)
    context = [evaluator, settings.metric, repr(options), config, base_identity]
    return KeptScores(context)


@dataclass(frozen=True)
class SearchResult:
    """What an evaluator has chosen. The selection's weights are those of the result."""

    selection: Selection
    # Every candidate that was scored; after a rescoring alone, the single checkpoints.
    trials: tuple[Trial, ...]
    # None after a rescoring alone.
    winner: Trial | None
    # The best of the checkpoints that were scored alone, if any was.
    best_input: Ref | None


_Step = Callable[[Selection, Settings, ScoreMixes], SearchResult]


def search(
    workspace: Workspace,
    selection: Selection,
    settings: Settings,
    scorer: Scorer,
    kept: KeptScores,
    cluster: RemoteScoring | None = None,
) -> SearchResult:
    """Rescore the checkpoints, search their mixes, or both. No candidate is scored twice."""

    def choose(step: _Step, among: Selection, label: str, most: int) -> SearchResult:
        score_one = functools.partial(score_mix, workspace, among, settings, scorer)
        here: ScoreMixes = functools.partial(_score_each, score_one)
        chooser, refs = functools.partial(step, among, settings), among.checkpoints
        with cluster(among) if cluster else nullcontext(here) as score, counting(label) as progress:
            counted = _counted(score, progress, most)
            return kept.run(chooser, counted, refs, settings, in_batches=bool(cluster))

    keep_inputs(workspace, selection, settings)
    selection = _without_non_finite(workspace, selection, settings)
    result = None
    if settings.rules.rescore:
        result = choose(_rescore, selection, "Scoring each checkpoint", len(selection.checkpoints))
        selection = result.selection
    if settings.searches:
        label = f"Searching, for at most {settings.budget} candidates"
        result = choose(_best_mix, selection, label, settings.budget)
    assert result, "the settings use no evaluator"
    return dataclasses.replace(result, selection=result.selection.with_notices(*kept.notices))


def _counted(score: ScoreMixes, progress: Progress, total: int) -> ScoreMixes:
    """Return a function like `score` that also reports how many mixes it has scored."""
    done = 0
    progress(done, total)

    def score_and_count(mixes: Sequence[Mix]) -> Sequence[Measure]:
        nonlocal done
        measures = score(mixes)
        done += len(mixes)
        progress(done, total)
        return measures

    return score_and_count


def _score_each(score: Callable[[Mix], Measure], mixes: Sequence[Mix]) -> list[Measure]:
    return [score(mix) for mix in mixes]


def _without_non_finite(
    workspace: Workspace, selection: Selection, settings: Settings
) -> Selection:
    """Leave out each checkpoint that holds NaN, or an infinity that the others lack."""
    while True:
        plain = selection.as_plain_mean()
        refs = list(plain.checkpoints)
        try:
            outputs.dry_run(workspace.plan(plain, settings.options))
            return selection.with_checkpoints(refs)
        except NonFiniteError as error:
            names = [workspace.chosen(ref).name for ref in refs]
            if len(refs) == 1 or error.checkpoint not in names:
                raise
            culprit = refs.pop(names.index(error.checkpoint))
            skipped = (*selection.skipped, Skipped(culprit.uri, error.problem))
            selection = dataclasses.replace(selection, checkpoints=tuple(refs), skipped=skipped)
            selection = selection.with_notices(f"{culprit.label} is left out: it is not finite.")


def _rescore(selection: Selection, settings: Settings, score: ScoreMixes) -> SearchResult:
    """Rank the checkpoints by the evaluator, and keep those that the rules ask for."""
    refs, rules = selection.checkpoints, settings.rules
    labels = _distinct_labels(refs)
    singles = [single(position, labels) for position in range(len(refs))]
    measures = score(singles)
    scores = [measure.score for measure in measures]
    if not any(map(math.isfinite, scores)):
        raise InputError("No checkpoint has a finite score. Check the evaluator.")

    runs: dict[str | None, list[Ref]] = {}
    for ref, value in zip(refs, scores, strict=True):
        scored = dataclasses.replace(
            ref, metric=value if math.isfinite(value) else None, weight=0.0
        )
        runs.setdefault(ref.origin if rules.per_run else None, []).append(scored)
    chooser = Selector(rules, settings.direction)
    chosen = chooser.choose(list(runs.values()))
    if len(chosen) < (needed := rules.best or rules.last or 1):
        raise InputError(
            f"{needed} checkpoints are needed, and only {len(chosen)} have finite weights and a "
            "finite score. Ask for fewer."
        )

    others = [ref for run in runs.values() for ref in run if ref not in chosen]
    chosen = weighted(chosen, settings.weighting, selection.merge)
    selection = dataclasses.replace(
        selection,
        checkpoints=tuple(chosen),
        skipped=selection.skipped + tuple(chooser.skipped),
        others=tuple(ref for ref in others if ref.metric is not None),
    )
    ranked = best_first(chosen, settings.direction) or chosen[-1:]
    trials = tuple(map(Trial, singles, scores, (measure.metrics for measure in measures)))
    return SearchResult(selection.with_notices(*_tie_notices(scores)), trials, None, ranked[0])


def _best_mix(selection: Selection, settings: Settings, score: ScoreMixes) -> SearchResult:
    """Search the mixes of a selection's checkpoints, and give the selection the best one."""
    refs, mode = selection.checkpoints, settings.direction
    labels = _distinct_labels(refs)
    if len(refs) < METHODS[selection.merge.method].fewest_inputs:
        selection.merge.check_count(len(refs))
    known = {}
    if settings.rules.rescore:  # these scores are kept, so they are not charged to the budget
        known = dict(enumerate(score([single(at, labels) for at in range(len(refs))])))
    by_logged_score = _by_logged_score(refs, settings.rules.direction)
    given = FixedMerge(settings.merge, settings.is_method_given) if selection.base else None
    can_refresh, constraints = settings.refresh_batchnorm is not None, settings.constraints
    winner, trials = strategies.search(
        SearchSpace(labels, from_one_training(refs), by_logged_score, known),
        SearchSettings(settings.search, mode, settings.budget, can_refresh, given, constraints),
        score,
    )

    selection = selection.as_mix(winner.candidate)
    selection = selection.with_notices(*_tie_notices([trial.score for trial in trials]))
    passing = single_scores(trial for trial in trials if not trial.breaks_a_guard)
    finite = {position: score for position, score in passing.items() if math.isfinite(score)}
    ranked = rank(dict(sorted(finite.items())), mode)
    best_input = selection.checkpoints[ranked[0]] if ranked else None
    return SearchResult(selection, tuple(trials), winner, best_input)


def _distinct_labels(refs: Sequence[Ref]) -> list[str]:
    """Return the checkpoints' labels, numbered if any two are the same."""
    labels = [ref.label for ref in refs]
    if len(set(labels)) == len(labels):
        return labels
    return [f"{label} #{number}" for number, label in enumerate(labels, 1)]


def _by_logged_score(refs: Sequence[Ref], mode: Mode | None) -> list[int]:
    """Return the positions, best first and the unscored last. Empty if no two scores differ."""
    if mode is None or len({ref.metric for ref in refs} - {None}) < 2:
        return []
    position = {ref: at for at, ref in enumerate(refs)}
    unscored = [ref for ref in reversed(refs) if ref.metric is None]
    return [position[ref] for ref in (*best_first(refs, mode), *unscored)]


def _tie_notices(scores: Sequence[float]) -> list[str]:
    """Return a notice if so many candidates scored the same that the evaluator is suspect."""
    if len(scores) < _SUSPICIOUS_TIES or len(set(scores)) > 1:
        return []
    return [
        f"Every candidate got the same score, {scores[0]:g}. Check that the evaluator uses the "
        "weights that it is given."
    ]

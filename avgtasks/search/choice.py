"""From a selection and a scorer to the checkpoints' weights: for a pipeline and for a folder."""

import dataclasses
import math
from collections.abc import Callable, Sequence

from avgtasks.discovery.selection import Chooser, Rules, best_first, weighted
from avgtasks.engine import outputs
from avgtasks.engine.plan import Plan
from avgtasks.errors import InputError, NonFiniteError, TooLargeError
from avgtasks.records import Mix, Ref, Selection, Skipped, Trial, single_scores
from avgtasks.search.strategies import SearchSettings, SearchSpace, search, single
from avgtasks.search.trials import Measure, Scorer
from avgtasks.settings.evaluation import Mode
from avgtasks.settings.merge import METHODS, PLAIN
from avgtasks.settings.options import Weighting

_FEWEST_FOR_A_DOUBT = 3
Planner = Callable[[Selection], Plan]


@dataclasses.dataclass(frozen=True)
class SearchResult:
    """What a search came to. The selection's weights are the winner's."""

    selection: Selection
    winner: Trial
    trials: tuple[Trial, ...]
    best_input: Ref


def members_of(mix: Mix, selection: Selection) -> Selection:
    """The selection that is just this mix."""
    mixed = _as_mixed(selection, mix)
    return mixed.with_checkpoints(mixed.used)


def _as_mixed(selection: Selection, mix: Mix) -> Selection:
    pairs = zip(selection.checkpoints, mix.amounts, strict=True)
    refs = tuple(dataclasses.replace(ref, weight=weight) for ref, weight in pairs)
    return dataclasses.replace(selection, checkpoints=refs, merge=mix.merge)


def _plain_mean(selection: Selection) -> Selection:
    refs = tuple(weighted(selection.checkpoints, "uniform"))
    return dataclasses.replace(selection, checkpoints=refs, merge=PLAIN)


def plan_before_choosing(selection: Selection, plan_of: Planner, count: int | None) -> Plan:
    """A plan of all the checkpoints, which shows their faults before an evaluator sees any.

    The merge's settings are checked on as many as will be kept: `count`, or what a search may.
    """
    plan, merge = plan_of(_plain_mean(selection)), selection.merge
    if not merge.is_plain:
        count = count or int(min(len(selection.checkpoints), METHODS[merge.method].most_inputs))
        some = weighted(selection.checkpoints[-count:], "uniform", merge)
        notices = plan_of(selection.with_checkpoints(some)).notices
        plan.notices = list(dict.fromkeys(plan.notices + notices))
    return plan


def unless_too_large(score: Callable[[Mix], Measure]) -> Callable[[Mix], Measure]:
    """A scorer for which a merge that overflows has no score, and does not end the search."""

    def tolerant(mix: Mix) -> Measure:
        try:
            return score(mix)
        except TooLargeError:
            return Measure(math.nan)

    return tolerant


def without_non_finite(
    selection: Selection, plan_of: Planner, name_of: Callable[[Ref], str]
) -> Selection:
    """Leave out each checkpoint that holds NaN, or an infinity that the others lack."""
    while True:
        plain = _plain_mean(selection)
        refs = list(plain.checkpoints)
        try:
            outputs.dry_run(plan_of(plain))
            return selection.with_checkpoints(refs)
        except NonFiniteError as error:
            names = [name_of(ref) for ref in refs]
            if len(refs) == 1 or error.checkpoint not in names:
                raise
            culprit = refs.pop(names.index(error.checkpoint))
            skipped = (*selection.skipped, Skipped(culprit.uri, error.problem))
            selection = dataclasses.replace(selection, checkpoints=tuple(refs), skipped=skipped)
            selection = selection.with_notices(f"{culprit.label} is left out: it is not finite.")


def single_trials(refs: Sequence[Ref], score: Scorer) -> list[Trial]:
    """Score each checkpoint alone."""
    labels = _labels(refs)
    singles = [single(position, labels) for position in range(len(refs))]
    return [Trial(mix, found.score) for mix, found in zip(singles, score(singles), strict=True)]


def rescored(
    selection: Selection, score: Scorer, rules: Rules, mode: Mode, weighting: Weighting
) -> Selection:
    """Rank the checkpoints by the evaluator, and keep those that the rules ask for."""
    refs = selection.checkpoints
    scores = [trial.score for trial in single_trials(refs, score)]
    runs: dict[str | None, list[Ref]] = {}
    for ref, value in zip(refs, scores, strict=True):
        metric = value if math.isfinite(value) else None
        origin = ref.origin if rules.per_run else None
        runs.setdefault(origin, []).append(dataclasses.replace(ref, metric=metric, weight=0.0))
    chooser = Chooser(rules, mode)
    chosen = chooser.choose(list(runs.values()))
    if not any(map(math.isfinite, scores)):
        raise InputError("No checkpoint has a finite score. Check the evaluator.")
    if len(chosen) < (needed := rules.best or rules.last or 1):
        raise InputError(
            f"{needed} checkpoints are needed, and only {len(chosen)} have finite weights and a "
            "finite score. Ask for fewer."
        )
    others = [ref for run in runs.values() for ref in run if ref not in chosen]
    return dataclasses.replace(
        selection,
        checkpoints=tuple(weighted(chosen, weighting, selection.merge)),
        skipped=selection.skipped + tuple(chooser.skipped),
        others=tuple(ref for ref in others if ref.metric is not None),
    ).with_notices(*_if_all_equal(scores))


def searched(
    selection: Selection,
    score: Scorer,
    settings: SearchSettings,
    *,
    one_run: bool,
    logged_mode: Mode | None = None,
    is_rescored: bool = False,
) -> SearchResult:
    """Search for the best mix.

    `logged_mode` is how the refs' logged scores rank, if they have any. After a rescoring,
    `score` is expected to remember the single checkpoints, so they are not charged to the budget.
    """
    refs = selection.checkpoints
    labels = _labels(refs)
    if len(refs) < METHODS[selection.merge.method].fewest_inputs:
        selection.merge.check_count(len(refs))
    known = {}
    if is_rescored:
        known = dict(enumerate(score([single(at, labels) for at in range(len(refs))])))
    pool = SearchSpace(labels, one_run, _by_logged_score(refs, logged_mode), known)
    winner, trials = search(pool, settings, score)
    selection = _as_mixed(selection, winner.candidate)
    refs = selection.checkpoints
    # Of two equal scores, the newer checkpoint's wins.
    sign = 1 if settings.mode == "min" else -1
    finite = {at: value for at, value in single_scores(trials).items() if math.isfinite(value)}
    best = min(finite, key=lambda at: (sign * finite[at], -at), default=-1)
    notices = _if_all_equal([trial.score for trial in trials])
    return SearchResult(selection.with_notices(*notices), winner, tuple(trials), refs[best])


def _labels(refs: Sequence[Ref]) -> list[str]:
    labels = [ref.label for ref in refs]
    if len(set(labels)) == len(labels):
        return labels
    return [f"{label} #{number}" for number, label in enumerate(labels, 1)]


def _by_logged_score(refs: Sequence[Ref], mode: Mode | None) -> list[int]:
    """The positions, best first and then those without a score. Empty if no two scores differ."""
    if mode is None or len({ref.metric for ref in refs} - {None}) < 2:
        return []
    position = {ref: at for at, ref in enumerate(refs)}
    unscored = [ref for ref in reversed(refs) if ref.metric is None]
    return [position[ref] for ref in (*best_first(refs, mode), *unscored)]


def _if_all_equal(scores: Sequence[float]) -> list[str]:
    if len(scores) < _FEWEST_FOR_A_DOUBT or len(set(scores)) > 1:
        return []
    return [
        f"Every candidate got the same score, {scores[0]:g}. Check that the evaluator uses the "
        "weights that it is given."
    ]

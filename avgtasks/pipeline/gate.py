"""The decision to move an alias. It is made from scores alone, and has no side effects."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from avgtasks.errors import InputError, listing
from avgtasks.models.score import legal_key
from avgtasks.recipe import Evaluate, Promote
from avgtasks.records import SCORE_PREFIXES, Evaluation
from avgtasks.settings.evaluation import SAME_SCORE_TOLERANCE, Constraint, Mode, exceeds
from avgtasks.utils.tables import number

# One model's scores may vary this much between two flavors, which may use other kernels.
OTHER_FLAVOR_TOLERANCE = 1e-3
# A difference is real if it is this many times the range of this many scores of one model. With
# normal noise and no real difference, that happens about once in 5,000 times.
_NOISE_RANGES, _REPEATS = 10, 4
# In an event, what comes before the name of a score by the evaluator that chose the result.
SEARCH_PREFIX = "search/"


@dataclass(frozen=True)
class Decision:
    """Whether the average wins the alias, and why."""

    wins: bool
    # The clause that says why, such as "its loss of 0.2 beats version 3's 0.3".
    grounds: str
    # False if it is blocked, and no score has counted.
    final: bool = True


def _gain(ours: float, theirs: float, mode: Mode) -> float:
    """Return how much better our score is. Anything beats a score that is not finite."""
    if not math.isfinite(theirs):
        return math.inf
    return ours - theirs if mode == "max" else theirs - ours


def decide(
    evaluation: Evaluation, evaluate: Evaluate, promote: Promote, searched: bool = False
) -> Decision:
    """Decide whether the average may take the alias. docs/gate.md lists the rules."""
    metric, mode = legal_key(evaluate.metric), evaluate.direction
    ours, best, holder = evaluation.average[metric], evaluation.best_input, evaluation.holder
    score = f"its {metric} of {number(ours)}"
    holder_name = f"version {evaluation.holder_version}"
    if evaluation.problem:
        return Decision(False, evaluation.problem, final=False)
    if not math.isfinite(ours):
        return Decision(False, f"its {metric} is {ours}")
    if evaluation.flaw:
        return Decision(False, f"{evaluation.flaw}; `avgtasks run --force` exports it again")
    network = (evaluation.network or evaluation.average)[metric]
    whose = f"its network's {metric} of {number(network)}" if evaluation.network else score
    if best and not _gain(network, best[metric], mode) >= 0:
        advice = "" if searched else "; average fewer checkpoints, or set average.search: auto"
        theirs = f"the best input's {number(best[metric])}"
        return Decision(False, f"{whose} is worse than {theirs}{advice}")
    if base := evaluation.base:
        is_a_tie = math.isclose(network, base[metric], rel_tol=SAME_SCORE_TOLERANCE)
        if is_a_tie or not _gain(network, base[metric], mode) > 0:
            return Decision(False, f"{whose} does not beat its base's {number(base[metric])}")
    if evaluation.holder_version is None:
        against = "stands"
        if best and not evaluation.network:
            against = f"is no worse than the best input's {number(best[metric])}"
        return Decision(True, f"{score} {against}, and the alias was free")

    assert holder is not None  # or else there is a problem
    theirs = f"{holder_name}'s {number(holder[metric])}"
    margin = f" by more than {number(promote.min_gain)}" if promote.min_gain else ""
    if not exceeds(_gain(ours, holder[metric], mode), promote.min_gain):
        return Decision(False, f"{score} does not beat {theirs}{margin}")
    interval = evaluation.interval
    is_significant = interval is not None and interval.low > 0
    if promote.confidence and math.isfinite(holder[metric]) and not is_significant:
        spread = f"{number(interval.low)} to {number(interval.high)}" if interval else "undefined"
        return Decision(
            False,
            f"{score} beats {theirs}, but that may be noise: the {promote.confidence * 100:g}% "
            f"interval of the gain is {spread}",
        )
    broken = _broken_guard(evaluation.average, holder, holder_name, promote)
    return Decision(not broken, broken or f"{score} beats {theirs}{margin}")


def _is_same_score(one: float, other: float, tolerance: float) -> bool:
    are_both_nan = math.isnan(one) and math.isnan(other)
    return are_both_nan or math.isclose(one, other, rel_tol=tolerance)


def differ_beyond_noise(
    other: Mapping[str, float],
    first: Mapping[str, float],
    score_again: Callable[[], Mapping[str, float]],
    metrics: Iterable[str],
    tolerance: float = SAME_SCORE_TOLERANCE,
) -> bool:
    """Whether a model's scores differ from some others by more than the evaluator's own noise.

    `first` are the model's scores. It is scored again, a few times, only while they seem to differ.
    """
    repeats = [first]

    def differs(metric: str) -> bool:
        seen = [scores[metric] for scores in repeats]
        noise = _NOISE_RANGES * (max(seen) - min(seen))
        is_within_noise = abs(seen[-1] - other[metric]) <= noise
        return not (is_within_noise or _is_same_score(seen[-1], other[metric], tolerance))

    suspects = [name for name in metrics if name in other and name in first and differs(name)]
    while suspects and len(repeats) < _REPEATS:
        repeats.append(score_again())
        suspects = list(filter(differs, suspects))
    return bool(suspects)


def deciding_scores(evaluation: Evaluation, metrics: Iterable[str]) -> dict[str, float]:
    """Return these metrics of the version, and the first of them for the others too."""
    main, *guarded = metrics
    names = main, *(prefix + main for prefix in SCORE_PREFIXES), *guarded
    scores = {name: evaluation.metrics[name] for name in names if name in evaluation.metrics}
    if evaluation.search_score is not None:
        scores[SEARCH_PREFIX + main] = evaluation.search_score
    return scores


def check_guarded(metrics: dict[str, float], promote: Promote, function: str, who: str) -> None:
    """Raise if an evaluator did not return every metric that `promote.guards` names."""
    if missing := [name for name in promote.guards if legal_key(name) not in metrics]:
        raise InputError(
            f"The evaluator {function}, given {who}, returned no {listing(missing)}, only: "
            f"{listing(metrics, 20)}. Correct promote.guards."
        )


def constraints_from(holder: Mapping[str, float], promote: Promote | None) -> list[Constraint]:
    """Return the guards on those metrics that a holder has scores for."""
    guards = promote.guards if promote else {}
    return [
        Constraint(key, holder[key], guard.max_drop, guard.max_rise)
        for name, guard in guards.items()
        if (key := legal_key(name)) in holder
    ]


def _broken_guard(
    ours: dict[str, float], theirs: dict[str, float], holder_name: str, promote: Promote
) -> str | None:
    """Return the clause that says which guarded metric moved too far, or None."""
    for guard in constraints_from(theirs, promote):
        name, new, old = guard.metric, ours[guard.metric], guard.holders_score
        if not math.isfinite(new):
            return f"its guarded metric {name} is {new}"
        if guard.excess(ours):
            verb, bound = ("rose", guard.max_rise) if new > old else ("fell", guard.max_drop)
            return (
                f"{name} {verb} from {holder_name}'s {number(old)} to {number(new)}, "
                f"more than its guard of {number(bound or 0)} allows"
            )
    return None

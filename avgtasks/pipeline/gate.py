"""The decision to move an alias. It is made from scores alone, and has no side effects."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from avgtasks.errors import InputError, listing
from avgtasks.models.score import legal_key
from avgtasks.recipe import Evaluate, Promote
from avgtasks.records import SCORE_PREFIXES, Evaluation
from avgtasks.settings.evaluation import SAME_SCORE_TOLERANCE, Mode
from avgtasks.utils.tables import number

# Differences of decimal scores are this inexact in binary.
_ROUNDING_TOLERANCE = 1e-9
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


def _exceeds(amount: float, bound: float) -> bool:
    """Whether an amount is over a bound by more than rounding, unlike 0.93 - 0.92 over 0.01."""
    is_at_bound = math.isclose(amount, bound, rel_tol=_ROUNDING_TOLERANCE)
    return amount > bound and not is_at_bound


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
    if best and not _gain(network, best[metric], mode) >= 0:
        whose = f"its network's {metric} of {number(network)}" if evaluation.network else score
        advice = "" if searched else "; average fewer checkpoints, or set average.search: auto"
        theirs = f"the best input's {number(best[metric])}"
        return Decision(False, f"{whose} is worse than {theirs}{advice}")
    if evaluation.holder_version is None:
        against = "stands"
        if best and not evaluation.network:
            against = f"is no worse than the best input's {number(best[metric])}"
        return Decision(True, f"{score} {against}, and the alias was free")

    assert holder is not None  # or else there is a problem
    theirs = f"{holder_name}'s {number(holder[metric])}"
    margin = f" by more than {number(promote.min_gain)}" if promote.min_gain else ""
    if not _exceeds(_gain(ours, holder[metric], mode), promote.min_gain):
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


def _broken_guard(
    ours: dict[str, float], theirs: dict[str, float], holder_name: str, promote: Promote
) -> str | None:
    """Return the clause that says which guarded metric moved too far, or None."""
    for name, guard in promote.guards.items():
        new, old = ours[legal_key(name)], theirs[legal_key(name)]
        if not math.isfinite(new):
            return f"its guarded metric {name} is {new}"
        limits = (("fell", old - new, guard.max_drop), ("rose", new - old, guard.max_rise))
        for verb, change, bound in limits:
            if bound is not None and math.isfinite(old) and _exceeds(change, bound):
                return (
                    f"{name} {verb} from {holder_name}'s {number(old)} to {number(new)}, "
                    f"more than its guard of {number(bound)} allows"
                )
    return None

"""The decision to move an alias. It is made from scores alone, and has no side effects."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from avgtasks.errors import InputError, listing
from avgtasks.models.score import legal_key
from avgtasks.recipe import Evaluate, Promote
from avgtasks.records import Evaluation
from avgtasks.settings.evaluation import Mode
from avgtasks.utils.tables import number

# Differences of decimal scores are this inexact in binary.
_ROUNDING_TOLERANCE = 1e-9
# The same model's scores vary this much with the order of its float32 sums.
_SAME_SCORE_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Decision:
    """Whether the average wins the alias, and why."""

    wins: bool
    # The clause that says why, such as "its loss of 0.2 beats version 3's 0.3".
    grounds: str
    # False if a later run may decide otherwise, as when the holder could not be scored.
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
    """Decide whether the average may take the alias. docs/methods.md lists the rules."""
    metric, mode = legal_key(evaluate.metric), evaluate.direction
    ours, best, holder = evaluation.average[metric], evaluation.best_input, evaluation.holder
    score = f"its {metric} of {number(ours)}"
    holder_name = f"version {evaluation.holder_version}"
    if not math.isfinite(ours):
        return Decision(False, f"its {metric} is {ours}")
    if evaluation.flaw:
        return Decision(False, f"{evaluation.flaw}; `avgtasks run --force` exports it again")
    if best and _gain(ours, best[metric], mode) < 0:
        advice = "" if searched else "; average fewer checkpoints, or set average.search: auto"
        theirs = f"the best input's {number(best[metric])}"
        return Decision(False, f"{score} is worse than {theirs}{advice}")
    if evaluation.problem:
        return Decision(False, evaluation.problem, final=False)
    if evaluation.holder_version is None:
        against = f"is no worse than the best input's {number(best[metric])}" if best else "stands"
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


def same_scores(new: Mapping[str, float], old: Mapping[str, float]) -> bool:
    """Whether two sets of scores have metrics in common, and differ in those only by rounding."""
    shared = [(new[name], old[name]) for name in new if name in old]
    return bool(shared) and all(_is_same_score(one, other) for one, other in shared)


def _is_same_score(one: float, other: float) -> bool:
    are_both_nan = math.isnan(one) and math.isnan(other)
    return are_both_nan or math.isclose(one, other, rel_tol=_SAME_SCORE_TOLERANCE)


def main_scores(evaluation: Evaluation, evaluate: Evaluate) -> dict[str, float]:
    """Return the metric that counts, for the average, the best input and the holder."""
    metric, scores = legal_key(evaluate.metric), evaluation.metrics
    names = metric, f"best_input/{metric}", f"holder/{metric}"
    return {name: scores[name] for name in names if name in scores}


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

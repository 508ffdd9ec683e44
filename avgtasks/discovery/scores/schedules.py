"""How well an ordinary schedule of saves and validations explains the numbers under a rule."""

import enum
from collections.abc import Sequence

from avgtasks.discovery.scores.evidence import Evidence
from avgtasks.discovery.scores.history import is_even, stride
from avgtasks.discovery.scores.rules import Rule

# Fewer saves than this can fall on the improvements by chance.
_TELLING_SAVES = 4


class Fit(enum.IntEnum):
    IMPOSSIBLE = 0
    # One series runs much further than the other: epoch 40 is not step 40.
    OTHER_UNIT = 1
    # It takes something unusual, such as a missing save or a save before training.
    POSSIBLE = 2
    # Saves come every so often, or with the best scores, from the start to the end.
    ORDINARY = 3
    # An irregular series of saves falls exactly on the scores that improved.
    ON_IMPROVEMENT = 4
    # The saves' own numbers are the logged steps, no more and no fewer.
    IDENTICAL = 5


def fit(rule: Rule, evidence: Evidence) -> Fit:
    if rule.exact and rule.saved == evidence.history.steps:
        return Fit.IDENTICAL
    return max(fit_from(origin, rule, evidence) for origin in rule.origins)


def fit_from(origin: int, rule: Rule, evidence: Evidence) -> Fit:
    """The fit if training starts at step `origin`, so that an earlier score is a baseline."""
    history, finished, saved = evidence.history, evidence.ended_at_highest_step, rule.saved
    logged = [step for step in history.steps if step >= origin]
    if not logged or not any(step in history.values for step in saved):
        return Fit.IMPOSSIBLE
    every = stride(logged) if len(logged) > 1 else logged[0] - origin + 1
    overdue = max(0, (saved[-1] - logged[-1]) // every)  # validations that never came
    regular = is_even(saved)
    before_training = saved[0] < origin and saved[0] not in history.values
    scores_may_have_stopped = rule.exact and (saved[0] == history.steps[0] or every > 2)
    if (before_training and not regular) or (finished and overdue and not scores_may_have_stopped):
        return Fit.IMPOSSIBLE

    values = {step: history.values[step] for step in logged}
    scored = [step for step in saved if step <= logged[-1]]
    if not finished and logged[-1] not in scored:  # its save may be on its way
        del values[logged[-1]]
    on_improvement = len(saved) - len(scored) <= (not finished) and _improves(scored, values)
    if on_improvement and not regular and len(scored) >= _TELLING_SAVES:
        return Fit.ON_IMPROVEMENT
    if logged[-1] + 1 > 2 * (saved[-1] + 1) and not (on_improvement or rule.counts_batches):
        return Fit.OTHER_UNIT
    evaluator_lags = len(logged) > 1 and set(logged) <= set(saved)
    if saved[-1] + 1 > 2 * (logged[-1] + 1) and not evaluator_lags:
        return Fit.OTHER_UNIT

    # An evaluator that runs apart from the trainer may lag, but it logs the saves' own numbers.
    in_time = overdue == 0 or (not finished and (overdue == 1 or rule.exact))
    validates_throughout = logged[0] - every < origin and not before_training and in_time
    saves_by_plan = (
        (regular and _spans_training(saved, origin, logged[-1], finished))
        or (finished and _ends_with_final_save(saved, origin, logged[-1]))
        or on_improvement
        or _are_best(saved, values)
    )
    return Fit.ORDINARY if validates_throughout and saves_by_plan else Fit.POSSIBLE


def _spans_training(saved: Sequence[int], origin: int, last: int, finished: bool) -> bool:
    """Whether regular saves miss no turn, except that a run may keep only the last ones."""
    if finished and saved[-1] == last:
        return True
    every = stride(saved)
    next_is_not_due = saved[-1] + every > last - (not finished)
    keeps_last = not finished and saved[0] - 2 * every > origin
    return (saved[0] - every < origin or keeps_last) and next_is_not_due


def _ends_with_final_save(saved: Sequence[int], origin: int, last: int) -> bool:
    """Whether regular saves from the start are followed by an early one, when training ended."""
    *inner, final = saved
    if len(inner) < 3 or not is_even(inner):
        return False
    return inner[0] - stride(inner) < origin and last <= final < inner[-1] + stride(inner)


def _improves(saved: Sequence[int], values: dict[int, float]) -> bool:
    """Whether the saves are the last few scores that beat all before them, in either direction."""
    for sign in (1, -1):
        records, best = [], float("-inf")
        for step, value in values.items():
            if sign * value > best:
                records.append(step)
                best = sign * value
        if saved and records[-len(saved) :] == saved:
            return True
    return False


def _are_best(saved: Sequence[int], values: dict[int, float]) -> bool:
    """Whether the saves are the few with the lowest scores, or the highest."""
    ranked, count = sorted(values, key=values.__getitem__), len(saved)
    return 2 * count <= len(ranked) and saved in (sorted(ranked[:count]), sorted(ranked[-count:]))

"""Choosing the one rule that the evidence supports."""

from collections.abc import Sequence
from typing import NamedTuple

from avgtasks.discovery.scores.clocks import timing
from avgtasks.discovery.scores.evidence import Evidence
from avgtasks.discovery.scores.oddities import far_plainest
from avgtasks.discovery.scores.rules import Rule, rules_by_number, rules_by_scale
from avgtasks.discovery.scores.schedules import Fit, fit


class Settled(NamedTuple):
    rule: Rule
    # Whether it took the files' times.
    by_times: bool


def settle(evidence: Evidence) -> Settled | None:
    """The rule of a loop whose author chose both numberings; None if the evidence cannot tell.

    The numbers rank the rules, and the times choose among the best. Times that point at a
    lesser rule settle nothing: one of the two witnesses is wrong, and either may be.
    """
    rules = rules_by_number(evidence)
    fits = _fits(rules, evidence)
    best = _best(fits)
    if len(best) == 1 and fits[best[0]] == Fit.IDENTICAL and evidence.finished:
        return Settled(best[0], by_times=False)
    if not any(timing(rule, evidence).near for rule in fits):
        if rule := _by_numbers_alone(best, fits, evidence):
            # The times may show a loop whose habits no schedule here allows for.
            is_disputed = any(timing(other, evidence).near for other in rules)
            if is_disputed and fits[rule] < Fit.ORDINARY:
                return None
            return Settled(rule, by_times=False)
        fits = _fits(rules_by_scale(evidence), evidence)
    rule = _by_times(fits, evidence)
    return Settled(rule, by_times=True) if rule else None


def _fits(rules: Sequence[Rule], evidence: Evidence) -> dict[Rule, Fit]:
    """The fit of each rule that is possible, and scores more than a chance few of the saves."""
    scored = {rule: len(evidence.history.values.keys() & rule.steps) for rule in rules}
    fits = {rule: fit(rule, evidence) for rule in rules if scored[rule]}
    most = max((scored[rule] for rule in fits if fits[rule] >= Fit.POSSIBLE), default=0)
    return {rule: level for rule, level in fits.items() if level and 2 * scored[rule] >= most}


def _best(fits: dict[Rule, Fit]) -> list[Rule]:
    top = max(fits.values(), default=None)
    return [rule for rule, level in fits.items() if level == top]


def _by_times(fits: dict[Rule, Fit], evidence: Evidence) -> Rule | None:
    timings = {rule: timing(rule, evidence) for rule in _best(fits)}
    near = [rule for rule in timings if timings[rule].near]
    if len(near) != 1:
        return None
    # A clock that is an epoch off puts the wrong scores near, but their delays are uneven.
    if any(other.much_steadier_than(timings[near[0]]) for other in timings.values()):
        return None
    return near[0]


def _by_numbers_alone(best: list[Rule], fits: dict[Rule, Fit], evidence: Evidence) -> Rule | None:
    """The best rule, if it is alone and takes a number as it stands. An offset needs a witness."""
    steps = evidence.history.steps
    if len(best) > 1 and evidence.ended_at_highest_step and steps[0] > 0:  # so no baseline
        best = [rule for rule in best if rule.saved[-1] == steps[-1]]
    if len(best) > 1 and fits[best[0]] == Fit.ORDINARY:
        plainest = far_plainest(best, evidence)
        best = [plainest] if plainest else best
    if len(best) != 1 or fits[best[0]] < Fit.POSSIBLE:
        return None
    return best[0] if best[0].exact or fits[best[0]] == Fit.ON_IMPROVEMENT else None

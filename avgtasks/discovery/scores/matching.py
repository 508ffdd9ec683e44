"""Choosing the one rule that ties a run's checkpoints to its scores.

The step numbers rank the rules. Among the best, the files' save times decide. Without usable
times, a tie-break picks the rule that assumes far fewer unusual things than any other.
"""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from avgtasks.discovery.scores.evidence import (
    MIN_TIME_ERROR,
    NEAR_SHARE,
    TIME_SAMPLE,
    Evidence,
    MetricHistory,
    best_time,
    even_sample,
    is_evenly_spaced,
    is_near,
    stride,
    time_error,
)
from avgtasks.discovery.scores.rules import (
    Fit,
    Rule,
    fit,
    fit_from,
    rules_by_number,
    rules_by_scale,
)

# The share of the sampled saves that must be near their scores. An upload may have stalled.
_SHARE_THAT_MUST_BE_NEAR = 3 / 4
# One rule's delays are much steadier than another's if they vary this many times less.
_MUCH_STEADIER = 2

# The tie-break's penalties: for what some loops do, and for what few do.
_UNUSUAL, _RARE = 1, 2
# A rule wins the tie-break only if every other's penalty is higher by this much.
_WINNING_MARGIN = 3
# An untrained model's score lies this many times further from the next than any later one does.
_BASELINE_JUMP = 3
# With fewer changes of score than this, the first cannot be compared with the later ones.
_MIN_CHANGES = 3


class ChosenRule(NamedTuple):
    """The rule that ties a run's checkpoints to its scores."""

    rule: Rule
    # Whether it took the files' times to choose it.
    by_times: bool


def choose_rule(evidence: Evidence) -> ChosenRule | None:
    """Return the rule for a hand-written training loop, or None if the evidence cannot tell.

    Times that point at a rule with a worse fit decide nothing: either the times or the numbers
    mislead then, and it may be either.
    """
    rules = rules_by_number(evidence)
    fits = _fits(rules, evidence)
    best = _best(fits)
    if len(best) == 1 and fits[best[0]] == Fit.IDENTICAL and evidence.finished:
        return ChosenRule(best[0], by_times=False)
    if not any(_timing(rule, evidence).near for rule in fits):
        if rule := _choose_by_numbers(best, fits, evidence):
            # The times may show a loop whose habits none of our schedules allows for.
            times_disagree = any(_timing(other, evidence).near for other in rules)
            if times_disagree and fits[rule] < Fit.ORDINARY:
                return None
            return ChosenRule(rule, by_times=False)
        fits = _fits(rules_by_scale(evidence), evidence)
    rule = _choose_by_times(fits, evidence)
    return ChosenRule(rule, by_times=True) if rule else None


def _fits(rules: Sequence[Rule], evidence: Evidence) -> dict[Rule, Fit]:
    """Return the fit of each rule that is possible, and scores at least half as many as any."""
    score_counts = {rule: len(evidence.history.values.keys() & rule.steps) for rule in rules}
    fits = {rule: fit(rule, evidence) for rule in rules if score_counts[rule]}
    most = max((score_counts[rule] for rule in fits if fits[rule] >= Fit.POSSIBLE), default=0)
    return {
        rule: level
        for rule, level in fits.items()
        if level > Fit.IMPOSSIBLE and 2 * score_counts[rule] >= most
    }


def _best(fits: dict[Rule, Fit]) -> list[Rule]:
    top = max(fits.values(), default=None)
    return [rule for rule, level in fits.items() if level == top]


def _choose_by_times(fits: dict[Rule, Fit], evidence: Evidence) -> Rule | None:
    """Return the only one of the best rules by which the saves are near their scores in time."""
    timings = {rule: _timing(rule, evidence) for rule in _best(fits)}
    near = [rule for rule in timings if timings[rule].near]
    if len(near) != 1:
        return None
    # A clock that is an epoch off puts the wrong scores near, but their delays are uneven.
    if any(other.is_much_steadier_than(timings[near[0]]) for other in timings.values()):
        return None
    return near[0]


def _choose_by_numbers(best: list[Rule], fits: dict[Rule, Fit], evidence: Evidence) -> Rule | None:
    """Return the one best rule, if it takes a number as it stands.

    A rule with an offset is returned only if its saves fall on the improvements of the score.
    """
    steps = evidence.history.steps
    has_no_baseline = len(best) > 1 and steps[0] > 0
    if has_no_baseline and evidence.ended_at_highest_step:
        best = [rule for rule in best if rule.saved_steps[-1] == steps[-1]]
    if len(best) > 1 and fits[best[0]] == Fit.ORDINARY:
        winner = _break_tie(best, evidence)
        best = [winner] if winner else best
    if len(best) != 1 or fits[best[0]] < Fit.POSSIBLE:
        return None
    return best[0] if best[0].exact or fits[best[0]] == Fit.ON_IMPROVEMENT else None


@dataclass(frozen=True)
class _Timing:
    """What a sample of the files' times says about one rule.

    A save comes a validation before its score, or an upload after it. The two are stamped by
    different clocks, and a copy or a late upload resets a file's time. So times count only where
    most files are much nearer to their own score than to the next one.
    """

    near: bool = False
    # How much the delay between a score and its save varies, or None if too few were seen.
    scatter: float | None = None
    time_error: float = 0.0
    # Each save came soon after its score. Then the delay is an upload, which may well vary.
    is_prompt: bool = False

    def is_much_steadier_than(self, other: "_Timing") -> bool:
        if self.scatter is None or other.scatter is None or other.is_prompt:
            return False
        return _MUCH_STEADIER * self.scatter + self.time_error < other.scatter


def _timing(rule: Rule, evidence: Evidence) -> _Timing:
    """Compare the times of some saves with those of the scores that a rule gives them."""
    saves, history = evidence.saves, evidence.history
    period = history.seconds_per_step * _steps_between_candidates(rule, evidence)
    tolerance = NEAR_SHARE * period
    if tolerance <= MIN_TIME_ERROR or saves[0].saved_at is None:
        return _Timing()
    pairs = []
    for index, step in _sample_of_scored_saves(rule, evidence):
        if (saved_at := saves[index].saved_at) is not None:
            by_distance = {abs(point.time - saved_at): point for point in history.at(step)}
            pairs.append((saved_at, by_distance[min(by_distance)]))
    if len(pairs) < 2 or _is_after_the_end(max(saved_at for saved_at, _ in pairs), evidence):
        return _Timing()
    near_count = sum(is_near(saved_at, point, period) for saved_at, point in pairs)
    delays = [best_time(saved_at) - point.time for saved_at, point in pairs]
    usual_delay = statistics.median(delays)
    deviations = [abs(delay - usual_delay) for delay in delays]
    error = time_error(pairs[0][0])
    return _Timing(
        near=near_count >= _SHARE_THAT_MUST_BE_NEAR * len(pairs),
        scatter=statistics.fmean(deviations) if len(pairs) > 2 else None,
        time_error=error,
        is_prompt=min(delays) >= -error and usual_delay <= tolerance / 2,
    )


def _steps_between_candidates(rule: Rule, evidence: Evidence) -> int:
    """Return the distance from a save's step to the next one that it could be mistaken for."""
    if not rule.counts_batches:
        return rule.scale
    # One batch takes no measurable time, so go by the scores and the saves.
    distances = [later - earlier for earlier, later in itertools.pairwise(rule.saved_steps)]
    return min([evidence.history.stride, *distances[:-1]])  # a final save may follow closely


def _sample_of_scored_saves(rule: Rule, evidence: Evidence) -> list[tuple[int, int]]:
    """Return the index and step of some saves with a score, the same for each rule if possible."""
    history = evidence.history
    scored = {
        index: step
        for index, step in enumerate(rule.steps)
        if step is not None and step in history.values
        if step != 0 or not history.step_zero_is_unreliable
    }
    indices = [i for i in even_sample(range(len(rule.steps)), TIME_SAMPLE) if i in scored]
    if len(indices) < TIME_SAMPLE // 2:
        indices = even_sample(list(scored), TIME_SAMPLE // 2)
    return [(index, scored[index]) for index in indices]


def _is_after_the_end(saved_at: float, evidence: Evidence) -> bool:
    """Whether a file is newer than the run's end, so that its time cannot be trusted."""
    ended_at, history = evidence.ended_at, evidence.history
    if ended_at is None or ended_at < history.points[-1].time:  # the run has gone on since
        return False
    return saved_at > ended_at + NEAR_SHARE * history.seconds_per_step


def _break_tie(rules: Sequence[Rule], evidence: Evidence) -> Rule | None:
    """Return the one among some ordinary rules whose penalty is far the lowest."""
    penalties = {rule: _penalty(rule, evidence) for rule in rules}
    first, second, *_ = sorted(rules, key=penalties.__getitem__)
    return first if penalties[first] + _WINNING_MARGIN <= penalties[second] else None


def _penalty(rule: Rule, evidence: Evidence) -> int:
    """Return how much that is unusual a loop must do for this rule to be true."""
    saved = rule.saved_steps
    origins = [
        origin for origin in rule.origins if fit_from(origin, rule, evidence) >= Fit.ORDINARY
    ]
    penalty = min(_penalty_at_start(origin, saved, evidence.history) for origin in origins)
    if rule.offset or not rule.exact:  # it numbers its scores and its files differently
        penalty += _UNUSUAL
    return penalty + _UNUSUAL * _count_awaited(saved, evidence)


def _penalty_at_start(origin: int, saved: Sequence[int], history: MetricHistory) -> int:
    """Return the penalty, if training starts at `origin`, for a baseline and for odd save steps."""
    penalty = 0
    if history.steps[0] < origin:
        penalty += _UNUSUAL if _may_start_with_baseline(history) else _RARE
    if is_evenly_spaced(saved):
        # "Every k" is written `epoch % k == 0` or `(epoch + 1) % k == 0`.
        interval = stride(saved)
        if (saved[0] - origin) % interval not in (0, interval - 1):
            penalty += _RARE
    return penalty


def _may_start_with_baseline(history: MetricHistory) -> bool:
    """Whether the first score may be an untrained model's. Too few scores cannot rule it out."""
    values = [history.values[step] for step in history.steps]
    changes = [abs(later - earlier) for earlier, later in itertools.pairwise(values)]
    if len(changes) < _MIN_CHANGES:
        return True
    starts_gently = changes[0] <= _BASELINE_JUMP * max(changes[1:])  # False for NaN too
    return not starts_gently


def _count_awaited(saved: Sequence[int], evidence: Evidence) -> int:
    """Return how many scores and saves would still be on their way."""
    last_logged, score_interval = evidence.history.steps[-1], evidence.history.stride
    awaited_scores = max(0, (saved[-1] - last_logged) // score_interval)
    save_is_due = is_evenly_spaced(saved) and saved[-1] + stride(saved) <= last_logged
    awaited_saves = 1 if save_is_due and not evidence.finished else 0
    return awaited_scores + awaited_saves

"""Choosing the one rule that ties a run's checkpoints to its scores.

Numbers that match the logged steps one to one need nothing more. Otherwise the rule is the only one
by which the files were saved when their scores were logged.
"""

import itertools
import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from avgtasks.discovery.scores.evidence import (
    MIN_TIME_ERROR,
    NEAR_SHARE,
    TIME_SAMPLE,
    Evidence,
    best_time,
    even_sample,
    is_near,
    time_error,
)
from avgtasks.discovery.scores.rules import Rule, rules_by_number, rules_by_scale

# The share of the sampled saves that must be near their scores. An upload may have stalled.
_SHARE_THAT_MUST_BE_NEAR = 3 / 4
# One rule's delays are much steadier than another's if they vary this many times less.
_MUCH_STEADIER = 2


class ChosenRule(NamedTuple):
    """The rule that ties a run's checkpoints to its scores."""

    rule: Rule
    # Whether it took the files' times to choose it.
    by_times: bool


def choose_rule(evidence: Evidence) -> ChosenRule | None:
    """Return the rule for a hand-written training loop, or None if the evidence cannot tell."""
    rules, steps = rules_by_number(evidence), evidence.history.steps
    with_replaced = sorted(evidence.replaced_steps.union(steps))
    one_to_one = [r for r in rules if r.exact and r.saved_steps in (steps, with_replaced)]
    if len(one_to_one) == 1 and evidence.finished:
        return ChosenRule(one_to_one[0], by_times=False)
    timings = _timings(rules, evidence)
    if not any(timing.near for timing in timings.values()):
        if len(one_to_one) == 1:
            return ChosenRule(one_to_one[0], by_times=False)
        timings = _timings(rules_by_scale(evidence), evidence)
    near = [rule for rule, timing in timings.items() if timing.near]
    if len(near) != 1:
        return None
    # A clock that is an epoch off puts the wrong scores near, but their delays are uneven.
    if any(other.is_much_steadier_than(timings[near[0]]) for other in timings.values()):
        return None
    if _numbers_object(near[0], timings, evidence):
        return None
    return ChosenRule(near[0], by_times=True)


def _timings(rules: Sequence[Rule], evidence: Evidence) -> dict[Rule, "_Timing"]:
    """Return the timing of each rule that scores at least half as many saves as any."""
    counts = {rule: _count_scored(rule, evidence) for rule in rules}
    most = max(counts.values(), default=0)
    return {rule: _timing(rule, evidence) for rule in rules if 2 * counts[rule] >= most > 0}


def _numbers_object(rule: Rule, rules: Collection[Rule], evidence: Evidence) -> bool:
    """Whether the numbers speak against a rule. Then either they or the times mislead."""
    history, saved = evidence.history, rule.saved_steps
    is_before_training = saved[0] < min(rule.origins)
    ends_in_time = [other for other in rules if other.saved_steps[-1] <= history.steps[-1]]
    is_beyond_the_scores = saved[-1] >= history.steps[-1] + history.stride
    lacks_last_score = is_beyond_the_scores and evidence.ended_at_highest_step
    most_as_they_stand = max((_count_scored(r, evidence) for r in rules if r.exact), default=0)
    scores_fewer = not rule.exact and _count_scored(rule, evidence) < most_as_they_stand
    return is_before_training or (lacks_last_score and bool(ends_in_time)) or scores_fewer


def _count_scored(rule: Rule, evidence: Evidence) -> int:
    return len(evidence.history.values.keys() & rule.steps)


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

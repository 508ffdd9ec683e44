"""Choosing the one rule that the evidence supports."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from avgtasks.discovery.scores.evidence import (
    Evidence,
    MetricHistory,
    MetricPoint,
    is_even,
    spread,
    stride,
)
from avgtasks.discovery.scores.rules import (
    Fit,
    Rule,
    fit,
    fit_from,
    rules_by_number,
    rules_by_scale,
)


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


_DECISIVE = 3
# An untrained model's score lies this many times further from the next than any later one does.
_BASELINE_JUMP = 3


def far_plainest(rules: Sequence[Rule], evidence: Evidence) -> Rule | None:
    """The one among some ordinary rules that assumes far less than each of the others."""
    counts = {rule: _oddities(rule, evidence) for rule in rules}
    first, second, *_ = sorted(rules, key=counts.__getitem__)
    return first if counts[first] + _DECISIVE <= counts[second] else None


def _oddities(rule: Rule, evidence: Evidence) -> int:
    origins = [
        origin for origin in rule.origins if fit_from(origin, rule, evidence) >= Fit.ORDINARY
    ]
    counts_differently = bool(rule.offset) or not rule.exact
    at_start = min(_at_start(origin, rule.saved, evidence.history) for origin in origins)
    return counts_differently + at_start + _awaited(rule.saved, evidence)


def _at_start(origin: int, saved: Sequence[int], history: MetricHistory) -> int:
    """The oddities if training starts at step `origin`: a baseline, and saves out of phase."""
    count = 0
    if history.steps[0] < origin:
        count += 1 if _starts_with_jump(history) else 2
    # "Every k" is written `epoch % k == 0` or `(epoch + 1) % k == 0`.
    if is_even(saved) and 0 < (saved[0] - origin) % stride(saved) < stride(saved) - 1:
        count += 2
    return count


def _starts_with_jump(history: MetricHistory) -> bool:
    """Whether the first score may be an untrained model's. Too few scores cannot rule it out."""
    values = [history.values[step] for step in history.steps]
    moves = [abs(later - earlier) for earlier, later in itertools.pairwise(values)]
    return len(moves) < 3 or not moves[0] <= _BASELINE_JUMP * max(moves[1:])


def _awaited(saved: Sequence[int], evidence: Evidence) -> int:
    """How many scores or saves would still be on their way."""
    last, every = evidence.history.steps[-1], evidence.history.stride
    save_is_due = is_even(saved) and saved[-1] + stride(saved) <= last
    return max(0, (saved[-1] - last) // every) + (save_is_due and not evidence.finished)


SAMPLE = 8
# How far from its score a save may be, as a share of the time from one to the next.
_NEAR = 1 / 3
# The share of the sample that must be near. An upload may have stalled.
_MOST = 3 / 4
# Loops that are faster than a few of these spend their time logging, not training.
_LEAST_BLUR = 0.05
_MUCH_STEADIER = 2


def blur(saved_at: float) -> float:
    """How far `middle` may be from the true time. HTTP and S3 drop the fraction of a second."""
    return 0.5 if float(saved_at).is_integer() else _LEAST_BLUR


def middle(saved_at: float) -> float:
    return saved_at + 0.5 if float(saved_at).is_integer() else saved_at


def is_near(saved_at: float, point: MetricPoint, period: float) -> bool:
    return abs(middle(saved_at) - point.time) + blur(saved_at) <= _NEAR * period


@dataclass(frozen=True)
class Timing:
    """What a sample of the files' times says about one rule."""

    near: bool = False
    # How much the delay between a score and its save varies; None if too few were seen.
    scatter: float | None = None
    blur: float = 0.0
    # Each save came soon after its score. Then the delay is an upload, which may well vary.
    prompt: bool = False

    def much_steadier_than(self, other: "Timing") -> bool:
        if self.scatter is None or other.scatter is None or other.prompt:
            return False
        return _MUCH_STEADIER * self.scatter + self.blur < other.scatter


def timing(rule: Rule, evidence: Evidence) -> Timing:
    saves, history = evidence.saves, evidence.history
    period = history.seconds_per_step * _steps_per_turn(rule, evidence)
    if _NEAR * period <= _LEAST_BLUR or saves[0].saved_at is None:
        return Timing()
    pairs = []
    for place, step in _sample(rule, evidence):
        if (saved_at := saves[place].saved_at) is not None:
            distances = {abs(point.time - saved_at): point for point in history.at(step)}
            pairs.append((saved_at, distances[min(distances)]))
    if len(pairs) < 2 or _saved_after_the_end(max(saved_at for saved_at, _ in pairs), evidence):
        return Timing()
    near = sum(is_near(saved_at, point, period) for saved_at, point in pairs)
    delays = [middle(saved_at) - point.time for saved_at, point in pairs]
    usual = statistics.median(delays)
    scatter = statistics.fmean(abs(delay - usual) for delay in delays) if len(pairs) > 2 else None
    error = blur(pairs[0][0])
    prompt = min(delays) >= -error and usual <= _NEAR * period / 2
    return Timing(near >= _MOST * len(pairs), scatter, error, prompt)


def _steps_per_turn(rule: Rule, evidence: Evidence) -> int:
    """The distance to the next step that a save could be taken for. One batch takes no time."""
    if not rule.counts_batches:
        return rule.scale
    distances = [later - earlier for earlier, later in itertools.pairwise(rule.saved)]
    return min([evidence.history.stride, *distances[:-1]])  # a final save may follow closely


def _sample(rule: Rule, evidence: Evidence) -> list[tuple[int, int]]:
    """The places and steps of some saves that have a score; as far as can be, the same ones."""
    history = evidence.history
    scored = {
        place: step
        for place, step in enumerate(rule.steps)
        if step is not None and step in history.values and (step or not history.zero_is_doubtful)
    }
    places = [place for place in spread(range(len(rule.steps)), SAMPLE) if place in scored]
    if len(places) < SAMPLE // 2:
        places = spread(list(scored), SAMPLE // 2)
    return [(place, scored[place]) for place in places]


def _saved_after_the_end(saved_at: float, evidence: Evidence) -> bool:
    """Whether the store's clock must be ahead, or the files were put there later."""
    ended_at, history = evidence.ended_at, evidence.history
    if ended_at is None or ended_at < history.points[-1].time:  # it has gone on since
        return False
    return saved_at > ended_at + _NEAR * history.seconds_per_step

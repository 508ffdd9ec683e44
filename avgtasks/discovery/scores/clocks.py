"""Whether checkpoints were saved when a rule says that their scores were logged.

A save comes a validation before its score, or an upload after it. The two are stamped by
different clocks, and a copy or a late upload resets a file's time. So times count only where
most files are much nearer to their own score than to the next one.
"""

import itertools
import statistics
from dataclasses import dataclass

from avgtasks.discovery.scores.evidence import Evidence, spread
from avgtasks.discovery.scores.history import MetricPoint
from avgtasks.discovery.scores.rules import Rule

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

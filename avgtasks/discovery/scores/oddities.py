"""Choosing among rules that all fit: how much that is rare each one has to assume."""

import itertools
from collections.abc import Sequence

from avgtasks.discovery.scores.evidence import Evidence
from avgtasks.discovery.scores.history import MetricHistory, is_even, stride
from avgtasks.discovery.scores.rules import Rule
from avgtasks.discovery.scores.schedules import Fit, fit_from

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

"""The candidates that a search has scored within its budget, and a search along one setting."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from avgtasks.models.score import Scores, legal_key
from avgtasks.records import Mix, Trial
from avgtasks.settings.evaluation import Constraint, Mode

# Scores that differ by less than this share of their size count as equal.
_LEAST_NOISE = 1e-3
# Per-example scores are kept as this many means, which is enough for a standard error.
_FOLDS = 32


@dataclass(frozen=True)
class Measure:
    """A candidate's score, with as much of its per-example scores as a comparison needs."""

    score: float
    # The mean of every 32nd example, from the first, from the second, and so on.
    folds: tuple[float, ...] = ()
    metrics: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, scores: Scores, metric: str) -> "Measure":
        """Return the measure of an evaluator's scores under one metric."""
        score, examples = scores.metrics[legal_key(metric)], scores.per_example
        if examples is None or len(examples) < _FOLDS or not np.isfinite(examples).all():
            return cls(score, (), scores.metrics)
        means = tuple(float(examples[start::_FOLDS].mean()) for start in range(_FOLDS))
        return cls(score, means if all(map(math.isfinite, means)) else (), scores.metrics)


# Scores several candidates, so that a cluster can take them at once.
ScoreMixes = Callable[[Sequence[Mix]], Sequence[Measure]]


class Rank(NamedTuple):
    """How good a mix is. The constraints come first, so a search moves toward keeping to them."""

    # Zero within the constraints, and lower the further it is outside them.
    minus_excess: float
    # Its score, with the sign that makes higher better.
    score: float


class Trials:
    """The scores of the candidates tried so far, and the rules for comparing them."""

    def __init__(
        self, score: ScoreMixes, mode: Mode, budget: int, constraints: Sequence[Constraint] = ()
    ) -> None:
        # How many more candidates may be scored.
        self.budget_left = budget
        self._score, self._sign = score, 1 if mode == "max" else -1
        self._constraints = constraints
        self._measures: dict[Mix, Measure] = {}

    def __contains__(self, mix: Mix) -> bool:
        return mix in self._measures

    def all(self) -> list[Trial]:
        """Return every trial, in the order tried."""
        return list(map(self._trial, self._measures))

    def _trial(self, mix: Mix) -> Trial:
        measure = self._measures[mix]
        return Trial(mix, measure.score, measure.metrics, bool(self._excess(measure)))

    def _excess(self, measure: Measure) -> float:
        return sum(constraint.excess(measure.metrics) for constraint in self._constraints)

    @contextmanager
    def at_most(self, count: int) -> Iterator[None]:
        """Let a block score only this many candidates. What it does not use is left for later."""
        saved = max(0, self.budget_left - count)
        self.budget_left -= saved
        yield
        self.budget_left += saved

    def add_known(self, mix: Mix, measure: Measure) -> None:
        """Add a score from before the search, which costs none of the budget."""
        self._measures[mix] = measure

    def run(self, candidates: Iterable[Mix]) -> None:
        """Score the candidates that are new, as far as the budget goes."""
        new = [mix for mix in dict.fromkeys(candidates) if mix not in self]
        if new := new[: max(0, self.budget_left)]:
            self.budget_left -= len(new)
            self._measures.update(zip(new, self._score(new), strict=True))

    def has_score(self, mix: Mix) -> bool:
        return mix in self and math.isfinite(self._measures[mix].score)

    def rank(self, mix: Mix) -> Rank:
        """Return a key that is higher for a better mix, and lowest without a finite score."""
        if not self.has_score(mix):
            return Rank(-math.inf, -math.inf)
        measure = self._measures[mix]
        return Rank(-self._excess(measure), self._sign * measure.score)

    def beats(self, one: Mix, other: Mix) -> bool:
        """Whether one keeps to the constraints better, or else scores better by more than noise."""
        ours, theirs = self.rank(one), self.rank(other)
        have_scores = self.has_score(one) and self.has_score(other)
        if ours.minus_excess != theirs.minus_excess or not have_scores:
            return ours > theirs
        noise = max(_LEAST_NOISE * abs(ours.score), self._standard_error(one, other))
        return ours.score - theirs.score > noise

    def _standard_error(self, one: Mix, other: Mix) -> float:
        """Return the standard error of two mixes' difference, or 0 without per-example scores."""
        ours, theirs = self._measures[one].folds, self._measures[other].folds
        if not (ours and theirs):
            return 0.0
        return float(np.std(np.subtract(ours, theirs), ddof=1)) / math.sqrt(_FOLDS)

    def best(self, among: Iterable[Mix] | None = None) -> Mix:
        """Return the mix with the best score. Of equal ones, return the most preferred."""
        mixes = self._measures if among is None else among
        return max(mixes, key=lambda mix: (self.rank(mix), *_preference(mix), _recency(mix)))

    def is_flat(self) -> bool:
        """Whether no score so far stands out from any other."""
        best = self.best()
        return self.has_score(best) and not any(self.beats(best, m) for m in self._measures)

    def winner(self, is_allowed: Callable[[Mix], bool]) -> Trial:
        """Return the most preferred of the allowed mixes that are within noise of the best.

        The winner is never worse than an allowed checkpoint alone.
        """
        allowed = list(filter(is_allowed, self._measures))
        best = self.best(allowed)
        singles = [mix for mix in allowed if mix.single is not None]
        close = [mix for mix in allowed if not self.beats(best, mix)]
        if singles:
            floor = max(map(self.rank, singles))
            close = [mix for mix in close if self.rank(mix) >= floor]
        return self._trial(max(close, key=lambda m: (*_preference(m), self.rank(m), _recency(m))))


def _preference(mix: Mix) -> tuple[float, ...]:
    """Return a key that is higher for a wider, more even and then plainer mix.

    Such a mix owes less of its score to luck.
    """
    effective_size = 1 / math.fsum(weight**2 for weight in mix.weights)
    return round(effective_size, 6), mix.merge.method == "mean", mix.merge.is_plain


def _recency(mix: Mix) -> tuple[object, ...]:
    """Return a key that settles exact ties: no refresh, and then the newer checkpoints."""
    return not mix.refreshed, mix.weights[::-1]


class LineSearch:
    """A search for the best value of one setting, in long steps first and then in short ones.

    `values` ascend, and the search begins at index `start`. The first steps go `stride` values at a
    time. `mix_for` returns a value's candidate.
    """

    def __init__(
        self,
        trials: Trials,
        values: Sequence[float],
        mix_for: Callable[[float], Mix],
        start: int,
        stride: int,
    ) -> None:
        self._trials, self._start, self._stride = trials, start, stride
        self.mixes = [mix_for(value) for value in values]

    def coarse(self) -> None:
        """Step upward until the score falls; and downward too, if the start is the best so far."""
        trials, mixes, at = self._trials, self.mixes, self._start
        last = len(mixes) - 1
        trials.run([mixes[at]])
        while at < last and trials.budget_left and not trials.beats(self.best, mixes[at]):
            at = min(at + self._stride, last)
            trials.run([mixes[at]])
        at = self._start
        while at > 0 and trials.budget_left and self._is_better_than_all_above(at):
            at = max(at - self._stride, 0)
            trials.run([mixes[at]])

    def _is_better_than_all_above(self, at: int) -> bool:
        rank = self._trials.rank
        above = [self.mixes[other] for other in self._tried() if other > at]
        return all(rank(self.mixes[at]) > rank(mix) for mix in above)

    def fine(self, *, smooth: bool = False) -> None:
        """Halve the gaps beside the best value, until the curve is flat there.

        On a `smooth` curve, two equal scores may have the peak between them, so it takes three.
        """
        while self._trials.budget_left and (gaps := self._open_gaps(smooth)):
            # The peak is likelier to lie toward the better neighbour.
            top, neighbour = max(gaps, key=lambda gap: self._trials.rank(self.mixes[gap[1]]))
            self._trials.run([self.mixes[(top + neighbour + 1) // 2]])

    def _open_gaps(self, smooth: bool) -> list[tuple[int, int]]:
        """Return the best index paired with each tried neighbour whose gap is worth halving."""
        if not (tried := self._tried()):
            return []
        place = tried.index(top := self.mixes.index(self.best))
        neighbours = tried[max(place - 1, 0) : place] + tried[place + 1 : place + 2]
        worse = [other for other in neighbours if self._trials.beats(self.best, self.mixes[other])]
        ends = neighbours if smooth and worse else worse
        return [(top, other) for other in ends if abs(other - top) > 1]

    def _tried(self) -> list[int]:
        return [at for at, mix in enumerate(self.mixes) if mix in self._trials]

    @property
    def is_bracketed(self) -> bool:
        """Whether a value on each side of the best has been tried, as far as there is one."""
        top, ends = self.mixes.index(self.best), (0, len(self.mixes) - 1)
        tried = self._tried()
        return len(tried) > 1 and (top in ends or tried[0] < top < tried[-1])

    @property
    def best(self) -> Mix:
        """The best candidate so far, or the first to be tried."""
        tried = self._tried() or [self._start]
        return self._trials.best(self.mixes[at] for at in tried)

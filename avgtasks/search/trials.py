"""The candidates that a search has scored, within its budget, and which of them wins."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from avgtasks.models.score import Scores, legal_key
from avgtasks.records import Mix, Trial
from avgtasks.settings.evaluation import Mode

# Scores that differ by less than this share of their size count as equal.
_LEAST_NOISE = 1e-3
_FOLDS = 32


@dataclass(frozen=True)
class Measure:
    """A candidate's score, with as much of its per-example scores as a comparison needs."""

    score: float
    # The mean of every 32nd example, from the first, from the second, and so on.
    folds: tuple[float, ...] = ()

    @classmethod
    def of(cls, scores: Scores, metric: str) -> "Measure":
        score, examples = scores.metrics[legal_key(metric)], scores.per_example
        if examples is None or len(examples) < _FOLDS or not np.isfinite(examples).all():
            return cls(score)
        means = tuple(float(examples[start::_FOLDS].mean()) for start in range(_FOLDS))
        return cls(score, means if all(map(math.isfinite, means)) else ())


# Scores several candidates, so that a cluster can take them at once.
ScoreMixes = Callable[[Sequence[Mix]], Sequence[Measure]]


class Trials:
    def __init__(self, score: ScoreMixes, mode: Mode, budget: int) -> None:
        # How many more candidates may be scored.
        self.room = budget
        self._score, self._sign = score, 1 if mode == "max" else -1
        self._measures: dict[Mix, Measure] = {}

    def __contains__(self, mix: Mix) -> bool:
        return mix in self._measures

    def all(self) -> list[Trial]:
        """Every trial, in the order tried."""
        return [Trial(mix, measure.score) for mix, measure in self._measures.items()]

    def note(self, mix: Mix, measure: Measure) -> None:
        """Take a score from before the search, which costs nothing."""
        self._measures[mix] = measure

    def run(self, candidates: Iterable[Mix]) -> None:
        """Score those that are new, as far as the budget goes."""
        new = [mix for mix in dict.fromkeys(candidates) if mix not in self]
        if new := new[: max(0, self.room)]:
            self.room -= len(new)
            self._measures.update(zip(new, self._score(new), strict=True))

    def merit(self, mix: Mix) -> float:
        """Its score, turned so that higher is better. The lowest, if there is no finite one."""
        measure = self._measures.get(mix)
        if measure is None or not math.isfinite(measure.score):
            return -math.inf
        return self._sign * measure.score

    def beats(self, one: Mix, other: Mix) -> bool:
        """Whether one is better than the other by more than noise."""
        ours, theirs = self.merit(one), self.merit(other)
        if ours == -math.inf or theirs == -math.inf:
            return ours > theirs
        return ours - theirs > max(_LEAST_NOISE * abs(ours), self._standard_error(one, other))

    def _standard_error(self, one: Mix, other: Mix) -> float:
        ours, theirs = self._measures[one].folds, self._measures[other].folds
        if not (ours and theirs):
            return 0.0
        return float(np.std(np.subtract(ours, theirs), ddof=1)) / math.sqrt(_FOLDS)

    def best(self, among: Iterable[Mix] | None = None) -> Mix:
        """The one with the best score; of equal ones, the most preferred."""
        mixes = self._measures if among is None else among
        return max(mixes, key=lambda mix: (self.merit(mix), *_preference(mix), _recency(mix)))

    def is_flat(self) -> bool:
        """Whether no score so far stands out from any other."""
        best = self.best()
        return self.merit(best) > -math.inf and not any(self.beats(best, m) for m in self._measures)

    def winner(self, is_allowed: Callable[[Mix], bool]) -> Trial:
        """The most preferred of those within noise of the best, if no single one is better."""
        allowed = list(filter(is_allowed, self._measures))
        best = self.best(allowed)
        floor = max((self.merit(m) for m in allowed if m.single is not None), default=-math.inf)
        close = [mix for mix in allowed if not self.beats(best, mix) and self.merit(mix) >= floor]
        mix = max(close, key=lambda mix: (*_preference(mix), self.merit(mix), _recency(mix)))
        return Trial(mix, self._measures[mix].score)


def _preference(mix: Mix) -> tuple[float, ...]:
    """Higher for a wider, more even and then plainer mix, which owes less to luck."""
    effective_size = 1 / math.fsum(weight**2 for weight in mix.weights)
    return round(effective_size, 6), mix.merge.method == "mean", mix.merge.is_plain


def _recency(mix: Mix) -> tuple[object, ...]:
    """Settles exact ties: no refresh, and then the newer checkpoints."""
    return not mix.refreshed, mix.weights[::-1]


class LineSearch:
    """A search along ascending `values`, from the one at index `start`.

    The first steps go `stride` values at a time. `mix_for` gives a value's candidate.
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
        trials.run([mixes[at]])
        while at < len(mixes) - 1 and trials.room and not trials.beats(self.best, mixes[at]):
            at = min(at + self._stride, len(mixes) - 1)
            trials.run([mixes[at]])
        at = self._start
        while at > 0 and trials.room and self._is_lowest_and_ahead(at):
            at = max(at - self._stride, 0)
            trials.run([mixes[at]])

    def _is_lowest_and_ahead(self, at: int) -> bool:
        above = [self.mixes[other] for other in self._tried() if other > at]
        return not above or self._trials.merit(self.mixes[at]) > max(map(self._trials.merit, above))

    def fine(self, *, smooth: bool = False) -> None:
        """Halve the gaps beside the best value, until the curve is flat there.

        On a `smooth` curve, two equal scores may have the peak between them, so it takes three.
        """
        while self._trials.room and (gaps := self._open_gaps(smooth)):
            # The peak is likelier to lie toward the better neighbour.
            top, neighbour = max(gaps, key=lambda gap: self._trials.merit(self.mixes[gap[1]]))
            self._trials.run([self.mixes[(top + neighbour + 1) // 2]])

    def _open_gaps(self, smooth: bool) -> list[tuple[int, int]]:
        """The best index with each tried neighbour that is neither adjacent nor level."""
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

"""Finding the best value of one setting in a few evaluations: long steps first, then short ones."""

from collections.abc import Callable, Sequence

from avgtasks.records import Mix
from avgtasks.search.trials import Trials


class Climb:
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

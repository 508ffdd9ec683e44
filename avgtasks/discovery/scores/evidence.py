"""A metric's points in the order of time, and where their steps go back."""

import bisect
import functools
import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar


class MetricPoint(NamedTuple):
    step: int
    value: float
    # In seconds since 1970, by the trainer's clock.
    time: float


class Rewind(NamedTuple):
    """The first point of a stretch that goes over earlier steps again."""

    step: int
    time: float
    # Only this step so far. That may be a corrected value rather than a resumed training.
    lone: bool
    # The step had a value already. If not, the scores may only have come in another order.
    repeats: bool
    # It went back to the first step, so the checkpoints may or may not have gone back too.
    to_start: bool


def stride(steps: Sequence[int]) -> int:
    """The usual distance between sorted steps; 1 if there is only one."""
    distances = Counter(later - earlier for earlier, later in itertools.pairwise(steps))
    return max(distances, key=lambda distance: (distances[distance], distance), default=1)


def is_even(steps: Sequence[int]) -> bool:
    """Whether sorted steps are evenly spaced."""
    return list(steps) == list(range(steps[0], steps[-1] + 1, stride(steps)))


class MetricHistory:
    """Everything that a run logged under one name."""

    def __init__(self, points: Iterable[MetricPoint]) -> None:
        # A value that is linked to a model is listed once more.
        distinct = {(point.time, point.step, str(point.value)): point for point in points}
        by_time = sorted(distinct.values(), key=lambda point: (point.time, point.step))
        self.points = _without_stepless(by_time)
        self.count = len(self.points)
        # The latest value at each step.
        self.values = {point.step: point.value for point in self.points}
        self.steps = sorted(self.values)
        self.stride = stride(self.steps)
        self._stretches = _rising_stretches(self.points)
        self._has_stepless = len(self.points) < len(by_time)

    @functools.cached_property
    def rewinds(self) -> list[Rewind]:
        """Each time that the run went back. Single steps that it has since left are not counted."""
        rewinds, seen = [], set[int]()
        for before, stretch in itertools.pairwise(self._stretches):
            seen.update(before)
            first, *others = stretch.values()
            lone = not others and stretch is self._stretches[-1]
            if lone or (others and self._goes_over(first.step, others[0].step, seen, max(before))):
                # Step 0 may be a baseline, which a restarted run need not log again.
                to_start = first.step <= max(self._first_after_zero, self._first_stride)
                rewinds.append(Rewind(first.step, first.time, lone, first.step in seen, to_start))
        return rewinds

    def _goes_over(self, first: int, second: int, seen: set[int], reached: int) -> bool:
        """Whether two steps are training done again, and not scores picked out or delayed."""
        if first in seen:
            following = self.steps[bisect.bisect_right(self.steps, first)]
            return second == following or (second <= reached and second not in seen)
        # New steps that keep to a schedule of their own. One earlier score shows no schedule.
        every = second - first
        keeps_pace = every > 2 if reached == self._first_after_zero else every == self._first_stride
        return second <= reached or (keeps_pace and every > 1)

    @functools.cached_property
    def _first_after_zero(self) -> int:
        return next((step for step in self._stretches[0] if step > 0), 0)

    @functools.cached_property
    def _first_stride(self) -> int:
        return stride(list(self._stretches[0]))

    @property
    def open_rewind(self) -> Rewind | None:
        """The last rewind, if the run has not yet made up the ground since."""
        if not self.rewinds or self.points[-1].step == self.steps[-1]:
            return None
        last = self.rewinds[-1]
        return last if last.step in self._stretches[-1] else None

    def at(self, step: int) -> list[MetricPoint]:
        """A step's last point in each stretch that reached it, oldest first."""
        return self._by_step.get(step, [])

    @functools.cached_property
    def _by_step(self) -> dict[int, list[MetricPoint]]:
        by_step = defaultdict(list)
        for stretch in self._stretches:
            for step, point in stretch.items():
                by_step[step].append(point)
        return by_step

    @functools.cached_property
    def seconds_per_step(self) -> float:
        """The usual pace of training; 0 if the points do not show one."""
        paces = [
            (later.time - earlier.time) / (later.step - earlier.step)
            for stretch in self._stretches
            for earlier, later in itertools.pairwise(stretch.values())
        ]
        return statistics.median_low(paces) if paces else 0.0

    @functools.cached_property
    def zero_is_doubtful(self) -> bool:
        """Whether the value at step 0 may be a baseline or a summary, and not a checkpoint's."""
        later = [step for step in self.steps if step > 0]
        off_schedule = len(later) > 1 and later[0] % stride(later) != 0
        return self._has_stepless or off_schedule


def _without_stepless(points: Sequence[MetricPoint]) -> list[MetricPoint]:
    """Drop what was logged without `step=` in mid-run or at the end: it lands on step 0."""
    lowest = min((point.step for point in points if point.step > 0), default=0)
    kept: list[MetricPoint] = []
    for _, group in itertools.groupby(enumerate(points), lambda pair: pair[1].step == 0):
        places, stretch = zip(*group, strict=True)
        after = places[-1] + 1
        starts_over = after < len(points) and points[after].step == lowest
        if stretch[0].step != 0 or not kept or kept[-1].step < 0 or starts_over:
            kept += stretch
    return kept


def _rising_stretches(points: Sequence[MetricPoint]) -> list[dict[int, MetricPoint]]:
    """Split the points wherever the step goes back. A stretch keeps its last point at each step."""
    pairs = list(itertools.pairwise(points))
    # Some loops log several values at every step, and step 0 may have a baseline too.
    repeats = {later for earlier, later in pairs if earlier.step == later.step != 0}
    is_habit = len(repeats) > max(1, len({point.step for point in points}) // 2)
    stretches = [{point.step: point for point in points[:1]}]
    for earlier, point in pairs:
        redone = point in repeats and not is_habit and point.value != earlier.value
        if point.step < earlier.step or redone:
            stretches.append({})
        stretches[-1][point.step] = point
    return stretches


T = TypeVar("T")


class Save(Protocol):
    """A checkpoint. Its counters and time may cost requests, so only a sample of them is read."""

    @property
    def step(self) -> int | None:
        """The number in its name."""

    @property
    def counts_batches(self) -> bool:
        """Whether its name labels that number as a step rather than an epoch."""

    @property
    def counters(self) -> Mapping[str, int]:
        """The counters in its header."""

    @property
    def saved_at(self) -> float | None:
        """When it was written, by the store's clock."""


@dataclass(frozen=True)
class Evidence:
    # In the order of their steps.
    saves: Sequence[Save]
    history: MetricHistory
    # Whether it ran to its end. If not, its last score or its last checkpoint may be missing.
    finished: bool
    # When it was last marked as ended, by the trainer's clock.
    ended_at: float | None = None

    @property
    def ended_at_highest_step(self) -> bool:
        return self.finished and self.history.open_rewind is None

    @property
    def period(self) -> float:
        """The usual seconds from one score to the next; 0 if their times do not show it."""
        return self.history.seconds_per_step * self.history.stride

    @property
    def saved_in_training(self) -> bool:
        """Whether the files' times lie among the scores', unlike an upload's before or after."""
        first_at = self.saves[0].saved_at if self.period else None
        if first_at is None or first_at >= self.history.points[-1].time - self.period / 2:
            return False
        return (self.saves[-1].saved_at or first_at) > self.history.points[0].time


def spread(items: Sequence[T], count: int) -> list[T]:
    """At most `count` of the items, evenly spaced, with the first and the last."""
    if len(items) <= count:
        return list(items)
    return [items[place * (len(items) - 1) // (count - 1)] for place in range(count)]

"""What is known of a run: its checkpoints, the history of one metric, and whether it finished."""

import bisect
import functools
import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

T = TypeVar("T")

# How many checkpoints are asked for their time. In a remote store, each takes a request.
TIME_SAMPLE = 8
# How far from its score a save may be, as a share of the time from one score to the next.
NEAR_SHARE = 1 / 3
# No save time is trusted more finely than this. A faster loop spends its time logging.
MIN_TIME_ERROR = 0.05
# HTTP and S3 drop the fraction of a second, so such a time stands for the middle of its second.
_HALF_A_SECOND = 0.5


class MetricPoint(NamedTuple):
    """One logged value."""

    step: int
    value: float
    # In seconds since 1970, by the trainer's clock.
    time: float


class Rewind(NamedTuple):
    """The point at which a metric went back to an earlier step, as it does after a resume."""

    step: int
    time: float
    # The highest step before it.
    from_step: int
    # Only this step has been logged since. That may be a corrected value rather than a resume.
    is_single_step: bool
    # The step had a value already. If not, the scores may only have come in another order.
    repeats: bool
    # It went back to the first step, so the checkpoints may or may not have gone back too.
    to_start: bool


class MetricHistory:
    """Everything that a run logged under one name.

    The points are split into segments: a new one begins wherever the step goes back.
    """

    def __init__(self, points: Iterable[MetricPoint]) -> None:
        # MLflow lists a value once more if it is linked to a model.
        distinct = {(point.time, point.step, str(point.value)): point for point in points}
        by_time = sorted(distinct.values(), key=lambda point: (point.time, point.step))
        self.points = _without_stepless(by_time)
        self.count = len(self.points)
        # The latest value at each step.
        self.values = {point.step: point.value for point in self.points}
        self.steps = sorted(self.values)
        self.stride = stride(self.steps)
        self._segments = _split_into_segments(self.points)
        self._has_stepless = len(self.points) < len(by_time)

    @functools.cached_property
    def rewinds(self) -> list[Rewind]:
        """Each time that the run went back. A single step counts only if nothing came after it."""
        rewinds, seen = [], set[int]()
        for before, segment in itertools.pairwise(self._segments):
            seen.update(before)
            first, *others = segment.values()
            if others:
                counts = self._is_training_again(first.step, others[0].step, seen, max(before))
            else:
                counts = segment is self._segments[-1]
            if counts:
                # Step 0 may be a baseline, which a restarted run need not log again.
                to_start = first.step <= max(self._first_step_after_zero, self._first_stride)
                repeats = first.step in seen
                rewinds.append(
                    Rewind(first.step, first.time, max(seen), not others, repeats, to_start)
                )
        return rewinds

    def _is_training_again(self, first: int, second: int, seen: set[int], reached: int) -> bool:
        """Whether a segment's first two steps show training, and not late or selected scores.

        `seen` has the steps of all earlier segments, and `reached` is where the last one ended.
        """
        if first in seen:
            following = self.steps[bisect.bisect_right(self.steps, first)]
            return second == following or (second <= reached and second not in seen)
        if second <= reached:
            return True
        # The steps are new, so they must keep to a schedule.
        interval = second - first
        if reached == self._first_step_after_zero:  # one earlier score shows no schedule
            return interval > 2
        return interval == self._first_stride and interval > 1

    @functools.cached_property
    def _first_step_after_zero(self) -> int:
        return next((step for step in self._segments[0] if step > 0), 0)

    @functools.cached_property
    def _first_stride(self) -> int:
        return stride(list(self._segments[0]))

    @property
    def open_rewind(self) -> Rewind | None:
        """The last rewind, if the run has not got back to its highest step since."""
        if not self.rewinds or self.points[-1].step == self.steps[-1]:
            return None
        last = self.rewinds[-1]
        return last if last.step in self._segments[-1] else None

    def at(self, step: int) -> list[MetricPoint]:
        """Return a step's last point in each segment that has the step, oldest first."""
        return self._by_step.get(step, [])

    @functools.cached_property
    def _by_step(self) -> dict[int, list[MetricPoint]]:
        by_step = defaultdict(list)
        for segment in self._segments:
            for step, point in segment.items():
                by_step[step].append(point)
        return by_step

    @functools.cached_property
    def seconds_per_step(self) -> float:
        """The usual pace of training, or 0 if the points do not show one."""
        paces = [
            (later.time - earlier.time) / (later.step - earlier.step)
            for segment in self._segments
            for earlier, later in itertools.pairwise(segment.values())
        ]
        return statistics.median_low(paces) if paces else 0.0

    @functools.cached_property
    def step_zero_is_unreliable(self) -> bool:
        """Whether the value at step 0 may be a baseline or a summary, and not a checkpoint's."""
        later = [step for step in self.steps if step > 0]
        is_off_schedule = len(later) > 1 and later[0] % stride(later) != 0
        return self._has_stepless or is_off_schedule


def _without_stepless(points: Sequence[MetricPoint]) -> list[MetricPoint]:
    """Drop what was logged without `step=` in mid-run or at the end, which lands on step 0."""
    lowest_step = min((point.step for point in points if point.step > 0), default=0)
    kept: list[MetricPoint] = []
    end = 0
    for is_at_zero, grouped in itertools.groupby(points, lambda point: point.step == 0):
        group = list(grouped)
        end += len(group)
        is_at_start = not kept or kept[-1].step < 0
        training_starts_over = end < len(points) and points[end].step == lowest_step
        if not is_at_zero or is_at_start or training_starts_over:
            kept += group
    return kept


def _split_into_segments(points: Sequence[MetricPoint]) -> list[dict[int, MetricPoint]]:
    """Split the points wherever the step goes back. A segment keeps its last point at each step."""
    pairs = list(itertools.pairwise(points))
    # Step 0 may have a baseline beside its score, so a second value there is no repeat.
    repeats = {later for earlier, later in pairs if earlier.step == later.step != 0}
    step_count = len({point.step for point in points})
    logs_most_steps_twice = len(repeats) > max(1, step_count // 2)
    segments = [{point.step: point for point in points[:1]}]
    for earlier, point in pairs:
        is_redone = point in repeats and point.value != earlier.value and not logs_most_steps_twice
        if point.step < earlier.step or is_redone:
            segments.append({})
        segments[-1][point.step] = point
    return segments


class Save(Protocol):
    """A checkpoint. Its counters and its time may cost requests, so only a sample is read."""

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
    """A run's checkpoints and one of its metrics."""

    # In the order of their steps.
    saves: Sequence[Save]
    history: MetricHistory
    # Whether it ran to its end. If not, its last score or its last checkpoint may be missing.
    finished: bool
    # When it was last marked as ended, by the trainer's clock.
    ended_at: float | None = None
    # The steps that the runs which it resumed have logged. Their files may still be there.
    replaced_steps: frozenset[int] = frozenset()

    @property
    def ended_at_highest_step(self) -> bool:
        return self.finished and self.history.open_rewind is None

    @property
    def period(self) -> float:
        """The usual seconds from one score to the next, or 0 if their times do not show it."""
        return self.history.seconds_per_step * self.history.stride

    @property
    def saved_in_training(self) -> bool:
        """Whether the files' times lie among the scores' times, unlike those of a later upload."""
        first_saved_at = self.saves[0].saved_at if self.period else None
        if first_saved_at is None:
            return False
        points = self.history.points
        if first_saved_at >= points[-1].time - self.period / 2:
            return False
        last_saved_at = self.saves[-1].saved_at or first_saved_at
        return last_saved_at > points[0].time


def time_error(saved_at: float) -> float:
    """Return how far `best_time` may be from the true time of a save."""
    return _HALF_A_SECOND if float(saved_at).is_integer() else MIN_TIME_ERROR


def best_time(saved_at: float) -> float:
    """Return the best estimate of when a file was saved, from its store's time for it."""
    return saved_at + _HALF_A_SECOND if float(saved_at).is_integer() else saved_at


def is_near(saved_at: float, point: MetricPoint, period: float) -> bool:
    """Whether a save is much nearer in time to this score than to one a period away."""
    return abs(best_time(saved_at) - point.time) + time_error(saved_at) <= NEAR_SHARE * period


def stride(steps: Sequence[int]) -> int:
    """Return the commonest distance between sorted steps, or 1 if there is only one step."""
    distances = Counter(later - earlier for earlier, later in itertools.pairwise(steps))
    return max(distances, key=lambda distance: (distances[distance], distance), default=1)


def even_sample(items: Sequence[T], count: int) -> list[T]:
    """Return at most `count` of the items, evenly spaced, with the first and the last."""
    if len(items) <= count:
        return list(items)
    return [items[index * (len(items) - 1) // (count - 1)] for index in range(count)]

"""What is known of a training: its saves, one metric, and whether it has finished."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from avgtasks.discovery.scores.history import MetricHistory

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

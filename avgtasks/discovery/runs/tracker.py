"""What discovery knows of an experiment tracker. `tracking/tracker.py` gets it from MLflow."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from avgtasks.discovery.scores.evidence import MetricHistory
from avgtasks.storage.source import Folder

# The statuses of a run that has not ended.
RUNNING_STATUSES = ("RUNNING", "SCHEDULED")


@dataclass(frozen=True, eq=False, kw_only=True)
class Run:
    """A training run. Its times are in seconds since 1970."""

    id: str
    name: str
    experiment_id: str
    parent_id: str | None
    status: str
    started_at: float
    # None while it has not ended.
    end_time: float | None
    artifact_uri: str
    params: Mapping[str, str]
    tags: Mapping[str, str]
    # The latest value of each metric.
    metrics: Mapping[str, float]
    # Returns the steps of those values. Few runs are asked, and it is slow for a page of them.
    metric_steps: Callable[[], Mapping[str, int]]
    # Likewise their times, in seconds since 1970.
    metric_times: Callable[[], Mapping[str, float]]
    # Returns the `step=` of each `log_model` call, by model id. It may take a request.
    model_steps: Callable[[], Mapping[str, int]]

    @property
    def is_running(self) -> bool:
        return self.status in RUNNING_STATUSES

    @property
    def ended_at(self) -> float:
        """When it ended. Infinite while it is going."""
        return self.end_time if self.end_time and not self.is_running else math.inf

    @property
    def title(self) -> str:
        """What a message calls it."""
        return f"run {self.id} ({self.name})"

    def placeholder_values(self) -> dict[str, str]:
        """Return what each placeholder in `source.paths` stands for. Blank ones are left out."""
        values = {"run_id": self.id, "run_name": self.name}
        values |= {f"params.{key}": value for key, value in self.params.items()}
        values |= {f"tags.{key}": value for key, value in self.tags.items()}
        return {name: text for name, text in values.items() if text.strip() and "\0" not in text}


class LinkedMetric(NamedTuple):
    """A metric's value that the tracker has linked to a logged model."""

    key: str
    value: float
    step: int
    timestamp: int


@dataclass(frozen=True)
class LoggedModel:
    id: str
    name: str
    status: str
    location: str
    metrics: Sequence[LinkedMetric]


class Tracker(Protocol):
    """Reads training runs. avgtasks' own result runs are never among them."""

    def run(self, run_id: str) -> Run: ...

    def newest_first(self, experiment: str, filter: str | None, *, lazily: bool) -> Iterator[Run]:
        """Yield an experiment's matching runs; `lazily` if the first few may do. Raise if none."""

    def neighbours(self, run: Run) -> list[Run]:
        """Return the latest runs of a run's experiment, as many as one request gives."""

    def children(self, run: Run) -> list[Run]:
        """Return the runs that are nested directly in a run, oldest first."""

    def history(self, run: Run, metric: str) -> MetricHistory: ...

    def logged_models(self, run: Run) -> list[LoggedModel]:
        """Return the models that a run logged, oldest first."""

    def folder(self, location: str, name: str) -> Folder:
        """Return the artifacts at a store's own address, under the URI that users know."""

    def pinned(self, uri: str) -> str:
        """Return a model's URI with its version's number in place of an alias."""

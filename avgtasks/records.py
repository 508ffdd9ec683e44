"""Small frozen records that pass between stages: URIs, digests and numbers, never tensors."""

from dataclasses import dataclass, field
from typing import Literal

Mode = Literal["min", "max"]


@dataclass(frozen=True)
class AveragedInput:
    path: str
    step: int | None
    weight: float


@dataclass(frozen=True)
class Averaged:
    """What `avgtasks.average` wrote. The inputs are oldest first."""

    output: str
    inputs: tuple[AveragedInput, ...]
    notices: tuple[str, ...]


@dataclass(frozen=True)
class Ref:
    """A checkpoint in MLflow."""

    uri: str
    run_id: str | None = None
    step: int | None = None
    metric: float | None = None
    weight: float = 0.0
    # A short name for reports.
    label: str = ""
    # Changes when the stored files do; None where the store cannot tell.
    stamp: str | None = None
    digest: str | None = None
    # Whether the format has checksums over the weights.
    verified: bool = False


@dataclass(frozen=True)
class Skipped:
    uri: str
    reason: str


@dataclass(frozen=True)
class Selection:
    """The chosen checkpoints, oldest first. There are none while `waiting` gives a reason."""

    checkpoints: tuple[Ref, ...] = ()
    skipped: tuple[Skipped, ...] = ()
    notices: tuple[str, ...] = ()
    waiting: str | None = None
    # The checkpoints that have a score but were not chosen, for the report's plot.
    others: tuple[Ref, ...] = ()


@dataclass(frozen=True)
class Candidate:
    """One mix of a search's checkpoints: a weight for each, most of them perhaps zero."""

    weights: tuple[float, ...]
    refreshed: bool = False
    label: str = field(default="", compare=False)


@dataclass(frozen=True)
class Trial:
    candidate: Candidate
    score: float


@dataclass(frozen=True)
class Average:
    """A result and its lineage. `key` is the same for the same inputs and settings."""

    key: str
    # Where the weights are: scratch space, then a logged model, then a registered version.
    uri: str
    selection: Selection
    best_input: Ref | None
    refreshed: bool = False
    trials: tuple[Trial, ...] = ()
    # Hashes of what is known to give this result, so that a rerun need not compute it.
    seen: tuple[str, ...] = ()
    flavor: str | None = None
    run_id: str | None = None
    version: int | None = None


@dataclass(frozen=True)
class Interval:
    """A paired bootstrap interval of the gain over the holder, or else over the best input."""

    low: float
    high: float
    confidence: float
    examples: int


@dataclass(frozen=True)
class Evaluation:
    """Scores from one evaluator. `holder` is None where there is none or it cannot be scored."""

    average: dict[str, float]
    best_input: dict[str, float] | None
    holder_version: int | None = None
    holder: dict[str, float] | None = None
    # Why the holder has no scores.
    problem: str | None = None
    interval: Interval | None = None

    @property
    def metrics(self) -> dict[str, float]:
        others = {"best_input/": self.best_input or {}, "holder/": self.holder or {}}
        named = {who + key: value for who, own in others.items() for key, value in own.items()}
        return self.average | named


@dataclass(frozen=True)
class Version:
    name: str
    version: int
    created: bool
    run_id: str | None

    @property
    def uri(self) -> str:
        return f"models:/{self.name}/{self.version}"


@dataclass(frozen=True)
class Verdict:
    promoted: bool
    reason: str
    # False where the same question may get another answer later.
    final: bool = True
    # No verdict yet: it takes fresh scores (the alias may have moved), or a person's approval.
    needs: Literal["scores", "approval"] | None = None
    # An earlier run gave this verdict, and nothing was done now.
    repeated: bool = False
    # The report as Markdown, and as a few lines of plain text.
    report: str = ""
    summary: str = ""


@dataclass(frozen=True)
class Outcome:
    """What one run of the flow did. `version` is None when there was nothing to average yet."""

    name: str
    version: int | None
    created: bool
    promoted: bool
    reason: str
    run_id: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    summary: str = ""

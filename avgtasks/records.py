"""Small frozen records that pass between stages: URIs, digests and numbers, never tensors.

Their fields are public, or are stored by name in each version's lineage file. So a field cannot be
renamed, and a new one needs a default.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self

from avgtasks.redaction import redact
from avgtasks.settings.merge import PLAIN, Merge


@dataclass(frozen=True)
class AveragedInput:
    """One checkpoint of a result, as `avgtasks.average` reports it."""

    path: str
    step: int | None
    weight: float


@dataclass(frozen=True)
class Skipped:
    """A file or folder that was found and left out, and why."""

    uri: str
    reason: str


@dataclass(frozen=True)
class ScoredCandidate:
    """A mix that a search has scored, as `avgtasks.average` reports it."""

    name: str
    # How many checkpoints are in it.
    checkpoints: int
    score: float
    # Whether it is the result. With `best` and no search, whether it is a part of the result.
    chosen: bool
    # All that the evaluator gave it, `score` included.
    metrics: dict[str, float] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Merged:
    """The base and the settings of a merge. A parameter that its method does not take is None."""

    base: str
    method: str
    scale: float | None
    density: float | None
    seed: int | None

    def describe(self, *, before_search: bool = False) -> str:
        """Return one line with the base, and the settings unless a search will choose them."""
        settings = Merge(self.method, self.scale, self.density, self.seed).describe()
        shown = "the search tries its settings" if before_search else settings
        return f"Base: {self.base} ({shown})"


@dataclass(frozen=True)
class Averaged:
    """What `avgtasks.average` wrote, or would write. The inputs are oldest first."""

    # The path that was written, or None if the result is in `state_dict`.
    output: str | None
    inputs: tuple[AveragedInput, ...]
    notices: tuple[str, ...]
    skipped: tuple[Skipped, ...] = ()
    # Sentences that say what gave the order, and whether headers and save times agree with it.
    evidence: tuple[str, ...] = ()
    # What an evaluator scored: the chosen first, and then the others from best to worst.
    candidates: tuple[ScoredCandidate, ...] = ()
    # The settings that were given or found, if there is a base.
    merge: Merged | None = None
    # The result itself, where there is no output to hold it.
    state_dict: dict[str, Any] | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class CurvePoint:
    """The score of the mean of the last `window` saves up to a step. Window 1 is a save alone."""

    step: int
    window: int
    score: float


@dataclass(frozen=True)
class Followed:
    """What is known of a followed training. The points include those that earlier calls scored."""

    points: tuple[CurvePoint, ...]
    # The name of the score, and the paths of the copies, oldest first.
    metric: str
    kept: tuple[str, ...]
    notices: tuple[str, ...]


@dataclass(frozen=True)
class Ref:
    """A reference to a checkpoint, in MLflow or at a path."""

    uri: str
    run_id: str | None = None
    step: int | None = None
    # Its score: the logged value of `select.metric`, or the evaluator's after a rescoring.
    metric: float | None = None
    # Its share of a mean, or its weight in another merge. With zero, only a layer can use it.
    weight: float = 0.0
    # A short name for reports.
    label: str = ""
    # The version of its files, which changes when they do. None if the store cannot tell.
    stamp: str | None = None
    # The hash of its weights, once they have been read.
    digest: str | None = None
    # Whether the format has checksums over the weights.
    verified: bool = False
    # The training that it comes from, where `run_id` does not say: a folder, or the first of
    # several runs that resumed each other.
    training: str | None = None
    # Like `stamp`, but the same on every mount of a disk. Only paths on disk have one.
    signature: str | None = None
    # The settings that scale an adapter's update, which its digest does not cover.
    scaling: str | None = None
    # The paths in its folder that are left out: exported copies that only some inputs hold.
    without: tuple[str, ...] = ()

    @property
    def origin(self) -> str | None:
        """The name of the training that it comes from, or None if that is unknown."""
        return self.training or self.run_id

    def shares_step_with(self, other: "Ref") -> bool:
        """Whether two checkpoints have the same step, and may come from the same training."""
        are_of_two_trainings = self.origin and other.origin and self.origin != other.origin
        return self.step is not None and self.step == other.step and not are_of_two_trainings


def from_one_training(refs: Sequence[Ref]) -> bool:
    """Whether a lister has found that these checkpoints all come from one training."""
    return len({ref.origin for ref in refs}) == 1 and refs[0].origin is not None


@dataclass(frozen=True)
class ConsideredRun:
    """A training run that a source led to, whether or not its checkpoints were taken."""

    run_id: str
    name: str
    # Why it was ignored; None if its checkpoints were taken.
    ignored: str | None = None


@dataclass(frozen=True)
class Selection:
    """The chosen checkpoints, oldest first. There are none while `waiting` gives a reason."""

    checkpoints: tuple[Ref, ...] = ()
    skipped: tuple[Skipped, ...] = ()
    notices: tuple[str, ...] = ()
    waiting: str | None = None
    # The checkpoints that have a score but were not chosen, for the report's plot.
    others: tuple[Ref, ...] = ()
    # Sentences that say what gave the order, and whether headers and save times agree with it.
    evidence: tuple[str, ...] = ()
    runs: tuple[ConsideredRun, ...] = ()
    # The model that the checkpoints were fine-tuned from, if one was given.
    base: Ref | None = None
    # The user's merge, with each layer's weights oldest first. After a search, the winner's.
    merge: Merge = PLAIN
    # The name and the logged value of each placeholder in `model.args`.
    run_values: tuple[tuple[str, str], ...] = ()
    # A hash of the newest checkpoint's and the base's configs and tokenizers, if they have any.
    small_files: str | None = None

    @property
    def used(self) -> list[Ref]:
        """The checkpoints that the result is made of."""
        used_by_layers = {
            position
            for weights in self.merge.numbered_layers
            for position, weight in enumerate(weights)
            if weight
        }
        return [
            ref
            for position, ref in enumerate(self.checkpoints)
            if ref.weight or position in used_by_layers
        ]

    @property
    def with_base(self) -> tuple[Ref, ...]:
        """The checkpoints, and then the base if there is one."""
        return (*self.checkpoints, self.base) if self.base else self.checkpoints

    @property
    def merged(self) -> Merged | None:
        """The base and the settings in effect, as a user sees them. None without a base."""
        if self.base is None:
            return None
        merge = self.merge.canonical()
        return Merged(self.base.uri, merge.method, merge.value("scale"), merge.density, merge.seed)

    def map_refs(self, change: Callable[[Ref], Ref]) -> Self:
        """Return the selection with each checkpoint, and the base, passed through a function."""
        changed = tuple(map(change, self.checkpoints))
        return replace(self, checkpoints=changed, base=self.base and change(self.base))

    def with_checkpoints(self, checkpoints: Iterable[Ref]) -> Self:
        return replace(self, checkpoints=tuple(checkpoints))

    def only_used(self) -> Self:
        """Return the selection without the checkpoints that add nothing to the result."""
        return self.with_checkpoints(self.used)

    def as_mix(self, mix: "Mix") -> Self:
        """Return the selection with a mix's weights and merge."""
        pairs = zip(self.checkpoints, mix.amounts, strict=True)
        refs = tuple(replace(ref, weight=weight) for ref, weight in pairs)
        return replace(self, checkpoints=refs, merge=mix.merge)

    def as_plain_mean(self) -> Self:
        """Return the selection with equal weights, whatever its merge's settings."""
        return self.as_mix(Mix(PLAIN.amounts("uniform", len(self.checkpoints))))

    def with_evidence(self, *sentences: str) -> Self:
        return replace(self, evidence=tuple(dict.fromkeys((*self.evidence, *sentences))))

    def with_notices(self, *notices: str) -> Self:
        """Return the selection with these notices added, each once and without secrets."""
        return replace(self, notices=tuple(dict.fromkeys((*self.notices, *map(redact, notices)))))


@dataclass(frozen=True)
class Mix:
    """A candidate of a search: a weight for each checkpoint, often zero, and how to merge them."""

    weights: tuple[float, ...]
    # Whether BatchNorm's statistics are computed again after averaging.
    refreshed: bool = False
    label: str = field(default="", compare=False)
    merge: Merge = PLAIN

    @property
    def name(self) -> str:
        """The name that reports show."""
        name = self.label if self.merge.is_plain else f"{self.label}, {self.merge.describe()}"
        ending = ", BatchNorm refreshed"
        # The labels that the first release stored already end in it.
        return name + ending if self.refreshed and ending not in name else name

    @property
    def amounts(self) -> tuple[float, ...]:
        """The weights as the method uses them. Except for a mean, the nonzero ones average 1."""
        if self.merge.method == "mean":
            return self.weights
        largest, count = max(self.weights), len(self.members)
        relative = [weight / largest for weight in self.weights]
        total = math.fsum(relative)
        return tuple(weight * count / total for weight in relative)

    @property
    def members(self) -> list[int]:
        """The positions of the checkpoints that are in it."""
        return [position for position, weight in enumerate(self.weights) if weight]

    @property
    def single(self) -> int | None:
        """The position of its checkpoint, if it is just one checkpoint as it was saved."""
        is_as_saved = len(self.members) == 1 and not self.refreshed and self.merge.is_plain
        return self.members[0] if is_as_saved else None


@dataclass(frozen=True)
class Trial:
    """A mix and the scores that the evaluator gave it. `score` is the one that counts."""

    candidate: Mix
    score: float
    metrics: dict[str, float] = field(default_factory=dict, compare=False)
    breaks_a_guard: bool = False


def single_scores(trials: Iterable[Trial]) -> dict[int, float]:
    """Return the score of each checkpoint that was tried alone, by its position."""
    return {t.candidate.single: t.score for t in trials if t.candidate.single is not None}


@dataclass(frozen=True)
class Version:
    """A version of a registered model. `created` says whether this run made it."""

    name: str
    version: int
    created: bool
    run_id: str | None

    @property
    def uri(self) -> str:
        return f"models:/{self.name}/{self.version}"


@dataclass(frozen=True)
class Build:
    """One export of a result. A result has several if its model's behaviour has changed."""

    # The form that the model is stored in.
    flavor: str
    # A hash that exports with the same weights and scores share. The first release had none.
    id: str | None = None
    # The hash of the result's tensors, whatever their names.
    weights: str | None = None


@dataclass(frozen=True, kw_only=True)
class Average:
    """A result and how it was made. Each subclass is one place where its weights can be."""

    # What `load_weights` takes. It follows from the place.
    uri: str = field(init=False)
    # The hash of the inputs' weights and of the settings.
    key: str
    selection: Selection
    # The checkpoint with the best score so far. If none has one, the gate scores them all.
    best_input: Ref | None
    # Whether BatchNorm's statistics were computed again after averaging.
    refreshed: bool = False
    # The candidates that a search scored.
    trials: tuple[Trial, ...] = ()
    # Cache keys: hashes of files and settings that are known to give this result. A later
    # run with one of these keys finds the version, and computes nothing.
    cache_keys: tuple[str, ...] = ()
    # Where it was averaged, such as "cpu". None in what the first release made.
    device: str | None = None

    @property
    def winner(self) -> Trial | None:
        """The search's candidate that became the result, if there was a search."""
        weights = tuple(ref.weight for ref in self.selection.checkpoints)
        for trial in self.trials:
            mix = trial.candidate
            if (mix.amounts, mix.merge, mix.refreshed) == (
                weights,
                self.selection.merge,
                self.refreshed,
            ):
                return trial
        return None

    def uploaded(self, model_id: str, run_id: str, build: "Build") -> "UploadedAverage":
        """Return this result as the logged model that it was uploaded to."""
        return UploadedAverage(model_id=model_id, run_id=run_id, build=build, **self._lineage())

    def registered(self, version: Version) -> "RegisteredAverage":
        """Return this result as the version that it was registered as."""
        return RegisteredAverage(version=version, **self._lineage())

    def _lineage(self) -> dict[str, Any]:
        return {
            shared.name: getattr(self, shared.name) for shared in fields(Average) if shared.init
        }


@dataclass(frozen=True, kw_only=True)
class ScratchAverage(Average):
    """A result in this process's scratch space."""

    path: str
    # Whether it is to be exported and compared again, whatever is known of it.
    forced: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "uri", self.path)


@dataclass(frozen=True, kw_only=True)
class UploadedAverage(Average):
    """A result that MLflow holds as a logged model, not registered yet."""

    model_id: str
    run_id: str
    build: Build

    def __post_init__(self) -> None:
        object.__setattr__(self, "uri", f"models:/{self.model_id}")


@dataclass(frozen=True, kw_only=True)
class RegisteredAverage(Average):
    """A version in the registry. One that another tool made has no key and no inputs."""

    version: Version
    # Whether this run has measured that today's code still makes this model of its weights.
    is_rechecked: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "uri", self.version.uri)


@dataclass(frozen=True)
class Interval:
    """A paired bootstrap interval of the gain over the holder, or else over the best input."""

    low: float
    high: float
    confidence: float
    examples: int


# What comes before the names of an evaluation's scores that are not the version's own.
SCORE_PREFIXES = "network/", "best_input/", "base/", "holder/"


@dataclass(frozen=True)
class Evaluation:
    """The scores that one evaluator gave the average, its best input and the holder.

    The holder is the version that has the alias now. `holder` is None if there is no such version,
    or if it cannot be scored.
    """

    average: dict[str, float]
    best_input: dict[str, float] | None
    holder_version: int | None = None
    holder: dict[str, float] | None = None
    # Why no score can count, such as that the holder has none. Any later lines give the remedy.
    problem: str | None = None
    interval: Interval | None = None
    # The model that `average` has the scores of: a build's id or a version's URI.
    subject: str = ""
    # For each of "average", "best_input" and "holder", the form in which it was scored, such as
    # "its stored model (pt2)".
    basis: dict[str, str] = field(default_factory=dict)
    # Why the average must not be promoted, whatever its scores.
    flaw: str | None = None
    device: str | None = None
    # Whether `subject` is a version, and has the scores that it was last judged on.
    is_as_on_record: bool = False
    # The average's main score by the evaluator that chose it, if one did.
    search_score: float | None = None
    # With `promote.served`, which gives `average` and `holder`: the scores of the average's bare
    # network, by the evaluator that also gives `best_input`.
    network: dict[str, float] | None = None
    # How many examples `average` is from, if the evaluator says.
    examples: int | None = None
    # The holder's main score when it was last judged.
    holder_on_record: float | None = None
    # How the requests and answers differ from the holder's, in a few words for each difference.
    interface_changes: tuple[str, ...] = ()
    # Which checkpoint `best_input` has the scores of.
    best_input_label: str | None = None
    # Whether there is no best input because each of them breaks a guard.
    inputs_break_guards: bool = False
    # The scores of a merge's base.
    base: dict[str, float] | None = None

    @property
    def metrics(self) -> dict[str, float]:
        """Every score, with the others' under a prefix each, such as `holder/`."""
        metrics = dict(self.average)
        others = self.network, self.best_input, self.base, self.holder
        for prefix, scores in zip(SCORE_PREFIXES, others, strict=True):
            metrics |= {prefix + name: score for name, score in (scores or {}).items()}
        return metrics


@dataclass(frozen=True)
class Verdict:
    """Whether a version was given the alias, and why."""

    promoted: bool
    reason: str
    # False if it is blocked, as when the holder could not be scored. The next run tries again.
    final: bool = True
    # Set if there is no verdict yet: it takes fresh scores (the alias may have moved), or approval.
    needs: Literal["scores", "approval"] | None = None
    # Whether an earlier run gave this verdict, so that nothing was done now.
    repeated: bool = False
    # The report as Markdown, and as a few lines of plain text.
    report: str = ""
    summary: str = ""

    def outcome(self, alias: str | None) -> "OutcomeName":
        """Return the verdict in one word. `alias` is None if the recipe has no gate."""
        if not self.final:
            return "blocked"
        if self.needs:
            return "waiting"
        if self.repeated:
            return "unchanged"
        if alias is None:
            return "registered"
        return "promoted" if self.promoted else "lost"


OutcomeName = Literal[
    "promoted", "lost", "blocked", "waiting", "registered", "unchanged", "nothing_yet"
]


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
    outcome: OutcomeName = "nothing_yet"
    # The alias that the outcome is about. Under `promote.then`, it may be the second.
    alias: str | None = None
    # Whether the version has the alias now. Unlike `promoted`, it stays true on a retry.
    holds_alias: bool = False

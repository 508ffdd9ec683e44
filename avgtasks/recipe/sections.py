"""The sections of a recipe, each with the rules among its own keys.

docs/recipe.md explains every key. `pipeline/identity.py` hashes these sections by the names of
their fields and leaves out their defaults, so changing either makes every stored result look new.
"""

import dataclasses
import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from avgtasks import storage
from avgtasks.recipe.fields import (
    ANY_CASE,
    Alias,
    Amount,
    Arguments,
    Command,
    Count,
    Device,
    Duration,
    Function,
    ModelName,
    ModelUris,
    Paths,
    RunIds,
    Seconds,
    Section,
    StepFormat,
    Steps,
    Tags,
    Text,
    Texts,
    Uri,
    Weights,
    Windows,
    as_validation,
)
from avgtasks.settings.evaluation import USUAL_BUDGET, Mode, SearchMethod, required_mode, usual_mode
from avgtasks.settings.job import Rules, Settings
from avgtasks.settings.merge import Layer
from avgtasks.settings.options import Dtype, Integers, Keys, Options
from avgtasks.settings.sources import SourceSettings


class SourceSection(Section):
    """Where the checkpoints are: at paths, in runs, in an experiment or in registered versions."""

    runs: RunIds = ()
    experiment: Text | None = None
    filter: str | None = None
    models: ModelUris = ()
    pattern: Text | None = None
    step_format: StepFormat | None = None
    paths: Paths = ()
    relative_to: Text | None = None
    resumed: bool = False

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        kinds_given = [kind for kind in (self.runs, self.experiment, self.models) if kind]
        is_empty = not (kinds_given or self.paths)
        if len(kinds_given) > 1 or is_empty:
            raise ValueError(
                "give exactly one of runs, experiment and models; or paths, alone or beside runs "
                "or experiment."
            )
        if self.filter and not self.experiment:
            raise ValueError("filter goes with experiment; remove it, or name an experiment.")
        if self.pattern and self.models:
            raise ValueError("pattern chooses among a run's checkpoints; remove it.")
        if self.step_format and self.models:
            raise ValueError("versions are taken in the order given; remove step_format.")
        if self.models and (self.paths or self.resumed):
            raise ValueError("models goes with neither paths nor resumed; remove one of them.")
        if self.relative_to and not self.paths:
            raise ValueError("relative_to goes with paths; remove it, or give paths.")
        if (placeholders := self.settings.placeholders) and not self.settings.has_runs:
            raise ValueError(f"{{{placeholders[0]}}} in paths needs a run; add runs or experiment.")
        return self

    @property
    def settings(self) -> SourceSettings:
        return SourceSettings(**self.model_dump())

    def for_run(self, run_id: str) -> Self:
        """Return the source pointed at a run that has just finished.

        With `resumed`, the run joins the earlier runs instead of replacing them.
        """
        if self.resumed and self.experiment:
            return self
        runs = tuple(dict.fromkeys((*self.runs, run_id))) if self.resumed else (run_id,)
        return self.model_copy(
            update={"runs": runs, "experiment": None, "filter": None, "models": ()}
        )

    def with_paths_from(self, folder: Path) -> Self:
        """Return the source with its relative paths starting at a recipe's folder."""
        if all(map(storage.is_absolute, self.paths)):
            return self
        start = (self.relative_to or ".").replace("\\", "/")
        if not storage.is_absolute(start):
            start = os.path.normpath(folder / start)
        return self.model_copy(update={"relative_to": start})


DeviceMap = Literal["auto", "balanced", "balanced_low_0", "sequential"]


class Select(Section):
    """Which checkpoints to use. By default, all of them."""

    best: Count | None = None
    last: Count | None = None
    steps: Steps | None = None
    every: Count | None = None
    per_run: Count | None = None
    metric: Text | None = None
    mode: Annotated[Mode | None, ANY_CASE] = None
    step_offset: int | None = None
    rescore: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        with as_validation():
            self.rules()
        return self

    def rules(self) -> Rules:
        return Rules(**self.model_dump())


class LayerSection(Section):
    """Other settings for the tensors whose names fit a glob."""

    match: Text
    weights: Weights | None = None
    scale: float | None = None
    density: float | None = None


class AverageSection(Section):
    """How to combine the checkpoints, and whether to search for the best combination."""

    weights: Weights = "uniform"
    dtype: Annotated[Dtype, ANY_CASE] = "same"
    section: Text | None = None
    integers: Annotated[Integers | None, ANY_CASE] = None
    # A pydantic model with an attribute called `keys` breaks dict(model), which Prefect calls.
    matching: Annotated[Keys, ANY_CASE] = Field(default="strict", alias="keys")
    device: Device = "auto"
    search: Annotated[SearchMethod, ANY_CASE] = "none"
    budget: Count = USUAL_BUDGET
    refresh_batchnorm: Function | None = None
    like: Uri | None = None
    base: Uri | None = None
    # None is `mean`, unless a search finds a better one.
    method: Annotated[Text | None, ANY_CASE] = None
    scale: float | None = None
    density: float | None = None
    seed: int | None = None
    layers: Annotated[tuple[LayerSection, ...], BeforeValidator(lambda value: value or ())] = ()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        with as_validation():
            self.settings()
        return self

    def settings(self) -> Settings:
        """Return the settings that this section gives. The others have their defaults."""
        settings = Settings.of(
            weights=self.weights,
            options=self.options,
            base=self.base,
            method=self.method,
            scale=self.scale,
            density=self.density,
            seed=self.seed,
            layers=tuple(Layer(**layer.model_dump()) for layer in self.layers),
            search=self.search,
            budget=self.budget,
        )
        return dataclasses.replace(settings, refresh_batchnorm=self.refresh_batchnorm)

    def with_paths_from(self, folder: Path) -> Self:
        """Return the section with a relative `base` or `like` starting at a recipe's folder."""
        paths = {
            key: os.path.normpath(folder / path.replace("\\", "/"))
            for key, path in (("base", self.base), ("like", self.like))
            if path and not storage.is_absolute(path)
        }
        return self.model_copy(update=paths)

    @property
    def options(self) -> Options:
        """The keys that the engine reads."""
        return Options(
            self.dtype, self.section, self.integers, self.matching, self.device, self.like
        )


class Model(Section):
    """How to build the network that the weights belong to."""

    factory: Function | None = None
    args: Arguments = Field(default={})
    example: Function | None = None
    device_map: Annotated[DeviceMap | None, ANY_CASE] = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.device_map and self.factory:
            raise ValueError("a factory spreads its own model; give device_map to it, in args.")
        if self.args and not self.factory:
            raise ValueError("args are the factory's; add factory, or remove them.")
        return self


class Register(Section):
    """Where the result goes in MLflow, and in which form."""

    name: ModelName
    experiment: Text = "avgtasks"
    package: Function | None = None
    task: Annotated[Literal["llm/v1/chat", "llm/v1/completions"] | None, ANY_CASE] = None
    tags: Tags = Field(default={})

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.task and self.package:
            raise ValueError("package decides how the model is served; remove task.")
        return self


class Follow(Section):
    """Where to keep copies of a running training's saves, and which windows of them to score."""

    keep: Uri
    windows: Windows

    @model_validator(mode="after")
    def _on_a_disk(self) -> Self:
        if storage.scheme_of(self.keep):
            raise ValueError("keep is a URI; give a folder on a disk.")
        return self

    def with_paths_from(self, folder: Path) -> Self:
        """Return the section with a relative `keep` starting at a recipe's folder."""
        path = (
            self.keep if storage.is_absolute(self.keep) else folder / self.keep.replace("\\", "/")
        )
        return self.model_copy(update={"keep": os.path.normpath(path)})


class Harness(Section):
    """Which of lm-evaluation-harness's tasks to run, and how."""

    tasks: Texts
    include_path: Text | None = None
    limit: Count | None = None
    num_fewshot: Annotated[int, Field(ge=0)] | None = None
    batch_size: Count = 1
    apply_chat_template: bool = False
    tokenizer: Text | None = None


class EvaluatorKeys(Section):
    """The keys that name an evaluator, which `evaluate` and `promote` share."""

    function: Function | None = None
    args: Arguments = Field(default={})
    command: Command | None = None
    timeout: Seconds | None = None
    lm_eval: Harness | None = None

    @property
    def has_evaluator(self) -> bool:
        return bool(self.function or self.command or self.lm_eval)

    @model_validator(mode="after")
    def _one_evaluator(self) -> Self:
        evaluators = [each for each in (self.function, self.command, self.lm_eval) if each]
        if len(evaluators) > 1:
            raise ValueError("give only one of function, command and lm_eval.")
        served = getattr(self, "served", None)  # only `promote` has it
        if self.args and not (self.function or served):
            section = type(self).__name__.lower()
            raise ValueError(f"args are for {section}.function; add it, or remove them.")
        if self.timeout and not self.command:
            raise ValueError("timeout is for a command; add one, or remove it.")
        return self


class Evaluate(EvaluatorKeys):
    """How to score a model, and which score counts."""

    metric: Text
    mode: Annotated[Mode | None, ANY_CASE] = None
    recheck: Duration | None = None

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if not self.has_evaluator:
            raise ValueError("one of function, command and lm_eval is required; add it.")
        with as_validation():
            required_mode(self.metric, self.mode)
        return self

    @property
    def direction(self) -> Mode:
        """Whether the metric should be low or high."""
        return required_mode(self.metric, self.mode)


class Guard(Section):
    """How far another metric may move from the score of the version that has the alias."""

    max_drop: Amount | None = None
    max_rise: Amount | None = None

    @model_validator(mode="after")
    def _bounds_something(self) -> Self:
        if self.max_drop is None and self.max_rise is None:
            raise ValueError("give max_drop or max_rise.")
        return self


def _expand_guards(guards: Any) -> Any:
    """Give every guard its long form."""
    if not isinstance(guards, dict):
        return guards or {}
    return {metric: _expand_guard(str(metric), bound) for metric, bound in guards.items()}


def _expand_guard(metric: str, bound: Any) -> Any:
    """Turn a bare number, which is how much worse a metric may get, into a bound."""
    if isinstance(bound, dict | Guard):
        return bound
    if (mode := usual_mode(metric)) is None:
        raise ValueError(f"say which way {metric!r} must not move, with max_drop or max_rise.")
    return {"max_rise" if mode == "min" else "max_drop": bound}


class Then(Section):
    """The alias that a version moves on to, once it has held the first one for long enough."""

    alias: Alias
    after: Duration = "0"
    approval: bool = False


class Promote(EvaluatorKeys):
    """Which alias to move, and what the average must show first."""

    alias: Alias = "champion"
    min_gain: Amount = 0.0
    confidence: Annotated[float, Field(ge=0.5, le=0.999)] | None = None
    guards: Annotated[dict[str, Guard], BeforeValidator(_expand_guards)] = Field(default={})
    approval: bool = False
    served: Function | None = None
    then: Then | None = None

    @model_validator(mode="after")
    def _two_aliases(self) -> Self:
        if self.then and self.then.alias == self.alias:
            raise ValueError(f"then.alias is {self.alias} too; name the alias that comes next.")
        return self

    def for_alias(self, alias: str) -> Self:
        """Return the same gate for another alias, with `then`'s approval if that names it."""
        approval = self.then.approval if self.then and self.then.alias == alias else self.approval
        return self.model_copy(update={"alias": alias, "approval": approval, "then": None})

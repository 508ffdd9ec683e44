"""The sections of a recipe, each with the rules among its own keys."""

from typing import Literal, Self

from pydantic import Field, model_validator

from avgtasks.direction import required_mode
from avgtasks.options import Dtype, Integers, Keys, Options
from avgtasks.recipe.fields import (
    Arguments,
    Count,
    Device,
    Function,
    ModelName,
    ModelUris,
    RunIds,
    Section,
    StepFormat,
    Steps,
    Text,
    Weights,
)
from avgtasks.records import USUAL_BUDGET, Mode, SearchMethod


class Source(Section):
    """Where the checkpoints are: in runs, in an experiment or in registered versions."""

    runs: RunIds = ()
    experiment: Text | None = None
    filter: str | None = None
    models: ModelUris = ()
    pattern: Text | None = None
    step_format: StepFormat | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        given = [kind for kind in (self.runs, self.experiment, self.models) if kind]
        if len(given) != 1:
            raise ValueError("give exactly one of runs, experiment and models.")
        if self.filter and not self.experiment:
            raise ValueError("filter goes with experiment; remove it, or name an experiment.")
        if self.pattern and self.models:
            raise ValueError("pattern chooses among a run's checkpoints; remove it.")
        if self.step_format and self.models:
            raise ValueError("versions are taken in the order given; remove step_format.")
        return self


class Select(Section):
    """Which checkpoints to use; by default, all of them."""

    best: Count | None = None
    last: Count | None = None
    steps: Steps | None = None
    every: Count | None = None
    per_run: Count | None = None
    metric: Text | None = None
    mode: Mode | None = None
    step_offset: int | None = None
    rescore: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.best and self.last:
            raise ValueError("give best or last, not both.")
        if self.rescore and (self.metric or self.mode or self.step_offset is not None):
            raise ValueError(
                "rescore ranks by evaluate.metric; remove metric, mode and step_offset."
            )
        if self.metric:
            required_mode(self.metric, self.mode)
        elif not self.rescore and (self.best or self.mode or self.step_offset is not None):
            raise ValueError("name the logged metric to rank by, or set rescore: true.")
        return self

    @property
    def direction(self) -> Mode | None:
        """Whether the logged metric should be low or high; None without a metric."""
        return required_mode(self.metric, self.mode) if self.metric else None


class AverageSection(Section):
    """How to combine the checkpoints, and whether to search for the best combination."""

    weights: Weights = "uniform"
    dtype: Dtype = "same"
    section: Text | None = None
    integers: Integers | None = None
    # A model with an attribute called `keys` breaks dict(model), which Prefect calls.
    matching: Keys = Field(default="strict", alias="keys")
    device: Device = "auto"
    search: SearchMethod = "none"
    budget: Count = USUAL_BUDGET
    refresh_batchnorm: Function | None = None

    @model_validator(mode="after")
    def _search_chooses_weights(self) -> Self:
        if self.search != "none" and self.weights != "uniform":
            raise ValueError("a search chooses the weights; remove weights or search.")
        return self

    @property
    def options(self) -> Options:
        """The keys that the engine reads."""
        return Options(self.dtype, self.section, self.integers, self.matching, self.device)


class Model(Section):
    """How to build the network that the weights belong to."""

    factory: Function | None = None
    args: Arguments = Field(default={})
    example: Function | None = None
    device_map: Literal["auto", "balanced", "balanced_low_0", "sequential"] | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.device_map and self.factory:
            raise ValueError("a factory spreads its own model; give device_map to it, in args.")
        if self.args and not self.factory:
            raise ValueError("args are the factory's; add factory, or remove them.")
        return self


class Register(Section):
    """Where the result goes in MLflow."""

    name: ModelName
    experiment: Text = "avgtasks"

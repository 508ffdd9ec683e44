"""The sections of a recipe, each with the rules among its own keys."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from avgtasks.options import Dtype, Integers, Keys, Options
from avgtasks.recipe.direction import required_mode, usual_mode
from avgtasks.recipe.fields import (
    Alias,
    Amount,
    Arguments,
    Count,
    Device,
    Function,
    ModelName,
    Section,
    Steps,
    Text,
    Weights,
)
from avgtasks.records import Mode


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
    search: Literal["none", "window", "greedy", "auto"] = "none"
    budget: Count = 100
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


class Evaluate(Section):
    """How to score a model, and which score counts."""

    function: Function
    args: Arguments = Field(default={})
    metric: Text
    mode: Mode | None = None

    @model_validator(mode="after")
    def _has_direction(self) -> Self:
        required_mode(self.metric, self.mode)
        return self

    @property
    def direction(self) -> Mode:
        """Whether the metric should be low or high."""
        return required_mode(self.metric, self.mode)


class Register(Section):
    """Where the result goes in MLflow."""

    name: ModelName
    experiment: Text = "avgtasks"


class Guard(Section):
    """How far another metric may move from that of the alias's holder."""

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


class Promote(Section):
    """Which alias to move, and what the average must show first."""

    alias: Alias = "champion"
    function: Function | None = None
    args: Arguments = Field(default={})
    min_gain: Amount = 0.0
    confidence: Annotated[float, Field(ge=0.5, le=0.999)] | None = None
    guards: Annotated[dict[str, Guard], BeforeValidator(_expand_guards)] = Field(default={})
    approval: bool = False

    @model_validator(mode="after")
    def _args_need_function(self) -> Self:
        if self.args and not self.function:
            raise ValueError("args are for promote.function; add it, or remove them.")
        return self

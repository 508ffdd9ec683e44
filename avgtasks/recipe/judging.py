"""The sections that say how a model is scored, and what it takes to move an alias."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from avgtasks.recipe.fields import (
    ANY_CASE,
    Alias,
    Amount,
    Arguments,
    Command,
    Count,
    Function,
    Seconds,
    Section,
    Text,
    Texts,
    as_validation,
)
from avgtasks.settings.evaluation import Mode, required_mode, usual_mode


class Harness(Section):
    """Which of lm-evaluation-harness's tasks to run, and how."""

    tasks: Texts
    include_path: Text | None = None
    limit: Count | None = None
    num_fewshot: Annotated[int, Field(ge=0)] | None = None
    batch_size: Count = 1
    apply_chat_template: bool = False
    tokenizer: Text | None = None


class NamesEvaluator(Section):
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
        if sum(map(bool, (self.function, self.command, self.lm_eval))) > 1:
            raise ValueError("give only one of function, command and lm_eval.")
        if self.args and not self.function:
            section = type(self).__name__.lower()
            raise ValueError(f"args are for {section}.function; add it, or remove them.")
        if self.timeout and not self.command:
            raise ValueError("timeout is for a command; add one, or remove it.")
        return self


class Evaluate(NamesEvaluator):
    """How to score a model, and which score counts."""

    metric: Text
    mode: Annotated[Mode | None, ANY_CASE] = None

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


class Promote(NamesEvaluator):
    """Which alias to move, and what the average must show first."""

    alias: Alias = "champion"
    min_gain: Amount = 0.0
    confidence: Annotated[float, Field(ge=0.5, le=0.999)] | None = None
    guards: Annotated[dict[str, Guard], BeforeValidator(_expand_guards)] = Field(default={})
    approval: bool = False

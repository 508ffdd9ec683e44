"""What the user wants, checked before anything runs."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from avgtasks.errors import InputError, listing, suggestion
from avgtasks.options import (
    Dtype,
    Integers,
    Keys,
    Options,
    check_device,
    parse_steps,
    parse_weights,
)
from avgtasks.recipe import yaml_file
from avgtasks.records import Mode

_LOWER_IS_BETTER = set(
    "loss error err perplexity ppl wer cer mse mae rmse nll fid ece latency".split()
)
_HIGHER_IS_BETTER = set(
    "acc accuracy f1 auc auroc bleu rouge iou miou dice precision recall".split()
)


def usual_mode(metric: str) -> Mode | None:
    """The direction of a metric whose name leaves no doubt."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", metric).lower()
    found = re.findall(r"f1|[a-z]+", spaced)
    # A dice loss is a loss.
    words = set(found) - _HIGHER_IS_BETTER | {"loss"} if spaced.endswith("loss") else set(found)
    lower, higher = bool(words & _LOWER_IS_BETTER), bool(words & _HIGHER_IS_BETTER)
    if lower == higher or words & {"neg", "negative", "minus", "inv", "inverse"}:
        return None
    return "min" if lower else "max"


def _mode_for(metric: str, mode: Mode | None) -> Mode:
    if found := mode or usual_mode(metric):
        return found
    raise ValueError(f"say whether {metric!r} should be low or high, with mode: min or mode: max")


def _checked_by(check: Callable[[Any], object]) -> AfterValidator:
    def validate(value: Any) -> Any:
        try:
            check(value)
        except InputError as error:
            raise ValueError(str(error).removesuffix(".")) from None
        return value

    return AfterValidator(validate)


def _like(pattern: str, remedy: str) -> AfterValidator:
    def validate(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"{value!r} will not do; {remedy}")
        return value

    return AfterValidator(validate)


_one_or_more = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
Count = Annotated[int, Field(ge=1)]
Amount = Annotated[float, Field(ge=0)]
Text = Annotated[str, Field(min_length=1)]
Function = Annotated[str, _like(r"\w+(\.\w+)*:\w+(\.\w+)*", "write module:name, as in eval:score")]
RunId = Annotated[str, _like(r"[\w-]+", "give the run's id, as MLflow shows it")]
ModelUri = Annotated[str, _like(r"models:/.+", "write models:/NAME/VERSION or models:/NAME@ALIAS")]
Alias = Annotated[
    str,
    _like(r"(?ai)(?!latest$|v\d+$)[\w-]+", "use letters, digits, - and _, but not latest or vN"),
]
Arguments = Annotated[dict[str, JsonValue], BeforeValidator(lambda value: value or {})]


class _Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, serialize_by_alias=True
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in data if isinstance(data, dict) else ():
            if key not in known:
                hint = suggestion(str(key), known) or f" Its keys are {listing(known, 20)}."
                raise ValueError(f"there is no key {key!r}.{hint}".removesuffix("."))
        return {} if data is None else data


class Source(_Section):
    runs: Annotated[tuple[RunId, ...], _one_or_more] = ()
    experiment: Text | None = None
    filter: str | None = None
    models: Annotated[tuple[ModelUri, ...], _one_or_more] = ()
    pattern: Text | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(map(bool, (self.runs, self.experiment, self.models))) != 1:
            raise ValueError("give exactly one of runs, experiment and models")
        if self.filter and not self.experiment:
            raise ValueError("filter goes with experiment; remove it, or name an experiment")
        if self.pattern and self.models:
            raise ValueError("pattern chooses among a run's checkpoints; remove it")
        return self


class Select(_Section):
    best: Count | None = None
    last: Count | None = None
    steps: Annotated[str, _checked_by(parse_steps)] | None = None
    every: Count | None = None
    per_run: Count | None = None
    metric: Text | None = None
    mode: Mode | None = None
    step_offset: int | None = None
    rescore: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.best and self.last:
            raise ValueError("give best or last, not both")
        if self.rescore and (self.metric or self.mode or self.step_offset is not None):
            raise ValueError(
                "rescore ranks by evaluate.metric; remove metric, mode and step_offset"
            )
        if self.metric:
            _mode_for(self.metric, self.mode)
        elif not self.rescore and (self.best or self.mode or self.step_offset is not None):
            raise ValueError("name the logged metric to rank by, or set rescore: true")
        return self

    @property
    def direction(self) -> Mode | None:
        return _mode_for(self.metric, self.mode) if self.metric else None


class AverageSection(_Section):
    weights: Annotated[str | tuple[float, ...], _checked_by(parse_weights)] = "uniform"
    dtype: Dtype = "same"
    section: Text | None = None
    integers: Integers | None = None
    # A model with an attribute called `keys` breaks dict(model), which Prefect calls.
    matching: Keys = Field(default="strict", alias="keys")
    device: Annotated[str, _checked_by(check_device)] = "auto"
    search: Literal["none", "window", "greedy", "auto"] = "none"
    budget: Count = 100
    refresh_batchnorm: Function | None = None

    @model_validator(mode="after")
    def _search_chooses_weights(self) -> Self:
        if self.search != "none" and self.weights != "uniform":
            raise ValueError("a search chooses the weights; remove weights or search")
        return self

    @property
    def options(self) -> Options:
        return Options(self.dtype, self.section, self.integers, self.matching, self.device)


class Model(_Section):
    factory: Function | None = None
    args: Arguments = {}
    example: Function | None = None

    @model_validator(mode="after")
    def _args_need_factory(self) -> Self:
        if self.args and not self.factory:
            raise ValueError("args are the factory's; add factory, or remove them")
        return self


class Evaluate(_Section):
    function: Function
    args: Arguments = {}
    metric: Text
    mode: Mode | None = None

    @model_validator(mode="after")
    def _has_direction(self) -> Self:
        _mode_for(self.metric, self.mode)
        return self

    @property
    def direction(self) -> Mode:
        return _mode_for(self.metric, self.mode)


class Register(_Section):
    name: Annotated[str, _like(r"[^/:@\s]([^/:@\n]*[^/:@\s])?", "use a name without /, : or @")]
    experiment: Text = "avgtasks"


class Guard(_Section):
    max_drop: Amount | None = None
    max_rise: Amount | None = None

    @model_validator(mode="after")
    def _bounds_something(self) -> Self:
        if self.max_drop is None and self.max_rise is None:
            raise ValueError("give max_drop or max_rise")
        return self


def _expand_guards(guards: Any) -> Any:
    if not isinstance(guards, dict):
        return guards or {}
    return {metric: _guard(str(metric), bound) for metric, bound in guards.items()}


def _guard(metric: str, bound: Any) -> Any:
    """A bare number is how much worse a metric may get."""
    if isinstance(bound, dict | Guard):
        return bound
    if (mode := usual_mode(metric)) is None:
        raise ValueError(f"say which way {metric!r} must not move, with max_drop or max_rise")
    return {"max_rise" if mode == "min" else "max_drop": bound}


class Promote(_Section):
    alias: Alias = "champion"
    function: Function | None = None
    args: Arguments = {}
    min_gain: Amount = 0.0
    confidence: Annotated[float, Field(ge=0.5, le=0.999)] | None = None
    guards: Annotated[dict[str, Guard], BeforeValidator(_expand_guards)] = {}
    approval: bool = False

    @model_validator(mode="after")
    def _args_need_function(self) -> Self:
        if self.args and not self.function:
            raise ValueError("args are for promote.function; add it, or remove them")
        return self


class Recipe(_Section):
    """A recipe; docs/recipe.md lists its keys. Sections may be given as dicts."""

    source: Source
    select: Select = Select()
    average: AverageSection = AverageSection()
    model: Model = Model()
    evaluate: Evaluate | None = None
    # Every pydantic model has a method called `register`.
    registry: Register = Field(alias="register")
    promote: Promote | None = None
    code: Text | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        needs = {
            "promote": self.promote,
            "average.search": self.average.search != "none",
            "select.rescore": self.select.rescore,
        }
        for key, wanted in needs.items():
            if wanted and not self.evaluate:
                raise ValueError(f"{key} needs an evaluate section; add one")
        return self

    def _for_run(self, run_id: str | None) -> Self:
        """The recipe for the run that has just finished. A sweep keeps its whole experiment."""
        if run_id is None or self.select.per_run:
            return self
        return self.model_copy(
            update={"source": Source(runs=(run_id,), pattern=self.source.pattern)}
        )

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str]) -> Self:
        """Read a recipe file. Its `module:name` functions are looked for beside it."""
        file = Path(path).expanduser()
        data = yaml_file.read(file)
        if not isinstance(data, dict):
            raise InputError(f"{file} is not a recipe. `avgtasks init RUN_ID` prints one.")
        if data.get("promote", ...) is None:
            data["promote"] = {}
        if isinstance(code := data.get("code") or ".", str) and not code.startswith("runs:/"):
            data["code"] = os.path.normpath(file.absolute().parent / code.replace("\\", "/"))
        try:
            return cls.model_validate(data)
        except pydantic.ValidationError as error:
            problems = dict.fromkeys(map(_explain, error.errors()))
            raise InputError("\n  ".join([f"{file} is not a valid recipe:", *problems])) from None


def _explain(problem: Any) -> str:
    # A union adds the names of its types to the location.
    where = ".".join(str(part) for part in problem["loc"] if "[" not in str(part) and part != "str")
    message, given = problem["msg"].removeprefix("Value error, "), problem["input"]
    if problem["type"] == "missing":
        message = "this key is required; add it"
    elif problem["type"] == "model_type":
        message = f"write keys and values here, indented, not {given!r:.60}"
    elif problem["type"] != "value_error":
        message = f"{message[0].lower()}{message[1:]}, not {given!r:.60}"
    return f"{where}: {message}{'' if message.endswith('?') else '.'}".removeprefix(": ")

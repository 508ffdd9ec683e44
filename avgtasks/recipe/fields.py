"""The types of a recipe's values, the base class of its sections, and their error messages."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import pydantic
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    Tag,
    ValidationError,
    WrapValidator,
    model_validator,
)

from avgtasks.errors import InputError, listing, suggestion
from avgtasks.redaction import redact
from avgtasks.settings.evaluation import split_command
from avgtasks.settings.options import (
    check_device,
    check_step_format,
    lower_case,
    parse_duration,
    parse_steps,
    parse_weights,
    parse_windows,
)
from avgtasks.settings.sources import names_in
from avgtasks.storage.uris import refuse_secrets
from avgtasks.utils.live_functions import LiveFunction

# pydantic puts a label for each side of a union in an error's location, among the real keys.
_AS_TEXT = "<text>"
_AS_NUMBERS = "<numbers>"
_UNION_LABELS = (_AS_TEXT, _AS_NUMBERS, "[key]")
# A wrong value may be a whole section, so an error shows only its start.
_VALUE_CHARACTERS_SHOWN = 60


@contextmanager
def as_validation() -> Iterator[None]:
    """Let pydantic report a failed check of settings/, with the key or the section at fault."""
    try:
        yield
    except InputError as error:
        raise ValueError(str(error)) from None


def _checked_by(check: Callable[[Any], object]) -> AfterValidator:
    """Make a validator of a check that the command line uses too."""

    def validate(value: Any) -> Any:
        with as_validation():
            check(value)
        return value

    return AfterValidator(validate)


def _must_match(pattern: str, remedy: str) -> AfterValidator:
    """Make a validator that refuses text of another form, and names the remedy."""

    def validate(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"{redact(value)!r} will not do; {remedy}.")
        return value

    return AfterValidator(validate)


def _as_paths(value: Any) -> Any:
    """Return a list of paths, from one or several, given as text or as path objects."""
    if value is None:
        return ()
    paths = value if isinstance(value, list | tuple) else [value]
    return [_as_path(path) for path in paths]


def _as_path(value: Any) -> Any:
    # Without quotes, YAML reads the placeholder {run_id} as the mapping {"run_id": None}.
    is_placeholder = isinstance(value, dict) and list(value.values()) == [None]
    if is_placeholder:
        (name,) = value
        return f"{{{name}}}"
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_text(value: Any) -> Any:
    """Return a number or a boolean as text, as it comes from a recipe's file."""
    return str(value) if isinstance(value, int | float) else value


def _as_windows(value: Any) -> tuple[int, ...]:
    """Return the windows' sizes, from a list, one number, or text as on the command line."""
    with as_validation():
        return parse_windows(value if isinstance(value, list | tuple) else str(value))


def _name_or_callable(value: Any, check_name: Callable[[Any], str]) -> str:
    """Accept a function itself wherever its `module:name` is expected."""
    if isinstance(value, LiveFunction):
        return value
    return LiveFunction(value) if callable(value) else check_name(value)


_one_or_more = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
# For fixed words. They are stored, and hashed, in lower case.
ANY_CASE = BeforeValidator(lower_case)
Count = Annotated[int, Field(ge=1)]
Amount = Annotated[float, Field(ge=0)]
Text = Annotated[str, Field(min_length=1)]
StepFormat = Annotated[str, _checked_by(check_step_format)]
Function = Annotated[
    str,
    _must_match(r"\w+(\.\w+)*:\w+(\.\w+)*", "write module:name, as in eval:score"),
    WrapValidator(_name_or_callable),
]
Command = Annotated[str, _checked_by(split_command)]
Seconds = Annotated[float, Field(gt=0)]
Texts = Annotated[tuple[Text, ...], _one_or_more, Field(min_length=1)]
RunId = Annotated[str, _must_match(r"[\w-]+", "give the run's id, as MLflow shows it")]
ModelUri = Annotated[
    str, _must_match(r"models:/.+", "write models:/NAME/VERSION or models:/NAME@ALIAS")
]
Alias = Annotated[
    str,
    _must_match(
        r"(?ai)(?!latest$|v\d+$)[\w-]+", "use letters, digits, - and _, but not latest or vN"
    ),
]
Arguments = Annotated[dict[str, JsonValue], BeforeValidator(lambda value: value or {})]
TagName = Annotated[
    str,
    _must_match(
        r"(?!avgtasks\.|mlflow\.)(?=.{1,250}$)\w[\w. -]*(/\w[\w. -]*)*",
        "use letters, digits, spaces and . - _ /, and start with neither avgtasks. nor mlflow.",
    ),
]
TagValue = Annotated[str, Field(max_length=5000), BeforeValidator(_as_text)]
Tags = Annotated[dict[TagName, TagValue], BeforeValidator(lambda value: value or {})]
ModelName = Annotated[
    str, _must_match(r"[^/:@\s]([^/:@\n]*[^/:@\s])?", "use a name without /, : or @")
]
Uri = Annotated[Text, _checked_by(refuse_secrets), BeforeValidator(_as_path)]
Paths = Annotated[
    tuple[Annotated[Text, _checked_by(names_in), _checked_by(refuse_secrets)], ...],
    BeforeValidator(_as_paths),
]
Globs = Annotated[
    tuple[
        Annotated[
            str,
            _must_match(
                r"(?![/~])(?!(.*/)?\.\.(/|$)).+", "give a path below the recipe's code folder"
            ),
        ],
        ...,
    ],
    BeforeValidator(_as_paths),
]
RunIds = Annotated[tuple[RunId, ...], _one_or_more]
ModelUris = Annotated[tuple[ModelUri, ...], _one_or_more]
Duration = Annotated[str, _checked_by(parse_duration), ANY_CASE, BeforeValidator(_as_text)]
Steps = Annotated[str, _checked_by(parse_steps)]
Windows = Annotated[tuple[int, ...], BeforeValidator(_as_windows)]
Device = Annotated[str, _checked_by(check_device), ANY_CASE]
Weights = Annotated[
    Annotated[str, Tag(_AS_TEXT)] | Annotated[tuple[float, ...], Tag(_AS_NUMBERS)],
    _checked_by(parse_weights),
    ANY_CASE,
]


class Section(pydantic.BaseModel):
    """A group of a recipe's keys. It is immutable, and refuses a key that it does not know."""

    model_config = pydantic.ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        serialize_by_alias=True,
        hide_input_in_errors=True,  # it may hold a secret
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if data is None:  # a heading with nothing under it
            return {}
        if not isinstance(data, dict):
            return data
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in data:
            if key not in known:
                hint = suggestion(str(key), known) or f" Its keys are {listing(known, 20)}."
                raise ValueError(f"there is no key {key!r}.{hint}")
        return data


def explain(error: ValidationError) -> list[str]:
    """Reword pydantic's errors for a recipe's author, as one `key: problem` line for each."""
    lines = []
    for problem in error.errors():
        given = redact(repr(problem["input"]))[:_VALUE_CHARACTERS_SHOWN]
        match problem["type"]:
            case "value_error":  # our validators raise whole sentences
                sentence = str(problem["ctx"]["error"])
            case "missing":
                sentence = "this key is required; add it."
            case "model_type":
                sentence = f"write keys and values here, indented, not {given}."
            case _:
                message = problem["msg"]
                sentence = f"{message[0].lower()}{message[1:]}, not {given}."
        key = ".".join(str(part) for part in problem["loc"] if part not in _UNION_LABELS)
        lines.append(f"{key}: {sentence}" if key else sentence)
    return list(dict.fromkeys(lines))

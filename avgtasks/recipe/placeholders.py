"""Filling in the placeholders in `model.args`, such as `{params.width}`, from a training run."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from avgtasks.recipe import yaml_file

# Any other braces are left as they are, since an argument may be a template of the user's own.
_PLACEHOLDER = re.compile(r"(\{?)\{(run_id|run_name|(?:params|tags)\.[^{}]+)\}(\}?)")


def names_in(args: Mapping[str, Any]) -> list[str]:
    """Return the names of the placeholders in some arguments, such as `params.width`."""
    names: list[str] = []

    def note(name: str) -> str:
        names.append(name)
        return ""

    filled(args, note)
    return list(dict.fromkeys(names))


def filled(value: Any, value_of: Callable[[str], str]) -> Any:
    """Return a value with the placeholders in it replaced, at any depth."""
    if isinstance(value, list):
        return [filled(item, value_of) for item in value]
    if isinstance(value, Mapping):
        # Without quotes, YAML reads {params.width} as the mapping {"params.width": None}.
        if list(value.values()) == [None] and _is_whole(text := f"{{{next(iter(value))}}}"):
            return filled(text, value_of)
        return {key: filled(item, value_of) for key, item in value.items()}
    if not isinstance(value, str):
        return value

    def replacement(match: re.Match[str]) -> str:
        before, name, after = match.groups()
        is_escaped = before and after
        return f"{{{name}}}" if is_escaped else before + value_of(name) + after

    text = _PLACEHOLDER.sub(replacement, value)
    # A run's id or name is text, even if it looks like a number.
    return _typed(text) if _is_whole(value) and not value.startswith("{run_") else text


def _is_whole(text: str) -> bool:
    """Whether a text is one placeholder and nothing else."""
    match = _PLACEHOLDER.fullmatch(text)
    return match is not None and not (match[1] or match[3])


def _typed(text: str) -> Any:
    """Return a logged value as YAML reads it. MLflow logs Python's None as `None`."""
    return None if text == "None" else yaml_file.argument(text)

"""The placeholders in `source.paths`, which a run fills in."""

import re
from collections.abc import Callable

from avgtasks.errors import InputError, suggestion

_BRACES = re.compile(r"\{\{|\}\}|\{(?P<name>[^{}]*)\}")
_KNOWN = re.compile(r"run_id|run_name|(params|tags)\..+")


def names_in(path: str) -> list[str]:
    """The placeholders in a path, such as `params.output_dir`. Raises for an unknown one."""
    if "\0" in path:
        raise InputError("a path cannot hold a NUL character; remove it.")
    names = [match["name"] for match in _BRACES.finditer(path) if match["name"] is not None]
    for name in names:
        if not _KNOWN.fullmatch(name):
            close = suggestion(name, ["run_id", "run_name", f"params.{name.rpartition('.')[2]}"])
            raise InputError(
                f"{{{name}}} is no placeholder. They are {{run_id}}, {{run_name}}, {{params.KEY}} "
                f"and {{tags.KEY}}; for a brace in a name, write it twice.{close}"
            )
    return names


def filled(path: str, value_of: Callable[[str], str]) -> str:
    """The path with each placeholder's value in its place."""
    return _BRACES.sub(
        lambda match: value_of(match["name"]) if match["name"] else match[0][0], path
    )


def escaped(text: str) -> str:
    """The text as a path that has no placeholders."""
    return text.replace("{", "{{").replace("}", "}}")

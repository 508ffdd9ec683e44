"""Where the checkpoints are, and the placeholders in their paths that a run fills in."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from avgtasks.errors import InputError, suggestion

_BRACES = re.compile(r"\{\{|\}\}|\{(?P<name>[^{}]*)\}")
_KNOWN = re.compile(r"run_id|run_name|(params|tags)\..+")


@dataclass(frozen=True, kw_only=True)
class SourceSettings:
    """A recipe's `source` section, or a command's inputs. docs/recipe.md explains each field."""

    runs: tuple[str, ...] = ()
    experiment: str | None = None
    filter: str | None = None
    models: tuple[str, ...] = ()
    pattern: str | None = None
    step_format: str | None = None
    paths: tuple[str, ...] = ()
    relative_to: str | None = None
    resumed: bool = False
    # The folder in `follow.keep`, whose copies belong to the source too.
    kept: str | None = None

    @property
    def has_runs(self) -> bool:
        """Whether it names runs, or an experiment to find them in."""
        return bool(self.runs or self.experiment)

    @property
    def placeholders(self) -> list[str]:
        """The names of the placeholders in a recipe's paths."""
        return list(dict.fromkeys(name for path in self.paths for name in names_in(path)))


def names_in(path: str) -> list[str]:
    """Return a path's placeholders, such as `params.output_dir`. Raise for an unknown one."""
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
    """Return a path with its placeholders replaced by their values, and doubled braces undone."""

    def replacement(match: re.Match[str]) -> str:
        return value_of(match["name"]) if match["name"] else match[0][0]

    return _BRACES.sub(replacement, path)


def escaped(text: str) -> str:
    """Return text with its braces doubled, so that none of it is taken for a placeholder."""
    return text.replace("{", "{{").replace("}", "}}")

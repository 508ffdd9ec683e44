"""The `source` section: where the checkpoints are, and which runs they belong to."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from pydantic import model_validator

from avgtasks import storage
from avgtasks.discovery import globs
from avgtasks.recipe.fields import ModelUris, Paths, RunIds, Section, StepFormat, Text
from avgtasks.recipe.placeholders import filled, names_in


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
        given = [kind for kind in (self.runs, self.experiment, self.models) if kind]
        if len(given) > 1 or not (given or self.paths):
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
        if self.placeholders and not self.has_runs:
            raise ValueError(
                f"{{{self.placeholders[0]}}} in paths needs a run; add runs or experiment."
            )
        return self

    @property
    def has_runs(self) -> bool:
        """Whether it names runs, or an experiment to find them in."""
        return bool(self.runs or self.experiment)

    @property
    def placeholders(self) -> list[str]:
        """The names of the placeholders in its paths."""
        return list(dict.fromkeys(name for path in self.paths for name in names_in(path)))

    def for_run(self, run_id: str) -> Self:
        """Return the source for a run that has just finished. A resumed job keeps its others."""
        if self.resumed and self.experiment:
            return self
        runs = tuple(dict.fromkeys((*self.runs, run_id))) if self.resumed else (run_id,)
        return self.model_copy(
            update={"runs": runs, "experiment": None, "filter": None, "models": ()}
        )

    def anchored(self, folder: Path) -> Self:
        """Return the source with its relative paths starting at a recipe's folder."""
        if all(map(storage.is_absolute, self.paths)):
            return self
        start = (self.relative_to or ".").replace("\\", "/")
        if not storage.is_absolute(start):
            start = os.path.normpath(folder / start)
        return self.model_copy(update={"relative_to": start})

    def places(self, values: Mapping[str, str]) -> tuple[str, ...]:
        """Return the paths as absolute globs, with these values as plain text in them."""
        places = []
        for path in self.paths:
            if not storage.is_absolute(path):
                path = path.replace("\\", "/")  # as it is typed on Windows
            text = filled(globs.as_path(path), lambda name: _as_text(name, values[name]))
            place = globs.as_path(text)  # a value may be a whole URI
            if not (place.startswith("/") or storage.scheme_of(place)):
                start = globs.as_path(self.relative_to or ".")
                start = start if storage.scheme_of(start) else os.path.abspath(start)
                place = f"{globs.quoted(start).rstrip('/')}/{place.removeprefix('./')}"
            places.append(_tidy(place))
        return tuple(dict.fromkeys(places))


def _as_text(placeholder: str, value: str) -> str:
    """Return a value as a part of a glob. A param may be a path, but a run's name is not."""
    is_a_name = placeholder in ("run_name", "tags.mlflow.runName")
    return globs.quoted(value, quote_tilde=is_a_name)


def _tidy(place: str) -> str:
    """One spelling for a place, so that two runs are seen to share it."""
    match storage.scheme_of(place):
        case "":
            tidy = os.path.normpath(place)
        case "http" | "https":
            return place
        case _:  # a value may end in a slash
            tidy = re.sub(r"(?<=[^:/])//+", "/", place).rstrip("/")
    return f"{tidy}/" if place.endswith("/") and globs.is_glob(tidy) else tidy

"""The `source` section: where the checkpoints are, and which runs they belong to."""

import os
from pathlib import Path
from typing import Self

from pydantic import model_validator

from avgtasks import storage
from avgtasks.recipe.fields import ModelUris, Paths, RunIds, Section, StepFormat, Text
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
        if (placeholders := self.settings.placeholders) and not self.settings.has_runs:
            raise ValueError(f"{{{placeholders[0]}}} in paths needs a run; add runs or experiment.")
        return self

    @property
    def settings(self) -> SourceSettings:
        return SourceSettings(**self.model_dump())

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

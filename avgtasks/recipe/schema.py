"""The recipe: what the user wants, checked before anything runs."""

import dataclasses
import os
from typing import Any, Self

from pydantic import (
    Field,
    SerializerFunctionWrapHandler,
    ValidationError,
    model_serializer,
    model_validator,
)

from avgtasks import storage
from avgtasks.errors import InputError
from avgtasks.recipe import placeholders, yaml_file
from avgtasks.recipe.fields import Globs, Section, Text, as_validation, explain
from avgtasks.recipe.sections import (
    AverageSection,
    Evaluate,
    Follow,
    Model,
    Promote,
    Register,
    Select,
    SourceSection,
)
from avgtasks.redaction import masked
from avgtasks.settings.job import Settings
from avgtasks.settings.sources import SourceSettings


class Recipe(Section):
    """Which checkpoints to average, and what to do with the result.

    Read one with `Recipe.from_yaml`, or give each section as a dict with the keys that
    docs/recipe.md lists:

        Recipe(source={"experiment": "digits"}, select={"last": 5}, register={"name": "digits"})

    Wherever a file names a function as `module:name`, the function itself will do here.
    Only `source` and `register` are required. A recipe is immutable, and a task's `.map` takes it
    as one argument, without `unmapped`. In its JSON form, passwords and tokens are masked.

    Args:
        source: Where the checkpoints are.
        select: Which of them to use. By default, all.
        average: How to combine them. By default, a uniform mean.
        model: How to build the network that the weights belong to.
        evaluate: How to score a model. `promote`, `average.search` and `select.rescore` need it.
        register: The registered model that gets the result. Read it back as `recipe.registry`.
        promote: Which alias to move, and what the average must show first. By default, none moves.
        follow: Where to keep copies of a running training's saves, and which windows to score.
        code: The folder that `module:name` is imported from. By default, the current one.
        files: Globs below `code`, for the other files that workers need.

    Raises:
        pydantic.ValidationError: A key is unknown or missing, or a value will not do.
    """

    source: SourceSection
    select: Select = Select()
    average: AverageSection = AverageSection()
    model: Model = Model()
    evaluate: Evaluate | None = None
    # Every pydantic model has a method called `register`.
    registry: Register = Field(alias="register")
    promote: Promote | None = None
    follow: Follow | None = None
    code: Text | None = None
    files: Globs = ()

    # Prefect's `.map` spreads whatever can be iterated, as a pydantic model can. Prefect also calls
    # dict(recipe), which `keys` and `__getitem__` keep working.
    __iter__ = None  # type: ignore[assignment]

    def keys(self) -> list[str]:
        """Return the names of the recipe's attributes, for `dict(recipe)`."""
        return list(self.__dict__)

    def __getitem__(self, name: str) -> Any:
        return self.__dict__[name]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.promote and not self.evaluate:
            raise ValueError("promote needs an evaluate section; add one.")
        if self.promote and self.registry.package and not self.promote.served:
            raise ValueError(
                "the gate can judge what register.package writes only as its clients call it. Add "
                "promote.served: a function that takes the mlflow.pyfunc model, and returns scores."
            )
        if (names := placeholders.names_in(self.model.args)) and not self.source.settings.has_runs:
            raise ValueError(
                f"{{{names[0]}}} in model.args needs a run; add source.runs or source.experiment."
            )
        if self.follow and (self.source.models or self.select.per_run):
            raise ValueError("follow takes one training; remove it, or source.models or per_run.")
        if self.follow and (needed := self.select.rules().saves_needed) > max(self.follow.windows):
            raise ValueError(
                f"select needs {needed} checkpoints, and follow keeps only as many as its widest "
                f"window; add {needed} to follow.windows."
            )
        with as_validation():
            self._settings().check_evaluator(self.evaluate is not None)
        return self

    def _settings(self) -> Settings:
        """Return what the sections say together, as the flags of `avgtasks average` would."""
        settings = dataclasses.replace(self.average.settings(), rules=self.select.rules())
        if self.evaluate is None:
            return settings
        return dataclasses.replace(settings, metric=self.evaluate.metric, mode=self.evaluate.mode)

    def _source_settings(self) -> SourceSettings:
        """Return the source, together with the copies that `follow` keeps of it."""
        keep = os.path.abspath(storage.expand_home(self.follow.keep)) if self.follow else None
        return dataclasses.replace(self.source.settings, kept=keep)

    @model_serializer(mode="wrap", when_used="json")
    def _without_secrets(self, serialize: SerializerFunctionWrapHandler) -> Any:
        """Mask the secrets in the JSON form, which is what MLflow and Prefect store."""
        return masked(serialize(self))

    def _for_run(self, run_id: str | None) -> Self:
        """Return the recipe pointed at a run that has just finished. A sweep's is unchanged."""
        if run_id is None or self.select.per_run:
            return self
        source, follow = self.source, self.follow
        is_another_run = source.settings.has_runs and source.runs != (run_id,)
        if follow and is_another_run and not source.resumed:
            # Where an experiment's latest run has its copies too.
            follow = follow.model_copy(update={"keep": os.path.join(follow.keep, run_id)})
        return self.model_copy(update={"source": source.for_run(run_id), "follow": follow})

    def _for_alias(self, alias: str) -> Self:
        """Return the recipe with its gate before another alias."""
        assert self.promote
        return self.model_copy(update={"promote": self.promote.for_alias(alias)})

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str]) -> Self:
        """Read a recipe from a YAML file.

        Each value is read by the type of its key, so `steps: 10:20` and a run id made of digits
        need no quotes. Nothing is imported, and no server is asked.

        Args:
            path: The file, in UTF-8, in Windows-1252, or in UTF-16 or UTF-32 with a byte-order
                mark. A leading `~` is the home folder.

        Returns:
            The recipe. Its `code` is the file's folder, or the folder that the file's own `code`
            key names relative to it, as an absolute path. So is its `source.relative_to`, if a
            path may be relative, and a relative `average.base` or `follow.keep`.

        Raises:
            InputError: The file cannot be read or is not a valid recipe. The message names each
                line or key at fault, and the remedy.
        """
        file = storage.expand_home(path)
        document = yaml_file.read(file)
        if not isinstance(document, dict):
            raise InputError(f"{file} is not a recipe. `avgtasks init RUN_ID` prints one.")
        if "promote" in document and document["promote"] is None:
            document["promote"] = {}  # the bare heading asks for the defaults
        code = document.get("code") or "."
        if isinstance(code, str) and not code.startswith("runs:/"):
            code_folder = storage.expand_home(code.replace("\\", "/"))
            document["code"] = os.path.normpath(file.absolute().parent / code_folder)
        try:
            recipe = cls.model_validate(document)
        except ValidationError as error:
            lines = [f"{file} is not a valid recipe:", *explain(error)]
            raise InputError("\n  ".join(lines)) from None
        folder = file.absolute().parent
        source = recipe.source.with_paths_from(folder)
        average = recipe.average.with_paths_from(folder)
        follow = recipe.follow and recipe.follow.with_paths_from(folder)
        return recipe.model_copy(update={"source": source, "average": average, "follow": follow})

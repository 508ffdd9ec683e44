"""What the stages need of a recipe. Each gets its own sections, and cannot lean on the others."""

from dataclasses import dataclass
from typing import Self

from avgtasks.errors import InputError
from avgtasks.models.build import ModelSpec
from avgtasks.recipe import AverageSection, Evaluate, Model, Promote, Recipe, Register, Select


@dataclass(frozen=True)
class Code:
    """Where a recipe's modules are, and the functions that it names."""

    # A folder, or the `runs:/` URI that a deployment stored it under. None is the current folder.
    location: str | None
    functions: tuple[str, ...] = ()

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        named = [recipe.model.factory, recipe.model.example, recipe.average.refresh_batchnorm]
        named += [section.function for section in (recipe.evaluate, recipe.promote) if section]
        return cls(recipe.code, tuple(name for name in named if name))

    @property
    def is_stored(self) -> bool:
        return (self.location or "").startswith("runs:/")


@dataclass(frozen=True)
class _ModelSections:
    average: AverageSection
    model: Model
    evaluate: Evaluate | None
    register: Register
    code: Code

    @property
    def model_spec(self) -> ModelSpec:
        model = self.model
        return ModelSpec(
            model.factory, dict(model.args), model.example, self.average.device, model.device_map
        )

    @property
    def model_functions(self) -> tuple[str, ...]:
        """The functions that shape the exported model."""
        named = self.model.factory, self.model.example, self.average.refresh_batchnorm
        return tuple(name for name in named if name)

    @property
    def required_evaluate(self) -> Evaluate:
        if self.evaluate is None:
            raise InputError("The recipe has no evaluate section. Add one.")
        return self.evaluate


@dataclass(frozen=True)
class Making(_ModelSections):
    """The sections that decide a result's weights."""

    select: Select

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        shared = recipe.average, recipe.model, recipe.evaluate, recipe.registry, Code.of(recipe)
        return cls(*shared, recipe.select)

    @property
    def searches(self) -> bool:
        return self.average.search != "none"

    @property
    def choosing_functions(self) -> tuple[str, ...]:
        """The evaluator, if it has a say in which checkpoints are mixed."""
        return (self.required_evaluate.function,) if self.searches or self.select.rescore else ()


@dataclass(frozen=True)
class Judging(_ModelSections):
    """The sections that decide a result's scores and its verdict."""

    promote: Promote | None
    # The logged metric that the inputs were ranked by, for the report.
    ranked_by: str | None

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        shared = recipe.average, recipe.model, recipe.evaluate, recipe.registry, Code.of(recipe)
        return cls(*shared, recipe.promote, recipe.select.metric)

    @property
    def alias(self) -> str | None:
        return self.promote.alias if self.promote else None

    @property
    def scoring_functions(self) -> tuple[str, ...]:
        """The functions that the gate's scores depend on."""
        if self.evaluate is None:
            return ()
        return tuple(name for name in (self.scored_by.function, self.model.factory) if name)

    @property
    def scored_by(self) -> Evaluate | Promote:
        """The section whose function and args the gate uses."""
        return self.promote if self.promote and self.promote.function else self.required_evaluate

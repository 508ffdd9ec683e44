"""The parts of a recipe that the stages get: `AverageConfig` and `GateConfig`.

Each holds only its own sections, so a stage cannot come to depend on the others.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from avgtasks.errors import InputError
from avgtasks.evaluators.spec import EvaluatorSpec, Parts
from avgtasks.models.build import ModelSpec
from avgtasks.models.score import legal_key
from avgtasks.recipe import (
    AverageSection,
    Evaluate,
    Guard,
    Model,
    Promote,
    Recipe,
    Register,
    Select,
    placeholders,
)
from avgtasks.records import Selection
from avgtasks.settings.evaluation import USUAL_TIMEOUT_SECONDS
from avgtasks.settings.job import Settings


@dataclass(frozen=True)
class Code:
    """Where a recipe's modules and scripts are, and which of them it names."""

    # A folder, or the `runs:/` URI that a deployment stored it under. None is the current folder.
    location: str | None
    parts: Parts = Parts()  # noqa: RUF009 (it is frozen)

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        model, served = recipe.model, recipe.promote.served if recipe.promote else None
        batches, package = recipe.average.refresh_batchnorm, recipe.registry.package
        parts = Parts.of_functions(model.factory, model.example, batches, package, served)
        parts += Parts(files=recipe.files)
        for section in (recipe.evaluate, recipe.promote):
            if section and section.has_evaluator:
                parts += _evaluator_spec(section, "").parts
        return cls(recipe.code, parts)

    @property
    def runs_models(self) -> bool:
        """Whether any of this code is called with a model. A command gets only files."""
        return bool(self.parts.functions or self.parts.uses_harness)

    @property
    def is_stored(self) -> bool:
        """Whether a deployment has stored the code in MLflow."""
        return (self.location or "").startswith("runs:/")


def _evaluator_spec(section: Evaluate | Promote, metric: str) -> EvaluatorSpec:
    timeout = section.timeout or USUAL_TIMEOUT_SECONDS
    harness = section.lm_eval.model_dump() if section.lm_eval else None
    return EvaluatorSpec(metric, section.function, section.args, section.command, timeout, harness)


@dataclass(frozen=True)
class _ModelSections:
    """The sections that both averaging and the gate need, to build and score a model."""

    average: AverageSection
    model: Model
    evaluate: Evaluate | None
    register: Register
    code: Code

    def for_selection(self, selection: Selection) -> Self:
        """Return the config with the placeholders in `model.args` filled in from a selection."""
        values = dict(selection.run_values)
        if not values.keys() >= set(placeholders.names_in(self.model.args)):
            return self  # it is a version that another recipe made
        args = placeholders.filled(self.model.args, values.__getitem__)
        return replace(self, model=self.model.model_copy(update={"args": args}))

    @property
    def model_spec(self) -> ModelSpec:
        model, device, package = self.model, self.average.device, self.register.package
        args = dict(model.args)
        return ModelSpec(
            model.factory,
            args,
            model.example,
            device,
            model.device_map,
            package,
            self.register.task,
        )

    @property
    def search_evaluator(self) -> EvaluatorSpec:
        """The evaluator of the `evaluate` section, which scores a search's candidates."""
        return _evaluator_spec(self.required_evaluate, self.required_evaluate.metric)

    @property
    def required_evaluate(self) -> Evaluate:
        if self.evaluate is None:
            raise InputError("The recipe has no evaluate section. Add one.")
        return self.evaluate


@dataclass(frozen=True)
class AverageConfig(_ModelSections):
    """The sections that decide a result's weights."""

    select: Select
    settings: Settings
    # They constrain a search.
    guards: Mapping[str, Guard]

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        shared = recipe.average, recipe.model, recipe.evaluate, recipe.registry, Code.of(recipe)
        guards = recipe.promote.guards if recipe.promote else {}
        return cls(*shared, recipe.select, recipe._settings(), guards)


@dataclass(frozen=True)
class GateConfig(_ModelSections):
    """The sections that decide a result's scores and its verdict."""

    promote: Promote | None
    # The logged metric that the inputs were ranked by, for the report.
    ranked_by: str | None
    # Whether the `evaluate` section's evaluator chooses the checkpoints or their mix.
    is_searched: bool

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        shared = recipe.average, recipe.model, recipe.evaluate, recipe.registry, Code.of(recipe)
        return cls(*shared, recipe.promote, recipe.select.metric, recipe._settings().uses_evaluator)

    @property
    def alias(self) -> str | None:
        return self.promote.alias if self.promote else None

    @property
    def served(self) -> str | None:
        return self.promote.served if self.promote else None

    @property
    def judge(self) -> str:
        """The name of the evaluator that compares the average with the holder."""
        return self.served or self.gate_evaluator.name

    @property
    def deciding_metrics(self) -> list[str]:
        """The metric that counts, and then the guarded ones, under their names in MLflow."""
        guarded = self.promote.guards if self.promote else ()
        return list(dict.fromkeys(map(legal_key, (self.required_evaluate.metric, *guarded))))

    @property
    def is_held_out(self) -> bool:
        """Whether the gate has an evaluator of its own."""
        return bool(self.promote and self.promote.has_evaluator)

    @property
    def gate_evaluator(self) -> EvaluatorSpec:
        """The evaluator of the `promote` section if it has one, or else that of `evaluate`."""
        if self.promote and self.is_held_out:
            return _evaluator_spec(self.promote, self.required_evaluate.metric)
        return self.search_evaluator

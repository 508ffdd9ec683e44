"""The sections of a recipe, each with the rules among its own keys."""

import dataclasses
import os
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from avgtasks import storage
from avgtasks.recipe.fields import (
    ANY_CASE,
    Arguments,
    Count,
    Device,
    Function,
    ModelName,
    Section,
    Steps,
    Text,
    Uri,
    Weights,
    as_validation,
)
from avgtasks.settings.evaluation import USUAL_BUDGET, Mode, SearchMethod
from avgtasks.settings.job import Rules, Settings
from avgtasks.settings.merge import Layer
from avgtasks.settings.options import Dtype, Integers, Keys, Options

DeviceMap = Literal["auto", "balanced", "balanced_low_0", "sequential"]


class Select(Section):
    """Which checkpoints to use; by default, all of them."""

    best: Count | None = None
    last: Count | None = None
    steps: Steps | None = None
    every: Count | None = None
    per_run: Count | None = None
    metric: Text | None = None
    mode: Annotated[Mode | None, ANY_CASE] = None
    step_offset: int | None = None
    rescore: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        with as_validation():
            self.rules()
        return self

    def rules(self) -> Rules:
        return Rules(**self.model_dump())


class LayerSection(Section):
    """Other settings for the tensors whose names fit a glob."""

    match: Text
    weights: Weights | None = None
    scale: float | None = None
    density: float | None = None


class AverageSection(Section):
    """How to combine the checkpoints, and whether to search for the best combination."""

    weights: Weights = "uniform"
    dtype: Annotated[Dtype, ANY_CASE] = "same"
    section: Text | None = None
    integers: Annotated[Integers | None, ANY_CASE] = None
    # A model with an attribute called `keys` breaks dict(model), which Prefect calls.
    matching: Annotated[Keys, ANY_CASE] = Field(default="strict", alias="keys")
    device: Device = "auto"
    search: Annotated[SearchMethod, ANY_CASE] = "none"
    budget: Count = USUAL_BUDGET
    refresh_batchnorm: Function | None = None
    base: Uri | None = None
    # None is `mean`, unless a search finds a better one.
    method: Annotated[Text | None, ANY_CASE] = None
    scale: float | None = None
    density: float | None = None
    seed: int | None = None
    layers: Annotated[tuple[LayerSection, ...], BeforeValidator(lambda value: value or ())] = ()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        with as_validation():
            self.settings()
        return self

    def settings(self) -> Settings:
        """Return the settings that this section gives. The others have their defaults."""
        settings = Settings.of(
            weights=self.weights,
            options=self.options,
            base=self.base,
            method=self.method,
            scale=self.scale,
            density=self.density,
            seed=self.seed,
            layers=tuple(Layer(**layer.model_dump()) for layer in self.layers),
            search=self.search,
            budget=self.budget,
        )
        return dataclasses.replace(settings, refresh_batchnorm=self.refresh_batchnorm)

    def anchored(self, folder: Path) -> Self:
        """Return the section with a relative base starting at a recipe's folder."""
        if not self.base or storage.is_absolute(self.base):
            return self
        base = os.path.normpath(folder / self.base.replace("\\", "/"))
        return self.model_copy(update={"base": base})

    @property
    def options(self) -> Options:
        """The keys that the engine reads."""
        return Options(self.dtype, self.section, self.integers, self.matching, self.device)


class Model(Section):
    """How to build the network that the weights belong to."""

    factory: Function | None = None
    args: Arguments = Field(default={})
    example: Function | None = None
    device_map: Annotated[DeviceMap | None, ANY_CASE] = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.device_map and self.factory:
            raise ValueError("a factory spreads its own model; give device_map to it, in args.")
        if self.args and not self.factory:
            raise ValueError("args are the factory's; add factory, or remove them.")
        return self


class Register(Section):
    """Where the result goes in MLflow."""

    name: ModelName
    experiment: Text = "avgtasks"

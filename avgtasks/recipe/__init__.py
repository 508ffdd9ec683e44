"""The recipe: its sections, the types of their values, and its YAML file."""

from avgtasks.recipe.schema import Recipe
from avgtasks.recipe.sections import (
    AverageSection,
    Evaluate,
    Guard,
    Model,
    Promote,
    Register,
    Select,
    SourceSection,
)
from avgtasks.settings.evaluation import usual_mode

__all__ = [
    "AverageSection",
    "Evaluate",
    "Guard",
    "Model",
    "Promote",
    "Recipe",
    "Register",
    "Select",
    "SourceSection",
    "usual_mode",
]

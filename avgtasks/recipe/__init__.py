"""What the user wants: the schema, its YAML, and drafts."""

from avgtasks.recipe.direction import usual_mode
from avgtasks.recipe.schema import Recipe
from avgtasks.recipe.sections import (
    AverageSection,
    Evaluate,
    Model,
    Promote,
    Register,
    Select,
)
from avgtasks.recipe.source import Source

__all__ = [
    "AverageSection",
    "Evaluate",
    "Model",
    "Promote",
    "Recipe",
    "Register",
    "Select",
    "Source",
    "usual_mode",
]

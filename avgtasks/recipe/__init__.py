"""What the user wants: the schema, its YAML, and drafts."""

from avgtasks.direction import usual_mode
from avgtasks.recipe.judging import Evaluate, Promote
from avgtasks.recipe.schema import Recipe
from avgtasks.recipe.sections import (
    AverageSection,
    Model,
    Register,
    Select,
    Source,
)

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

"""What the user wants: the schema, its YAML, and drafts."""

from avgtasks.recipe.judging import Evaluate, Promote
from avgtasks.recipe.schema import Recipe
from avgtasks.recipe.sections import (
    AverageSection,
    Model,
    Register,
    Select,
)
from avgtasks.recipe.source import SourceSection
from avgtasks.settings.evaluation import usual_mode

__all__ = [
    "AverageSection",
    "Evaluate",
    "Model",
    "Promote",
    "Recipe",
    "Register",
    "Select",
    "SourceSection",
    "usual_mode",
]

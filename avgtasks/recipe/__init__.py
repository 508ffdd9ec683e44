"""What the user wants: the schema, its YAML, and drafts."""

from avgtasks.recipe.schema import (
    AverageSection,
    Evaluate,
    Model,
    Promote,
    Recipe,
    Register,
    Select,
    Source,
    usual_mode,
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

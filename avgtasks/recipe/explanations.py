"""pydantic's errors, reworded for the author of a recipe."""

from pydantic import ValidationError

from avgtasks.recipe.fields import UNION_LABELS
from avgtasks.redaction import redact


def explain(error: ValidationError) -> list[str]:
    """Return a sentence for each distinct problem, led by its key."""
    lines = []
    for problem in error.errors():
        given = redact(repr(problem["input"]))[:60]
        match problem["type"]:
            case "value_error":  # our validators raise whole sentences
                sentence = str(problem["ctx"]["error"])
            case "missing":
                sentence = "this key is required; add it."
            case "model_type":
                sentence = f"write keys and values here, indented, not {given}."
            case _:
                message = problem["msg"]
                sentence = f"{message[0].lower()}{message[1:]}, not {given}."
        key = ".".join(str(part) for part in problem["loc"] if part not in UNION_LABELS)
        lines.append(f"{key}: {sentence}" if key else sentence)
    return list(dict.fromkeys(lines))

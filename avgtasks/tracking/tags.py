"""The names that avgtasks stores in MLflow. docs/lineage.md describes them; none may change."""

CURRENT_SCHEMA = 1
SCHEMA = "avgtasks.schema"
KEY = "avgtasks.key"
FLAVOR = "avgtasks.flavor"
INPUTS = "avgtasks.inputs"
VERIFIED = "avgtasks.verified"
SCORES = "avgtasks.scores"
CODE = "avgtasks.code"
TEMPORARY = "avgtasks.temporary"
LINEAGE_FILE = "avgtasks.json"


def mark(value: str) -> str:
    return f"avgtasks.seen.{value}"


def verdict(alias: str | None) -> str:
    return f"avgtasks.verdict.{alias}" if alias else "avgtasks.verdict"


def previous(alias: str) -> str:
    return f"avgtasks.previous.{alias}"


def rolled_back(alias: str) -> str:
    return f"avgtasks.rolled_back.{alias}"

"""The names that avgtasks stores in MLflow. docs/lineage.md describes them; none may change."""

CURRENT_SCHEMA = 1
SCHEMA = "avgtasks.schema"
KEY = "avgtasks.key"
FLAVOR = "avgtasks.flavor"
DIGEST = "avgtasks.digest"
INPUTS = "avgtasks.inputs"
VERIFIED = "avgtasks.verified"
LINEAGE_FILE = "avgtasks.json"


def seen(stamp: str) -> str:
    return f"avgtasks.seen.{stamp}"


def verdict(alias: str) -> str:
    return f"avgtasks.verdict.{alias}"


def previous(alias: str) -> str:
    return f"avgtasks.previous.{alias}"


def rolled_back(alias: str) -> str:
    return f"avgtasks.rolled_back.{alias}"

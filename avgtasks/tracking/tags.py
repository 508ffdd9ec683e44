"""The names that avgtasks stores in MLflow. docs/lineage.md describes them; none may change."""

from collections.abc import Iterable

CURRENT_SCHEMA = 1
SCHEMA = "avgtasks.schema"
KEY = "avgtasks.key"
BUILD = "avgtasks.build"
WEIGHTS = "avgtasks.weights"
HISTORY = "avgtasks.history."
FLAVOR = "avgtasks.flavor"
INPUTS = "avgtasks.inputs"
BASE = "avgtasks.base"
VERIFIED = "avgtasks.verified"
SCORES = "avgtasks.scores"
CODE = "avgtasks.code"
TEMPORARY = "avgtasks.temporary"
PRUNED = "avgtasks.pruned."
# Of a result's run.
MODEL = "avgtasks.model"
VERSION = "avgtasks.version"
OUTCOME = "avgtasks.outcome"
FLOW_RUN = "avgtasks.prefect.flow_run_id"
FLOW_RUN_URL = "avgtasks.prefect.url"
LINEAGE_FILE = "avgtasks.json"


def mark(value: str) -> str:
    return f"avgtasks.seen.{value}"


def verdict(alias: str | None) -> str:
    return f"avgtasks.verdict.{alias}" if alias else "avgtasks.verdict"


def previous(alias: str) -> str:
    return f"avgtasks.previous.{alias}"


def rolled_back(alias: str) -> str:
    return f"avgtasks.rolled_back.{alias}"


def held_back(alias: str, weights: str) -> str:
    """A tag of the registered model, and so one that outlives its versions."""
    return f"{rolled_back(alias)}.{weights}"


def pruned(number: int) -> str:
    """A tag of the registered model."""
    return f"{PRUNED}{number}"


def suffixes(names: Iterable[str], prefix: str) -> list[str]:
    """What follows a prefix in the tags that have it, such as the aliases after `previous("")`."""
    return [name.removeprefix(prefix) for name in sorted(names) if name.startswith(prefix)]


def history(place: int) -> str:
    return f"{HISTORY}{place:04}"


def aliases_with_verdicts(names: Iterable[str]) -> list[str | None]:
    """The aliases for which these tags hold a verdict. None stands for no alias."""
    prefix = verdict(None)
    ours = [name for name in sorted(names) if f"{name}.".startswith(f"{prefix}.")]
    return [name[len(prefix) + 1 :] or None for name in ours]

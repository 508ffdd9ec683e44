"""An evaluator's settings: which way its score is better, and its command line."""

import math
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeVar

from avgtasks.errors import InputError

T = TypeVar("T")
Mode = Literal["min", "max"]
SearchMethod = Literal["none", "window", "greedy", "auto"]
# The same model's scores vary this much with the order of its float32 sums.
SAME_SCORE_TOLERANCE = 1e-5
# Differences of decimal scores are this inexact in binary.
_ROUNDING_TOLERANCE = 1e-9
USUAL_BUDGET = 100
_LOWER_IS_BETTER = set(
    "loss error err perplexity ppl wer cer mse mae rmse nll fid ece latency".split()
)
_HIGHER_IS_BETTER = set(
    "acc accuracy f1 auc auroc bleu rouge iou miou dice precision recall".split()
)
_REVERSING = {"neg", "negative", "minus", "inv", "inverse"}


def usual_mode(metric: str) -> Mode | None:
    """Return the direction that a metric's name shows, or None if the name leaves a doubt."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", metric).lower()  # valLoss is two words
    words = set(re.findall(r"f1|[a-z]+", name))
    if words & _REVERSING:
        return None
    if name.endswith("loss"):  # a dice loss is a loss
        return "min"
    suggests_min = bool(words & _LOWER_IS_BETTER)
    suggests_max = bool(words & _HIGHER_IS_BETTER)
    if suggests_min == suggests_max:
        return None
    return "min" if suggests_min else "max"


def required_mode(metric: str | None, mode: Mode | None) -> Mode:
    """Return the given mode, or else the usual one. Raise if there is neither."""
    if found := mode or usual_mode(metric or ""):
        return found
    what = repr(metric) if metric else "the score"
    raise InputError(
        f"Say whether {what} should be low or high, with mode: min or mode: max (on the command "
        "line, --mode)."
    )


def rank(scores: Mapping[T, float], mode: Mode) -> list[T]:
    """Return the keys from the best score to the worst. The later wins a tie.

    Those whose score is not finite come last.
    """
    sign = 1 if mode == "min" else -1

    def badness(key: T) -> float:
        return sign * scores[key] if math.isfinite(scores[key]) else math.inf

    return sorted(reversed(list(scores)), key=badness)


def exceeds(amount: float, bound: float) -> bool:
    """Whether an amount is over a bound by more than rounding, unlike 0.93 - 0.92 over 0.01."""
    is_at_bound = math.isclose(amount, bound, rel_tol=_ROUNDING_TOLERANCE)
    return amount > bound and not is_at_bound


@dataclass(frozen=True)
class Constraint:
    """One of a recipe's guards, with the holder's score that it is measured from."""

    metric: str
    holders_score: float
    max_drop: float | None
    max_rise: float | None

    def excess(self, metrics: Mapping[str, float]) -> float:
        """Return by how much some scores break it, relative to the holder's. Zero if they pass."""
        score = metrics.get(self.metric, math.nan)
        if not math.isfinite(score):
            return math.inf
        rise = score - self.holders_score
        for change, bound in ((-rise, self.max_drop), (rise, self.max_rise)):
            if bound is not None and math.isfinite(change) and exceeds(change, bound):
                return (change - bound) / (abs(self.holders_score) or 1)
        return 0.0


PLACEHOLDER = "{path}"
USUAL_TIMEOUT_SECONDS = 6 * 3600.0
_SHELL_OPERATORS = {"|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1", "&>", "2>/dev/null"}


def split_command(command: str) -> list[str]:
    """Return a command's program and arguments, split as a shell would split them.

    Raise if it needs a real shell, or has no place for the candidate's path.
    """
    joined = command.replace("\\\n", "")
    try:
        words = shlex.split(joined)
    except ValueError as error:
        raise InputError(f"The command cannot be split: {error}. Check its quotes.") from None
    unquoted = _SHELL_OPERATORS.intersection(joined.split())
    if operator := next((word for word in words if word in unquoted), None):
        raise InputError(
            f"The command has {operator}, but it runs without a shell. Put it in a script, or "
            f"""write: sh -c 'python eval.py "$1" {operator} ...' sh {PLACEHOLDER}"""
        )
    if not any(PLACEHOLDER in word for word in words[1:]):
        raise InputError(
            f"The command has no {PLACEHOLDER}, so it would never see a candidate. Put that where "
            f"the checkpoint goes, as in: python eval.py --checkpoint {PLACEHOLDER}"
        )
    return words

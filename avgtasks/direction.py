"""Whether a metric should be low or high."""

import re

from avgtasks.records import Mode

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
    lower = bool(words & _LOWER_IS_BETTER)
    higher = bool(words & _HIGHER_IS_BETTER)
    if lower == higher:
        return None
    return "min" if lower else "max"


def required_mode(metric: str, mode: Mode | None) -> Mode:
    """Return the given mode, or else the usual one. Raise ValueError if there is neither."""
    if found := mode or usual_mode(metric):
        return found
    raise ValueError(f"say whether {metric!r} should be low or high, with mode: min or mode: max.")

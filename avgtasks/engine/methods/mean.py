"""The weighted mean: sum(weight * input) / sum(weight)."""

from collections.abc import Sequence


def coefficients(weights: Sequence[float]) -> tuple[float, ...]:
    """What each input is multiplied by, before the sum is divided by their total.

    The largest is 1. So equal weights need no multiplication, and no product can overflow.
    """
    largest = max(weights)
    return tuple(weight / largest for weight in weights)

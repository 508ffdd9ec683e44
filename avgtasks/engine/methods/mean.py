"""The weighted mean: sum(weight * input) / sum(weight). With a base, a step toward that mean."""

import math
from collections.abc import Sequence

from avgtasks.engine.jobs import Formula, Job, Merging


def coefficients(weights: Sequence[float]) -> tuple[float, ...]:
    """Return what each input is multiplied by, before the sum is divided by their total.

    The largest is 1. So equal weights need no multiplication, and no product can overflow.
    """
    largest = max(weights)
    return tuple(weight / largest for weight in weights)


def formula(job: Job, merging: Merging) -> Formula:
    """Return base + scale * (mean - base), which is WiSE-FT below a scale of 1 and ExPO above."""
    weights = coefficients(merging.weights)
    return Formula(weights, merging.scale / math.fsum(weights), job.is_wide)

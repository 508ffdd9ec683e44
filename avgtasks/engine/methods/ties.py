"""TIES: keep each input's largest differences, elect a sign, and average those that have it."""

from dataclasses import replace

from avgtasks.engine.jobs import Formula, Job, Merging
from avgtasks.engine.methods import task_arithmetic


def with_election(summed: Formula) -> Formula:
    """Return the formula that sums only the terms with the elected sign.

    It needs fp64 if the terms are weighted: where they nearly cancel, fp32's rounding would decide
    the sign.
    """
    is_weighted = any(weight not in (0, 1) for weight in summed.weights)
    return replace(summed, elects=True, wide=summed.wide or is_weighted)


def formula(job: Job, merging: Merging) -> Formula:
    """Return the elected terms' weighted mean, in which a factor common to the weights cancels."""
    elected = with_election(task_arithmetic.formula(job, merging))
    cutoffs = tuple(
        merging.statistics.cutoff(tensor, merging.base, merging.density, elected.wide)
        for tensor in job.tensors
    )
    return replace(elected, scale=merging.scale, thinning=cutoffs, divides=True)

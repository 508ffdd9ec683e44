"""TIES: keep each input's largest differences, elect a sign, and average those that have it."""

from dataclasses import replace

from avgtasks.engine.jobs import Formula, Job, Merging
from avgtasks.engine.methods import task_arithmetic


def with_election(summed: Formula) -> Formula:
    """A sum of only the terms with the elected sign.

    Where weighted terms nearly cancel, their rounding in fp32 would decide that sign.
    """
    return replace(summed, elects=True, wide=summed.wide or not set(summed.weights) <= {0, 1})


def formula(job: Job, merging: Merging) -> Formula:
    """The elected terms' weighted mean, in which a factor common to the weights cancels."""
    elected = with_election(task_arithmetic.formula(job, merging))
    cutoffs = tuple(
        merging.statistics.cutoff(tensor, merging.base, merging.density, elected.wide)
        for tensor in job.tensors
    )
    return replace(elected, scale=merging.scale, thinning=cutoffs, divides=True)

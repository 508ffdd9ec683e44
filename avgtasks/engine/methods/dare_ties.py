"""DARE with TIES's election: of the differences kept at random, add those with the elected sign."""

from avgtasks.engine.jobs import Formula, Job, Merging
from avgtasks.engine.methods import dare_linear, ties


def formula(job: Job, merging: Merging) -> Formula:
    """Return the sum of the elected terms, which is not divided by their weights."""
    return ties.with_election(dare_linear.formula(job, merging))

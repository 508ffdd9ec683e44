"""DARE: keep each difference at random, divide it by that chance, and add them up."""

from dataclasses import replace

from avgtasks.engine.jobs import Draw, Formula, Job, Merging
from avgtasks.engine.methods import task_arithmetic


def formula(job: Job, merging: Merging) -> Formula:
    """Return task arithmetic on the differences that are kept."""
    summed = task_arithmetic.formula(job, merging)
    if merging.density == 1:
        return summed
    draws = tuple(Draw.of(stream, merging.density) for stream in merging.streams)
    return replace(summed, scale=summed.scale / merging.density, thinning=draws)

"""Task arithmetic: base + scale * sum(weight * (input - base))."""

from avgtasks.engine.jobs import Formula, Job, Merging


def formula(job: Job, merging: Merging) -> Formula:
    """Return the weighted sum of the differences. Equal weights become part of the scale."""
    weights, scale = merging.weights, merging.scale
    if len(set(weights)) == 1:
        weights, scale = (1.0,) * len(weights), scale * weights[0]
    return Formula(weights, scale, job.is_wide)

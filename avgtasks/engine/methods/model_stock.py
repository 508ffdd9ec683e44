"""Model Stock: from the base toward the inputs' mean, as far as their differences agree."""

from avgtasks.engine.jobs import Formula, Job, Merging


def formula(job: Job, merging: Merging) -> Formula:
    """Return base + t * mean(input - base), with t from the differences' mean cosine."""
    count = len(job.tensors)
    # A negative cosine would lead away from the mean, and could make the divisor 0.
    cosine = max(merging.statistics.mean_cosine(job.tensors, merging.base), 0)
    ratio = count * cosine / (1 + (count - 1) * cosine)
    return Formula((1.0,) * count, ratio / count, job.is_wide)

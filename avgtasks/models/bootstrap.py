"""A bootstrap confidence interval for the gain of one model over another on the same examples."""

import math

import numpy as np
import numpy.typing as npt

from avgtasks.models.score import Floats
from avgtasks.records import Interval
from avgtasks.settings.evaluation import Mode

Counts = npt.NDArray[np.intp]

_RESAMPLES = 4000
# Resamples are drawn in blocks of this many numbers (32 MiB), to bound the memory used.
_DRAWS_AT_A_TIME = 2**22
# A resample costs one draw for each distinct gain. Beyond this many, neighbours share a draw.
_MOST_DISTINCT = 4096
# How many cuts between groups each of the spacings in `_group_starts` makes.
_CUTS = 512


def paired_interval(ours: Floats, theirs: Floats, mode: Mode, confidence: float) -> Interval:
    """Return a percentile bootstrap interval of the mean gain. It is the same on every call.

    If a gain is not finite, nothing is known of the mean: the interval is from -inf to inf.
    """
    unbounded = Interval(-math.inf, math.inf, confidence, len(ours))
    with np.errstate(over="ignore", invalid="ignore"):
        gains = (ours - theirs) * (1 if mode == "max" else -1)
        if not (len(gains) and np.isfinite(gains).all()):
            return unbounded
        means = _resampled_means(gains)
    if not np.isfinite(means).all():  # a sum has overflowed
        return unbounded
    tail = (1 - confidence) / 2
    low, high = np.quantile(means, [tail, 1 - tail])
    return Interval(float(low), float(high), confidence, len(gains))


def _resampled_means(gains: Floats) -> Floats:
    """Return the mean of each resample.

    Equal or, if there are many, nearly equal gains form a group. How often a resample draws from
    each group is exact. Only the scatter within a group is taken as normal, so skew and outliers
    keep their effect.
    """
    generator, count = np.random.default_rng(0), len(gains)
    values, repeats = np.unique(gains, return_counts=True)
    deviations = None
    if len(values) > _MOST_DISTINCT:
        values, repeats, deviations = _grouped(values, repeats)
    rows = max(1, _DRAWS_AT_A_TIME // len(values))
    means = []
    for done in range(0, _RESAMPLES, rows):
        drawn = generator.multinomial(count, repeats / count, min(rows, _RESAMPLES - done))
        sums = drawn @ values
        if deviations is not None:
            sums += (np.sqrt(drawn) * generator.standard_normal(drawn.shape)) @ deviations
        means.append(sums / count)
    return np.concatenate(means)


def _grouped(values: Floats, repeats: Counts) -> tuple[Floats, Counts, Floats]:
    """Group neighbours among sorted values. Return each group's mean, size and deviation."""
    starts = _group_starts(values)
    lengths = np.diff(starts, append=len(values))
    sizes = np.add.reduceat(repeats, starts)
    means = np.add.reduceat(values * repeats, starts) / sizes
    squares = (values - np.repeat(means, lengths)) ** 2
    return means, sizes, np.sqrt(np.add.reduceat(squares * repeats, starts) / sizes)


def _group_starts(values: Floats) -> Counts:
    """Return where to cut sorted values so that groups are narrow and extremes stand alone."""
    from_an_end = np.geomspace(1, len(values) // 2, _CUTS).astype(np.intp)
    by_rank = np.linspace(0, len(values) - 1, _CUTS).astype(np.intp)
    by_value = np.searchsorted(values[:-1], np.linspace(values[0], values[-1], _CUTS))
    return np.unique(np.concatenate([from_an_end, len(values) - from_an_end, by_rank, by_value]))

"""Comparing two models by their scores on the same examples."""

import numpy as np

from avgtasks.models.score import Floats
from avgtasks.records import Interval, Mode

_RESAMPLES = 4000
_DRAWS_AT_A_TIME = 2**22


def paired_interval(ours: Floats, theirs: Floats, mode: Mode, confidence: float) -> Interval:
    """A seeded percentile bootstrap of the mean gain, resampling examples."""
    gains = (ours - theirs) * (1 if mode == "max" else -1)
    generator, count = np.random.default_rng(0), len(gains)
    values, repeats = np.unique(gains, return_counts=True)
    rows = max(1, _DRAWS_AT_A_TIME // len(values))
    means = [
        generator.multinomial(count, repeats / count, min(rows, _RESAMPLES - done)) @ values / count
        for done in range(0, _RESAMPLES, rows)
    ]
    tail = (1 - confidence) / 2
    low, high = np.quantile(np.concatenate(means), [tail, 1 - tail])
    return Interval(float(low), float(high), confidence, count)

"""Testing whether checkpoints descend from one initialisation, by the cosine of a small sample."""

import bisect
import itertools
import math
import statistics
from collections.abc import Sequence

import numpy as np

from avgtasks.engine.values import Floats, sample
from avgtasks.formats.tensors import StoredTensor

# Weights from one start stay far above this; two random starts are near 0.
UNRELATED_COSINE = 0.2
_MATRICES_SAMPLED = 4
_FEWEST_VALUES = 128  # with fewer, chance alone often gives a cosine above the bound


def unrelated_inputs(matrices: Sequence[Sequence[StoredTensor]]) -> dict[int, float]:
    """Map the position of each input that is unrelated to the newest to its cosine to the newest.

    `matrices` has each weight's tensors, one from each input. A long run drifts far from its start,
    so an input also counts as related if a chain of related inputs leads to it.
    """
    samples = _samples(matrices)
    if not samples:
        return {}
    newest = len(matrices[0]) - 1
    to_newest = _cosines(samples, newest)
    unreached, pending = set(range(newest)), [newest]
    while pending and unreached:
        reached = pending.pop()
        cosines = to_newest if reached == newest else _cosines(samples, reached)
        related = {index for index in unreached if cosines[index] >= UNRELATED_COSINE}
        # An input that shows nothing, such as one of zeros, is not reported and links no others.
        unreached = {index for index in unreached - related if not math.isnan(to_newest[index])}
        pending += related
    return {index: to_newest[index] for index in sorted(unreached)}


def _samples(matrices: Sequence[Sequence[StoredTensor]]) -> list[Floats]:
    """Sample a few matrices from all over the model, as one centred unit row for each input."""
    typical_size = statistics.median_low([tensors[-1].elements for tensors in matrices] or [1])
    # A model with tiny layers needs more of them. Twice the minimum leaves room for unusable ones.
    needed = 2 * _FEWEST_VALUES // max(typical_size, 1)
    count = min(max(_MATRICES_SAMPLED, needed), len(matrices))
    samples = []
    for stretch in range(count):
        middle_of_stretch = (2 * stretch + 1) * len(matrices) // (2 * count)
        tensors = matrices[middle_of_stretch]
        rows = [row for tensor in tensors if (row := sample(tensor)) is not None]
        if len(rows) == len(tensors):
            values = np.stack(rows)
            values = values - values[:, :1]  # so that a constant row becomes exactly zero
            values -= values.mean(axis=1, keepdims=True)
            with np.errstate(invalid="ignore"):
                samples.append(values / np.linalg.norm(values, axis=1, keepdims=True))
    return samples


def _cosines(samples: Sequence[Floats], index: int) -> list[float]:
    """Return each input's cosine to the one at `index`, or NaN where there are too few values.

    It is the median over the matrices, so that one frozen or zero-initialised layer cannot decide.
    """
    by_input = np.stack([values @ values[index] for values in samples], axis=1)
    sizes = [values.shape[1] for values in samples]
    return [_weighted_median(cosines, sizes) for cosines in by_input.tolist()]


def _weighted_median(cosines: Sequence[float], sizes: Sequence[int]) -> float:
    known = sorted(pair for pair in zip(cosines, sizes, strict=True) if not math.isnan(pair[0]))
    total = sum(size for _, size in known)
    if total < _FEWEST_VALUES:
        return math.nan
    running_totals = list(itertools.accumulate(size for _, size in known))
    cosine, _ = known[bisect.bisect_right(running_totals, total / 2)]
    return cosine


def warning(names: str, cosine: float, *, plural: bool = False) -> str:
    """Return the notice about inputs that do not share the newest's initialisation."""
    return (
        f"{names} {'look' if plural else 'looks'} independently initialised (cosine {cosine:.2f} "
        "to the newest). An average of such models is usually worse than each of them."
    )

"""Whether checkpoints descend from one initialisation, judged from a small sample."""

import itertools
import math
import statistics
from collections.abc import Sequence

import numpy as np

from avgtasks.engine.values import Floats, sample
from avgtasks.formats.tensors import StoredTensor

# Weights from one start stay far above this; two random starts are near 0.
UNRELATED_COSINE = 0.2
_MATRICES = 4
_FEWEST_VALUES = 128  # with fewer, chance alone often gives a cosine above the bound


def strangers(matrices: Sequence[Sequence[StoredTensor]]) -> dict[int, float]:
    """The positions of the inputs that are unrelated to the newest, each with its cosine to it.

    `matrices` has each weight's tensors, one from each input. A long run forgets its start, so an
    input also counts as related through those in between.
    """
    samples = _samples(matrices)
    count = len(matrices[0]) if samples else 0
    unreached, pending = set(range(count - 1)), [count - 1] if count else []
    to_newest: list[float] = []
    while pending and unreached:
        cosines = _cosines(samples, pending.pop())
        to_newest = to_newest or cosines
        related = {index for index in unreached if cosines[index] >= UNRELATED_COSINE}
        # An input that tells nothing, such as one of zeros, is no stranger but links no others.
        unreached = {index for index in unreached - related if not math.isnan(to_newest[index])}
        pending += related
    return {index: to_newest[index] for index in sorted(unreached)}


def _samples(matrices: Sequence[Sequence[StoredTensor]]) -> list[Floats]:
    """For a few matrices from all over the model, a row of centred values for each input."""
    typical = statistics.median_low([tensors[-1].elements for tensors in matrices] or [1])
    count = min(max(_MATRICES, 2 * _FEWEST_VALUES // max(typical, 1)), len(matrices))
    samples = []
    for turn in range(count):
        tensors = matrices[(2 * turn + 1) * len(matrices) // (2 * count)]
        rows = [row for tensor in tensors if (row := sample(tensor)) is not None]
        if len(rows) == len(tensors):
            values = np.stack(rows)
            values = values - values[:, :1]  # so that a constant row becomes exactly zero
            values -= values.mean(axis=1, keepdims=True)
            with np.errstate(invalid="ignore"):
                samples.append(values / np.linalg.norm(values, axis=1, keepdims=True))
    return samples


def _cosines(samples: Sequence[Floats], index: int) -> list[float]:
    """Each input's cosine to one of them, or NaN where too few values tell.

    It is the median over the matrices, by size, so that one frozen or zero-initialised layer
    does not decide.
    """
    cosines = np.stack([values @ values[index] for values in samples], axis=1)
    sizes = [values.shape[1] for values in samples]
    medians = []
    for row in cosines.tolist():
        known = sorted(pair for pair in zip(row, sizes, strict=True) if not math.isnan(pair[0]))
        total = sum(size for _, size in known)
        below = itertools.accumulate(size for _, size in known)
        upper = (cosine for (cosine, _), part in zip(known, below, strict=True) if 2 * part > total)
        medians.append(next(upper) if total >= _FEWEST_VALUES else math.nan)
    return medians


def warning(names: str, cosine: float, *, plural: bool = False) -> str:
    """The notice about inputs that do not descend from the newest's start."""
    return (
        f"{names} {'look' if plural else 'looks'} independently initialised (cosine {cosine:.2f} "
        "to the newest). An average of such models is usually worse than each of them."
    )

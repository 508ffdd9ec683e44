"""Recognising the singular vectors of spectral norm, and fitting them to the averaged weight.

Spectral norm divides a weight by u·Wv. A mean of unit vectors is shorter than 1, so averaged
vectors would make that divisor too small.
"""

from __future__ import annotations

import math

from avgtasks.engine import live
from avgtasks.engine.jobs import Job, PlanEntry
from avgtasks.engine.values import are_identical
from avgtasks.utils.lazy import torch

# The power iteration starts from the newest's vectors, which are close, so it ends quickly.
_MOST_ITERATIONS = 50
_SETTLED_GAIN = 1e-5  # it stops once the singular value grows by less than this share
_UNIT_TOLERANCE = 0.005  # bf16 has two or three digits


def is_torch_vector(entry: PlanEntry) -> bool:
    """Whether this is `u` or `v` of torch's hook, of its parametrisation, or of SAGAN's wrapper."""
    if not entry.leaf.endswith(("_u", "_v")) or len(entry.tensor.shape) != 1:
        return False
    stem = entry.leaf[:-2]
    if not stem:
        return entry.in_parametrisation
    # weight_norm has a `weight_v` too, but no `weight_u`.
    weight = entry.sibling(f"{stem}_orig", f"{stem}_bar", f"{stem}_orig_orig")
    return weight is not None and entry.sibling(f"{stem}_u") is not None


def is_other_vector(entry: PlanEntry) -> bool:
    """Whether this is named and shaped as a singular vector or value of its module's weight."""
    prefix, bar, kind = entry.leaf.rstrip("0123456789_").rpartition("_")
    size = entry.tensor.elements
    is_vector = size == max(entry.tensor.shape, default=1)
    if kind not in ("u", "v", "sv") or not is_vector:
        return False
    if kind == "sv":
        return size == 1 and _has_biggan_pair(entry)
    # A wrapper keeps both vectors, and may keep the weight under any name.
    if entry.sibling(f"{prefix}{bar}u") and entry.sibling(f"{prefix}{bar}v"):
        return True
    weight = entry.sibling("weight", "module.weight")
    shape = weight.tensors[-1].shape if weight else ()
    # As a matrix, the weight has its first or second axis on one side, and the rest on the other.
    sides = shape[:2] if len(shape) > 1 else ()
    return any(size == side or size * side == math.prod(shape) for side in sides)


def _has_biggan_pair(entry: PlanEntry) -> bool:
    number = entry.leaf.lstrip("usv")
    return bool(entry.sibling(f"u{number}") and entry.sibling(f"sv{number}"))


def is_confirmed(entry: PlanEntry) -> bool:
    """Whether the values show a singular vector: it has BigGAN's partner, or length 1."""
    if _has_biggan_pair(entry):
        return True
    # One length may be 1 by chance, and the oldest input may be from before the first iteration.
    lengths = (float(live.load(tensor).double().norm()) for tensor in entry.job.tensors[-2:])
    return all(abs(length - 1) < _UNIT_TOLERANCE for length in lengths)


def refitted(entry: PlanEntry, job: Job) -> Job:
    """Return the job that gives this singular vector of the averaged weight."""
    stem, newest = entry.leaf[:-2], job.copying(job.tensors[job.newest_used])
    left, right = entry.sibling(f"{stem}_u"), entry.sibling(f"{stem}_v")
    weight = entry.sibling(f"{stem}_orig", f"{stem}_bar")
    # Only the first parametrisation sees the stored weight. A later one sees it transformed.
    if not stem and entry.module.endswith(".0"):
        weight = entry.original
    if not (left and right and weight) or not job.dtype.is_floating_point:
        return newest
    is_one_input = sum(map(bool, weight.coefficients)) == 1 and not weight.merging
    if is_one_input or are_identical(weight.operands):
        return newest
    vectors = _fit(weight, _load(left, left.newest_used), _load(right, right.newest_used))
    if vectors is None:
        return newest
    u, v = vectors
    return job.copying(live.InMemory(job.name)(v if entry.leaf.endswith("_v") else u))


def _load(job: Job, index: int) -> torch.Tensor:
    return live.load(job.tensors[index]).double()


def _fit(weight: Job, u: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Continue the power iteration on the averaged weight. Returns None if that is impossible."""
    mean = _load(weight, weight.newest_used)
    axes = [axis for axis, size in enumerate(mean.shape) if size == len(u)]
    if not axes or len(u) * len(v) != mean.numel():
        return None

    def as_matrix(axis: int) -> torch.Tensor:
        return mean.movedim(axis, 0).reshape(len(u), len(v))

    # A transposed convolution is normalised along its second axis; the vectors tell which it is.
    axis = max(axes, key=lambda axis: float(u @ as_matrix(axis) @ v))
    if weight.merging:
        mean.copy_(weight.merging.evaluate(weight))
    else:
        mean.zero_()
        for index, coefficient in enumerate(weight.coefficients):
            mean.add_(_load(weight, index), alpha=coefficient)
    matrix, sigma = as_matrix(axis), 0.0
    for _ in range(_MOST_ITERATIONS):
        u = torch.nn.functional.normalize(matrix @ v, dim=0)
        v = u @ matrix
        before, sigma = sigma, float(v.norm())
        if not 0 < sigma < math.inf:  # the weight's own job names the input at fault
            return None
        v /= sigma
        if sigma - before < _SETTLED_GAIN * sigma:
            break
    return u, v

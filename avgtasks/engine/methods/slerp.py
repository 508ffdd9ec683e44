"""SLERP: the point at `scale` on the arc from the base to one input."""

import math

from avgtasks.engine.jobs import ALONE, Formula, Job, Merging

_PARALLEL_COSINE = 0.9995  # above this, the arc's formula would divide by nearly 0


def formula(job: Job, merging: Merging) -> Formula:
    """Return the point on the arc, or on the straight line if the tensors are parallel."""
    position = merging.scale
    (cosine,) = merging.statistics.cosines([merging.base, *job.tensors])
    if cosine is None or abs(cosine) > _PARALLEL_COSINE:
        return Formula(ALONE, position, job.is_wide)
    angle = math.acos(cosine)
    of_base = math.sin((1 - position) * angle) / math.sin(angle)
    of_input = math.sin(position * angle) / math.sin(angle)
    return Formula(ALONE, of_input, job.is_wide, base_factor=of_base + of_input)

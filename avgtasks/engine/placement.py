"""Reserving a region for each result, before its values are known."""

import dataclasses

from avgtasks.engine.plan import Job, Plan
from avgtasks.engine.tied_weights import repeated_results
from avgtasks.errors import InputError
from avgtasks.formats.boxes import Shape, row_major
from avgtasks.formats.checkpoint import ExtraState
from avgtasks.formats.tensors import Placeholder, Region, StoredTensor


class Placement:
    """A placeholder for each name of a plan, and the region that each job is to fill.

    Tied names share one placeholder, and so are averaged once. Results are row-major, unless
    `keep_strides` lets them keep the memory order of their inputs.
    """

    def __init__(self, plan: Plan, *, keep_strides: bool) -> None:
        self.plan = plan
        self.regions: dict[Job, Region] = {}
        self.weights: dict[str, Placeholder | ExtraState] = {}
        self._keep_strides = keep_strides
        repeated = repeated_results(plan.jobs)
        for name, entry in plan.entries.items():
            if isinstance(entry, ExtraState):
                self.weights[name] = entry
            elif name in repeated:
                self.weights[name] = self.weights[repeated[name]]
            else:
                self.weights[name] = self._new_placeholder(entry)

    def _new_placeholder(self, job: Job) -> Placeholder:
        newest = job.tensors[-1]
        computed, strides = _in_storage_order(job) if self._keep_strides else (job, None)
        region = self.regions[computed] = Region(job.dtype, newest.elements)
        return Placeholder(region, newest.shape, strides or row_major(newest.shape))

    def by_tensor(self) -> dict[StoredTensor, Placeholder]:
        """Return the placeholder that replaces each tensor of the plan's template."""
        replacements: dict[StoredTensor, Placeholder] = {}
        for name, placeholder in self.weights.items():
            tensor = self.plan.named[self.plan.template][name]
            if not (isinstance(tensor, StoredTensor) and isinstance(placeholder, Placeholder)):
                continue
            first = replacements.setdefault(tensor, placeholder)
            if first is not placeholder and tensor.elements:
                raise InputError(
                    f"{name!r} is tied in {self.plan.newest.name} but not in every input, so "
                    "the result does not fit that file. Use --weights-only."
                )
        return replacements


def _in_storage_order(job: Job) -> tuple[Job, Shape | None]:
    """Return the job with its axes in the order that its inputs have on disk, and those strides.

    Transposed and channels-last tensors are read fastest in that order. If there is no such order,
    the job is returned as it is, with None.
    """
    newest = job.tensors[-1]
    # A merge's random draws and cutoffs depend on each element's row-major index.
    if job.merging or newest.unbroken or len(newest.views) != 1:
        return job, None
    strides = newest.views[0].strides
    order = tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))
    tensors = tuple(tensor.permuted(order) for tensor in job.tensors)
    if all(tensor.unbroken for tensor in tensors):
        return dataclasses.replace(job, tensors=tensors), strides
    return job, None

"""Deciding which results share their bytes, and in which order their elements lie."""

import dataclasses

from avgtasks.engine.digests import Fingerprint
from avgtasks.engine.plan import Job, Plan
from avgtasks.errors import InputError
from avgtasks.formats.boxes import Shape, row_major
from avgtasks.formats.checkpoint import ExtraState
from avgtasks.formats.tensors import Placeholder, Region, StoredTensor


class Placement:
    """A placeholder for each name of a plan. Tied names share one, and so are averaged once.

    Results are row-major, unless `keep_strides` lets them keep the order of their inputs.
    """

    def __init__(self, plan: Plan, *, keep_strides: bool) -> None:
        self.plan = plan
        self.regions: dict[Job, Region] = {}
        self.weights: dict[str, Placeholder | ExtraState] = {}
        self._keep_strides = keep_strides
        # By the identity of the newest input's tensor: only what is tied there stays tied.
        placed: dict[object, list[tuple[Job, Placeholder]]] = {}
        for name, entry in plan.entries.items():
            if isinstance(entry, ExtraState):
                self.weights[name] = entry
            else:
                twins = placed.setdefault(entry.tensors[-1].identity(), [])
                self.weights[name] = self._place(entry, twins)

    def _place(self, job: Job, twins: list[tuple[Job, Placeholder]]) -> Placeholder:
        """The placeholder of a twin with the same result, or else a new one."""
        for twin, placeholder in twins:
            if same_result(job, twin):
                return placeholder
        newest = job.tensors[-1]
        computed, strides = _in_storage_order(job) if self._keep_strides else (job, None)
        region = self.regions[computed] = Region(job.dtype, newest.elements)
        placeholder = Placeholder(region, newest.shape, strides or row_major(newest.shape))
        twins.append((job, placeholder))
        return placeholder

    def by_tensor(self) -> dict[StoredTensor, Placeholder]:
        """The placeholder that replaces each of the template's tensors."""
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


def same_result(a: Job, b: Job) -> bool:
    """Whether two jobs do the same to the same values.

    Some formats store a tied tensor twice, so this may have to read and compare two copies.
    """
    if (a.rule, a.coefficients, a.merging) != (b.rule, b.coefficients, b.merging):
        return False
    return all(
        x.identity() == y.identity() or Fingerprint({"": x}).matches(Fingerprint({"": y}))
        for x, y in zip(a.tensors, b.tensors, strict=True)
    )


def _in_storage_order(job: Job) -> tuple[Job, Shape | None]:
    """The job with its axes in the order that its inputs share on disk, and those strides.

    Transposed and channels-last tensors stream fastest as they lie, and stay that way.
    """
    newest = job.tensors[-1]
    # A merge's draws and ties go by the row-major index.
    if job.merging or newest.unbroken or len(newest.views) != 1:
        return job, None
    strides = newest.views[0].strides
    order = tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))
    tensors = tuple(tensor.permuted(order) for tensor in job.tensors)
    if all(tensor.unbroken for tensor in tensors):
        return dataclasses.replace(job, tensors=tensors), strides
    return job, None

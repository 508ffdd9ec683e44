"""`avgtasks inspect`: what checkpoints hold, whether they can be averaged, and how they differ."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from avgtasks.api.stores import any_store
from avgtasks.core.select import in_shared_form, with_remedies
from avgtasks.core.workspace import Workspace, are_saves_of_one_run
from avgtasks.discovery.choosing import SelectionRequest
from avgtasks.discovery.listers import PathLister
from avgtasks.discovery.series import AmbiguousError, Listed
from avgtasks.engine import names, review, same_init
from avgtasks.engine.digests import tensors_in
from avgtasks.engine.lora import plan_average
from avgtasks.engine.outputs import dry_run
from avgtasks.engine.plan import Plan
from avgtasks.engine.tied_weights import group_by_storage
from avgtasks.engine.values import read_box
from avgtasks.errors import InputError
from avgtasks.formats.boxes import slabs
from avgtasks.formats.checkpoint import Weight
from avgtasks.settings.job import Settings
from avgtasks.settings.options import Options
from avgtasks.settings.sources import SourceSettings

# Tensors are compared in pieces of this many elements, so memory does not grow with the model.
_BOX_ELEMENTS = 2**18


def inspect(
    arguments: Sequence[str], section: str | None = None, step_format: str | None = None
) -> dict[str, Any]:
    """Describe each checkpoint and try their average. Returns the JSON of `avgtasks inspect`."""
    lister = PathLister(SourceSettings(paths=tuple(arguments), step_format=step_format))
    settings = Settings(options=Options(section=section, device="cpu"))
    with any_store() as open_uri:
        return _report(Workspace(open_uri), lister, settings)


def _report(workspace: Workspace, lister: PathLister, settings: Settings) -> dict[str, Any]:
    try:
        listing = lister.list(workspace, SelectionRequest(settings))
    except AmbiguousError as error:
        problem = str(with_remedies(error, workspace, lister, settings))
        described = [_describe(listed) for listed in lister.found if listed.header()]
        return {"checkpoints": described, "can_average": False, "problem": problem, "notices": []}
    (series,) = listing.series
    other_data = [each for each in series.unplaced() if not each.named and each.is_other_data()]
    found = [each for each in series.listed if each not in other_data] or series.listed
    checkpoints = [listed.open() for listed in found]
    described = [_describe(listed) for listed in found]
    report = {"checkpoints": described, "can_average": True, "problem": None}
    report["notices"] = series.notices
    try:
        refs = [listing.refs[each] for each in found]
        refs = in_shared_form(workspace, refs, checkpoints, settings)
        checkpoints = workspace.all_chosen(refs)
        one_run = are_saves_of_one_run(refs, checkpoints)
        plan = plan_average(checkpoints, [1.0] * len(found), settings.options, one_run)
        dry_run(plan)
        plan.notices += review.differences(plan)
    except InputError as error:
        return report | {"can_average": False, "problem": str(error)}
    for description, (distance, cosine) in zip(described, distances(plan), strict=False):
        description |= {"distance": distance, "cosine": cosine}
        if cosine is not None and cosine < same_init.UNRELATED_COSINE:
            plan.notices.append(same_init.warning(str(description["path"]), cosine))
    return report | {"notices": [*series.notices, *plan.notices]}


def _describe(listed: Listed) -> dict[str, Any]:
    checkpoint = listed.open()
    sections = zip(names.section_names(checkpoint), checkpoint.sections.values(), strict=True)
    return {
        "path": checkpoint.name,
        "format": checkpoint.format,
        "checksums": checkpoint.verified,
        "sections": [{"name": name, **_describe_weights(weights)} for name, weights in sections],
        "distance": None,
        "cosine": None,
        "step": listed.step,
    }


def _describe_weights(weights: Mapping[str, Weight]) -> dict[str, Any]:
    """Count a section's tensors and parameters; tied parameters count once."""
    tensors = tensors_in(weights)
    groups = group_by_storage(tensors)
    elements: Counter[str] = Counter()
    for name, *_ in groups:
        elements[tensors[name].dtype.name] += tensors[name].elements
    return {
        "tensors": len(tensors),
        "parameters": elements.total(),
        "dtypes": dict(elements.most_common()),
        "ties": [group for group in groups if len(group) > 1],
    }


def distances(plan: Plan) -> list[tuple[float | None, float | None]]:
    """Return each older input's relative L2 distance and cosine similarity to the newest.

    Only matrices count where there are any, since norm layers look alike in unrelated models.
    """
    count = len(plan.checkpoints)
    jobs = review.learned_jobs(plan)
    matrices = [job for job in jobs if len(job.tensors[0].shape) > 1]
    # For each input: its squared norm, its dot product with the newest, and its squared distance.
    sums = np.zeros((count, 3))
    for job in matrices or jobs:
        for box in slabs(job.tensors[0].shape, _BOX_ELEMENTS):
            newest = read_box(job.tensors[-1], box)
            for index, tensor in enumerate(job.tensors):
                values = read_box(tensor, box)
                gap = values - newest
                sums[index] += values @ values, values @ newest, gap @ gap
    *older, (newest_squared, _, _) = sums.tolist()
    found: list[tuple[float | None, float | None]] = []
    for squared, dot, gap_squared in older:
        if squared and newest_squared:
            distance = math.sqrt(gap_squared / newest_squared)
            found.append((distance, dot / math.sqrt(squared * newest_squared)))
        else:
            found.append((None, None))
    return found

"""Copies of the weights in a checkpoint's training state: an EMA, or fp32 master weights.

A loader may prefer such a copy to the model. So an output that keeps the training state has the
copies averaged too, and an optimizer's own file that holds some is left out.
"""

import dataclasses
import os
import re
from collections.abc import Mapping
from contextlib import suppress

from avgtasks.engine import names
from avgtasks.engine.plan import Plan, validate
from avgtasks.errors import InputError, listing
from avgtasks.formats.checkpoint import ROOT, Checkpoint, Opener
from avgtasks.formats.sections import AVERAGE_WORDS, words
from avgtasks.settings.options import Options

_RANK = re.compile(r"rank[_\d]+")


def obstacle(plan: Plan) -> str | None:
    """Return why the copies cannot be averaged as the plan's weights are, or None if they can."""
    if not plan.newest.copies or (len(plan.checkpoints) == 1 and plan.base is None):
        return None
    if len(_coefficients(plan)) != 1 or any(job.merging for job in plan.jobs.values()):
        return "they cannot be merged as the weights are"
    for other in plan.checkpoints[:-1]:
        for key, tensor in plan.newest.copies.items():
            if key not in other.copies or other.copies[key].shape != tensor.shape:
                return f"{other.name} has none like {key!r}"
    return None


def with_copies(plan: Plan) -> Plan:
    """Return the plan with a job for each copy too. Raise if the copies cannot be averaged."""
    if problem := obstacle(plan):
        raise InputError(
            f"{plan.newest.name} holds copies of its weights that a loader may prefer "
            f"({listing(plan.newest.copies, 2)}), and {problem}. Write the weights alone, with "
            "--weights-only and a file as output."
        )
    planned = set(plan.named[-1].values())
    keys = [key for key, tensor in plan.newest.copies.items() if tensor not in planned]
    if not keys or len(plan.checkpoints) == 1:
        return plan
    # The prefix keeps their names apart from the weights'.
    named = [{f"copy: {key}": each.copies[key] for key in keys} for each in plan.checkpoints]
    inputs = [
        Checkpoint(each.name, each.format, {(): dict(copies)}, each.sources)
        for each, copies in zip(plan.checkpoints, named, strict=True)
    ]
    (coefficients,) = _coefficients(plan)
    own = validate(inputs, Options(device=plan.options.device), coefficients)
    return dataclasses.replace(
        plan,
        entries=plan.entries | own.entries,
        named=[weights | more for weights, more in zip(plan.named, own.named, strict=True)],
    )


def _coefficients(plan: Plan) -> set[tuple[float, ...]]:
    """Return the coefficients of the plan's means. There are several if layers have their own."""
    means = (job for job in plan.jobs.values() if job.rule == "mean")
    return {job.coefficients for job in means if len(job.tensors) == len(plan.checkpoints)}


def left_out_notices(plan: Plan) -> list[str]:
    """Return a notice if a result of the weights alone lacks an EMA that the inputs hold."""
    keys = [key for key in plan.newest.copies if words(key) & AVERAGE_WORDS]
    if not keys or plan.options.section is not None:
        return []
    shared = os.path.commonprefix([key.split(".")[:-1] for key in keys])
    places = (".".join(shared[:count]) for count in range(1, len(shared) + 1))
    section = next((place for place in places if names.matching(plan.newest, place)), None)
    remedy = f"For that instead, set section to {section}." if section else ""
    where = section or ".".join(shared) or keys[0]
    return [f"The EMA in {where} is left out; these are the model's own weights. {remedy}".strip()]


def training_state_to_copy(tree: Checkpoint) -> Mapping[str, Opener]:
    """Return the optimizer's files and the like for a folder. A Hugging Face model gets none."""
    top = tree.parts.get(ROOT) if tree.parts else tree
    if top and top.shards:
        return {}
    # One rank's file stands for them all.
    readers = {_RANK.sub("rank", path): read for path, read in tree.state_readers.items()}
    stale = set()
    for kind, read in readers.items():
        with suppress(InputError):  # it is not averaged, so it may be in any format
            if read().copies:
                stale.add(kind)
    kinds = {path: _RANK.sub("rank", path) for path in tree.training_state}
    return {
        path: file
        for path, file in tree.training_state.items()
        if kinds[path] not in stale and kinds[path].rpartition("/")[0] not in stale
    }

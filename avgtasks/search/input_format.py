"""Writing a candidate as its newest input was written, for a program that reads such files."""

import dataclasses
from pathlib import Path

from avgtasks.engine import loop, outputs
from avgtasks.engine.digests import tensors_in
from avgtasks.engine.plan import Job, Plan
from avgtasks.formats import safetensors_file
from avgtasks.search.copies import copies_of
from avgtasks.utils.progress import progress_line


def write_like_input(plan: Plan, folder: Path) -> Path:
    """Write a plan's result into a folder, in the newest input's own format."""
    newest, section = plan.newest, plan.options.section
    is_folder = bool(newest.parts or newest.shards) and (section is None or bool(newest.pickled))
    if is_folder:
        suffix = ""
    elif newest.pickled:
        suffix = Path(newest.sources[0].name).suffix
    else:
        suffix = ".safetensors" if newest.format == safetensors_file.FORMAT else ".pt"
    path = folder / f"candidate{suffix}"
    kind = outputs.kind_of(path, newest, weights_only=False)
    if kind in ("torch", "folder"):
        plan = _in_every_copy(plan)
    with progress_line("Averaging") as progress:
        outputs.write(plan, path, kind, loop.Pass(progress=progress))
    return path


def _in_every_copy(plan: Plan) -> Plan:
    """The plan with its one section also in the place of that model's other copies.

    A program that reads `model` would otherwise score the newest input, whatever `model_ema` holds.
    """
    if plan.options.section is None or len(chosen := plan.sections[-1]) != 1:
        return plan
    entries, named = dict(plan.entries), dict(plan.named[-1])
    (path,) = chosen
    for number, copy in enumerate(copies_of(tensors_in(plan.named[-1]), path, plan.newest)):
        for key, weight in copy.items():
            if isinstance(job := plan.entries.get(key), Job):
                entries[f"copy {number}: {key}"], named[f"copy {number}: {key}"] = job, weight
    return dataclasses.replace(plan, entries=entries, named=[*plan.named[:-1], named])

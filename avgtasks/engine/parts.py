"""Narrowing a plan for a folder with several files of weights, its parts, to a single model.

One output file, or a registered version, has room for only one state dict.
"""

import dataclasses

from avgtasks.engine import names
from avgtasks.engine.plan import Plan
from avgtasks.errors import InputError, listing
from avgtasks.formats import filenames
from avgtasks.formats.checkpoint import ROOT
from avgtasks.formats.folders import section_paths
from avgtasks.formats.sections import AVERAGE_WORDS, words


def beside_root(plan: Plan) -> list[str]:
    """Return the parts that `root_model` leaves out."""
    if ROOT not in plan.newest.parts or plan.options.section is not None:
        return []
    return [path for path in plan.newest.parts if path != ROOT]


def root_model(plan: Plan) -> Plan:
    """Return the plan for just the model in the top folder, if any, unless a section is set."""
    if not (others := beside_root(plan)):
        return plan
    starts = section_paths(plan.newest.parts)
    prefixes = tuple(".".join(starts[path]) + "." for path in others)
    sections = [
        {path: weights for path, weights in found.items() if not _is_below(path, prefixes)}
        for found in plan.sections
    ]
    kept = [name for name in plan.entries if not name.startswith(prefixes)]
    return dataclasses.replace(plan.only(kept), sections=sections)


def _is_below(path: tuple[str, ...], prefixes: tuple[str, ...]) -> bool:
    return f"{'.'.join(path)}.".startswith(prefixes)


def one_model(plan: Plan) -> Plan:
    """Return the plan for one state dict. Raises if its weights are shards or copies of a model."""
    plan = root_model(plan)
    tree = plan.newest
    planned = {".".join(path) + "." for path in plan.sections[-1]}
    # The files `x-1-of-2` and `x-2-of-2` have one start, and so count as one part.
    paths = {".".join(start) + ".": path for path, start in section_paths(tree.parts).items()}
    used = [path for start, path in paths.items() if any(s.startswith(start) for s in planned)]
    if shards := filenames.numbered_shards(used):
        raise InputError(
            f"{tree.name} holds per-rank shards of a model ({listing(shards, 2)}), which do not "
            "make one state dict. Write a folder, to average each against its like, or "
            "consolidate each checkpoint with the trainer's own tool."
        )
    has_part_in_two_formats = len({filenames.stem(path) for path in used}) < len(used)
    if has_part_in_two_formats:
        raise InputError(
            f"{tree.name} holds a part twice: {listing(used)}. Write a folder, or choose one "
            "with --section NAME (in a recipe, average.section)."
        )
    for path in used if len(used) > 1 else ():
        (first, *others) = tree.parts[path].sections
        if not others and words(" ".join(first)) & AVERAGE_WORDS:
            raise InputError(
                f"{tree.name} holds an EMA in {path}, beside the model. Write a folder, or choose "
                f"one of {listing(names.section_names(tree))} with --section NAME (in a recipe, "
                "average.section)."
            )
    plan.require_one_model()
    return plan

"""Writing weights in the format of a training checkpoint, for a command that reads such files.

The weights are a candidate's, or those of a registered version.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from avgtasks.engine import loop, outputs, weight_copies
from avgtasks.engine.digests import tensors_in
from avgtasks.engine.key_prefixes import wrapper_prefix
from avgtasks.engine.parts import root_model
from avgtasks.engine.plan import Job, Plan, validate
from avgtasks.engine.states import section_in
from avgtasks.engine.tied_weights import group_by_storage
from avgtasks.engine.values import are_identical
from avgtasks.errors import MismatchError, listing
from avgtasks.formats import filenames, safetensors_file
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.formats.sections import as_mapping, words
from avgtasks.formats.tensors import StoredTensor
from avgtasks.search.copies import copies_of
from avgtasks.settings.options import Options
from avgtasks.utils.progress import progress_line

# The words by which a checkpoint's key is known to hold a record of training, or its settings.
_PROGRESS_WORDS = {"loss", "losses", "history", "metrics", "loops", "callbacks", "schedulers"}
_SETTINGS_WORDS = {"args", "arguments", "cfg", "config", "hparams", "opt", "options", "settings"}


def write_like_input(plan: Plan, folder: Path) -> Path:
    """Write a plan's result into a folder, in the newest input's own format."""
    newest, section = plan.newest, plan.options.section
    is_folder = bool(newest.parts or newest.shards)
    if is_folder and (section is None or newest.pickled):
        suffix = ""
    elif newest.pickled:
        suffix = Path(newest.sources[0].name).suffix
    else:
        suffix = ".safetensors" if newest.format == safetensors_file.FORMAT else ".pt"
    path = folder / f"candidate{suffix}"
    kind = outputs.kind_of(path, newest, weights_only=False)
    if kind in ("torch", "folder"):
        plan = _in_every_copy(plan)
        if not weight_copies.obstacle(plan):
            plan = weight_copies.with_copies(plan)
    with progress_line("Averaging") as progress:
        outputs.write(plan, path, kind, loop.Pass(progress=progress))
    return path


def _in_every_copy(plan: Plan) -> Plan:
    """Return the plan with its one section also written over the model's other copies.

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


def plan_with_weights(stored: Plan, template: Checkpoint, section: str | None, name: str) -> Plan:
    """Return a plan that writes `template` with the stored weights in the place of its own.

    Raises unless each of its weights is replaced, and each stored one has a place.
    """
    plan = validate([template], Options(section=section_in(template, section), device="cpu"))
    weights = tensors_in(stored.named[-1])
    replacements = {key: weights[key] for key in stored.entries if key in weights}
    slots = tensors_in({key: plan.named[-1][key] for key in root_model(plan).entries})
    prefix = wrapper_prefix(slots.keys(), replacements.keys())
    replacements = {prefix + key: tensor for key, tensor in replacements.items()}

    # Of tied names, either side may store just one.
    fitting = {k: t for k, t in replacements.items() if k in slots and t.shape == slots[k].shape}
    results: dict[str, StoredTensor] = {}
    for tied in group_by_storage(slots):
        if stored_as := [key for key in tied if key in fitting]:
            results |= dict.fromkeys(tied, fitting[stored_as[0]])
    problems = [f"{key!r} is missing, or has another shape" for key in slots if key not in results]
    for key, tensor in replacements.items():
        places = [results[key]] if key in results else results.values()
        if not any(are_identical([tensor, placed], trust_crcs=False) for placed in places):
            problems.append(f"{key!r} has no place")
    if problems:
        raise MismatchError(
            f"{name} cannot be written in the format of {template.name}, which the command "
            f"reads: {listing(problems, 4)}."
        )
    return plan.with_results(results)


def may_describe_a_model(checkpoint: Checkpoint) -> bool:
    """Whether a checkpoint holds more than weights and progress, such as hyper-parameters."""
    if checkpoint.sidecars or checkpoint.metadata.keys() - {"format"}:
        return True
    if checkpoint.parts:
        return any(map(may_describe_a_model, checkpoint.parts.values()))
    if checkpoint.pickled is None:
        return False
    root = checkpoint.pickled.root
    if not _is_plain_mapping(root):  # a whole module has its classes in the file
        return True
    known = {*checkpoint.sections.get((), ()), *checkpoint.counters}
    return any(
        not (_is_progress(str(key)) or _is_only_weights(value, checkpoint.sections.get((key,))))
        for key, value in (as_mapping(root) or {}).items()
        if key not in known
    )


def _is_plain_mapping(node: object) -> bool:
    return isinstance(node, Mapping) or getattr(node, "kind", "") == "collections.OrderedDict"


def _is_only_weights(node: object, section: Mapping[str, object] | None) -> bool:
    if section is None or not _is_plain_mapping(node):
        return False
    return (as_mapping(node) or {}).keys() <= section.keys()


def _is_progress(key: str) -> bool:
    if words(key) & _SETTINGS_WORDS:
        return False
    return filenames.is_training_state(f"{key}.pt") or bool(words(key) & _PROGRESS_WORDS)

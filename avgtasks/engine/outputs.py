"""Computing a plan into a file, a folder or memory.

The output is laid out first, with an empty region for each job. The loop then fills the regions.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from avgtasks.engine import loop, names, parts, weight_copies
from avgtasks.engine.live import Reviver, bytes_of, to_torch
from avgtasks.engine.placement import Placement
from avgtasks.engine.plan import Job, Plan
from avgtasks.errors import InputError, listing
from avgtasks.formats import dcp_write, filenames, huggingface, safetensors_file, torch_write
from avgtasks.formats.byte_ranges import ByteRange, copy_range
from avgtasks.formats.checkpoint import ROOT, Checkpoint, ExtraState, Opener, Weight, parsing
from avgtasks.formats.tensors import Placeholder, StoredTensor
from avgtasks.storage.atomic import Staging, Write, staged
from avgtasks.storage.scratch import require_space
from avgtasks.utils.lazy import torch

# What an output is:
#   torch         the newest's torch file, with the weights replaced
#   bare torch    a torch file with only the weights
#   safetensors   a safetensors file
#   folder        a folder like the newest's, with its other files
#   model folder  a folder without the training state, as a registry wants it
#   entries       a bare torch file with just the plan's entries, which need not make a model
Kind = Literal["torch", "bare torch", "safetensors", "folder", "model folder", "entries"]
_BARE = ("bare torch", "safetensors")
# A step that completes a file once its regions are filled, such as writing a zip's CRCs.
Finish = Callable[[], None]
Placeholders = Mapping[StoredTensor, Placeholder]


def kind_of(output: Path, newest: Checkpoint, weights_only: bool) -> Kind:
    """Return what to write, going by the output's name and the newest input's format."""
    # A project may give its torch files a suffix that usually means another format.
    is_like_input = bool(newest.pickled) and newest.sources[0].name.endswith(output.suffix)
    if filenames.promises_other_format(output.name) and not is_like_input:
        raise InputError(
            f"{output}: a name that ends in {output.suffix} means a format that cannot be "
            "written. Use .pt or .safetensors, and convert the result."
        )
    if output.suffix == ".safetensors":
        return "safetensors"
    could_be_folder = bool(newest.parts or newest.shards)
    if len(newest.parts) == 1 and not newest.shards:  # one file has room for all of its weights
        wants_file = weights_only or is_named_as_file(output)
        could_be_folder = _can_keep_format(newest) and not wants_file
    if could_be_folder and not filenames.has_weight_suffix(output.name):
        return "folder"
    return "torch" if newest.pickled and not weights_only else "bare torch"


def is_named_as_file(output: Path) -> bool:
    """Whether an output's name has a suffix, as `out.pt` does and `run-0.5` does not."""
    return any(suffix[1:].isalpha() for suffix in output.suffixes)


def notices(plan: Plan, kind: Kind) -> list[str]:
    """Return what a user should know about the parts and the copies, for this kind of output."""
    found = []
    if kind in _BARE and (others := parts.beside_root(plan)):
        found.append(
            f"One file has room only for the model in the top folder, so it lacks "
            f"{listing(others)}. Write a folder to get every part."
        )
    if kind == "folder" and plan.options.section is not None:
        found.append(f"Only {plan.options.section} is averaged; the rest is the newest's.")
    if kind in _BARE:
        found += weight_copies.left_out_notices(plan)
    return found


def bare_kind(plan: Plan) -> Kind:
    """Return the kind of file for the weights alone: safetensors, if that can hold every entry."""
    for entry in plan.entries.values():
        if not (isinstance(entry, Job) and safetensors_file.can_hold(entry.dtype)):
            return "bare torch"
    return "safetensors"


def write(plan: Plan, output: Path, kind: Kind, how: loop.Pass) -> None:
    """Compute a plan into a new file or folder, which appears whole or not at all."""
    with staged(output) as staging:
        write_into(staging, plan, kind, how)


def write_into(staging: Staging, plan: Plan, kind: Kind, how: loop.Pass) -> None:
    """Compute a plan into a file or a folder that is not in its place yet."""
    if kind in _BARE:
        plan = parts.one_model(plan)
    placement = Placement(plan, keep_strides=kind in ("torch", "bare torch", "entries"))
    size = sum(region.nbytes for region in placement.regions.values())
    require_space(staging.root.parent, size, "for the output")
    finishes = _lay_out(staging, placement, kind)
    loop.fill(plan, placement.regions, how)
    with parsing(plan.newest.name):
        for finish in finishes:
            finish()
    if kind in ("torch", "folder", "model folder"):  # these have copied more from an input
        plan.checkpoints[plan.template].check_unchanged()


def _lay_out(staging: Staging, placement: Placement, kind: Kind) -> list[Finish]:
    """Create the output's files and give each region its writers. Returns what is left to do."""
    newest = placement.plan.newest
    with parsing(newest.name):
        if kind == "safetensors":
            safetensors_file.write(staging.create(), placement.weights, newest.metadata)
            return []
        if kind in ("bare torch", "entries"):
            return [torch_write.write_bare(staging.create(), placement.weights)]
        if kind == "torch":
            template = placement.plan.checkpoints[placement.plan.template]
            assert template.pickled
            return [torch_write.rewrite(staging.create(), template.pickled, placement.by_tensor())]
        return _lay_out_folder(staging, placement, model_only=kind == "model folder")


def in_memory(plan: Plan, how: loop.Pass | None = None) -> dict[str, Any]:
    """Compute a plan into a state dict, in which tied weights share their memory."""
    placement = Placement(plan, keep_strides=False)
    flat = {}
    for region in placement.regions.values():
        flat[region] = torch.empty(region.elements, dtype=to_torch(region.dtype), device="cpu")
        region.writers.append(_memory_writer(bytes_of(flat[region])))
    loop.fill(plan, placement.regions, how or loop.Pass())
    revive = Reviver(plan.newest.name)
    with parsing(plan.newest.name):
        state = {
            name: flat[w.region].view(w.shape) if isinstance(w, Placeholder) else revive(w.value)
            for name, w in placement.weights.items()
        }
    revive.checksums.verify()
    return state


def _memory_writer(memory: memoryview) -> Write:
    def write(offset: int, data: memoryview) -> None:
        memory[offset : offset + len(data)] = data

    return write


def dry_run(plan: Plan) -> None:
    """Compute a plan and keep nothing, so as to raise whatever a real average would."""
    loop.fill(plan, Placement(plan, keep_strides=True).regions, loop.Pass())


def _can_keep_format(part: Checkpoint) -> bool:
    """Whether a part can be written in its own format."""
    is_safetensors = part.format == safetensors_file.FORMAT
    return is_safetensors or bool(part.pickled or part.shards or part.distributed)


def _lay_out_folder(staging: Staging, placement: Placement, *, model_only: bool) -> list[Finish]:
    """Lay out a folder like the newest input, and copy its other files.

    `model_only` leaves out the training state, and any folders around a lone model.
    """
    tree, placeholders = placement.plan.newest, placement.by_tensor()
    if placement.plan.options.section is not None and not tree.pickled:
        raise InputError(
            "A folder needs all of its weights. To average one section, write a .pt or "
            ".safetensors file."
        )
    parts, copied = tree.parts or {ROOT: tree}, dict(tree.sidecars)
    if not model_only:
        copied |= weight_copies.training_state_to_copy(tree)
    elif len(parts) == 1 and tree.shards:
        ((path, part),) = parts.items()
        parts, copied = {ROOT: part}, _files_below(_prefix(path), copied)

    finishes = []
    for path, part in parts.items():
        if part.shards:
            own = names.named_weights(part.sections, part.name)
            weights = _with_placeholders(own, placeholders) if len(parts) > 1 else placement.weights
            for config in huggingface.write(staging, _prefix(path), part, placeholders, weights):
                copied.pop(config, None)
        else:
            finishes += _lay_out_part(staging, path, part, placeholders)
    for path, open_file in copied.items():
        source = open_file()
        with staging.create_briefly(path) as file:
            copy_range(ByteRange(source, 0, source.size), file.write)
        source.check_unchanged()
    return finishes


def _lay_out_part(
    staging: Staging, path: str, part: Checkpoint, placeholders: Placeholders
) -> list[Finish]:
    if not _can_keep_format(part):
        raise InputError(
            f"{part.name} is of a kind ({part.format}) that cannot be written into a folder. "
            "Write a .pt or .safetensors file, or choose one model with --section or --like."
        )
    if part.distributed:
        return [dcp_write.rewrite(staging, _prefix(path), part.distributed, placeholders)]
    if part.pickled:
        return [torch_write.rewrite(staging.create(path), part.pickled, placeholders)]
    weights = _with_placeholders(part.sections[()], placeholders)
    safetensors_file.write(staging.create(path), weights, part.metadata)
    return []


def _with_placeholders(
    weights: Mapping[str, Weight], placeholders: Placeholders
) -> dict[str, Placeholder | ExtraState]:
    return {k: placeholders[w] if isinstance(w, StoredTensor) else w for k, w in weights.items()}


def _prefix(path: str) -> str:
    return "" if path == ROOT else f"{path}/"


def _files_below(prefix: str, files: Mapping[str, Opener]) -> dict[str, Opener]:
    return {path[len(prefix) :]: file for path, file in files.items() if path.startswith(prefix)}

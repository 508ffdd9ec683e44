"""Giving each job a place, in a file, a folder or memory, and having the loop fill it."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal

from avgtasks.engine import loop, mirror, parts
from avgtasks.engine.live import bytes_of, to_torch
from avgtasks.engine.placement import Placement
from avgtasks.engine.plan import Job, Plan
from avgtasks.engine.resuming import file_with_master_weights
from avgtasks.engine.revive import Reviver
from avgtasks.errors import InputError, listing
from avgtasks.formats import filenames, safetensors_file, torch_write
from avgtasks.formats.checkpoint import Checkpoint, parsing
from avgtasks.formats.placeholders import Placeholder
from avgtasks.storage.atomic import Staging, Write, staged
from avgtasks.storage.scratch import require_space
from avgtasks.utils.lazy import torch

# A "model folder" is a "folder" without the training state, as a registry wants it. "entries" is
# a bare torch file with just what a plan has, which need not make a model.
Kind = Literal["torch", "bare torch", "safetensors", "folder", "model folder", "entries"]
_BARE = ("bare torch", "safetensors")


def kind_of(output: Path, newest: Checkpoint, weights_only: bool) -> Kind:
    """What to write, going by the output's name and the newest input's format."""
    # A project may have its own suffix for torch files, even one that others use for more.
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
        is_named_as_file = any(suffix[1:].isalpha() for suffix in output.suffixes)
        could_be_folder = mirror.can_mirror(newest) and not (weights_only or is_named_as_file)
    if could_be_folder and not filenames.has_weight_suffix(output.name):
        return "folder"
    return "torch" if newest.pickled and not weights_only else "bare torch"


def notices(plan: Plan, kind: Kind) -> list[str]:
    """What a user should know about the parts and the optimizer, given this kind of output."""
    found = []
    if kind in _BARE and (others := parts.beside_root(plan)):
        found.append(
            f"One file has room only for the model in the top folder, so it lacks "
            f"{listing(others)}. Write a folder to get every part."
        )
    if kind == "folder" and plan.options.section is not None:
        found.append(f"Only {plan.options.section} is averaged; the rest is the newest's.")
    if kind in ("torch", "folder") and (keeper := file_with_master_weights(plan.newest)):
        found.append(
            f"Resuming with the optimizer's state would undo the average: going by {keeper}, the "
            "optimizer has its own master weights, which are the newest's. Load the weights "
            "alone, with a new optimizer."
        )
    return found


def bare_kind(plan: Plan) -> Kind:
    """The kind of file for the weights alone: safetensors, if that can hold every entry."""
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


def _lay_out(staging: Staging, placement: Placement, kind: Kind) -> list[mirror.Finish]:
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
        return mirror.lay_out_folder(staging, placement, model_only=kind == "model folder")


def in_memory(plan: Plan, how: loop.Pass | None = None) -> dict[str, Any]:
    """The average as a state dict, with its ties."""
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
    """Raise whatever an average would, and keep nothing."""
    loop.fill(plan, Placement(plan, keep_strides=True).regions, loop.Pass())

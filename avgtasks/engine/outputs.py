"""Giving each job a place, in a file, a folder or memory, and having the loop fill it."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import torch

from avgtasks.engine import loop, names
from avgtasks.engine.live import bytes_of, to_torch
from avgtasks.engine.placement import Placement
from avgtasks.engine.plan import Job, Plan
from avgtasks.engine.revive import Reviver
from avgtasks.errors import InputError
from avgtasks.formats import filenames, hub, safetensors_file, torch_write
from avgtasks.formats.byte_ranges import ByteRange, copy_range
from avgtasks.formats.checkpoint import ROOT, Checkpoint, ExtraState, parsing
from avgtasks.formats.placeholders import Placeholder
from avgtasks.formats.tensors import StoredTensor
from avgtasks.storage.atomic import OutputFile, Staging, Write, staged
from avgtasks.storage.scratch import require_space

Kind = Literal["torch", "bare torch", "safetensors", "folder"]
Finish = Callable[[], None]


def kind_of(output: Path, newest: Checkpoint, weights_only: bool) -> Kind:
    """What to write, going by the output's name and the newest input's format."""
    if output.suffix in (".pt2", ".gguf", ".onnx"):
        raise InputError(f"{output}: that format cannot be written. Use .pt or .safetensors.")
    if output.suffix == ".safetensors":
        return "safetensors"
    if (newest.parts or newest.shards) and not filenames.has_weight_suffix(output.name):
        return "folder"
    return "torch" if newest.pickled and not weights_only else "bare torch"


def bare_kind(plan: Plan) -> Kind:
    """The kind of file for the weights alone: safetensors, if that can hold every entry."""
    for entry in plan.entries.values():
        if not (isinstance(entry, Job) and safetensors_file.can_hold(entry.dtype)):
            return "bare torch"
    return "safetensors"


def write(plan: Plan, output: Path, kind: Kind, how: loop.Pass, *, force: bool = False) -> None:
    """Compute a plan into a file or a folder, which appears whole or not at all."""
    if kind in ("bare torch", "safetensors"):
        plan.require_one_model()
    placement = Placement(plan, keep_strides=kind in ("torch", "bare torch"))
    with staged(output, force) as staging:
        size = sum(region.nbytes for region in placement.regions.values())
        require_space(staging.root.parent, size, "for the output")
        finishes = _lay_out(staging, placement, kind)
        loop.fill(plan, placement.regions, how)
        with parsing(plan.newest.name):
            for finish in finishes:
                finish()
        if kind in ("torch", "folder"):  # these have copied more from an input
            plan.checkpoints[plan.template].check_unchanged()


def _lay_out(staging: Staging, placement: Placement, kind: Kind) -> list[Finish]:
    """Create the output's files and give each region its writers. Returns what is left to do."""
    newest = placement.plan.newest
    with parsing(newest.name):
        if kind == "safetensors":
            safetensors_file.write(staging.create(), placement.weights, newest.metadata)
            return []
        if kind == "bare torch":
            return [torch_write.write_bare(staging.create(), placement.weights)]
        if kind == "torch":
            template = placement.plan.checkpoints[placement.plan.template]
            return [_lay_out_like(staging.create(), template, placement.by_tensor())]
        return _lay_out_folder(staging, placement)


def _lay_out_like(
    file: OutputFile, original: Checkpoint, placeholders: Mapping[StoredTensor, Placeholder]
) -> Finish:
    """Lay out a file in the original's format, with placeholders for its weights."""
    if original.pickled:
        return torch_write.rewrite(file, original.pickled, placeholders)
    safetensors_file.write(file, _weights_of(original, placeholders), original.metadata)
    return lambda: None


def _weights_of(
    part: Checkpoint, placeholders: Mapping[StoredTensor, Placeholder]
) -> dict[str, Placeholder | ExtraState]:
    """A part's new weights, by their names within it."""
    flat = names.named_weights(part.sections, part.name)
    return {key: placeholders[w] if isinstance(w, StoredTensor) else w for key, w in flat.items()}


def _lay_out_folder(staging: Staging, placement: Placement) -> list[Finish]:
    """Lay out a folder like the newest input, and copy its other files."""
    newest, placeholders = placement.plan.newest, placement.by_tensor()
    if placement.plan.options.section is not None:
        raise InputError(
            "A folder needs all of its weights. To average one section, write a .pt or "
            ".safetensors file."
        )
    finishes = []
    written: set[str] = set()
    for path, part in (newest.parts or {ROOT: newest}).items():
        if part.shards:
            weights = _weights_of(part, placeholders) if newest.parts else placement.weights
            written |= hub.write(staging, f"{path}/".lstrip("/"), part, placeholders, weights)
        else:
            finishes.append(_lay_out_like(staging.create(path), part, placeholders))
    copied = dict(newest.sidecars)
    if newest.parts and ROOT not in newest.parts:
        copied |= newest.training_state
    for path in copied.keys() - written:
        source = copied[path]()
        with staging.create_briefly(path) as file:
            copy_range(ByteRange(source, 0, source.size), file.write)
    return finishes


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

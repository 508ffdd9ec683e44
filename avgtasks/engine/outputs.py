"""Giving each job a place, in a file, a folder or memory, and having the loop fill it."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import torch

from avgtasks.engine import loop, names
from avgtasks.engine.digests import Fingerprint
from avgtasks.engine.live import bytes_of, to_torch
from avgtasks.engine.plan import Job, Plan
from avgtasks.engine.revive import Reviver
from avgtasks.errors import InputError
from avgtasks.formats import filenames, hub, safetensors_file, torch_write
from avgtasks.formats.boxes import Shape, row_major
from avgtasks.formats.byte_ranges import ByteRange, copy_range
from avgtasks.formats.checkpoint import Checkpoint, ExtraState, parsing
from avgtasks.formats.target import Blank, Region
from avgtasks.formats.tensors import StoredTensor
from avgtasks.storage.atomic import OutputFile, Staging, Write, staged
from avgtasks.storage.scratch import require_space

Kind = Literal["torch", "bare torch", "safetensors", "folder"]
Finish = Callable[[], None]


def kind_of(output: Path, newest: Checkpoint, weights_only: bool) -> Kind:
    if output.suffix in (".pt2", ".gguf", ".onnx"):
        raise InputError(f"{output}: that format cannot be written. Use .pt or .safetensors.")
    if output.suffix == ".safetensors":
        return "safetensors"
    if (newest.parts or newest.shards) and not filenames.has_weight_suffix(output.name):
        return "folder"
    return "torch" if newest.pickled and not weights_only else "bare torch"


class _Layout:
    """A blank for each name. Tied names share a region, and so are averaged once."""

    def __init__(self, plan: Plan, *, keep_strides: bool) -> None:
        self.plan = plan
        self.regions: dict[Job, Region] = {}
        self.weights: dict[str, Blank | ExtraState] = {}
        placed: dict[object, list[tuple[Job, Blank]]] = {}
        for name, entry in plan.entries.items():
            if isinstance(entry, ExtraState):
                self.weights[name] = entry
                continue
            twins = placed.setdefault(entry.tensors[-1].identity(), [])
            blank = next((blank for twin, blank in twins if _tied(entry, twin)), None)
            if blank is None:
                job, strides = _in_storage_order(entry) if keep_strides else (entry, None)
                shape = entry.tensors[-1].shape
                self.regions[job] = Region(job.dtype, job.tensors[-1].elements)
                blank = Blank(self.regions[job], shape, strides or row_major(shape))
                twins.append((entry, blank))
            self.weights[name] = blank

    def by_tensor(self) -> dict[StoredTensor, Blank]:
        """The blank that replaces each of the template's tensors."""
        blanks: dict[StoredTensor, Blank] = {}
        for name, blank in self.weights.items():
            tensor = self.plan.named[self.plan.template][name]
            if not (isinstance(tensor, StoredTensor) and isinstance(blank, Blank)):
                continue
            if blanks.setdefault(tensor, blank) is not blank and tensor.elements:
                raise InputError(
                    f"{name!r} is tied in {self.plan.newest.name} but not in every input, so "
                    "the result does not fit that file. Use --weights-only."
                )
        return blanks


def _tied(a: Job, b: Job) -> bool:
    """Some formats store a tied tensor twice, so an input may hold an equal copy instead."""
    return (a.rule, a.coefficients) == (b.rule, b.coefficients) and all(
        x.identity() == y.identity() or Fingerprint({"": x}).matches(Fingerprint({"": y}))
        for x, y in zip(a.tensors, b.tensors, strict=True)
    )


def _in_storage_order(job: Job) -> tuple[Job, Shape | None]:
    """Transposed and channels-last tensors stream fastest as they lie, and stay that way."""
    newest = job.tensors[-1]
    if newest.unbroken or len(newest.views) != 1:
        return job, None
    strides = newest.views[0].strides
    order = tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))
    tensors = tuple(tensor.permuted(order) for tensor in job.tensors)
    if all(tensor.unbroken for tensor in tensors):
        return dataclasses.replace(job, tensors=tensors), strides
    return job, None


def write(plan: Plan, output: Path, kind: Kind, how: loop.Pass, *, force: bool = False) -> None:
    if kind in ("bare torch", "safetensors"):
        plan.require_one_model()
    layout = _Layout(plan, keep_strides=kind in ("torch", "bare torch"))
    with staged(output, force) as staging:
        size = sum(region.nbytes for region in layout.regions.values())
        require_space(staging.root.parent, size, "for the output")
        finishes = _lay_out(staging, layout, kind)
        loop.fill(plan, layout.regions, how)
        with parsing(plan.newest.name):
            for finish in finishes:
                finish()
        if kind in ("torch", "folder"):  # these have copied more from an input
            plan.checkpoints[plan.template].check_unchanged()


def _lay_out(staging: Staging, layout: _Layout, kind: Kind) -> list[Finish]:
    newest = layout.plan.newest
    with parsing(newest.name):
        if kind == "safetensors":
            safetensors_file.write(staging.create(), layout.weights, newest.metadata)
            return []
        if kind == "bare torch":
            return [torch_write.write_bare(staging.create(), layout.weights)]
        if kind == "torch":
            template = layout.plan.checkpoints[layout.plan.template]
            return [_like(staging.create(), template, layout.by_tensor())]
        return _lay_out_folder(staging, layout)


def _like(file: OutputFile, original: Checkpoint, blanks: Mapping[StoredTensor, Blank]) -> Finish:
    if original.pickled:
        return torch_write.rewrite(file, original.pickled, blanks)
    flat = names.named_weights(original.sections, original.name)
    own = {key: blanks[w] if isinstance(w, StoredTensor) else w for key, w in flat.items()}
    safetensors_file.write(file, own, original.metadata)
    return lambda: None


def _lay_out_folder(staging: Staging, layout: _Layout) -> list[Finish]:
    newest, blanks = layout.plan.newest, layout.by_tensor()
    if layout.plan.options.section is not None:
        raise InputError(
            "A folder needs all of its weights. To average one section, write a .pt or "
            ".safetensors file."
        )
    finishes = [_like(staging.create(name), part, blanks) for name, part in newest.parts.items()]
    written = hub.write(staging, newest, blanks, layout.weights) if newest.shards else set()
    for name in newest.sidecars.keys() - written:
        source = newest.sidecars[name]()
        copy_range(ByteRange(source, 0, source.size), staging.create(name).write)
    return finishes


def in_memory(plan: Plan, how: loop.Pass | None = None) -> dict[str, Any]:
    """The average as a state dict, with its ties."""
    layout = _Layout(plan, keep_strides=False)
    flat = {}
    for region in layout.regions.values():
        flat[region] = torch.empty(region.elements, dtype=to_torch(region.dtype), device="cpu")
        region.writers.append(_writer_into(bytes_of(flat[region])))
    loop.fill(plan, layout.regions, how or loop.Pass())
    revive = Reviver(plan.newest.name)
    with parsing(plan.newest.name):
        state = {
            name: flat[w.region].view(w.shape) if isinstance(w, Blank) else revive(w.value)
            for name, w in layout.weights.items()
        }
    revive.checksums.verify()
    return state


def _writer_into(memory: memoryview) -> Write:
    def write(offset: int, data: memoryview) -> None:
        memory[offset : offset + len(data)] = data

    return write


def dry_run(plan: Plan) -> None:
    """Raise whatever an average would, and keep nothing."""
    loop.fill(plan, _Layout(plan, keep_strides=True).regions, loop.Pass())

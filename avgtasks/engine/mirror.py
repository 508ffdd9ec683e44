"""Laying out a folder like the newest input's tree: its parts averaged, and the rest copied."""

from collections.abc import Callable, Mapping

from avgtasks.engine import names
from avgtasks.engine.placement import Placement
from avgtasks.errors import InputError
from avgtasks.formats import dcp_write, hub, safetensors_file, torch_write
from avgtasks.formats.byte_ranges import ByteRange, copy_range
from avgtasks.formats.checkpoint import ROOT, Checkpoint, ExtraState, Opener, Weight
from avgtasks.formats.placeholders import Placeholder
from avgtasks.formats.tensors import StoredTensor
from avgtasks.storage.atomic import Staging

Finish = Callable[[], None]
Placeholders = Mapping[StoredTensor, Placeholder]


def can_mirror(part: Checkpoint) -> bool:
    """Whether a part can be written in its own format."""
    is_safetensors = part.format == safetensors_file.FORMAT
    return is_safetensors or bool(part.pickled or part.shards or part.distributed)


def training_state_of(tree: Checkpoint) -> Mapping[str, Opener]:
    """The optimizer's files and the like that a mirror gets. A Hugging Face model gets none."""
    top = tree.parts.get(ROOT) if tree.parts else tree
    return {} if top and top.shards else tree.training_state


def lay_out_folder(staging: Staging, placement: Placement, *, model_only: bool) -> list[Finish]:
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
        copied |= training_state_of(tree)
    elif len(parts) == 1 and tree.shards:
        ((path, part),) = parts.items()
        parts, copied = {ROOT: part}, _below(_prefix(path), copied)

    finishes = []
    for path, part in parts.items():
        if part.shards:
            own = names.named_weights(part.sections, part.name)
            weights = _replaced(own, placeholders) if len(parts) > 1 else placement.weights
            for config in hub.write(staging, _prefix(path), part, placeholders, weights):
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
    if not can_mirror(part):
        raise InputError(
            f"{part.name} is of a kind ({part.format}) that cannot be written into a folder. "
            "Write a .pt or .safetensors file."
        )
    if part.distributed:
        return [dcp_write.rewrite(staging, _prefix(path), part.distributed, placeholders)]
    if part.pickled:
        return [torch_write.rewrite(staging.create(path), part.pickled, placeholders)]
    weights = _replaced(part.sections[()], placeholders)
    safetensors_file.write(staging.create(path), weights, part.metadata)
    return []


def _replaced(
    weights: Mapping[str, Weight], placeholders: Placeholders
) -> dict[str, Placeholder | ExtraState]:
    return {k: placeholders[w] if isinstance(w, StoredTensor) else w for k, w in weights.items()}


def _prefix(path: str) -> str:
    return "" if path == ROOT else f"{path}/"


def _below(prefix: str, files: Mapping[str, Opener]) -> dict[str, Opener]:
    return {path[len(prefix) :]: file for path, file in files.items() if path.startswith(prefix)}

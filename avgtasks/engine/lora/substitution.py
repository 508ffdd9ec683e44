"""A checkpoint with other tensors in the places of some of its own."""

import dataclasses
from collections.abc import Mapping

from avgtasks.errors import InputError, listing
from avgtasks.formats.checkpoint import Checkpoint, Weight
from avgtasks.formats.parts import with_parts
from avgtasks.formats.tensors import StoredTensor


def substituted(checkpoint: Checkpoint, new: Mapping[StoredTensor, StoredTensor]) -> Checkpoint:
    """The same layout, config and other files, with each key of `new` replaced by its value."""
    if checkpoint.parts:
        parts = {path: substituted(part, new) for path, part in checkpoint.parts.items()}
        return with_parts(checkpoint, parts)
    sections: dict[tuple[str, ...], dict[str, Weight]] = {
        path: {k: new.get(w, w) if isinstance(w, StoredTensor) else w for k, w in weights.items()}
        for path, weights in checkpoint.sections.items()
    }
    shards = {new.get(tensor, tensor): file for tensor, file in checkpoint.shards.items()}
    pickled, distributed = checkpoint.pickled, checkpoint.distributed
    if pickled:
        nodes = {node: new.get(tensor, tensor) for node, tensor in pickled.tensors.items()}
        pickled = dataclasses.replace(pickled, tensors=nodes)
    if distributed:
        tensors = {key: new.get(tensor, tensor) for key, tensor in distributed.tensors.items()}
        distributed = dataclasses.replace(distributed, tensors=tensors)
    return dataclasses.replace(
        checkpoint, sections=sections, shards=shards, pickled=pickled, distributed=distributed
    )


def with_added(model: Checkpoint, added: Mapping[str, StoredTensor], origin: str) -> Checkpoint:
    """A model with more tensors, which come from the adapter called `origin`.

    A torch file's tree has no place for them, so it becomes a bare state dict.
    """
    if model.parts or len(model.sections) > 1:
        raise InputError(
            f"{origin} adds {listing(added, 3)}, and the base, {model.name}, has several parts "
            "where they might belong. Give the one model that it was trained on as the base."
        )
    ((path, weights),) = model.sections.items()
    weights = {**weights, **added}
    last = max(model.shards.values(), default=None)
    tensors = (weight for weight in weights.values() if isinstance(weight, StoredTensor))
    shards = {tensor: model.shards.get(tensor, last) for tensor in tensors} if last else {}
    return dataclasses.replace(
        model, sections={path: weights}, shards=shards, pickled=None, distributed=None
    )

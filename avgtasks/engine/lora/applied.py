"""Applying plain LoRA to its base as it is read, which gives a model like any checkpoint.

Whatever changes more than the values of the base's weights is left to PEFT.
"""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence

from avgtasks.engine import base_alignment, lora_keys, names, tied_weights
from avgtasks.engine.base_alignment import ModelTensors, model_tensors
from avgtasks.engine.key_prefixes import pair_names
from avgtasks.engine.lora.adapter import Adapter, counterparts
from avgtasks.engine.lora.substitution import FactorCache, UpdatedWeight, substituted
from avgtasks.engine.lora_keys import FactorPair
from avgtasks.engine.statistics import Statistics
from avgtasks.errors import InputError, listing
from avgtasks.formats.checkpoint import Checkpoint, parsing
from avgtasks.formats.tensors import StoredTensor

# Settings with which an adapter is more than an update to its modules' weights.
_NOT_AN_UPDATE = (
    *("alora_invocation_tokens", "layer_replication", "target_parameters"),
    *("trainable_token_indices", "use_qalora", "megatron_config"),
)


class NotPlainError(InputError):
    """An adapter cannot be applied as it is read. The message is a clause that says why."""


def is_adapter(checkpoint: Checkpoint, section: str | None = None) -> bool:
    """Whether a checkpoint holds an adapter, and so is not a model by itself."""
    keys = base_alignment.base_weights(checkpoint, section)
    has_factors = bool(lora_keys.pairs_in(keys) or lora_keys.other_factors(keys))
    return has_factors or checkpoint.adapter_config is not None


def _tied_groups(model: ModelTensors, statistics: Statistics) -> dict[str, list[str]]:
    return tied_weights.group_across_inputs(
        {n: [t] for n, t in model.tensors.items()}, model.checkpoint, statistics
    )


def with_keys_of(
    full: Checkpoint, model: Checkpoint, section: str | None, statistics: Statistics
) -> Checkpoint:
    """Return the model under a full fine-tune's keys, if the two have the same weights."""
    ours, theirs = model_tensors(full, section), model_tensors(model, section)
    if ours.tensors.keys() == theirs.tensors.keys():
        return model
    pairs = base_alignment.counterparts(ours, theirs, _tied_groups(ours, statistics))
    new = {ours.tensors[name]: theirs.tensors[other] for name, other in pairs.items()}
    if any(base_alignment.unmatched(ours.tensors, theirs.tensors, pairs)):
        return model  # validation will name the differences
    sources = [*full.sources, *model.sources]
    return dataclasses.replace(substituted(full, new), name=model.name, sources=sources)


def _plain_lora(checkpoint: Checkpoint, section: str | None) -> Adapter:
    """Return the one LoRA adapter that a checkpoint is. Raises if it is anything else."""
    if section and not names.matching(checkpoint, section):
        section = None
    found = [adapter for (adapter,) in counterparts([checkpoint], section)]
    obstacle: str | None
    if len(checkpoint.parts) > 1:
        obstacle = "holds an adapter among other weights (give the adapter's own folder)"
    elif not found or lora_keys.other_factors(found[0].tensors):
        obstacle = "is not plain LoRA"
    else:
        configs = found[0].configs().values()
        used = [key for key in _NOT_AN_UPDATE if any(config.get(key) for config in configs)]
        obstacle = f"uses {used[0]}" if used else found[0].obstacle()
    if obstacle:
        raise NotPlainError(obstacle)
    return found[0]


def applied(
    checkpoint: Checkpoint, base: Checkpoint, section: str | None, statistics: Statistics
) -> Checkpoint:
    """Return the base with an adapter's update, which is computed as it is read."""
    with parsing(checkpoint.name):
        adapter = _plain_lora(checkpoint, section)
        tensors = model_tensors(base, section)
        return _AdapterOnBase(adapter, tensors, _tied_groups(tensors, statistics)).model()


def _without_peft_prefix(key: str) -> str:
    """Return the name that an adapter's key has without PEFT's wrappers."""
    return key.removeprefix("base_model.model.").replace(".base_layer.", ".")


class _AdapterOnBase:
    """One adapter, matched to the tensors of its base. `groups` has the base's tied names."""

    def __init__(
        self, adapter: Adapter, base: ModelTensors, groups: Mapping[str, Sequence[str]]
    ) -> None:
        self._adapter, self._base, self._tied_groups = adapter, base, groups
        self._config = adapter.part.adapter_config or {}
        self._pairs = {_without_peft_prefix(pair.key("weight")): pair for pair in adapter.pairs}
        own = {key for pair in adapter.pairs for key in (pair.down, pair.up, pair.alpha)}
        # Whole tensors: `modules_to_save`, trained biases, and copies of embeddings.
        self._saved = {
            _without_peft_prefix(key): tensor
            for key, tensor in base_alignment.floats_in(adapter.tensors).items()
            if key not in own
        }
        self._shapes = {name: self._product_shape(pair) for name, pair in self._pairs.items()}
        self._shapes |= {name: tensor.shape for name, tensor in self._saved.items()}
        self._names = self._names_in_base()

    def _product_shape(self, pair: FactorPair) -> tuple[int, ...]:
        tensors = self._adapter.tensors
        return (*tensors[pair.up].shape[:1], *tensors[pair.down].shape[1:])

    def _names_in_base(self) -> dict[str, str]:
        """Return the base's name for each tensor that the adapter changes and the base has."""

        def either_way(shape: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(sorted(shape))

        found = pair_names(
            {name: either_way(shape) for name, shape in self._shapes.items()},
            {name: either_way(tensor.shape) for name, tensor in self._base.tensors.items()},
            self._base.checkpoint.name,
        )
        if lacking := [name for name in self._shapes if name not in found]:
            raise NotPlainError(f"changes {listing(lacking, 3)}, which the base lacks")
        return found

    def model(self) -> Checkpoint:
        """Return the base with the adapter's changes."""
        in_base = {name: self._base.tensors[own] for name, own in self._names.items()}
        if tied := list(filter(self._is_tied, in_base)):
            raise NotPlainError(f"changes {tied[0]!r}, which the base ties to another layer")
        if resized := [n for n, t in self._saved.items() if t.shape != in_base[n].shape]:
            raise NotPlainError(f"has {resized[0]!r} in another shape than the base")
        new = {in_base[name]: tensor for name, tensor in self._saved.items()}
        loaded, scalings = FactorCache(self._adapter), self._adapter.scalings()
        for name, pair in self._pairs.items():
            weight = new.get(in_base[name], in_base[name])
            scale, transposed = scalings[pair.down].scale, self._is_transposed(name, weight)
            new[in_base[name]] = UpdatedWeight(weight, loaded, pair, scale, transposed)
        return substituted(self._base.checkpoint, new)

    def _is_tied(self, name: str) -> bool:
        """Whether the base uses this weight in two places."""
        own = self._names[name]
        is_token_table = self._base.checkpoint.config is not None and names.is_embedding(own)
        # A tied head is not stored, so only the config shows it. Most configs leave out a `true`.
        may_be_tied = tied_weights.declared_in_config(self._base.checkpoint) is not False
        return len(self._tied_groups[own]) > 1 or (is_token_table and may_be_tied)

    def _is_transposed(self, name: str, weight: StoredTensor) -> bool:
        """Whether the weight is stored as (in, out), as in an embedding or GPT-2's Conv1D."""
        pair = self._pairs[name]
        shape, up = self._product_shape(pair), self._adapter.tensors[pair.up]
        is_pointwise = all(size == 1 for size in up.shape[2:])
        is_matrix = len(shape) == 2
        fits = weight.shape == shape or (is_matrix and weight.shape == shape[::-1])
        if not (is_pointwise and fits):
            raise NotPlainError(
                f"has an update of shape {shape} for {name!r}, which is {weight.shape} in the base"
            )
        if "lora_embedding" in pair.down:
            return True
        is_square = is_matrix and shape[0] == shape[1]
        if not is_square:
            return weight.shape != shape
        # PEFT corrects `fan_in_fan_out` layer by layer, so a neighbour's shape tells more.
        nearest = max(
            self._non_square_layers, key=lambda other: _shared_depth(name, other), default=None
        )
        if nearest and _shared_depth(name, nearest):
            return self._non_square_layers[nearest]
        if self._config.get("fan_in_fan_out"):
            raise NotPlainError(f"does not show which way round {name!r} is stored")
        return False

    @functools.cached_property
    def _non_square_layers(self) -> dict[str, bool]:
        """Whether each linear layer that is not square is transposed; one of each kind."""
        last_of_kind = {}
        for name, pair in self._pairs.items():
            shape = self._product_shape(pair)
            if len(shape) == 2 and shape[0] != shape[1] and "lora_embedding" not in pair.down:
                kind = "".join(letter for letter in name if not letter.isdigit())
                is_transposed = self._base.tensors[self._names[name]].shape != shape
                last_of_kind[kind] = name, is_transposed
        return dict(last_of_kind.values())


def _shared_depth(a: str, b: str) -> int:
    """Return how many leading parts two dotted names have in common."""
    return len(os.path.commonprefix([a.split("."), b.split(".")]))

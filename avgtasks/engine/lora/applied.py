"""Applying a LoRA adapter to its base, which gives a model that is read like any checkpoint."""

import dataclasses
import functools
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from avgtasks.engine import base_alignment, lora_keys, names, tied_weights
from avgtasks.engine.base_alignment import ModelTensors
from avgtasks.engine.key_prefixes import pair_names
from avgtasks.engine.lora.adapter import Adapter, counterparts
from avgtasks.engine.lora.substitution import FactorCache, UpdatedWeight, substituted, with_added
from avgtasks.engine.lora_keys import FactorPair
from avgtasks.engine.statistics import Statistics
from avgtasks.engine.values import are_identical
from avgtasks.errors import InputError, MismatchError, listing
from avgtasks.formats.checkpoint import Checkpoint, parsing
from avgtasks.formats.tensors import StoredTensor

# Settings with which an adapter is more than an update to its modules' weights.
_NOT_AN_UPDATE = (
    *("alora_invocation_tokens", "layer_replication", "target_parameters"),
    *("trainable_token_indices", "use_qalora", "megatron_config"),
)
_MERGE_FIRST = "Merge it into its base with the tool that trained it, and give that model instead."
# PEFT's `task_type`, and how transformers ends the name of the class for it.
_CLASS_ENDINGS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_DEFAULT_LABELS = 2  # what transformers assumes for a config without `id2label`


def is_adapter(checkpoint: Checkpoint, section: str | None = None) -> bool:
    """Whether a checkpoint holds an adapter, and so is not a model by itself."""
    keys = base_alignment.base_weights(checkpoint, section)
    has_factors = bool(lora_keys.pairs_in(keys) or lora_keys.other_factors(keys))
    return has_factors or checkpoint.adapter_config is not None


def full_models(
    checkpoints: Sequence[Checkpoint],
    base: Checkpoint,
    section: str | None = None,
    statistics: Statistics | None = None,
) -> tuple[list[Checkpoint], list[str]]:
    """Return the inputs with each adapter applied to the base, and notices about that.

    Such a model is laid out like the base, with its config and tokenizer. If a full fine-tune among
    the inputs has other keys, it is laid out like that one. No weight is read or computed yet.
    """
    known = statistics or Statistics()
    if is_adapter(base, section):
        raise InputError(f"The base, {base.name}, holds an adapter. {_MERGE_FIRST}")
    full = [checkpoint for checkpoint in checkpoints if not is_adapter(checkpoint, section)]
    models, notices = [], []
    for model in checkpoints:
        if model not in full:
            apply = functools.partial(_applied, model, base, section, known)
            model, found = known.remember(("applied", model, base, section), apply)
            notices += found
            if full:
                model = _laid_out_like(full[-1], model, section, known)
        models.append(model)
    return models, list(dict.fromkeys(notices))


def _tensors_of(checkpoint: Checkpoint, section: str | None) -> ModelTensors:
    return ModelTensors(
        checkpoint, base_alignment.floats_in(base_alignment.base_weights(checkpoint, section))
    )


def _tied_groups(model_tensors: ModelTensors, statistics: Statistics) -> dict[str, list[str]]:
    return tied_weights.group_across_inputs(
        {n: [t] for n, t in model_tensors.tensors.items()}, model_tensors.checkpoint, statistics
    )


def _laid_out_like(
    full: Checkpoint, model: Checkpoint, section: str | None, statistics: Statistics
) -> Checkpoint:
    """Return the model under a full fine-tune's keys, if it has all of that one's weights."""
    ours, theirs = _tensors_of(full, section), _tensors_of(model, section)
    if ours.tensors.keys() == theirs.tensors.keys():
        return model
    pairs = base_alignment.counterparts(ours, theirs, _tied_groups(ours, statistics))
    new = {ours.tensors[name]: theirs.tensors[other] for name, other in pairs.items()}
    if len(pairs) < len(ours.tensors):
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
        obstacle = "holds an adapter among other files of weights"
    elif not found or lora_keys.other_factors(found[0].tensors):
        obstacle = "is not plain LoRA"
    else:
        configs = found[0].configs().values()
        used = [key for key in _NOT_AN_UPDATE if any(config.get(key) for config in configs)]
        obstacle = f"uses {used[0]}" if used else found[0].obstacle()
    if obstacle:
        raise InputError(
            f"{checkpoint.name} {obstacle}, so its update to the base is not known. {_MERGE_FIRST}"
        )
    return found[0]


def _applied(
    checkpoint: Checkpoint, base: Checkpoint, section: str | None, statistics: Statistics
) -> tuple[Checkpoint, list[str]]:
    with parsing(checkpoint.name):
        adapter = _plain_lora(checkpoint, section)
        model_tensors = _tensors_of(base, section)
        application = _AdapterOnBase(
            adapter, model_tensors, _tied_groups(model_tensors, statistics)
        )
        model = application.model()
    sources = [*base.sources, *checkpoint.sources]
    verified = base.verified and checkpoint.verified
    model = dataclasses.replace(model, name=checkpoint.name, sources=sources, verified=verified)
    return model, application.notices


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
        self.notices = self._other_base_notices()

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
        for name in self._shapes.keys() - found.keys():
            if twin := base_alignment.find_tied_counterpart(
                name, self._shapes[name], self._base, set()
            ):
                found[name] = twin
        if lacking := [name for name in self._pairs if name not in found]:
            raise MismatchError(
                f"{self._adapter.name} adapts {listing(lacking, 3)}, which the base, "
                f"{self._base.checkpoint.name}, lacks. Give the model that it was trained on."
            )
        return found

    def model(self) -> Checkpoint:
        """Return the base with the adapter's changes."""
        heads = self._untied_heads()
        changed = {
            self._base_name(name): tensor
            for name, tensor in self._saved.items()
            if name in self._names and name not in heads
        }
        loaded, scalings = FactorCache(self._adapter), self._adapter.scalings()
        # The embedding comes first: where PEFT ties two adapters, it has the original.
        for name in sorted(self._pairs, key=names.is_token_head):
            first, pair = self._base_name(name), self._pairs[name]
            weight = changed.get(first, self._base.tensors[first])
            if self._is_tied(name) and not self._config.get("ensure_weight_tying"):
                if heads or isinstance(weight, UpdatedWeight):
                    raise self._untied_error(name)
                self.notices.append(
                    f"The base ties {name!r} to another layer, which therefore gets its LoRA "
                    "update too, unlike in the unmerged adapter."
                )
            if not isinstance(weight, UpdatedWeight):
                transposed = self._is_transposed(name, weight)
                changed[first] = UpdatedWeight(
                    weight, loaded, pair, scalings[pair.down].scale, transposed
                )
        tensors = self._base.tensors
        new = {
            tensors[twin]: t for first, t in changed.items() for twin in self._tied_groups[first]
        }
        model = substituted(self._base.checkpoint, new)
        if heads:
            self.notices.append(
                f"The adapters train {listing(heads)} apart from the embedding, so the result does "
                "not tie the two."
            )
            config = model.config and model.config | {"tie_word_embeddings": False}
            model = with_added(dataclasses.replace(model, config=config), heads, self._adapter.name)
        if added := {name: t for name, t in self._saved.items() if name not in self._names}:
            model = with_added(model, added, self._adapter.name)
        return self._with_head_config(model, list(added))

    def _with_head_config(self, model: Checkpoint, added: list[str]) -> Checkpoint:
        """Return the model with a config that fits the adapter's head, or else add a notice."""
        resized = [
            name
            for name, tensor in self._saved.items()
            if name in self._names and tensor.shape != self._base.tensors[self._names[name]].shape
        ]
        config = _config_for_task(model.config, self._config.get("task_type"), self._saved)
        if config and config != model.config:
            self.notices.append(
                f"The adapters have a head for their task, so the result is a "
                f"{config['architectures'][0]}. They do not hold the names of its labels."
            )
        elif not config and (added or resized):
            self.notices.append(
                f"The adapters add {listing(added + resized)}, which the base's config does not "
                "describe. Load the result with the class and the number of labels that they "
                "have (in a recipe, through model.factory)."
            )
        return dataclasses.replace(model, config=config) if config else model

    def _other_base_notices(self) -> list[str]:
        """Return a notice if the adapter's config names another base."""
        named, given = self._config.get("base_model_name_or_path"), self._base.checkpoint.name
        if not named or Path(str(named)).name.lower() in given.lower():
            return []
        return [f"The adapters were trained on {named}. Check that {given} is that model."]

    def _base_name(self, name: str) -> str:
        """Return the first of the base's tied names for one of the adapter's weights."""
        return self._tied_groups[self._names[name]][0]

    def _is_tied(self, name: str) -> bool:
        """Whether the base uses this weight in two places."""
        first, config = self._base_name(name), self._base.checkpoint.config or {}
        is_head_of_embedding = names.is_token_head(name) and names.is_embedding(first)
        has_row_per_token = self._base.tensors[first].shape[:1] == (config.get("vocab_size"),)
        is_token_table = has_row_per_token and names.is_embedding(first)
        declared = bool(tied_weights.declared_in_config(self._base.checkpoint)) and is_token_table
        has_head = self._config.get("task_type") in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM")
        return len(self._tied_groups[first]) > 1 or is_head_of_embedding or (declared and has_head)

    def _untied_heads(self) -> dict[str, StoredTensor]:
        """Return the heads that the base ties to its embedding, but the adapter trained apart."""
        if self._config.get("ensure_weight_tying"):
            return {}
        trained = [f".{module}.weight" for module in self._config.get("modules_to_save") or ()]
        by_weight: dict[str, list[str]] = {}
        for name in self._saved:
            if name in self._names and self._is_tied(name):
                by_weight.setdefault(self._base_name(name), []).append(name)
        heads = {}
        for first, saved in by_weight.items():
            is_trained = any(f".{name}".endswith(tuple(trained)) for name in saved)
            is_trained_alone = is_trained and len(saved) == 1
            if not is_trained_alone and are_identical([self._saved[name] for name in saved]):
                continue
            own = [name for name in saved if names.is_token_head(name)]
            if len(own) != 1 or not names.is_embedding(first):
                raise self._untied_error(saved[0])
            heads[own[0]] = self._saved[own[0]]
        return heads

    def _untied_error(self, name: str) -> InputError:
        return InputError(
            f"{self._adapter.name} trains {name!r} apart from the layer that the base ties it to, "
            f"so the result would not fit the base's layout. {_MERGE_FIRST}"
        )

    def _is_transposed(self, name: str, weight: StoredTensor) -> bool:
        """Whether the weight is stored as (in, out), as in an embedding or GPT-2's Conv1D."""
        pair = self._pairs[name]
        shape, up = self._product_shape(pair), self._adapter.tensors[pair.up]
        is_pointwise = all(size == 1 for size in up.shape[2:])
        is_matrix = len(shape) == 2
        fits = weight.shape == shape or (is_matrix and weight.shape == shape[::-1])
        if not (is_pointwise and fits):
            what = "vocabularies" if names.has_token_rows(name) else "shapes"
            raise MismatchError(
                f"The {what} differ: {self._adapter.name} has an update of shape {shape} for "
                f"{name!r}, which is {weight.shape} in the base, {self._base.checkpoint.name}. "
                "Give the model that it was trained on."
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
        return bool(self._config.get("fan_in_fan_out"))

    @functools.cached_property
    def _non_square_layers(self) -> dict[str, bool]:
        """Whether each linear layer that is not square is transposed; one of each kind."""
        found = {}
        for name, pair in self._pairs.items():
            shape = self._product_shape(pair)
            if len(shape) == 2 and shape[0] != shape[1] and "lora_embedding" not in pair.down:
                kind = "".join(letter for letter in name if not letter.isdigit())
                found[kind] = name, self._base.tensors[self._base_name(name)].shape != shape
        return dict(found.values())


def _shared_depth(a: str, b: str) -> int:
    """Return how many leading parts two dotted names have in common."""
    return len(os.path.commonprefix([a.split("."), b.split(".")]))


def _config_for_task(
    config: Mapping[str, Any] | None, task: str | None, saved: Mapping[str, StoredTensor]
) -> dict[str, Any] | None:
    """Return the base's config with the task's class and label count, or None if one is unknown."""
    if not (config and config.get("architectures") and task in _CLASS_ENDINGS):
        return None
    family = re.fullmatch(r"(.+?)(For[A-Z]\w*|LMHeadModel|Model)", config["architectures"][0])
    counts = {
        tensor.shape[0]
        for name, tensor in saved.items()
        if len(tensor.shape) == 2 and names.is_head(name) and not names.has_token_rows(name)
        if not re.search(r"dense|pre_classifier", name)  # a head's hidden layer
    }
    if not family or len(counts) != 1:
        return None
    changed: dict[str, Any] = {"architectures": [family[1] + _CLASS_ENDINGS[task]]}
    if (count := counts.pop()) != len(config.get("id2label") or range(_DEFAULT_LABELS)):
        labels = [f"LABEL_{number}" for number in range(count)]
        changed["id2label"] = {str(number): label for number, label in enumerate(labels)}
        changed["label2id"] = {label: number for number, label in enumerate(labels)}
    return {**config, **changed}

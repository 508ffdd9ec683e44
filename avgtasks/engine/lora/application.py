"""What one LoRA adapter makes of each tensor of its base."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from avgtasks.engine import lineup
from avgtasks.engine.factors import Pair
from avgtasks.engine.lineup import Side, roles
from avgtasks.engine.lineup.prefixes import pair_names
from avgtasks.engine.lora.adapter import Adapter
from avgtasks.engine.lora.heads import config_for_task
from avgtasks.engine.lora.substitution import substituted, with_added
from avgtasks.engine.lora.updated import Factors, Updated
from avgtasks.engine.values import are_identical
from avgtasks.errors import InputError, MismatchError, listing
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.formats.tensors import StoredTensor

MERGE_FIRST = "Merge it into its base with the tool that trained it, and give that model instead."


def _in_model(key: str) -> str:
    """The name that an adapter's key has without PEFT's wrappers."""
    return key.removeprefix("base_model.model.").replace(".base_layer.", ".")


class Application:
    """Works out what one adapter makes of each tensor of the base."""

    def __init__(self, adapter: Adapter, base: Side, groups: Mapping[str, Sequence[str]]) -> None:
        self._adapter, self._base, self._groups = adapter, base, groups
        self._config = adapter.part.adapter_config or {}
        self._pairs = {_in_model(pair.key("weight")): pair for pair in adapter.pairs}
        own = {key for pair in adapter.pairs for key in (pair.down, pair.up, pair.alpha)}
        # Whole tensors: `modules_to_save`, trained biases, and copies of embeddings.
        self._saved = {
            _in_model(key): tensor
            for key, tensor in lineup.floats_in(adapter.tensors).items()
            if key not in own
        }
        self._shapes = {name: self._product_shape(pair) for name, pair in self._pairs.items()}
        self._shapes |= {name: tensor.shape for name, tensor in self._saved.items()}
        self._names = self._names_in_base()
        self.notices = self._other_base()

    def _product_shape(self, pair: Pair) -> tuple[int, ...]:
        tensors = self._adapter.tensors
        return (*tensors[pair.up].shape[:1], *tensors[pair.down].shape[1:])

    def _names_in_base(self) -> dict[str, str]:
        """The base's name for each tensor that the adapter changes and the base has."""

        def either_way(shape: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(sorted(shape))

        found = pair_names(
            {name: either_way(shape) for name, shape in self._shapes.items()},
            {name: either_way(tensor.shape) for name, tensor in self._base.tensors.items()},
            self._base.checkpoint.name,
        )
        for name in self._shapes.keys() - found.keys():
            if twin := lineup.stored_once(name, self._shapes[name], self._base, set()):
                found[name] = twin
        if lacking := [name for name in self._pairs if name not in found]:
            raise MismatchError(
                f"{self._adapter.name} adapts {listing(lacking, 3)}, which the base, "
                f"{self._base.checkpoint.name}, lacks. Give the model that it was trained on."
            )
        return found

    def model(self) -> Checkpoint:
        """The base with the adapter's changes."""
        heads = self._untied_heads()
        changed = {
            self._first(name): tensor
            for name, tensor in self._saved.items()
            if name in self._names and name not in heads
        }
        loaded, scalings = Factors(self._adapter), self._adapter.scalings()
        # The embedding comes first: where PEFT ties two adapters, it has the original.
        for name in sorted(self._pairs, key=roles.is_token_head):
            first, pair = self._first(name), self._pairs[name]
            weight = changed.get(first, self._base.tensors[first])
            if self._is_tied(name) and not self._config.get("ensure_weight_tying"):
                if heads or isinstance(weight, Updated):
                    raise self._untied(name)
                self.notices.append(
                    f"The base ties {name!r} to another layer, which therefore gets its LoRA "
                    "update too, unlike in the unmerged adapter."
                )
            if not isinstance(weight, Updated):
                transposed = self._is_transposed(name, weight)
                changed[first] = Updated(
                    weight, loaded, pair, scalings[pair.down].scale, transposed
                )
        tensors = self._base.tensors
        new = {tensors[twin]: t for first, t in changed.items() for twin in self._groups[first]}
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
        return self._described(model, list(added))

    def _described(self, model: Checkpoint, added: list[str]) -> Checkpoint:
        """The model with a config that fits the adapter's head, or else with a notice."""
        resized = [
            name
            for name, tensor in self._saved.items()
            if name in self._names and tensor.shape != self._base.tensors[self._names[name]].shape
        ]
        config = config_for_task(model.config, self._config.get("task_type"), self._saved)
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

    def _other_base(self) -> list[str]:
        """The notice, if needed, that the adapter's config names another base."""
        named, given = self._config.get("base_model_name_or_path"), self._base.checkpoint.name
        if not named or Path(str(named)).name.lower() in given.lower():
            return []
        return [f"The adapters were trained on {named}. Check that {given} is that model."]

    def _first(self, name: str) -> str:
        """The first of the base's names for the weight that the adapter calls this."""
        return self._groups[self._names[name]][0]

    def _is_tied(self, name: str) -> bool:
        """Whether the base uses this weight in two places."""
        first, config = self._first(name), self._base.checkpoint.config or {}
        is_head_of_embedding = roles.is_token_head(name) and roles.is_embedding(first)
        tokens = self._base.tensors[first].shape[:1] == (config.get("vocab_size"),)
        declared = bool(config.get("tie_word_embeddings")) and tokens and roles.is_embedding(first)
        has_head = self._config.get("task_type") in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM")
        return len(self._groups[first]) > 1 or is_head_of_embedding or (declared and has_head)

    def _untied_heads(self) -> dict[str, StoredTensor]:
        """The heads that the base ties to its embedding, and that the adapter has trained apart."""
        if self._config.get("ensure_weight_tying"):
            return {}
        trained = [f".{module}.weight" for module in self._config.get("modules_to_save") or ()]
        by_weight: dict[str, list[str]] = {}
        for name in self._saved:
            if name in self._names and self._is_tied(name):
                by_weight.setdefault(self._first(name), []).append(name)
        heads = {}
        for first, saved in by_weight.items():
            is_trained = any(f".{name}".endswith(tuple(trained)) for name in saved)
            if (len(saved) > 1 or not is_trained) and are_identical(
                [self._saved[n] for n in saved]
            ):
                continue
            own = [name for name in saved if roles.is_token_head(name)]
            if len(own) != 1 or not roles.is_embedding(first):
                raise self._untied(saved[0])
            heads[own[0]] = self._saved[own[0]]
        return heads

    def _untied(self, name: str) -> InputError:
        return InputError(
            f"{self._adapter.name} trains {name!r} apart from the layer that the base ties it to, "
            f"so the result would not fit the base's layout. {MERGE_FIRST}"
        )

    def _is_transposed(self, name: str, weight: StoredTensor) -> bool:
        """Whether the weight is stored as (in, out), as in an embedding or GPT-2's Conv1D."""
        pair = self._pairs[name]
        shape, up = self._product_shape(pair), self._adapter.tensors[pair.up]
        is_pointwise = all(size == 1 for size in up.shape[2:])
        if not is_pointwise or weight.shape not in (
            shape,
            shape[::-1] if len(shape) == 2 else shape,
        ):
            what = "vocabularies" if roles.has_token_rows(name) else "shapes"
            raise MismatchError(
                f"The {what} differ: {self._adapter.name} has an update of shape {shape} for "
                f"{name!r}, which is {weight.shape} in the base, {self._base.checkpoint.name}. "
                "Give the model that it was trained on."
            )
        if "lora_embedding" in pair.down or len(shape) != 2 or shape[0] != shape[1]:
            return "lora_embedding" in pair.down or weight.shape != shape
        # PEFT corrects `fan_in_fan_out` layer by layer, so a neighbour's shape tells more.
        nearest = max(self._oblong, key=lambda other: _shared_depth(name, other), default=None)
        if nearest and _shared_depth(name, nearest):
            return self._oblong[nearest]
        return bool(self._config.get("fan_in_fan_out"))

    @functools.cached_property
    def _oblong(self) -> dict[str, bool]:
        """Whether each linear layer that is not square is transposed; one of each kind."""
        found = {}
        for name, pair in self._pairs.items():
            shape = self._product_shape(pair)
            if len(shape) == 2 and shape[0] != shape[1] and "lora_embedding" not in pair.down:
                kind = "".join(letter for letter in name if not letter.isdigit())
                found[kind] = name, self._base.tensors[self._first(name)].shape != shape
        return dict(found.values())


def _shared_depth(a: str, b: str) -> int:
    return len(os.path.commonprefix([a.split("."), b.split(".")]))

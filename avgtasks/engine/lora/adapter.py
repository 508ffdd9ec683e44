"""The LoRA factors in one file or PEFT folder, and how they are scaled."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from avgtasks.engine import factors, names
from avgtasks.engine.digests import tensors_in
from avgtasks.engine.factors import Pair
from avgtasks.engine.lora import scaling
from avgtasks.engine.lora.scaling import Scaling
from avgtasks.engine.values import only_value
from avgtasks.formats import filenames
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.formats.tensors import StoredTensor, expect

# diffusers keeps a PEFT config for each component here, with the component before each key.
DIFFUSERS_CONFIG = "lora_adapter_metadata"
_PEFT_PREFIX = "base_model.model."
_KEEPS_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
_VARIANTS = ("use_dora", "lora_bias", "use_bdlora", "kasa_config", "arrow_config")
_VARIANT_KEYS = ("dora_scale", "lora_magnitude_vector", "lora_mid", "lora_E")
_SCALE_ENDINGS = ("alpha", "rank", "scaling", ".scale", "lora_scale")


@dataclass(eq=False)
class Adapter:
    """The pairs of factors in one part of the input called `name`."""

    name: str
    part: Checkpoint
    tensors: dict[str, StoredTensor]
    pairs: list[Pair]

    @property
    def is_peft_lora(self) -> bool:
        return (self.part.adapter_config or {}).get("peft_type") == "LORA"

    @property
    def lacks_its_config(self) -> bool:
        """Whether the keys are PEFT's, but its alpha is nowhere."""
        has_peft_keys = any(pair.down.startswith(_PEFT_PREFIX) for pair in self.pairs)
        return has_peft_keys and not self.configs()

    def configured_scaling(self) -> list[Any]:
        return [(self.part.adapter_config or {}).get(key) for key in scaling.KEYS]

    def configs(self) -> dict[str, dict[str, Any]]:
        """Each PEFT config, by the prefix of the keys that it is for."""
        found: dict[str, dict[str, Any]] = {"": dict(self.part.adapter_config or {})}
        for key, value in json.loads(self.part.metadata.get(DIFFUSERS_CONFIG, "{}")).items():
            component, dot, setting = key.rpartition(".")
            found.setdefault(component + dot, {})[setting] = value
        return {prefix: config for prefix, config in found.items() if "lora_alpha" in config}

    def scalings(self) -> dict[str, Scaling]:
        """Each pair's scaling, by its A factor's key: from a config, else from `alpha`, else 1."""
        alphas = {pair: self.alpha_of(pair) for pair in self.pairs}
        expect(alpha for alpha in alphas.values() if alpha)
        found = {}
        for pair, alpha in alphas.items():
            rank = self._rows(pair)
            found[pair.down] = Scaling(rank, only_value(alpha) / rank if alpha else 1.0)
        for prefix, config in self.configs().items():
            modules = {
                pair: pair.module.removeprefix(prefix).removeprefix(_PEFT_PREFIX)
                for pair in self.pairs
                if pair.down.startswith(prefix)
            }
            rows = {module: self._rows(pair) for pair, module in modules.items()}
            configured = scaling.of_modules(config, rows)
            found |= {pair.down: configured[module] for pair, module in modules.items()}
        return found

    def _rows(self, pair: Pair) -> int:
        return max(self.tensors[pair.down].shape[0], 1)  # AdaLoRA may prune every row

    def alpha_of(self, pair: Pair) -> StoredTensor | None:
        """A pair's fixed scale. Beside a base weight, an `alpha` may be learned."""
        alpha = self.tensors.get(pair.alpha)
        if alpha is None or alpha.elements != 1 or factors.has_base(pair.key(""), self.tensors):
            return None
        return alpha

    def obstacle(self) -> str | None:
        """Why an adapter of a higher rank cannot stand in for this one, or None if it can."""
        for config in self.configs().values():
            changes_base = config.get("init_lora_weights", True) not in _KEEPS_THE_BASE
            if changes_base or any(map(config.get, _VARIANTS)):
                return "uses DoRA, a LoRA bias, another variant or a start that changes the base"
        biases = {pair.up.removesuffix("weight") + "bias" for pair in self.pairs}
        for key in self.tensors:
            if key in biases or any(sign in key.split(".") for sign in _VARIANT_KEYS):
                return f"is not plain LoRA ({key!r})"
        for pair in self.pairs:
            if self.tensors[pair.up].shape[1:2] != self.tensors[pair.down].shape[:1]:
                return f"has grouped or transposed factors ({pair.down!r})"
        if self.part.adapter_config is not None:
            return None if self.is_peft_lora else "is not plain LoRA"
        if self.lacks_its_config:
            return "is given without its folder, whose adapter_config.json has the scale"
        if not self._is_for_any_rank():
            return "belongs to a model whose code fixes the rank"
        alphas = {pair.alpha for pair in self.pairs}
        for key, tensor in self.tensors.items():
            if tensor.elements == 1 and key.endswith(_SCALE_ENDINGS) and key not in alphas:
                return f"has a scale that belongs to no known pair of factors ({key!r})"
        return None

    def _is_for_any_rank(self) -> bool:
        """Whether this is a bare file of factors, from which a loader takes the rank."""
        if list(self.part.sections) != [()] or self.part.parts or self.part.distributed:
            return False
        return all(
            pair.down.endswith(("A.weight", "down.weight"))
            and not factors.has_base(pair.key(""), self.tensors)
            for pair in self.pairs
        )


def counterparts(checkpoints: Sequence[Checkpoint], section: str | None) -> Iterator[list[Adapter]]:
    """Each adapter among the newest input's parts, with that of each other input, oldest first."""
    if not factors.pairs_in(names.weights_of(checkpoints[-1], section)):
        return
    chosen = [set(names.weights_of(checkpoint, section).values()) for checkpoint in checkpoints]
    for parts in _same_parts(checkpoints):
        adapters = []
        for whole, part, wanted in zip(checkpoints, parts, chosen, strict=True):
            tensors = tensors_in(names.weights_of(part, None))
            pairs = [pair for pair in factors.pairs_in(tensors) if tensors[pair.down] in wanted]
            adapters.append(Adapter(whole.name, part, tensors, pairs))
        if adapters[-1].pairs:
            yield adapters


def _same_parts(checkpoints: Sequence[Checkpoint]) -> list[list[Checkpoint]]:
    """The inputs' parts that belong together; or the whole inputs, if their trees differ."""
    trees = [checkpoint.parts or {"": checkpoint} for checkpoint in checkpoints]
    if all(len(tree) == 1 for tree in trees):
        return [[part for tree in trees for part in tree.values()]]
    paths = [sorted(tree, key=lambda path: (filenames.stem(path), path)) for tree in trees]
    if len({tuple(map(filenames.stem, own)) for own in paths}) > 1:
        return [list(checkpoints)]
    ordered = [[tree[path] for path in own] for tree, own in zip(trees, paths, strict=True)]
    return [list(parts) for parts in zip(*ordered, strict=True)]

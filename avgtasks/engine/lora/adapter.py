"""The LoRA factors in one file or PEFT folder, and the rank and scale of each pair."""

from __future__ import annotations

import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from avgtasks.engine import live, lora_keys, names
from avgtasks.engine.digests import tensors_in
from avgtasks.engine.lora_keys import FactorPair
from avgtasks.engine.values import only_value, sample
from avgtasks.errors import InputError, NonFiniteError
from avgtasks.formats import filenames
from avgtasks.formats.byte_ranges import Checksums
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.formats.tensors import StoredTensor, expect
from avgtasks.utils.lazy import torch

Config = Mapping[str, Any]
_SCALING_KEYS = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
# diffusers keeps a PEFT config for each component here, with the component before each key.
DIFFUSERS_CONFIG = "lora_adapter_metadata"
_PEFT_PREFIX = "base_model.model."
# The values of `init_lora_weights` that leave the base's weights as they are, unlike PiSSA.
_KEEPS_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
# The settings, and the parts of keys, that show an update to be more than `up @ down`.
_VARIANTS = ("use_dora", "lora_bias", "use_bdlora", "kasa_config", "arrow_config")
_VARIANT_KEYS = ("dora_scale", "lora_magnitude_vector", "lora_mid", "lora_E")
_SCALE_ENDINGS = ("alpha", "rank", "scaling", ".scale", "lora_scale")
_FACTORS_SAMPLED = 8
# LoRA's A starts at random and moves slowly: the cosine is near 1 within a run, and else near 0.
_ONE_START_COSINE = 0.5


class Scaling(NamedTuple):
    """A pair's rank and scale. Its update is `scale * up @ down`, for each expert if it has any."""

    rank: int
    scale: float
    # The name that a config's patterns match. There are several if the keys do not show which of
    # a module's `target_parameters` the pair is for.
    names: frozenset[str] = frozenset()


@dataclass(eq=False)
class Adapter:
    """The pairs of factors in one part of the input called `name`."""

    name: str
    part: Checkpoint
    tensors: dict[str, StoredTensor]
    pairs: list[FactorPair]

    @property
    def is_peft_lora(self) -> bool:
        return (self.part.adapter_config or {}).get("peft_type") == "LORA"

    @property
    def lacks_its_config(self) -> bool:
        """Whether the keys are PEFT's, but its alpha is nowhere."""
        has_peft_keys = any(pair.down.startswith(_PEFT_PREFIX) for pair in self.pairs)
        return has_peft_keys and not self.configs()

    def configured_scaling(self) -> list[Any]:
        """Return the values of the PEFT config that set ranks and scales."""
        return [(self.part.adapter_config or {}).get(key) for key in _SCALING_KEYS]

    def configs(self) -> dict[str, dict[str, Any]]:
        """Return each PEFT config, by the prefix of the keys that it is for."""
        found: dict[str, dict[str, Any]] = {"": dict(self.part.adapter_config or {})}
        for key, value in json.loads(self.part.metadata.get(DIFFUSERS_CONFIG, "{}")).items():
            component, dot, setting = key.rpartition(".")
            found.setdefault(component + dot, {})[setting] = value
        return {prefix: config for prefix, config in found.items() if "lora_alpha" in config}

    def scalings(self) -> dict[str, Scaling]:
        """Return each pair's scaling by its A factor's key: from a config, else `alpha`, else 1."""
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
            configured = _scalings_of_modules(config, rows)
            found |= {pair.down: configured[module] for pair, module in modules.items()}
        return found

    def _rows(self, pair: FactorPair) -> int:
        return max(self.tensors[pair.down].shape[0], 1)  # AdaLoRA may prune every row

    def alpha_of(self, pair: FactorPair) -> StoredTensor | None:
        """Return a pair's fixed scale, or None. Beside a base weight, an `alpha` may be learned."""
        alpha = self.tensors.get(pair.alpha)
        if alpha is None or alpha.elements != 1 or lora_keys.has_base(pair.key(""), self.tensors):
            return None
        return alpha

    def load_factor(self, key: str) -> torch.Tensor:
        """Read a factor. Raises if its checksum is wrong, or if it is not finite."""
        checksums = Checksums()
        values = live.load(self.tensors[key], checksums)
        checksums.verify()
        if not values.isfinite().all():
            raise NonFiniteError.of(self.name, key, "NaN or an infinity")
        return values

    def obstacle(self) -> str | None:
        """Return why an adapter of a higher rank cannot stand in for this one, or None."""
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
            and not lora_keys.has_base(pair.key(""), self.tensors)
            for pair in self.pairs
        )


def counterparts(checkpoints: Sequence[Checkpoint], section: str | None) -> Iterator[list[Adapter]]:
    """Yield each adapter of the newest input, in a list with that of each input, oldest first."""
    if not lora_keys.pairs_in(names.weights_of(checkpoints[-1], section)):
        return
    chosen = [set(names.weights_of(checkpoint, section).values()) for checkpoint in checkpoints]
    for parts in _same_parts(checkpoints):
        adapters = []
        for whole, part, wanted in zip(checkpoints, parts, chosen, strict=True):
            tensors = tensors_in(names.weights_of(part, None))
            pairs = [pair for pair in lora_keys.pairs_in(tensors) if tensors[pair.down] in wanted]
            adapters.append(Adapter(whole.name, part, tensors, pairs))
        if adapters[-1].pairs:
            yield adapters


def _same_parts(checkpoints: Sequence[Checkpoint]) -> list[list[Checkpoint]]:
    """Return the inputs' parts that belong together, or the whole inputs if their trees differ."""
    trees = [checkpoint.parts or {"": checkpoint} for checkpoint in checkpoints]
    if all(len(tree) == 1 for tree in trees):
        return [[part for tree in trees for part in tree.values()]]
    paths = [sorted(tree, key=lambda path: (filenames.stem(path), path)) for tree in trees]
    if len({tuple(map(filenames.stem, own)) for own in paths}) > 1:
        return [list(checkpoints)]
    ordered = [[tree[path] for path in own] for tree, own in zip(trees, paths, strict=True)]
    return [list(parts) for parts in zip(*ordered, strict=True)]


def share_a_start(factors: Sequence[Sequence[StoredTensor]]) -> bool:
    """Whether each input's factors are near the next one's. `factors` has a row for each input."""
    rows = []
    for tensors in factors:
        pieces = map(sample, tensors[:_FACTORS_SAMPLED])
        rows.append(np.concatenate([np.zeros(0), *(p for p in pieces if p is not None)]))
    return all(
        a.shape == b.shape and a @ b > _ONE_START_COSINE * np.sqrt((a @ a) * (b @ b))
        for a, b in itertools.pairwise(rows)
    )


def _scalings_of_modules(config: Config, rows: Mapping[str, int]) -> dict[str, Scaling]:
    """Return each module's scaling. `rows` has the length of each module's A factor."""
    found = {}
    wrappers: dict[str, list[str]] = {}
    for module, length in rows.items():
        # PEFT wraps a module once for each of its targeted parameters.
        owner = module.replace(".base_layer", "")
        if _target_parameters(config, owner):
            wrappers.setdefault(owner, []).append(module)
        else:
            found[module] = _scaling(config, [module], length)
    for owner, modules in wrappers.items():
        ranks = {name: _setting(config, "r", name) for name in _target_parameters(config, owner)}
        # Keys do not say which parameter a wrapper is for, but its length is rank times experts.
        experts = sum(rows[module] for module in modules) / sum(ranks.values())
        by_length = len(modules) == len(ranks) and len(set(ranks.values())) > 1
        for module in modules:
            names = [n for n, r in ranks.items() if not by_length or r * experts == rows[module]]
            scalings = [_scaling(config, [name], ranks[name]) for name in names]
            options = {(scaling.rank, scaling.scale) for scaling in scalings}
            if len(options) != 1 or rows[module] % ranks[names[0]]:
                raise InputError(
                    f"The LoRA config gives the parameters of {owner!r} different ranks or alphas, "
                    "and the keys do not say which is which. Merge each adapter into its base, and "
                    "average the merged models."
                )
            found[module] = _scaling(config, names, ranks[names[0]])
    return found


def _target_parameters(config: Config, module: str) -> list[str]:
    """Return the full names of a module's `target_parameters`; none if it is a target itself."""
    targets = config.get("target_modules") or ()
    if isinstance(targets, str):
        if re.fullmatch(targets, module):
            return []
    elif any(f".{module}".endswith(f".{target}") for target in targets):
        return []
    wanted = config.get("target_parameters") or ()
    names = {target: f"{module}.{target.rpartition('.')[2]}" for target in wanted}
    return sorted({name for target, name in names.items() if f".{name}".endswith(f".{target}")})


def _setting(config: Config, key: str, name: str) -> Any:
    """Return a module's `r` or `lora_alpha`, from the first matching pattern or the default."""
    patterns = config.get("rank_pattern" if key == "r" else "alpha_pattern") or {}
    for pattern, value in patterns.items():
        if re.fullmatch(rf"(.*\.)?({pattern})", name):
            return value
    return config[key]


def _scaling(config: Config, names: Sequence[str], rank: int) -> Scaling:
    divisor = math.sqrt(rank) if config.get("use_rslora") else rank
    return Scaling(rank, _setting(config, "lora_alpha", names[0]) / divisor, frozenset(names))


def unscaled_config(ranks: Mapping[str, int]) -> dict[str, Any]:
    """Return the keys of a PEFT config that give each name its rank, and a scale of 1."""
    usual = max(ranks.values())
    # Unanchored, `fc` would also set the rank of `block.fc`.
    others = {f"^{re.escape(name)}": rank for name, rank in ranks.items() if rank != usual}
    return dict(zip(_SCALING_KEYS, (usual, usual, False, others, others), strict=True))

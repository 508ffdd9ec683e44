"""LoRA adapters. mean(B) @ mean(A) is not mean(B @ A), but joining the factors is exact."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from avgtasks.engine import live
from avgtasks.engine.digests import tensors_in
from avgtasks.engine.names import named_weights
from avgtasks.engine.plan import Plan, validate
from avgtasks.errors import InputError, MismatchError, NonFiniteError, listing
from avgtasks.formats.byte_ranges import Checksums
from avgtasks.formats.checkpoint import Checkpoint, Weight, parsing
from avgtasks.formats.tensors import StoredTensor
from avgtasks.options import Options, normalised

_DOWN = re.compile(r"(?P<module>.+)\.lora_(embedding_)?A(\.\w+)?(\.weight)?")
_SCALING = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")


def plan_average(
    checkpoints: Sequence[Checkpoint], weights: Sequence[float], options: Options, one_run: bool
) -> Plan:
    """Validate the inputs, oldest first, and plan their weighted mean.

    LoRA adapters have their factors joined, unless they come from `one_run` and are scaled alike.
    """
    configs = [checkpoint.adapter_config or {} for checkpoint in checkpoints]
    if len(checkpoints) > 1 and all(config.get("peft_type") == "LORA" for config in configs):
        alike = all(c.get(key) == configs[0].get(key) for c in configs for key in _SCALING)
        if not (one_run and alike):
            with parsing(checkpoints[-1].name):
                return _joined(checkpoints, weights, options)
    plan = validate(checkpoints, options, weights)
    if len(checkpoints) > 1 and any(_DOWN.fullmatch(name) for name in plan.entries):
        plan.notices.append(
            "The LoRA factors were averaged one by one. That is close to the mean update within "
            "one run, and wrong across runs."
        )
    return plan


def _alpha(config: Mapping[str, Any], module: str) -> float:
    """A module's alpha: that of the first pattern that matches it, or else the adapter's."""
    name = module.removeprefix("base_model.model.")
    default = config["lora_alpha"]
    for pattern, alpha in (config.get("alpha_pattern") or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", name):
            return float(alpha)
    return float(default)


def _up_of(down: str) -> str:
    """The key of the B factor that goes with an A factor's."""
    return re.sub(r"(lora_(embedding_)?)A(?=\.|$)", r"\1B", down)


def _joined(checkpoints: Sequence[Checkpoint], weights: Sequence[float], options: Options) -> Plan:
    """Plan one adapter of a higher rank, whose update is the mean of the inputs' updates."""
    named = [named_weights(checkpoint.sections, checkpoint.name) for checkpoint in checkpoints]
    newest = checkpoints[-1]
    downs = {name: match["module"] for name in named[-1] if (match := _DOWN.fullmatch(name))}
    pieces: dict[str, list[torch.Tensor]] = {}
    for checkpoint, by_name, share in zip(checkpoints, named, normalised(weights), strict=True):
        config, tensors = checkpoint.adapter_config or {}, tensors_in(by_name)
        _check_joinable(checkpoint, newest, tensors.keys() ^ named[-1].keys())
        for down, module in downs.items():
            a, b = (_load(checkpoint.name, key, tensors[key]) for key in (down, _up_of(down)))
            rank = math.sqrt(len(a)) if config.get("use_rslora") else len(a)
            scale = share * _alpha(config, module) / rank
            pieces.setdefault(down, []).append(a.float())
            pieces.setdefault(_up_of(down), []).append((b.double() * scale).float())

    stored = live.InMemory(newest.name)
    joined = {key: stored(_join(key, parts, key in downs)) for key, parts in pieces.items()}
    ranks = {module: joined[down].shape[0] for down, module in downs.items()}
    usual = max(ranks.values())
    others = {m.removeprefix("base_model.model."): r for m, r in ranks.items() if r != usual}
    config = dict(newest.adapter_config or {}, r=usual, lora_alpha=usual, use_rslora=False)
    config |= {"rank_pattern": others, "alpha_pattern": others}
    # Every input gets the joined factors, so their mean is themselves; the rest is averaged.
    inputs = [
        _with_weights(checkpoint, by_name | joined, config)
        for checkpoint, by_name in zip(checkpoints, named, strict=True)
    ]
    plan = validate(inputs, options, weights)
    plan.notices.append(
        f"The adapters are not from one run, so their factors were joined into rank {usual}, "
        "which gives exactly the mean update."
    )
    return plan


def _join(key: str, parts: list[torch.Tensor], is_down: bool) -> torch.Tensor:
    """Concatenate factors along the rank."""
    try:
        return torch.cat(parts, dim=0 if is_down else 1)
    except RuntimeError:
        raise MismatchError(
            f"{key!r} has shapes {listing({tuple(part.shape) for part in parts})}. "
            "Average adapters of one base model."
        ) from None


def _with_weights(
    checkpoint: Checkpoint, weights: dict[str, Weight], config: dict[str, Any]
) -> Checkpoint:
    """The same adapter with other weights and another config."""
    shards = dict.fromkeys(tensors_in(weights).values(), "adapter_model.safetensors")
    return dataclasses.replace(
        checkpoint, sections={(): weights}, shards=shards, adapter_config=config
    )


def _check_joinable(checkpoint: Checkpoint, newest: Checkpoint, unshared: set[str]) -> None:
    """Raise unless both adapters are plain LoRA, on the same modules of one base."""
    config = checkpoint.adapter_config or {}
    start = config.get("init_lora_weights", True)
    changes_base = start not in (True, False, "gaussian", "eva", "orthogonal")
    if config.get("use_dora") or config.get("lora_bias") or changes_base:
        raise InputError(
            f"{checkpoint.name} uses DoRA, a LoRA bias or a start that changes the base model, so "
            "adapters from different runs cannot be joined. Merge each into its base, and "
            "average the merged models."
        )
    bases = [(c.adapter_config or {}).get("base_model_name_or_path") for c in (checkpoint, newest)]
    if unshared or bases[0] != bases[1]:
        raise MismatchError(
            f"{checkpoint.name} and {newest.name} differ in {listing(sorted(unshared) or bases)}. "
            "Average adapters that have one base model and the same target modules."
        )


def _load(name: str, key: str, tensor: StoredTensor) -> torch.Tensor:
    """Read a factor, and check its checksum and that it is finite."""
    checksums = Checksums()
    values = live.load(tensor, checksums)
    checksums.verify()
    if not values.isfinite().all():
        raise NonFiniteError.of(name, key, "NaN or an infinity")
    return values

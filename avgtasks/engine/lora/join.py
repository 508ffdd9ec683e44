"""Joining LoRA adapters into one of a higher rank, whose update is the mean of their updates."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence

from avgtasks.engine import live
from avgtasks.engine.lora.adapter import DIFFUSERS_CONFIG, Adapter, Scaling, unscaled_config
from avgtasks.engine.lora.substitution import substituted
from avgtasks.engine.lora_keys import FactorPair
from avgtasks.engine.values import are_identical
from avgtasks.errors import InputError, MismatchError, listing
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.formats.folders import with_parts
from avgtasks.formats.tensors import StoredTensor, expect
from avgtasks.settings.options import normalised
from avgtasks.utils.lazy import torch

# kohya's hashes of the newest's tensors, by which other tools would take the result for that file.
_STALE_METADATA = ("sshs_model_hash", "sshs_legacy_hash", "modelspec.hash_sha256")


def joined(adapters: Sequence[Adapter], weights: Sequence[float]) -> tuple[list[Checkpoint], int]:
    """Return each input's part with the joined factors in place of its own, and the highest rank.

    The mean of those parts has the joined factors, and the mean of whatever else they hold.
    """
    newest = adapters[-1]
    for adapter in adapters:
        _check_same_targets(adapter, newest)
        expect(adapter.tensors[key] for pair in adapter.pairs for key in (pair.down, pair.up))
    by_input, shares = [adapter.scalings() for adapter in adapters], normalised(weights)
    stored = live.InMemory(newest.part.name)
    tensors: dict[str, StoredTensor] = {}
    results: dict[str, Scaling] = {}
    for pair in newest.pairs:
        scalings = [found[pair.down] for found in by_input]
        results[pair.down] = _joined_scaling(pair, scalings)
        tensors[pair.down], tensors[pair.up] = map(
            stored, _joined_factors(pair, adapters, scalings, shares)
        )
        if newest.alpha_of(pair):
            alpha = torch.tensor(results[pair.down].rank, dtype=torch.float32)
            tensors[pair.alpha] = stored(alpha)
    parts = [
        _with_joined_config(_with_tensors(adapter, tensors), adapter, results)
        for adapter in adapters
    ]
    return parts, max(result.rank for result in results.values())


def with_part(whole: Checkpoint, old: Checkpoint, new: Checkpoint) -> Checkpoint:
    """Return a checkpoint with one of its parts, or itself, replaced."""
    if whole is old:
        return new
    return with_parts(whole, {path: new if p is old else p for path, p in whole.parts.items()})


def _check_same_targets(adapter: Adapter, newest: Adapter) -> None:
    """Raise unless both adapters are on the same modules of one base."""
    both = adapter, newest
    unshared = sorted({p.down for p in adapter.pairs} ^ {p.down for p in newest.pairs})
    bases = [(one.part.adapter_config or {}).get("base_model_name_or_path") for one in both]
    are_folders = adapter.is_peft_lora and newest.is_peft_lora
    if unshared or (are_folders and bases[0] != bases[1]):
        raise MismatchError(
            f"{adapter.part.name} and {newest.part.name} differ in {listing(unshared or bases)}. "
            "Average LoRA adapters that have one base model and the same target modules, or give "
            "their base (--base) for a full model."
        )
    if adapter.part.parts:
        raise MismatchError(
            f"{adapter.part.name} and the other inputs do not hold the same adapters. "
            "Give the folders of one adapter each."
        )


def _joined_scaling(pair: FactorPair, scalings: Sequence[Scaling]) -> Scaling:
    """Return the scaling of a joined pair: the sum of the ranks, and a scale of 1."""
    names = [own.names for own in scalings if own.names]
    shared = frozenset.intersection(*names) if names else frozenset()
    if names and not shared:
        raise MismatchError(
            f"{pair.down!r} adapts {listing(sorted(frozenset().union(*names)))} in different "
            "inputs. Average LoRA adapters that have the same targets."
        )
    return Scaling(sum(own.rank for own in scalings), 1.0, shared)


def _joined_factors(
    pair: FactorPair,
    adapters: Sequence[Adapter],
    scalings: Sequence[Scaling],
    shares: Sequence[float],
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the factors concatenated along the rank, with each share and scale folded into B."""
    downs, ups = [], []
    for adapter, own, share in zip(adapters, scalings, shares, strict=True):
        # With experts, A's rows go expert by expert, and B's columns rank by rank.
        downs.append(adapter.load_factor(pair.down).float().unflatten(0, (-1, own.rank)))
        ups.append((adapter.load_factor(pair.up).double() * (share * own.scale)).float())
    try:
        return torch.cat(downs, dim=1).flatten(0, 1), torch.cat(ups, dim=1)
    except RuntimeError:
        shapes = {a.tensors[key].shape: None for a in adapters for key in (pair.down, pair.up)}
        raise MismatchError(
            f"The factors of {pair.module!r} have shapes {listing(shapes)}. "
            "Average adapters of one base model."
        ) from None


def _with_tensors(adapter: Adapter, tensors: Mapping[str, StoredTensor]) -> Checkpoint:
    """Return an adapter's part with some of its tensors replaced, by key."""
    part = adapter.part
    new: dict[StoredTensor, StoredTensor] = {}
    for key in tensors.keys() & adapter.tensors.keys():
        first = new.setdefault(adapter.tensors[key], tensors[key])
        if not are_identical([first, tensors[key]]):
            raise InputError(
                f"{part.name} stores {key!r} once for several modules, which need different values "
                "once joined. Save it as safetensors."
            )
    return substituted(part, new)


def _with_joined_config(
    part: Checkpoint, adapter: Adapter, results: Mapping[str, Scaling]
) -> Checkpoint:
    """Return the part with a config and metadata that state the joined ranks."""
    settings: dict[str, object] = {}
    for prefix in adapter.configs():
        own = [result for down, result in results.items() if down.startswith(prefix)]
        if ranks := {name: result.rank for result in own for name in sorted(result.names)}:
            settings |= {prefix + key: value for key, value in unscaled_config(ranks).items()}
    if part.adapter_config is not None:
        return dataclasses.replace(part, adapter_config=part.adapter_config | settings)
    metadata = {key: value for key, value in part.metadata.items() if key not in _STALE_METADATA}
    if settings:
        metadata[DIFFUSERS_CONFIG] = json.dumps(json.loads(metadata[DIFFUSERS_CONFIG]) | settings)
    rank = str(max(result.rank for result in results.values()))
    metadata |= dict.fromkeys(metadata.keys() & {"ss_network_dim", "ss_network_alpha"}, rank)
    return dataclasses.replace(part, metadata=metadata)

"""The hashes that say when two results, or two verdicts, are the same.

Registered versions store them, so no definition here may change: everyone would get a new version.
Defaults are left out for that reason, so that a recipe key added later changes no hash.
docs/architecture.md has a table of all hashes.
"""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import BaseModel

from avgtasks.engine.digests import Digests, tensors_in
from avgtasks.engine.names import weights_of
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.recipe import Evaluate, Model
from avgtasks.recipe.stage_config import AverageConfig, GateConfig
from avgtasks.records import Average, Selection
from avgtasks.settings.options import parse_weights

# The selection stands in for these, since it has the base's digest and a search's choices.
_MERGE_KEYS = ("base", "method", "scale", "density", "seed", "layers")


def result_key(config: AverageConfig, selection: Selection, refreshed: bool) -> str:
    """Return the hash of a result's inputs, their weights and the settings that shape it.

    A search that finds the same mix among more checkpoints gives the same key.
    """
    inputs = [(ref.digest, f"{ref.weight:.12g}") for ref in selection.used]
    return _hash(inputs, refreshed, _output_settings(config), *_merge_settings(selection))


def cache_keys_of_files(config: AverageConfig, selection: Selection) -> tuple[str, ...]:
    """Return cache keys made from file versions, or () if a store gives a file no version."""
    refs = selection.with_base
    if not all(ref.stamp for ref in refs):
        return ()
    on_this_machine = [(ref.uri, ref.stamp) for ref in refs]
    on_any_machine = [ref.signature or (ref.uri, ref.stamp) for ref in refs]
    # The key that all machines share comes first, since a forced run on any of them moves it.
    first = _cache_key(config, selection, on_any_machine)
    second = _cache_key(config, selection, on_this_machine)
    return (first,) if first == second else (first, second)


def cache_key_of_digests(config: AverageConfig, selection: Selection) -> str:
    """Return a cache key made from the inputs' digests, which saves repeating a search."""
    inputs = [
        [ref.digest, ref.scaling] if ref.scaling else ref.digest for ref in selection.with_base
    ]
    return _cache_key(config, selection, inputs)


def cache_key_of_result(average: Average) -> str:
    """Return a cache key made from a finished result, and the small files that travel with it."""
    return _result_cache_key(average, average.selection.small_files)


def cache_keys_of_old_result(average: Average, model_codes: Iterable[str]) -> tuple[str, ...]:
    """Return the cache keys that 0.1.0 may have given a result. They had a hash of its code."""
    return tuple(_result_cache_key(average, code) for code in (None, *model_codes))


def _result_cache_key(average: Average, beside_weights: str | None) -> str:
    scalings = [ref.scaling for ref in average.selection.used if ref.scaling]
    return _hash(average.key, beside_weights, *scalings)[:40]


def build_id(key: str, weights: str, flavor: str, newest: int, measured: object) -> str:
    """Return the id of a new export. `measured` is what else is known of it, such as its scores.

    `newest` is the number of the newest version with this key. An export that was found to differ
    from that version thereby gets another id, even if all else is the same.
    """
    return _hash(key, measured, weights, flavor, newest)[:40]


def of_tensors(checkpoint: Checkpoint) -> str:
    """Return the hash of a checkpoint's tensors. Their names, order and ties do not count."""
    hashes = Digests().of_tensors(tensors_in(weights_of(checkpoint, None)))
    return _hash(sorted(set(hashes.values())))[:40]


def of_mix(average: Average) -> str | None:
    """Return the hash of only the inputs, their weights and the merge. None if they are unknown."""
    selection = average.selection
    if not selection.used:
        return None
    inputs = sorted((ref.digest or "", f"{ref.weight:.12g}") for ref in selection.used)
    merge = [] if selection.merge.is_plain else _merge_settings(selection)
    return _hash(inputs, average.refreshed, *merge)[:40]


def verdict_settings(config: GateConfig) -> str:
    """Return the hash of the settings under which the gate reaches a verdict."""
    promote = _without_defaults(config.promote, "approval", "timeout", "then")
    return _hash(evaluate_section(config.evaluate), promote)[:16]


def model_section(model: Model) -> dict[str, Any]:
    """Return the keys of a `model` section that decide which model it is."""
    return _without_defaults(model, "device_map") or {}


def evaluate_section(evaluate: Evaluate | None) -> object:
    """Return the keys of an `evaluate` section that decide which model wins."""
    if evaluate is None:
        return None
    return [_without_defaults(evaluate, "mode", "timeout", "recheck"), evaluate.direction]


def evaluator_settings(config: AverageConfig) -> list[object]:
    """Return the settings that decide which score a candidate gets."""
    refresh = config.average.refresh_batchnorm
    return [model_section(config.model), evaluate_section(config.evaluate), refresh]


def _cache_key(config: AverageConfig, selection: Selection, inputs: Sequence[object]) -> str:
    """Return the hash of `inputs`, and of all the settings that lead to a result."""
    evaluate = evaluate_section(config.evaluate)
    choosing: list[object] = [
        parse_weights(config.average.weights),
        [config.average.budget, evaluate] if config.settings.searches else None,
        [_without_defaults(config.select), evaluate] if config.select.rescore else None,
    ]
    if selection.base or selection.merge.layers:
        # As it was given, since a search varies only what is not named.
        choosing.append([config.average.method, dataclasses.asdict(selection.merge)])
    if config.settings.searches and config.guards:
        choosing.append({name: guard.model_dump() for name, guard in config.guards.items()})
    if _weights_were_reordered(config, selection):
        choosing.append([ref.weight for ref in selection.checkpoints])
    small_files = [selection.small_files] if selection.small_files else []
    return _hash(inputs, _output_settings(config), choosing, *small_files)[:40]


def _weights_were_reordered(config: AverageConfig, selection: Selection) -> bool:
    """Whether the recipe's numbers follow its paths as typed, which are not oldest first."""
    weights, refs = parse_weights(config.average.weights), selection.checkpoints
    if isinstance(weights, str) or config.select.rescore or len(weights) != len(refs):
        return False
    return selection.merge.amounts(weights, len(refs)) != tuple(ref.weight for ref in refs)


def _output_settings(config: AverageConfig) -> list[object]:
    """Return the settings that change a result even when its inputs and weights stay the same."""
    average = _without_defaults(config.average, "device", "weights", "budget", *_MERGE_KEYS)
    if average and "like" in average:
        average["like"] = True  # its files are among the small ones, and its path may change
    serving = filter(None, (config.register.package, config.register.task))
    return [average, model_section(config.model), *serving]


def _merge_settings(selection: Selection) -> list[object]:
    """Return the base's digest and the merge's settings. A mean without a base has neither."""
    merge = selection.merge.canonical()
    if selection.base is None and merge.is_plain:
        return []
    return [selection.base and selection.base.digest, dataclasses.asdict(merge)]


def _without_defaults(section: BaseModel | None, *ignored: str) -> dict[str, Any] | None:
    if section is None:
        return None
    return section.model_dump(mode="json", exclude_defaults=True, exclude=set(ignored))


def _hash(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

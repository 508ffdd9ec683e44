"""What makes two results, or two verdicts, the same.

Registered versions store these hashes. Defaults are left out of them, so that a recipe key added
later does not make every result look new.
"""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any

from pydantic import BaseModel

from avgtasks.engine.digests import Digests, tensors_in
from avgtasks.engine.names import weights_of
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.recipe import Evaluate, Model
from avgtasks.recipe.stage_config import AverageConfig, GateConfig
from avgtasks.records import Average, Ref, Selection
from avgtasks.settings.options import parse_weights

# These count through the selection, which has the base's digest and a search's choices.
_MERGE_KEYS = ("base", "method", "scale", "density", "seed", "layers")


def _hash(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _given(section: BaseModel | None, *ignored: str) -> dict[str, Any] | None:
    if section is None:
        return None
    return section.model_dump(mode="json", exclude_defaults=True, exclude=set(ignored))


def _evaluation(evaluate: Evaluate | None) -> object:
    return evaluate and [_given(evaluate, "mode", "timeout"), evaluate.direction]


def model_section(model: Model) -> dict[str, Any]:
    """The keys of a `model` section that decide which model it is."""
    return _given(model, "device_map") or {}


def of_model_section(section: dict[str, Any]) -> str:
    return _hash({key: value for key, value in section.items() if key != "device_map"})[:16]


def _shaping(config: AverageConfig) -> list[object]:
    average = _given(config.average, "device", "weights", "budget", *_MERGE_KEYS)
    return [average, model_section(config.model)]


def _merging(selection: Selection) -> list[object]:
    """The base's digest and the settings in effect. A plain mean without a base has neither."""
    merge = selection.merge.canonical()
    if selection.base is None and merge.is_plain:
        return []
    return [selection.base and selection.base.digest, dataclasses.asdict(merge)]


def of_evaluator(config: AverageConfig) -> str:
    """Return the hash of the sections that decide how a search's candidates are scored."""
    evaluate = _given(config.evaluate, "mode", "timeout")
    return _hash(config.average.refresh_batchnorm, model_section(config.model), evaluate)


def result_key(config: AverageConfig, selection: Selection, refreshed: bool) -> str:
    """The key of a result. A search that finds the same mix among more checkpoints shares it."""
    inputs = [(ref.digest, f"{ref.weight:.12g}") for ref in selection.used]
    return _hash(inputs, refreshed, _shaping(config), *_merging(selection))


def _mark(
    config: AverageConfig,
    selection: Selection,
    stands_for: Callable[[Ref], object],
    code: Sequence[str | None],
) -> str:
    inputs = [stands_for(ref) for ref in selection.with_base]
    evaluation = _evaluation(config.evaluate)
    choosing = [
        parse_weights(config.average.weights),
        [config.average.budget, evaluation] if config.settings.searches else None,
        [_given(config.select), evaluation] if config.select.rescore else None,
    ]
    if selection.base or selection.merge.layers:
        # As it was given, since a search varies only what is not named.
        choosing.append([config.average.method, dataclasses.asdict(selection.merge)])
    if _were_reordered(config, selection):
        choosing.append([ref.weight for ref in selection.checkpoints])
    return _hash(inputs, _shaping(config), choosing, *filter(None, code))[:40]


def _were_reordered(config: AverageConfig, selection: Selection) -> bool:
    """Whether the recipe's numbers follow its paths as typed, which are not oldest first."""
    weighting, refs = parse_weights(config.average.weights), selection.checkpoints
    if isinstance(weighting, str) or config.select.rescore or len(weighting) != len(refs):
        return False
    return selection.merge.amounts(weighting, len(refs)) != tuple(ref.weight for ref in refs)


def marks_of_files(
    config: AverageConfig, selection: Selection, code: Sequence[str | None]
) -> tuple[str, ...]:
    """What stands for the result without reading weights. Empty unless every file is dated."""
    if not all(ref.stamp for ref in selection.with_base):
        return ()
    anywhere = _mark(config, selection, lambda ref: ref.signature or (ref.uri, ref.stamp), code)
    here = _mark(config, selection, lambda ref: (ref.uri, ref.stamp), code)
    # The mark that all machines share comes first, since a forced run on any of them moves it.
    return tuple(dict.fromkeys((anywhere, here)))


def marks_of_weights(
    config: AverageConfig, selection: Selection, code: Sequence[str | None]
) -> tuple[str, ...]:
    """What stands for the result of a search or a rescoring, without repeating it."""

    def contents(ref: Ref) -> object:
        return [ref.digest, ref.scaling] if ref.scaling else ref.digest

    return (_mark(config, selection, contents, code),)


def mark_of_key(average: Average, model_code: str | None) -> str:
    """What stands for the version that this code exports from a result."""
    scalings = [ref.scaling for ref in average.selection.used if ref.scaling]
    return _hash(average.key, model_code, *scalings)[:40]


def build_id(key: str, model_code: str | None, weights: str, flavor: str, newest: int) -> str:
    """The id of an export that differs from all versions of its key up to number `newest`."""
    return _hash(key, model_code, weights, flavor, newest)[:40]


def of_tensors(checkpoint: Checkpoint) -> str:
    """The hash of a checkpoint's tensors. Their names, order and ties do not count."""
    hashes = Digests().of_tensors(tensors_in(weights_of(checkpoint, None)))
    return _hash(sorted(set(hashes.values())))[:40]


def of_mix(average: Average) -> str | None:
    """The hash of the inputs, their shares and their merge, and nothing else. None if unknown."""
    shares = sorted((ref.digest or "", f"{ref.weight:.12g}") for ref in average.selection.used)
    merging = [] if average.selection.merge.is_plain else _merging(average.selection)
    return _hash(shares, average.refreshed, *merging)[:40] if shares else None


def verdict_settings(config: GateConfig) -> str:
    return _hash(_evaluation(config.evaluate), _given(config.promote, "approval", "timeout"))[:16]

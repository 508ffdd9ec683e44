"""What makes two results, or two verdicts, the same.

Registered versions store these hashes. Defaults are left out of them, so that a recipe key added
later does not make every result look new.
"""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from avgtasks.engine.digests import Digests, tensors_in
from avgtasks.engine.names import weights_of
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.options import parse_weights
from avgtasks.recipe import Evaluate, Model
from avgtasks.recipe.needs import Judging, Making
from avgtasks.records import Average, Ref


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


def _shaping(making: Making) -> list[object]:
    return [_given(making.average, "device", "weights", "budget"), model_section(making.model)]


def of_scoring(making: Making) -> str:
    """The hash of the settings that decide a candidate's score in a search."""
    average = _given(making.average, "device", "weights", "budget", "search")
    return _hash(average, model_section(making.model), _given(making.evaluate, "mode", "timeout"))


def result_key(making: Making, used: Sequence[Ref], refreshed: bool) -> str:
    """The key of a result. A search that finds the same mix among more checkpoints shares it."""
    return _hash([(ref.digest, f"{ref.weight:.12g}") for ref in used], refreshed, _shaping(making))


def _mark(making: Making, inputs: object, code: Sequence[str | None]) -> str:
    evaluation = _evaluation(making.evaluate)
    choosing = [
        parse_weights(making.average.weights),
        [making.average.budget, evaluation] if making.searches else None,
        [_given(making.select), evaluation] if making.select.rescore else None,
    ]
    return _hash(inputs, _shaping(making), choosing, *filter(None, code))[:40]


def marks_of_files(
    making: Making, refs: Sequence[Ref], code: Sequence[str | None]
) -> tuple[str, ...]:
    """What stands for the result without reading weights. Empty unless every file is dated."""
    files = [(ref.uri, ref.stamp) for ref in refs]
    return (_mark(making, files, code),) if all(ref.stamp for ref in refs) else ()


def marks_of_weights(
    making: Making, refs: Sequence[Ref], code: Sequence[str | None]
) -> tuple[str, ...]:
    """What stands for the result of a search or a rescoring, without repeating it."""
    return (_mark(making, [ref.digest for ref in refs], code),)


def mark_of_key(key: str, model_code: str | None) -> str:
    """What stands for the version that this code exports from a result."""
    return _hash(key, model_code)[:40]


def build_id(key: str, model_code: str | None, weights: str, flavor: str, newest: int) -> str:
    """The id of an export that differs from all versions of its key up to number `newest`."""
    return _hash(key, model_code, weights, flavor, newest)[:40]


def of_tensors(checkpoint: Checkpoint) -> str:
    """The hash of a checkpoint's tensors. Their names, order and ties do not count."""
    hashes = Digests().of_tensors(tensors_in(weights_of(checkpoint, None)))
    return _hash(sorted(set(hashes.values())))[:40]


def of_mix(average: Average) -> str | None:
    """The hash of the inputs and their shares, whatever the other settings. None if unknown."""
    shares = sorted((ref.digest or "", f"{ref.weight:.12g}") for ref in average.selection.used)
    return _hash(shares, average.refreshed)[:40] if shares else None


def verdict_settings(judging: Judging) -> str:
    return _hash(_evaluation(judging.evaluate), _given(judging.promote, "approval", "timeout"))[:16]

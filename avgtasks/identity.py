"""What makes two results, or two verdicts, the same.

Registered versions store these hashes. Defaults are left out of them, so that a recipe key added
later does not make every result look new.
"""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from avgtasks.options import parse_weights
from avgtasks.recipe import Evaluate
from avgtasks.recipe.needs import Judging, Making
from avgtasks.records import Ref


def _hash(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _given(section: BaseModel | None, *ignored: str) -> dict[str, Any] | None:
    if section is None:
        return None
    return section.model_dump(mode="json", exclude_defaults=True, exclude=set(ignored))


def _evaluation(evaluate: Evaluate | None) -> object:
    return evaluate and [_given(evaluate, "mode"), evaluate.direction]


def _shaping(making: Making) -> list[object]:
    return [_given(making.average, "device", "weights", "budget"), _given(making.model)]


def result_key(making: Making, used: Sequence[Ref], refreshed: bool) -> str:
    """The key of a result. A search that finds the same mix among more checkpoints shares it."""
    return _hash([(ref.digest, f"{ref.weight:.12g}") for ref in used], refreshed, _shaping(making))


def _mark(making: Making, inputs: object) -> str:
    evaluation = _evaluation(making.evaluate)
    choosing = [
        parse_weights(making.average.weights),
        [making.average.budget, evaluation] if making.searches else None,
        [_given(making.select), evaluation] if making.select.rescore else None,
    ]
    return _hash(inputs, _shaping(making), choosing)[:40]


def marks_of_files(making: Making, refs: Sequence[Ref]) -> tuple[str, ...]:
    """What stands for the result without reading weights. Empty unless every file is dated."""
    files = [(ref.uri, ref.stamp) for ref in refs]
    return (_mark(making, files),) if all(ref.stamp for ref in refs) else ()


def marks_of_weights(making: Making, refs: Sequence[Ref]) -> tuple[str, ...]:
    """What stands for the result of a search or a rescoring, without repeating it."""
    return (_mark(making, [ref.digest for ref in refs]),)


def verdict_settings(judging: Judging) -> str:
    return _hash(_evaluation(judging.evaluate), _given(judging.promote, "approval"))[:16]

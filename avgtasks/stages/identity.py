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
from avgtasks.recipe import Recipe
from avgtasks.records import Ref


def _hash(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _given(section: BaseModel | None, *ignored: str) -> dict[str, Any] | None:
    if section is None:
        return None
    return section.model_dump(mode="json", exclude_defaults=True, exclude=set(ignored))


def _evaluation(recipe: Recipe) -> object:
    return recipe.evaluate and [_given(recipe.evaluate, "mode"), recipe.evaluate.direction]


def _shaping(recipe: Recipe) -> list[object]:
    average, searches = recipe.average, recipe.average.search != "none"
    return [
        _given(average, "device", "weights", *(() if searches else ("budget",))),
        parse_weights(average.weights),
        _given(recipe.model),
        _evaluation(recipe) if searches else None,
    ]


def result_key(recipe: Recipe, refs: Sequence[Ref]) -> str:
    return _hash([ref.digest for ref in refs], _shaping(recipe))


def stamp(recipe: Recipe, refs: Sequence[Ref]) -> str | None:
    """Stands for the key without reading weights, where the store dates every file."""
    if any(ref.stamp is None for ref in refs):
        return None
    ranking = [_given(recipe.select), _evaluation(recipe)] if recipe.select.rescore else None
    return _hash([(ref.uri, ref.stamp) for ref in refs], _shaping(recipe), ranking)[:40]


def verdict_settings(recipe: Recipe) -> str:
    return _hash(_evaluation(recipe), _given(recipe.promote, "approval"))[:16]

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
    return [_given(recipe.average, "device", "weights", "budget"), _given(recipe.model)]


def result_key(recipe: Recipe, used: Sequence[Ref], refreshed: bool) -> str:
    """A search that chooses the same mix from more checkpoints has the same result."""
    return _hash([(ref.digest, f"{ref.weight:.12g}") for ref in used], refreshed, _shaping(recipe))


def _question(recipe: Recipe, inputs: object) -> str:
    average, select = recipe.average, recipe.select
    choosing = [
        parse_weights(average.weights),
        [average.budget, _evaluation(recipe)] if average.search != "none" else None,
        [_given(select), _evaluation(recipe)] if select.rescore else None,
    ]
    return _hash(inputs, _shaping(recipe), choosing)[:40]


def of_files(recipe: Recipe, refs: Sequence[Ref]) -> tuple[str, ...]:
    """Stands for the result without reading weights, where the store dates every file."""
    files = [(ref.uri, ref.stamp) for ref in refs]
    return (_question(recipe, files),) if all(ref.stamp for ref in refs) else ()


def of_weights(recipe: Recipe, refs: Sequence[Ref]) -> tuple[str, ...]:
    """Stands for the result of a search or a rescoring without repeating it."""
    return (_question(recipe, [ref.digest for ref in refs]),)


def verdict_settings(recipe: Recipe) -> str:
    return _hash(_evaluation(recipe), _given(recipe.promote, "approval"))[:16]

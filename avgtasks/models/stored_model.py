"""A model as it is stored: loading it, scoring it, and comparing it with the recipe's model."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import nn

from avgtasks.engine.plan import Plan
from avgtasks.errors import InputError, MismatchError
from avgtasks.models.calls import Call, recording_first_call
from avgtasks.models.load import ModelLoader
from avgtasks.models.output_diff import EXPORT_TOLERANCE, FailedCall, diff_outputs, run_calls
from avgtasks.models.running import free_memory, is_bulky, running
from avgtasks.models.score import Evaluator, Scores


@dataclasses.dataclass(frozen=True)
class StoredModel:
    """A model in an MLflow model folder, which is loaded only when it is needed."""

    # What errors call it.
    name: str
    # What reports call its format, such as "pt2".
    flavor: str
    # Whether it is an exported graph, which has none of the model's own methods.
    is_graph: bool
    # Loads it afresh, on its device, with any example calls that it holds.
    load: Callable[[], tuple[nn.Module, Sequence[Call]]]
    # Returns the plan whose result is its weights.
    weights: Callable[[], Plan]


@dataclasses.dataclass(frozen=True)
class ScoreResult:
    """A model's scores, and how they were obtained."""

    scores: Scores
    # What was run to get them, in the report's words.
    basis: str
    # Why the model must not be promoted, whatever its scores.
    flaw: str | None = None


class LoadedModel(NamedTuple):
    """A stored model in memory, and the example calls that it holds."""

    model: nn.Module
    examples: Sequence[Call]


@contextmanager
def load_temporarily(stored: StoredModel, loader: ModelLoader | None) -> Iterator[LoadedModel]:
    """Load a stored model, and free its weights afterwards. `loader` makes room for it first."""
    if loader:
        loader.make_room()
    loaded = LoadedModel(*stored.load())
    try:
        yield loaded
    finally:
        _free_weights(loaded.model)


def _free_weights(model: nn.Module) -> None:
    """Free a large model's weights, though an evaluator or a traceback may still refer to it."""
    if is_bulky(model):
        for tensor in model.state_dict(keep_vars=True).values():
            if isinstance(tensor, torch.Tensor):
                tensor.data = tensor.new_empty(0)
        free_memory()


def score_stored(
    stored: StoredModel, evaluator: Evaluator, loader: ModelLoader | None, calls: list[Call]
) -> ScoreResult:
    """Give the evaluator a stored model. If `calls` is empty, it gets the evaluator's first."""
    with load_temporarily(stored, loader) as loaded, recording_first_call(loaded.model, calls):
        scores = evaluator(loaded.model, stored.name)
    return ScoreResult(scores, f"its stored model ({stored.flavor})")


def score_in_place_of(
    stored: StoredModel, evaluator: Evaluator, loader: ModelLoader, calls: Sequence[Call]
) -> ScoreResult:
    """Score the recipe's model with a graph's weights, if it gives the graph's outputs.

    This is for a pt2 version on which the evaluator fails, as when it calls `generate`.
    """
    comparison = compare_with_recipes_model(stored, loader, calls)
    if difference := comparison.difference:
        raise InputError(f"The factory's model cannot stand in for it: {difference}.")
    scores = evaluator(loader.load(stored.weights(), stored.name), stored.name)
    basis = f"the factory's model, which gives the outputs of its stored model ({stored.flavor})"
    flaw = "its stored model rejects the evaluator's call" if comparison.rejected else None
    return ScoreResult(scores, basis, flaw)


@dataclasses.dataclass(frozen=True)
class Comparison:
    """How a stored model compares with the recipe's model, when both have the same weights."""

    # A clause that says why they are not shown to be the same. None if they are.
    difference: str | None
    # Whether the stored model failed on one of the calls.
    rejected: bool = False
    # False if there was no call to make.
    is_measured: bool = True


def compare_with_recipes_model(
    stored: StoredModel, loader: ModelLoader, calls: Sequence[Call]
) -> Comparison:
    """Load a stored model's weights into the recipe's model, and compare the outputs of the two.

    They are compared on these calls, and on the examples that the stored model holds.
    """
    code, device, what = loader.code, loader.device, f"Comparing {stored.name}"
    with load_temporarily(stored, loader) as loaded, running(code, device, what):
        calls = [*calls, *loaded.examples]
        expected = run_calls(loaded.model, calls, device)
    try:
        model = loader.load(stored.weights(), stored.name)
    except MismatchError as error:
        return Comparison(error.problem or "its weights do not fit")
    with running(code, device, what):
        diff = diff_outputs(expected, run_calls(model, calls, device), EXPORT_TOLERANCE)
    if diff.differed or diff.failures:
        return Comparison(f"with its weights, the model from {loader.origin} gives other outputs")
    rejections = [result for result in expected if isinstance(result, FailedCall)]
    if diff.matched:
        return Comparison(None, rejected=bool(rejections))
    cause = f"it raises {rejections[0].error}" if rejections else "model.example is not given"
    return Comparison(f"there is no input to compare the two on, as {cause}", is_measured=False)

"""Scoring a model as it is stored, which is what a server would load."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from avgtasks.engine.names import clean_keys
from avgtasks.engine.plan import Plan
from avgtasks.errors import InputError, MismatchError
from avgtasks.models.calls import Call, CallRecorder
from avgtasks.models.keys import match_keys
from avgtasks.models.load import BuiltModelLoader, ModelLoader
from avgtasks.models.placement import place
from avgtasks.models.running import free_memory, is_bulky, running
from avgtasks.models.score import Evaluator, Scores
from avgtasks.models.shadow_run import ForwardRedirect, NotEquivalentError, ShadowRun
from avgtasks.models.snapshot import snapshot
from avgtasks.models.torch_private import buffers_of, parameters_of


@dataclasses.dataclass(frozen=True)
class StoredModel:
    """A model in an MLflow model folder, which is loaded only when it is needed."""

    # What errors call it.
    name: str
    # What reports call its format, such as "pt2".
    flavor: str
    # Whether it is an exported graph, which has none of the model's own methods.
    is_graph: bool
    # Loads it afresh, on its device, with the calls that it was exported from.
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


class StoredScorer:
    """Scores stored models, with one at a time in memory.

    `loader` makes the recipe's model, and `has_factory` says whether that comes from a factory,
    whose methods an evaluator may rely on. A `recorder` is left with the calls that the evaluator
    made.
    """

    def __init__(self, evaluator: Evaluator, loader: ModelLoader | None, has_factory: bool) -> None:
        self._evaluator, self._loader = evaluator, loader
        self._factory = loader if has_factory and isinstance(loader, BuiltModelLoader) else None
        self._code, self._device = evaluator.code, evaluator.device

    def score_new(self, stored: StoredModel, recorder: CallRecorder) -> ScoreResult:
        """Score a new export. Raise NotEquivalentError if it does less than the recipe's model."""
        if stored.is_graph and self._factory:
            return self._score_in_shadow_run(stored, recorder, is_new=True)
        return self._score_directly(stored, recorder)

    def score(self, stored: StoredModel, recorder: CallRecorder | None = None) -> ScoreResult:
        """Score a model that any code may have made, in the first of three ways that works."""
        if self._factory is None:
            return self._score_directly(stored, recorder)
        shadowed = partial(self._score_in_shadow_run, stored, recorder, is_new=False)
        direct = partial(self._score_directly, stored, recorder)
        redirected = partial(self._score_through_factorys_methods, stored, recorder)
        # Anything but a graph has its own methods, and so is tried directly first.
        ways = (shadowed, direct, redirected) if stored.is_graph else (direct, shadowed, redirected)
        problems: list[InputError] = []
        for way in ways:
            try:
                return way()
            except InputError as error:
                problems.append(type(error)(str(error)))  # a traceback would keep the model
                if recorder:
                    recorder.clear()
        reasons = [str(problem) for problem in problems if isinstance(problem, NotEquivalentError)]
        failures = [problem for problem in problems if not isinstance(problem, NotEquivalentError)]
        if not reasons:
            raise failures[0]
        raise InputError(f"{failures[0]} The factory's model cannot stand in for it: {reasons[0]}.")

    def _score_directly(self, stored: StoredModel, recorder: CallRecorder | None) -> ScoreResult:
        """Give the evaluator the stored model itself."""
        with load_temporarily(stored, self._loader) as loaded:
            scores = self._evaluate(loaded.model, stored, recorder)
        return ScoreResult(scores, f"its stored model ({stored.flavor})")

    def _score_in_shadow_run(
        self, stored: StoredModel, recorder: CallRecorder | None, is_new: bool
    ) -> ScoreResult:
        """Score the factory's model with the stored weights, and check that the outputs match."""
        with load_temporarily(stored, self._loader) as loaded:
            model = self._factory_model_sharing_weights(loaded.model, stored)
            shadow = ShadowRun(model, loaded.model, self._device, is_new=is_new)
            with self._code.active(), shadow.in_effect():
                scores = self._evaluate(model, stored, recorder)
            if not is_new and (shadow.not_comparable or not shadow.matched):
                with running(self._code, self._device, f"Comparing {stored.name}"):
                    shadow.compare_afterwards(loaded.examples)
        if not shadow.matched:
            raise NotEquivalentError("the evaluator makes no call of forward that it answers")
        calls = "1 call" if shadow.matched == 1 else f"{shadow.matched} calls"
        basis = f"the factory's model, matched to its stored model ({stored.flavor}) on {calls}"
        if not shadow.rejected:
            return ScoreResult(scores, basis)
        flaw = f"its stored model rejects {shadow.rejected} of the evaluator's calls"
        return ScoreResult(scores, f"{basis}; {flaw}", flaw)

    def _score_through_factorys_methods(
        self, stored: StoredModel, recorder: CallRecorder | None
    ) -> ScoreResult:
        """Give the evaluator the factory's model, with `forward` redirected to the stored one."""
        assert self._factory
        model = self._factory.build()
        with _replaceable_weights(model) as slots, load_temporarily(stored, None) as loaded:
            theirs = loaded.model.state_dict(keep_vars=True)
            for name, (table, key) in slots.items():
                table[key] = theirs.get(name, torch.empty(0, device=self._device))
            place(model, self._device)
            before = snapshot(model)
            redirect = ForwardRedirect(model, loaded.model)
            with self._code.active(), redirect.in_effect():
                scores = self._evaluate(model, stored, recorder)
            if not redirect.redirected or snapshot(model) != before:
                raise NotEquivalentError("the evaluator does more to the model than call it")
        return ScoreResult(
            scores, f"its stored model ({stored.flavor}), through the factory's methods"
        )

    def _evaluate(
        self, model: nn.Module, stored: StoredModel, recorder: CallRecorder | None
    ) -> Scores:
        with self._code.active(), recorder.watching(model) if recorder else nullcontext():
            return self._evaluator(model, stored.name)

    def _factory_model_sharing_weights(
        self, stored_model: nn.Module, stored: StoredModel
    ) -> nn.Module:
        """Return the factory's model with the stored weights, in tensors that both models share."""
        assert self._factory
        if self._factory.device_map:
            raise NotEquivalentError("it cannot be spread over devices as the factory's model is")
        state = stored_model.state_dict(keep_vars=True)
        theirs = dict(zip(clean_keys(state), state.values(), strict=True))
        tensors = {name: t for name, t in theirs.items() if isinstance(t, torch.Tensor)}
        layouts = {name: torch.empty_like(t, device="meta") for name, t in tensors.items()}
        _free_weights(stored_model)  # so that the weights are never in memory twice
        try:
            model = self._factory.load_exactly(stored.weights(), stored.name)
            ours = model.state_dict()
            names = match_keys(ours, theirs | layouts, stored.name, self._factory.origin)
        except MismatchError:
            raise NotEquivalentError("its weights do not fit the factory's model") from None
        for key, name in names.items():
            if name in tensors:
                if (ours[key].dtype, ours[key].device) != (tensors[name].dtype, self._device):
                    raise NotEquivalentError("the factory's model has another dtype or device")
                tensors[name].data = ours[key]
        return model


class LoadedModel(NamedTuple):
    """A stored model in memory, and the calls that it was exported from."""

    model: nn.Module
    examples: Sequence[Call]


@contextmanager
def load_temporarily(stored: StoredModel, loader: ModelLoader | None) -> Iterator[LoadedModel]:
    """Load a stored model, and free its weights afterwards. `loader` makes room for it first."""
    if loader and stored.is_graph:  # the loader's model is often needed beside it
        loader.make_room()
    elif loader:
        loader.release()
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


# A layer's table of parameters or buffers, and a key in it.
_Slot = tuple[dict[str, torch.Tensor | None], str]


@contextmanager
def _replaceable_weights(model: nn.Module) -> Iterator[dict[str, _Slot]]:
    """Yield the slot of each tensor in a model's state dict, and restore the tensors afterwards."""
    saved, slots = model.state_dict().keys(), {}
    for prefix, layer in model.named_modules(remove_duplicate=False):
        for table in (parameters_of(layer), buffers_of(layer)):
            for key in table:
                if (name := f"{prefix}.{key}".lstrip(".")) in saved:
                    slots[name] = table, key
    originals = {name: table[key] for name, (table, key) in slots.items()}
    try:
        yield slots
    finally:
        for name, (table, key) in slots.items():
            table[key] = originals[name]

"""Scoring a model as it is stored, which is what a server would load."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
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


@dataclasses.dataclass(frozen=True)
class StoredModel:
    # What errors call it.
    name: str
    # What reports call its format, such as "pt2".
    flavor: str
    is_graph: bool
    # Loads it afresh, on its device, with the calls that it was exported from.
    load: Callable[[], tuple[nn.Module, Sequence[Call]]]
    # Gives the plan whose result is its weights.
    weights: Callable[[], Plan]


@dataclasses.dataclass(frozen=True)
class ScoreResult:
    scores: Scores
    # How the scores were established, for the report.
    basis: str
    # Why the model must not be promoted, whatever its scores.
    flaw: str | None = None


class StoredScorer:
    """Scores stored models, one at a time in memory.

    `loader` makes the recipe's model, and `by_factory` says whether that is from a factory, whose
    methods an evaluator may rely on. `recording` is left with the calls that the evaluator made.
    """

    def __init__(self, evaluator: Evaluator, loader: ModelLoader | None, by_factory: bool) -> None:
        self._evaluator, self._loader = evaluator, loader
        self._factory = loader if by_factory and isinstance(loader, BuiltModelLoader) else None
        self._code, self._device = evaluator.code, evaluator.device

    def score_new(self, stored: StoredModel, recording: CallRecorder) -> ScoreResult:
        """Score an export of today's model. Raises NotFollowedError if it falls short of that."""
        if stored.is_graph and self._factory:
            return self._beside_factory(stored, recording, is_new=True)
        return self._directly(stored, recording)

    def score(self, stored: StoredModel, recording: CallRecorder | None = None) -> ScoreResult:
        """Score a model that any code may have made, in the first way that is true of it."""
        if self._factory is None:
            return self._directly(stored, recording)
        ways: list[Callable[[], ScoreResult]] = [
            lambda: self._beside_factory(stored, recording, is_new=False),
            lambda: self._directly(stored, recording),
            lambda: self._in_factorys_shell(stored, recording),
        ]
        if not stored.is_graph:  # it has its own methods
            ways[:2] = ways[1], ways[0]
        problems: list[InputError] = []
        for way in ways:
            try:
                return way()
            except InputError as error:
                problems.append(type(error)(str(error)))  # a traceback would keep the model
                if recording:
                    recording.clear()
        reasons = [str(problem) for problem in problems if isinstance(problem, NotEquivalentError)]
        failures = [problem for problem in problems if not isinstance(problem, NotEquivalentError)]
        if not reasons:
            raise failures[0]
        raise InputError(f"{failures[0]} The factory's model cannot stand in for it: {reasons[0]}.")

    def _directly(self, stored: StoredModel, recording: CallRecorder | None) -> ScoreResult:
        with load_temporarily(stored, self._loader) as held:
            scores = self._evaluate(held.model, stored, recording)
        return ScoreResult(scores, f"its stored model ({stored.flavor})")

    def _beside_factory(
        self, stored: StoredModel, recording: CallRecorder | None, is_new: bool
    ) -> ScoreResult:
        """Score the factory's model, which has the same weights and must give the same outputs."""
        with load_temporarily(stored, self._loader) as held:
            model = self._sharing_weights(held.model, stored)
            witness = ShadowRun(model, held.model, self._device, is_new=is_new)
            with self._code.active(), witness.in_effect():
                scores = self._evaluate(model, stored, recording)
            if not is_new and (witness.not_comparable or not witness.agreed):
                with running(self._code, self._device, f"Comparing {stored.name}"):
                    witness.compare_afterwards(held.examples)
        if not witness.agreed:
            raise NotEquivalentError("the evaluator makes no call of forward that it answers")
        calls = "1 call" if witness.agreed == 1 else f"{witness.agreed} calls"
        basis = f"the factory's model, matched to its stored model ({stored.flavor}) on {calls}"
        if not witness.rejected:
            return ScoreResult(scores, basis)
        flaw = f"its stored model rejects {witness.rejected} of the evaluator's calls"
        return ScoreResult(scores, f"{basis}; {flaw}", flaw)

    def _in_factorys_shell(
        self, stored: StoredModel, recording: CallRecorder | None
    ) -> ScoreResult:
        """Score through the methods of a model that differs, and so may compute nothing itself."""
        assert self._factory
        shell = self._factory.build()
        with _weights_taken_out(shell) as slots, load_temporarily(stored, None) as held:
            theirs = held.model.state_dict(keep_vars=True)
            for name, (table, key) in slots.items():
                table[key] = theirs.get(name, torch.empty(0, device=self._device))
            place(shell, self._device)
            before = snapshot(shell)
            follower = ForwardRedirect(shell, held.model)
            with self._code.active(), follower.in_effect():
                scores = self._evaluate(shell, stored, recording)
            if not follower.answered or snapshot(shell) != before:
                raise NotEquivalentError("the evaluator does more to the model than call it")
        return ScoreResult(
            scores, f"its stored model ({stored.flavor}), through the factory's methods"
        )

    def _evaluate(
        self, model: nn.Module, stored: StoredModel, recording: CallRecorder | None
    ) -> Scores:
        with self._code.active(), recording.watching(model) if recording else nullcontext():
            return self._evaluator(model, stored.name)

    def _sharing_weights(self, stored_model: nn.Module, stored: StoredModel) -> nn.Module:
        """The factory's model with the stored weights, which the two then hold only once."""
        assert self._factory
        if self._factory.device_map:
            raise NotEquivalentError("it cannot be spread over devices as the factory's model is")
        state = stored_model.state_dict(keep_vars=True)
        theirs = dict(zip(clean_keys(state), state.values(), strict=True))
        tensors = {name: t for name, t in theirs.items() if isinstance(t, torch.Tensor)}
        layouts = {name: torch.empty_like(t, device="meta") for name, t in tensors.items()}
        _empty(stored_model)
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
    model: nn.Module
    examples: Sequence[Call]


@contextmanager
def load_temporarily(stored: StoredModel, loader: ModelLoader | None) -> Iterator[LoadedModel]:
    """A stored model, for which the loader's makes room, and which is emptied afterwards."""
    if loader and stored.is_graph:  # the loader's model is often needed beside it
        loader.make_room()
    elif loader:
        loader.release()
    held = LoadedModel(*stored.load())
    try:
        yield held
    finally:
        _empty(held.model)


def _empty(model: nn.Module) -> None:
    """Free a large model's weights, though an evaluator or a traceback may still refer to it."""
    if is_bulky(model):
        for tensor in model.state_dict(keep_vars=True).values():
            if isinstance(tensor, torch.Tensor):
                tensor.data = tensor.new_empty(0)
        free_memory()


Slot = tuple[dict[str, torch.Tensor | None], str]


@contextmanager
def _weights_taken_out(model: nn.Module) -> Iterator[dict[str, Slot]]:
    """Where each of a model's saved tensors goes, by its name. They are put back afterwards."""
    saved, slots = model.state_dict().keys(), {}
    for prefix, layer in model.named_modules(remove_duplicate=False):
        for table in (layer._parameters, layer._buffers):
            for key in table:
                if (name := f"{prefix}.{key}".lstrip(".")) in saved:
                    slots[name] = table, key
    originals = {name: table[key] for name, (table, key) in slots.items()}
    try:
        yield slots
    finally:
        for name, (table, key) in slots.items():
            table[key] = originals[name]

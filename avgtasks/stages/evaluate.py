"""Evaluate: the average, its best input and the alias's holder, under one evaluator."""

import dataclasses

from torch import nn

from avgtasks import gate
from avgtasks.engine.digests import Digests
from avgtasks.engine.lane import resolve_device
from avgtasks.engine.names import weights_of
from avgtasks.engine.states import plan_one
from avgtasks.errors import InputError, MismatchError
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.formats.layout import MLMODEL
from avgtasks.models.build import no_model
from avgtasks.models.compare import paired_interval
from avgtasks.models.exported import as_evaluated
from avgtasks.models.load import ModelLoader
from avgtasks.models.running import running
from avgtasks.models.score import PER_EXAMPLE, Evaluator, Scores
from avgtasks.recipe.needs import Judging
from avgtasks.records import Average, Evaluation, Interval, RegisteredAverage
from avgtasks.session import Session
from avgtasks.storage.copies import local_copy
from avgtasks.storage.source import Folder
from avgtasks.tracking import flavors
from avgtasks.tracking.registry import Registry

_USUAL_CONFIDENCE = 0.95


def evaluate(session: Session, judging: Judging, average: Average) -> Evaluation:
    """Score the result, its best input and the alias's holder with the gate's evaluator."""
    with session.downloading():
        best = _best_input(session, judging, average)
        template = best
        if not isinstance(average, RegisteredAverage):
            template = session.checkpoints.chosen(average.selection.checkpoints[-1])
        with session.loader(judging.model_spec, judging.code, template) as loader:
            return _Judge(session, judging, loader).evaluate(average, best)


def _best_input(session: Session, judging: Judging, average: Average) -> Checkpoint | None:
    """The best input, unless a registered version has outlived it."""
    if (ref := average.best_input) is None:
        return None
    if not isinstance(average, RegisteredAverage):
        return session.checkpoints.chosen(ref)
    try:
        checkpoint = session.checkpoints.open(ref.uri)
        if ref.stamp and checkpoint.stamp == ref.stamp:
            return checkpoint
        digest = Digests().of(weights_of(checkpoint, judging.average.section))
        return checkpoint if digest == ref.digest else None
    except InputError:
        return None


class _Judge:
    def __init__(self, session: Session, judging: Judging, loader: ModelLoader | None) -> None:
        self._session, self._judging, self._loader = session, judging, loader
        self._code, self._device = (
            session.code(judging.code),
            resolve_device(judging.average.device),
        )
        scored_by, metric = judging.scored_by, judging.required_evaluate.metric
        self._evaluator = Evaluator(
            self._code, scored_by.function or "", scored_by.args, metric, self._device
        )

    def evaluate(self, average: Average, best_input: Checkpoint | None) -> Evaluation:
        judging, promote = self._judging, self._judging.promote
        if isinstance(average, RegisteredAverage):
            ours = self._score(self._registered(average.uri), average.uri)
        else:
            checkpoint = self._session.checkpoints.open(average.uri)
            ours = self._score(self._loaded(checkpoint, "the average"), "the average")
        if promote and promote.confidence and ours.per_example is None:
            raise InputError(
                f"promote.confidence needs a score for each example. Have {self._evaluator.name} "
                f"return them under the key {PER_EXAMPLE!r}."
            )
        best = None
        if best_input and average.best_input:
            name = f"the best input, {average.best_input.label}"
            best = self._score(self._loaded(best_input, name, judging.average.section), name)

        registry = Registry(self._session.connection, judging.register.name)
        number = registry.holder(promote.alias) if promote else None
        evaluation = Evaluation(ours.metrics, best.metrics if best else None, number)
        if number is None:
            interval = self._interval(ours, best) if best else None
            return dataclasses.replace(evaluation, interval=interval)
        uri = f"models:/{registry.name}/{number}"
        try:
            holder = ours if uri == average.uri else self._score(self._registered(uri), uri)
            interval = self._interval(ours, holder)
        except InputError as error:
            problem = f"the holder, version {number}, could not be scored: {str(error).rstrip('.')}"
            return dataclasses.replace(evaluation, problem=problem)
        return dataclasses.replace(evaluation, holder=holder.metrics, interval=interval)

    def _loaded(self, checkpoint: Checkpoint, name: str, section: str | None = None) -> nn.Module:
        if self._loader is None:
            raise no_model(checkpoint.name)
        return self._loader.load(plan_one(checkpoint, section), name)

    def _registered(self, uri: str) -> nn.Module:
        """Load through the factory where the weights fit, or else through the version's flavor."""
        session = self._session
        problem: InputError | None = None
        if self._judging.model.factory:
            try:
                return self._loaded(session.checkpoints.open(uri), uri)
            except InputError as error:
                problem = error
        stored = session.artifacts.open(uri)
        if isinstance(stored, Folder) and MLMODEL in stored.files:
            folder = local_copy(stored, session.scratch)
            with running(self._code, self._device, f"Loading {uri}"):
                model = flavors.load(folder, self._device)
            if model is not None:
                return as_evaluated(model)
        if problem or not self._loader:
            raise problem or MismatchError(f"{uri} holds no model to run. Add model.factory.")
        return self._loaded(session.checkpoints.open(uri), uri)

    def _score(self, model: nn.Module, name: str) -> Scores:
        scores = self._evaluator(model, name)
        if self._judging.promote:
            gate.check_guarded(scores.metrics, self._judging.promote, self._evaluator.name, name)
        return scores

    def _interval(self, ours: Scores, theirs: Scores) -> Interval | None:
        if ours.per_example is None or theirs.per_example is None or not len(ours.per_example):
            return None
        if len(ours.per_example) != len(theirs.per_example):
            raise InputError(
                f"{self._evaluator.name} gave {len(ours.per_example)} per-example scores once and "
                f"{len(theirs.per_example)} another time. Score the same examples in one order."
            )
        promote, mode = self._judging.promote, self._judging.required_evaluate.direction
        confidence = (promote and promote.confidence) or _USUAL_CONFIDENCE
        return paired_interval(ours.per_example, theirs.per_example, mode, confidence)

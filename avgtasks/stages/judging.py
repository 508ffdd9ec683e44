"""Evaluate: the average, its best input and the alias's holder, under one evaluator."""

import dataclasses

from torch import nn

from avgtasks.engine.digests import Digests
from avgtasks.engine.lane import resolve_device
from avgtasks.errors import InputError, MismatchError
from avgtasks.evaluation import gate, hosts
from avgtasks.evaluation.hosts import Host
from avgtasks.evaluation.scoring import PER_EXAMPLE, Evaluator, Scores
from avgtasks.evaluation.user_code import blamed
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.formats.layout import MLMODEL
from avgtasks.recipe import Recipe
from avgtasks.records import Average, Evaluation, Interval, Ref
from avgtasks.stages import code, fetching, models
from avgtasks.stages.searching import evaluation_of
from avgtasks.storage.source import Folder
from avgtasks.tracking import artifacts, flavors, registry

_USUAL_CONFIDENCE = 0.95


def gate_evaluator(recipe: Recipe) -> Evaluator:
    evaluate, promote = evaluation_of(recipe), recipe.promote
    if promote and promote.function:
        return Evaluator(promote.function, promote.args, evaluate.metric)
    return Evaluator(evaluate.function, evaluate.args, evaluate.metric)


def evaluate(recipe: Recipe, average: Average) -> Evaluation:
    code.activate(recipe)
    with artifacts.reading():
        return _Judge(recipe, average).evaluate()


class _Judge:
    def __init__(self, recipe: Recipe, average: Average) -> None:
        self._recipe, self._average = recipe, average
        self._evaluator = gate_evaluator(recipe)
        self._best = self._best_input(average.best_input)

    def evaluate(self) -> Evaluation:
        recipe, average, promote = self._recipe, self._average, self._recipe.promote
        if average.version is None:
            checkpoint = artifacts.open_checkpoint(average.uri)
            model = models.loaded(self._required_host(), checkpoint, "the average")
            ours = self._score(model, "the average")
        else:
            ours = self._score(self._registered(average.uri), average.uri)
        if promote and promote.confidence and ours.per_example is None:
            raise InputError(
                f"promote.confidence needs a score for each example. Have {self._evaluator.name} "
                f"return them under the key {PER_EXAMPLE!r}."
            )
        best = None
        if self._best and average.best_input:
            name = f"the best input, {average.best_input.label}"
            model = models.loaded(self._required_host(), self._best, name, self._section())
            best = self._score(model, name)

        number = registry.holder(recipe.registry.name, promote.alias) if promote else None
        evaluation = Evaluation(ours.metrics, best.metrics if best else None, number)
        if number is None:
            return dataclasses.replace(
                evaluation, interval=self._interval(ours, best) if best else None
            )
        uri = f"models:/{recipe.registry.name}/{number}"
        try:
            holder = ours if number == average.version else self._score(self._registered(uri), uri)
            interval = self._interval(ours, holder)
        except InputError as error:
            problem = f"the holder, version {number}, could not be scored: {str(error).rstrip('.')}"
            return dataclasses.replace(evaluation, problem=problem)
        return dataclasses.replace(evaluation, holder=holder.metrics, interval=interval)

    def _section(self) -> str | None:
        return self._recipe.average.section

    def _best_input(self, ref: Ref | None) -> Checkpoint | None:
        """A registered version may outlive its inputs."""
        if ref is None or self._average.version is None:
            return artifacts.open_ref(ref) if ref else None
        try:
            checkpoint = artifacts.open_checkpoint(ref.uri)
            if ref.stamp and checkpoint.stamp == ref.stamp:
                return checkpoint
            weights = fetching.named_weights(self._recipe, dataclasses.replace(ref, stamp=None))
            return checkpoint if Digests().of(weights) == ref.digest else None
        except InputError:
            return None

    def _host(self) -> Host | None:
        if self._average.version is not None:
            return models.host_for(self._recipe, self._best)
        return models.host_for(self._recipe, models.template_of(self._average))

    def _required_host(self) -> Host:
        return self._host() or models.required_host(self._recipe, models.template_of(self._average))

    def _registered(self, uri: str) -> nn.Module:
        """Through the factory where the weights fit, or else through the version's own flavor."""
        problem: InputError | None = None
        if self._recipe.model.factory:
            try:
                return models.loaded(self._required_host(), artifacts.open_checkpoint(uri), uri)
            except InputError as error:
                problem = error
        stored = artifacts.open_uri(uri)
        if isinstance(stored, Folder) and MLMODEL in stored.files:
            with blamed(f"Loading {uri}"):
                device = resolve_device(self._recipe.average.device)
                model = flavors.load(artifacts.local_copy(stored), device)
            if model is not None:
                return hosts.as_evaluated(model)
        if problem or not (host := self._host()):
            raise problem or MismatchError(f"{uri} holds no model to run. Add model.factory.")
        return models.loaded(host, artifacts.open_checkpoint(uri), uri)

    def _score(self, model: nn.Module, name: str) -> Scores:
        scores = self._evaluator(model, name)
        if self._recipe.promote:
            gate.check_guarded(scores.metrics, self._recipe.promote, self._evaluator.name, name)
        return scores

    def _interval(self, ours: Scores, theirs: Scores) -> Interval | None:
        if ours.per_example is None or theirs.per_example is None or not len(ours.per_example):
            return None
        if len(ours.per_example) != len(theirs.per_example):
            raise InputError(
                f"{self._evaluator.name} gave {len(ours.per_example)} per-example scores once and "
                f"{len(theirs.per_example)} another time. Score the same examples in one order."
            )
        promote, mode = self._recipe.promote, evaluation_of(self._recipe).direction
        confidence = (promote and promote.confidence) or _USUAL_CONFIDENCE
        return gate.paired_interval(ours.per_example, theirs.per_example, mode, confidence)

"""Applying the gate's evaluator to a new export, to a registered version and to bare weights.

A function or lm-evaluation-harness is given a model, and a command is given a file. Each kind has
its own scorer. `promote.served` is given the pyfunc model instead.
"""

import copy
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from avgtasks.engine.plan import Plan, validate
from avgtasks.engine.states import plan_one
from avgtasks.errors import InputError
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.models.build import no_model
from avgtasks.models.calls import recording_first_call
from avgtasks.models.running import free_memory
from avgtasks.models.score import Evaluator, Scores, ServedEvaluator
from avgtasks.models.stored_model import ScoreResult, StoredModel, score_in_place_of, score_stored
from avgtasks.pipeline import gate
from avgtasks.pipeline.evaluate.context import EvaluationContext, any_surviving_input
from avgtasks.recipe.stage_config import GateConfig
from avgtasks.records import Version
from avgtasks.search.candidates import Candidate
from avgtasks.search.input_format import may_describe_a_model, plan_with_weights
from avgtasks.settings.options import Options
from avgtasks.tracking import lineage
from avgtasks.tracking.flavors.common import PACKAGE, PICKLE, PT2
from avgtasks.tracking.flavors.export import AVERAGE_NAME, Export
from avgtasks.tracking.flavors.loading import flavor_of, load_served

_OWN_FOLDER = "its stored folder"
# How far back to look for a version whose checkpoints still exist. Each one costs a download.
_VERSIONS_SEARCHED = 5


class GateScorer(Protocol):
    """The gate's evaluator, with a way to hand it each thing that the gate compares."""

    @property
    def can_score_weights(self) -> bool:
        """Whether `score_weights` can be called."""

    def score_export(self, export: Export) -> ScoreResult:
        """Score a new export. Of a package, this is the bare network."""

    def score_version(self, version: Version, *, is_holder: bool) -> ScoreResult:
        """Score a registered version. `is_holder` says whether it holds the alias."""

    def score_weights(
        self, checkpoint: Checkpoint, name: str, section: str | None = None
    ) -> ScoreResult:
        """Score the weights in a checkpoint, which errors call `name`."""

    def score_plan(self, plan: Plan, name: str) -> ScoreResult:
        """Score the weights that a plan gives."""


def scorer_for(context: EvaluationContext) -> GateScorer:
    """Return the scorer that suits the gate's evaluator."""
    is_command = context.config.gate_evaluator.command
    return CommandScorer(context) if is_command else ModelScorer(context)


def score_served(context: EvaluationContext, folder: Path | None, name: str) -> ScoreResult:
    """Score the pyfunc model in a folder with `promote.served`."""
    config, promote = context.config, context.config.promote
    assert promote
    assert promote.served
    if context.loader:
        context.loader.make_room()
    metric = config.required_evaluate.metric
    evaluator = ServedEvaluator(context.code, promote.served, promote.args, metric, context.device)
    served = load_served(folder, name, context.code, context.device)
    served.predict = functools.partial(_noting_first, context.served_requests, served.predict)
    scores = evaluator(served, name)
    del served
    free_memory()
    gate.check_guarded(scores.metrics, promote, promote.served, name)
    return ScoreResult(scores, f"its pyfunc model, by {promote.served}")


def _noting_first(requests: list[Any], predict: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
    if not (requests or args or kwargs):
        requests.append(copy.deepcopy(data))
    return predict(data, *args, **kwargs)


def _check_guarded_metrics(config: GateConfig, scores: Scores, name: str) -> None:
    """Raise if the scores lack a metric that the gate will ask of them."""
    if config.promote and not config.served:
        gate.check_guarded(scores.metrics, config.promote, config.gate_evaluator.name, name)


def _gives_recorded_scores(
    context: EvaluationContext, version: Version, scores: Scores, score_again: Callable[[], Scores]
) -> bool:
    """Whether some scores are a version's latest, which shows that they are of its own model."""
    recorded, metrics = (
        context.registry.read(version.version).scores,
        context.config.deciding_metrics,
    )
    return metrics[0] in recorded and not gate.differ_beyond_noise(
        recorded, scores.metrics, lambda: score_again().metrics, metrics
    )


class ModelScorer:
    """The scorer for a function or for lm-evaluation-harness, which are given a model."""

    def __init__(self, context: EvaluationContext) -> None:
        self._context = context
        self._session, self._config, self._loader = context.session, context.config, context.loader

    @property
    def can_score_weights(self) -> bool:
        return self._loader is not None

    def score_export(self, export: Export) -> ScoreResult:
        context = self._context
        if export.flavor != PACKAGE and (stored := context.model_in(export.folder, AVERAGE_NAME)):
            return self._score_with_fallback(stored, export.folder)
        if self._loader is None:
            raise no_model(context.template.name if context.template else AVERAGE_NAME)
        return self.score_weights(self._session.workspace.open(str(export.folder)), AVERAGE_NAME)

    def score_version(self, version: Version, *, is_holder: bool) -> ScoreResult:
        folder = self._context.folder_of(version)
        if stored := self._context.model_in(folder, version.uri):
            return self._score_with_fallback(stored, folder)
        if self._loader is None:
            raise InputError(f"{version.uri} holds no model to run. Add model.factory.")
        weights = self._session.workspace.open(version.uri)
        score = functools.partial(self.score_weights, weights, version.uri)
        result = score()
        if flavor_of(folder) == PACKAGE:
            return result
        basis = f"{result.basis}, as it has no stored model"
        if not is_holder:
            return ScoreResult(result.scores, basis)
        if _gives_recorded_scores(self._context, version, result.scores, lambda: score().scores):
            return ScoreResult(result.scores, f"{basis}; that gives the scores on its record")
        raise InputError(
            f"{version.uri} is weights only, and this recipe's model does not give the scores on "
            "its record. If this is its model, say so with "
            f"`avgtasks promote RECIPE --version {version.version} --alias {self._config.alias}`."
        )

    def score_weights(
        self, checkpoint: Checkpoint, name: str, section: str | None = None
    ) -> ScoreResult:
        return self.score_plan(plan_one(checkpoint, section), name)

    def score_plan(self, plan: Plan, name: str) -> ScoreResult:
        if self._loader is None:
            raise no_model(plan.newest.name)
        evaluator = self._evaluator()
        model = self._loader.load(plan, name)
        with recording_first_call(model, self._context.evaluator_calls):
            scores = evaluator(model, name)
        _check_guarded_metrics(self._config, scores, name)
        return ScoreResult(scores, f"its weights in the model from {self._loader.origin}")

    def score_stored(self, stored: StoredModel, folder: Path | None) -> ScoreResult:
        """Give the evaluator the stored model itself."""
        calls = self._context.evaluator_calls
        result = score_stored(stored, self._evaluator(folder), self._loader, calls)
        _check_guarded_metrics(self._config, result.scores, stored.name)
        return result

    def _score_with_fallback(self, stored: StoredModel, folder: Path | None) -> ScoreResult:
        """Score a stored model. If that fails on a graph, the factory's model may stand in."""
        try:
            if stored.is_graph and self._context.misreads_graphs:
                raise InputError("The evaluator scores a graph unlike the model that it came from.")
            return self.score_stored(stored, folder)
        except InputError as error:
            if not (stored.is_graph and self._loader and self._config.model.factory):
                raise
            failure = str(error)
        calls = self._context.evaluator_calls
        try:
            result = score_in_place_of(stored, self._evaluator(folder), self._loader, calls)
        except InputError as error:
            raise InputError(f"{failure} {error}") from None
        _check_guarded_metrics(self._config, result.scores, stored.name)
        return result

    def _evaluator(self, folder: Path | None = None) -> Evaluator:
        """Return the evaluator. The harness takes the tokenizer in `folder`, if that has one."""
        context, spec = self._context, self._config.gate_evaluator
        described_by = context.template
        if spec.lm_eval and folder:
            own = self._session.workspace.open(str(folder))
            if own.sidecars:
                described_by = own
        return spec.for_models(context.code, context.device, described_by)


class CommandScorer:
    """The scorer for a command, which is given a file and builds its own model from it.

    A version's weights are handed over in the format of a training checkpoint. The score counts
    only if neither the rest of that checkpoint nor the version's stored model is another model's.
    """

    can_score_weights = True

    def __init__(self, context: EvaluationContext) -> None:
        self._context = context
        self._session, self._config = context.session, context.config

    def score_export(self, export: Export) -> ScoreResult:
        weights = self._weights_in(export.folder)
        plan, form = self._as_checkpoint(weights, self._context.template, AVERAGE_NAME)
        return ScoreResult(self._run(plan, AVERAGE_NAME), f"the command, given {form}")

    def score_version(self, version: Version, *, is_holder: bool) -> ScoreResult:
        folder = self._context.folder_of(version)
        weights = self._weights_in(folder) if folder else self._session.workspace.open(version.uri)
        stored = self._context.model_in(folder, version.uri)
        # Why the command may be scoring another model, and what shows that it is not.
        doubt, evidence = None, ""
        if stored and stored.flavor in (PT2, PICKLE):
            comparison = self._context.compare(stored)
            if comparison.difference and comparison.is_measured:
                raise InputError(
                    f"The stored model of {stored.name} is not the recipe's model, so a command "
                    "that is given only its weights would score another one. An evaluate.function "
                    "can score it."
                )
            doubt = comparison.difference
            if doubt is None:
                evidence = f"; its stored model ({stored.flavor}) gives the recipe's outputs"

        template, is_foreign = self._template_for(version)
        plan, form = self._as_checkpoint(weights, template, version.uri)
        if is_foreign and form != _OWN_FOLDER:
            doubt = "its own checkpoints are gone, and today's may have another model's settings"
        scores, basis = self._run(plan, version.uri), f"the command, given {form}{evidence}"
        if doubt is None:
            return ScoreResult(scores, basis)
        score_again = functools.partial(self._run, plan, version.uri)
        if _gives_recorded_scores(self._context, version, scores, score_again):
            return ScoreResult(scores, f"{basis}; that gives the scores on its record")
        raise InputError(
            f"The command does not give the scores on the record of {version.uri}, and may be "
            f"scoring another model: {doubt}."
        )

    def score_weights(
        self, checkpoint: Checkpoint, name: str, section: str | None = None
    ) -> ScoreResult:
        return self.score_plan(validate([checkpoint], Options(section=section, device="cpu")), name)

    def score_plan(self, plan: Plan, name: str) -> ScoreResult:
        return ScoreResult(self._run(plan, name), "the command, given its file")

    def _run(self, plan: Plan, name: str) -> Scores:
        """Write a plan's result to a temporary file, and run the command on it."""
        with Candidate(plan, name).path(self._session.scratch.path()) as path:
            command = self._config.gate_evaluator.for_files(self._context.code)
            scores = command(path, name)
        _check_guarded_metrics(self._config, scores, name)
        return scores

    def _weights_in(self, folder: Path) -> Checkpoint:
        """Open a model folder's weights, or its adapter if the inputs are adapters."""
        template = self._context.template
        if template and template.adapter_config and (folder / "adapter").is_dir():
            folder = folder / "adapter"
        return self._session.workspace.open(str(folder))

    def _template_for(self, version: Version) -> tuple[Checkpoint | None, bool]:
        """Return the checkpoint whose format to use, and whether it may bring foreign settings."""
        template = self._context.template or self._latest_input
        if template is None or not may_describe_a_model(template):
            return template, False
        own = self._input_of(version)
        return own or template, own is None

    @functools.cached_property
    def _latest_input(self) -> Checkpoint | None:
        """An input of one of the latest versions, for a version whose own inputs are gone."""
        latest = self._context.registry.with_any_key()[::-1][:_VERSIONS_SEARCHED]
        return next(filter(None, map(self._input_of, latest)), None)

    def _input_of(self, version: Version) -> Checkpoint | None:
        average = lineage.read(self._session.artifacts, version)
        return any_surviving_input(self._session, average, self._config.average.options)

    def _as_checkpoint(
        self, weights: Checkpoint, template: Checkpoint | None, name: str
    ) -> tuple[Plan, str]:
        """Return the plan of the file that the command gets, and the report's words for it."""
        is_folder = bool(weights.shards and (weights.config or weights.adapter_config))
        if is_folder and (template is None or template.shards):
            return validate([weights], Options(device="cpu")), _OWN_FOLDER
        if template is None:
            return plan_one(weights), "its stored weights"
        plan = plan_with_weights(plan_one(weights), template, self._config.average.section, name)
        return plan, "its stored weights in a checkpoint's format"

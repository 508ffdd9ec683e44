"""Applying the gate's evaluator to a new export, to a registered version and to bare weights.

A function or lm-evaluation-harness is given a model, and a command is given a file. Each kind has
its own scorer.
"""

import functools
from pathlib import Path
from typing import Protocol

from avgtasks.engine.plan import Plan, validate
from avgtasks.engine.states import plan_one
from avgtasks.errors import InputError
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.models import fingerprint
from avgtasks.models.build import no_model
from avgtasks.models.calls import CallRecorder
from avgtasks.models.dynamic_shapes import example_call
from avgtasks.models.output_diff import EXPORT_TOLERANCE, diff_outputs, run_calls
from avgtasks.models.running import running
from avgtasks.models.score import Evaluator, Scores
from avgtasks.models.stored_scoring import ScoreResult, StoredModel, StoredScorer, load_temporarily
from avgtasks.pipeline import gate, identity
from avgtasks.pipeline.evaluate.context import EvaluationContext, any_surviving_input
from avgtasks.recipe.stage_config import GateConfig
from avgtasks.records import Version
from avgtasks.search.candidates import Candidate
from avgtasks.search.input_format import may_describe_a_model, plan_with_weights
from avgtasks.settings.options import Options
from avgtasks.tracking import lineage
from avgtasks.tracking.flavors.common import PICKLE, PT2
from avgtasks.tracking.flavors.export import AVERAGE_NAME, Export

_OWN_FOLDER = "its stored folder"
# How far back to look for a version whose checkpoints still exist. Each one costs a download.
_VERSIONS_SEARCHED = 5


class GateScorer(Protocol):
    """The gate's evaluator, with a way to hand it each thing that the gate compares."""

    @property
    def can_score_weights(self) -> bool:
        """Whether `score_weights` can be called."""

    def score_export(self, export: Export, recorder: CallRecorder, strict: bool) -> ScoreResult:
        """Score a new export. With `strict`, it must itself do all that the evaluator asks."""

    def score_version(self, version: Version, *, is_holder: bool) -> ScoreResult:
        """Score a registered version. `is_holder` says whether it holds the alias."""

    def score_weights(
        self, checkpoint: Checkpoint, name: str, section: str | None = None
    ) -> ScoreResult:
        """Score the weights in a checkpoint, which errors call `name`."""


def scorer_for(context: EvaluationContext) -> GateScorer:
    """Return the scorer that suits the gate's evaluator."""
    is_command = context.config.gate_evaluator.command
    return CommandScorer(context) if is_command else ModelScorer(context)


def _check_guarded_metrics(config: GateConfig, scores: Scores, name: str) -> None:
    """Raise if the scores lack a metric that the gate has a rule for."""
    if promote := config.promote:
        gate.check_guarded(scores.metrics, promote, config.gate_evaluator.name, name)


class ModelScorer:
    """The scorer for a function or for lm-evaluation-harness, which are given a model."""

    def __init__(self, context: EvaluationContext) -> None:
        self._context = context
        self._session, self._config, self._loader = context.session, context.config, context.loader

    @property
    def can_score_weights(self) -> bool:
        return self._loader is not None

    def score_export(self, export: Export, recorder: CallRecorder, strict: bool) -> ScoreResult:
        stored = self._context.model_in(export.folder, AVERAGE_NAME)
        if stored is None:
            template = self._context.template
            raise no_model(template.name if template else AVERAGE_NAME)
        scorer = self._stored_scorer(export.folder)
        result = scorer.score_new(stored, recorder) if strict else scorer.score(stored, recorder)
        _check_guarded_metrics(self._config, result.scores, stored.name)
        return result

    def score_version(self, version: Version, *, is_holder: bool) -> ScoreResult:
        folder = self._context.folder_of(version)
        if stored := self._context.model_in(folder, version.uri):
            result = self._stored_scorer(folder).score(stored)
            _check_guarded_metrics(self._config, result.scores, version.uri)
            return result
        if self._loader is None:
            raise InputError(f"{version.uri} holds no model to run. Add model.factory.")
        result = self.score_weights(self._session.workspace.open(version.uri), version.uri)
        reason = self._why_recipes_model_applies(version, result.scores, is_holder)
        return ScoreResult(result.scores, f"{result.basis}, as it has no stored model; {reason}")

    def score_weights(
        self, checkpoint: Checkpoint, name: str, section: str | None = None
    ) -> ScoreResult:
        if self._loader is None:
            raise no_model(checkpoint.name)
        evaluator = self._evaluator()
        scores = evaluator(self._loader.load(plan_one(checkpoint, section), name), name)
        _check_guarded_metrics(self._config, scores, name)
        return ScoreResult(scores, f"its weights in the model from {self._loader.origin}")

    def _why_recipes_model_applies(self, version: Version, scores: Scores, is_holder: bool) -> str:
        """Return why a weights-only version may be scored in the recipe's model.

        Raises for the alias's holder if nothing shows that its weights belong in that model.
        """
        config, registry, number = self._config, self._context.registry, version.version
        latest = registry.read(number).latest_scored()
        todays = identity.of_model_section(identity.model_section(config.model))
        if latest:
            todays_code = self._session.code_hash(config.code, config.model_parts)
            is_recorded = (latest.model, latest.model_code) == (todays, todays_code)
        else:
            section = lineage.model_section(self._session.artifacts, version)
            is_recorded = section is not None and identity.of_model_section(section) == todays
        if is_recorded:
            return "its recorded model section is the recipe's"
        recorded = registry.read(number).scores
        if gate.same_scores(scores.metrics, recorded):
            return "that gives the scores on its record"
        if not is_holder:
            return "the recipe's model section is now recorded for it"
        raise InputError(
            f"{version.uri} is weights only, and is not on record with this recipe's model section "
            f"and code. If this is its model, say so with `avgtasks promote --version {number}`."
        )

    def _evaluator(self, folder: Path | None = None) -> Evaluator:
        """Return the evaluator. The harness takes the tokenizer in `folder`, if that has one."""
        context, spec = self._context, self._config.gate_evaluator
        described_by = context.template
        if spec.lm_eval and folder:
            own = self._session.workspace.open(str(folder))
            if own.sidecars:
                described_by = own
        return spec.for_models(context.code, context.device, described_by)

    def _stored_scorer(self, folder: Path | None) -> StoredScorer:
        has_factory = bool(self._config.model.factory)
        return StoredScorer(self._evaluator(folder), self._loader, has_factory)


class CommandScorer:
    """The scorer for a command, which is given a file and builds its own model from it.

    A version's weights are handed over in the format of a training checkpoint. The score counts
    only if neither the rest of that checkpoint nor the version's stored model is another model's.
    """

    can_score_weights = True

    def __init__(self, context: EvaluationContext) -> None:
        self._context = context
        self._session, self._config, self._loader = context.session, context.config, context.loader

    def score_export(self, export: Export, recorder: CallRecorder, strict: bool) -> ScoreResult:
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
            if self._loader:
                evidence = f"; its stored model ({stored.flavor}) {self._check_same_model(stored)}"
            else:
                doubt = "the recipe has no model.factory to compare its stored model with"

        template, is_foreign = self._template_for(version)
        plan, form = self._as_checkpoint(weights, template, version.uri)
        if is_foreign and form != _OWN_FOLDER:
            doubt = "its own checkpoints are gone, and today's may have another model's settings"
        scores, basis = self._run(plan, version.uri), f"the command, given {form}{evidence}"
        if doubt is None:
            return ScoreResult(scores, basis)
        recorded = self._context.registry.read(version.version).scores
        if gate.same_scores(scores.metrics, recorded):
            return ScoreResult(scores, f"{basis}; that gives the scores on its record")
        raise InputError(
            f"The command does not give the scores on the record of {version.uri}, and may be "
            f"scoring another model: {doubt}."
        )

    def score_weights(
        self, checkpoint: Checkpoint, name: str, section: str | None = None
    ) -> ScoreResult:
        plan = validate([checkpoint], Options(section=section, device="cpu"))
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
        return any_surviving_input(self._session, average, self._config.average.section)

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

    def _check_same_model(self, stored: StoredModel) -> str:
        """Raise unless a stored model is the recipe's. Return a clause that says what showed it.

        Their outputs are compared if there is a call to make, and otherwise their code.
        """
        assert self._loader
        code, device = self._context.code, self._context.device
        example, what = self._config.model.example, f"Comparing {stored.name}"
        with load_temporarily(stored, self._loader) as loaded:
            calls = list(loaded.examples)
            if example and not calls:
                calls = [example_call(code, example, loaded.model)]
            with running(code, device, what):
                stored_outputs = run_calls(loaded.model, calls, device)
                stored_hash = None if calls else fingerprint.of_model(loaded.model)
        model = self._loader.load(stored.weights(), stored.name)
        with running(code, device, what):
            diff = diff_outputs(stored_outputs, run_calls(model, calls, device), EXPORT_TOLERANCE)
            if diff.matched and not diff.differed and not diff.failures:
                return "gives the outputs of the recipe's model"
            if stored_hash and stored_hash == fingerprint.of_model(model):
                return "is made as the recipe's model is"
        raise InputError(
            f"The stored model of {stored.name} is not the recipe's model, so a command that is "
            "given only its weights would score another one. An evaluate.function can score it."
        )

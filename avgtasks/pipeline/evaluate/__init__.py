"""The evaluate stage: score the average, its best input and the alias's holder alike.

A version's score comes from the model that is stored for it, so a new result is exported first.
"""

import dataclasses

from avgtasks.engine.devices import describe_device
from avgtasks.errors import InputError, MismatchError
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.models.bootstrap import paired_interval
from avgtasks.models.score import PER_EXAMPLE, Scores
from avgtasks.models.stored_scoring import ScoreResult
from avgtasks.pipeline.evaluate.context import (
    EvaluationContext,
    any_surviving_input,
    surviving_input,
)
from avgtasks.pipeline.evaluate.export import prepare
from avgtasks.pipeline.evaluate.scorers import GateScorer, scorer_for
from avgtasks.pipeline.session import Session
from avgtasks.recipe.stage_config import GateConfig
from avgtasks.records import (
    Average,
    Evaluation,
    Interval,
    RegisteredAverage,
    ScratchAverage,
    Version,
)
from avgtasks.storage.failures import NoAccessError
from avgtasks.tracking.registry import Registry

# The level of the interval in a report, where the gate itself asks for none.
_DEFAULT_CONFIDENCE = 0.95


def evaluate(
    session: Session, config: GateConfig, average: ScratchAverage | RegisteredAverage
) -> Evaluation:
    """Score the result, its best input and the alias's holder with the gate's evaluator."""
    if isinstance(average, RegisteredAverage):
        registry = Registry(session.connection, average.version.name)
        if record := registry.pruned(average.version.version):
            return record.as_evaluation()
    code = session.code_hash(config.code, config.scoring_parts)
    with session.downloading():
        best_input = template = _best_input(session, config, average)
        if isinstance(average, ScratchAverage):
            template = session.workspace.template(average.selection, config.average.section)
        elif template is None and config.gate_evaluator.function is None:
            template = any_surviving_input(session, average, config.average.section)
        with session.loader(config.model_spec, config.code, template) as loader:
            context = EvaluationContext(session, config, loader, template)
            scorer = scorer_for(context)
            subject, ours = _score_average(context, scorer, average)
            _check_per_example(config, ours.scores)
            best = _score_best_input(config, scorer, average, best_input, ours)
            evaluation = Evaluation(
                ours.scores.metrics,
                best.scores.metrics if best else None,
                subject=subject,
                basis={"average": ours.basis} | ({"best_input": best.basis} if best else {}),
                flaw=ours.flaw,
                device=describe_device(context.device),
                code=code,
            )
            if config.alias and (number := context.registry.holder(config.alias)):
                holder = context.registry.version(number)
                return _with_holder(config, scorer, evaluation, ours, holder)
    interval = _interval(config, ours.scores, best.scores) if best else None
    return dataclasses.replace(evaluation, interval=interval)


def _score_average(
    context: EvaluationContext, scorer: GateScorer, average: ScratchAverage | RegisteredAverage
) -> tuple[str, ScoreResult]:
    """Return what stands for the average, a version's URI or a build's id, and its scores."""
    if isinstance(average, RegisteredAverage):
        return average.uri, scorer.score_version(average.version, is_holder=False)
    export_or_version, result = prepare(context, average, scorer)
    assert result
    if isinstance(export_or_version, Version):
        return export_or_version.uri, result
    return export_or_version.build.id or "", result


def _best_input(session: Session, config: GateConfig, average: Average) -> Checkpoint | None:
    """Open the best input. Return None if a registered version's is no longer there."""
    if (ref := average.best_input) is None:
        return None
    if not isinstance(average, RegisteredAverage):
        return session.workspace.model(average.selection, ref, config.average.section)
    return surviving_input(session, average, ref, config.average.section)


def _score_best_input(
    config: GateConfig,
    scorer: GateScorer,
    average: Average,
    checkpoint: Checkpoint | None,
    ours: ScoreResult,
) -> ScoreResult | None:
    """Score the best input, or return None if it cannot be scored any more."""
    if not (checkpoint and average.best_input and scorer.can_score_weights):
        return None
    is_unchanged = not average.refreshed and config.average.dtype == "same"
    is_alone = average.selection.used == [average.best_input] and average.selection.merge.is_plain
    if is_unchanged and is_alone:
        # Scoring it twice could only let rounding decide between a model and itself.
        return ScoreResult(ours.scores, "the average, which is that input alone")
    name = f"the best input, {average.best_input.label}"
    try:
        return scorer.score_weights(checkpoint, name, config.average.section)
    except MismatchError:
        if isinstance(average, RegisteredAverage):  # the recipe's model has changed since
            return None
        raise


def _with_holder(
    config: GateConfig,
    scorer: GateScorer,
    evaluation: Evaluation,
    ours: ScoreResult,
    holder: Version,
) -> Evaluation:
    """Return the evaluation with the holder's scores, or with why it could not be scored."""
    evaluation = dataclasses.replace(evaluation, holder_version=holder.version)
    try:
        is_ours = holder.uri == evaluation.subject
        theirs = ours if is_ours else scorer.score_version(holder, is_holder=True)
        interval = _interval(config, ours.scores, theirs.scores)
    except NoAccessError:
        raise
    except InputError as error:
        problem = (
            f"the holder, version {holder.version}, could not be scored: {error} To replace it "
            "all the same, use `avgtasks promote` with --override"
        )
        return dataclasses.replace(evaluation, problem=problem)
    basis = evaluation.basis | {"holder": theirs.basis}
    return dataclasses.replace(
        evaluation, holder=theirs.scores.metrics, interval=interval, basis=basis
    )


def _check_per_example(config: GateConfig, scores: Scores) -> None:
    """Raise if the gate needs a score for each example, and the evaluator gave none."""
    promote = config.promote
    if promote and promote.confidence and scores.per_example is None:
        raise InputError(
            f"promote.confidence needs a score for each example. Have {config.gate_evaluator.name} "
            f"return them under the key {PER_EXAMPLE!r}."
        )


def _interval(config: GateConfig, ours: Scores, theirs: Scores) -> Interval | None:
    """Return the confidence interval of our gain, if both have a score for each example."""
    if ours.per_example is None or theirs.per_example is None or not len(ours.per_example):
        return None
    if len(ours.per_example) != len(theirs.per_example):
        raise InputError(
            f"{config.gate_evaluator.name} gave {len(ours.per_example)} per-example scores once "
            f"and {len(theirs.per_example)} another time. Score the same examples in one order."
        )
    promote, mode = config.promote, config.required_evaluate.direction
    confidence = (promote and promote.confidence) or _DEFAULT_CONFIDENCE
    return paired_interval(ours.per_example, theirs.per_example, mode, confidence)

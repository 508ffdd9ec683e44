"""Evaluate: the average, its best input and the alias's holder, under one evaluator.

A version's score comes from the model that is stored for it, so a new result is exported first.
"""

import dataclasses

from avgtasks.engine.devices import describe_device
from avgtasks.errors import InputError, MismatchError
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.models.compare import paired_interval
from avgtasks.models.score import PER_EXAMPLE, Scores
from avgtasks.models.stored import Judged
from avgtasks.pipeline.evaluate.command_judge import CommandJudge
from avgtasks.pipeline.evaluate.export import prepare
from avgtasks.pipeline.evaluate.judge import Judge, any_surviving_input, surviving_input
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
from avgtasks.tracking import pruned
from avgtasks.tracking.registry import Registry

_USUAL_CONFIDENCE = 0.95


def evaluate(
    session: Session, config: GateConfig, average: ScratchAverage | RegisteredAverage
) -> Evaluation:
    """Score the result, its best input and the alias's holder with the gate's evaluator."""
    if isinstance(average, RegisteredAverage):
        registry = Registry(session.connection, average.version.name)
        if record := pruned.record_of(registry, average.version.version):
            return record.as_evaluation()
    code = session.code_hash(config.code, config.scoring_parts)
    with session.downloading():
        best_input = template = _best_input(session, config, average)
        if isinstance(average, ScratchAverage):
            template = session.checkpoints.template(average.selection, config.average.section)
        elif template is None and config.gate_evaluator.function is None:
            template = any_surviving_input(session, average, config.average.section)
        with session.loader(config.model_spec, config.code, template) as loader:
            kind = CommandJudge if config.gate_evaluator.command else Judge
            judge = kind(session, config, loader, template)
            subject, ours = _score_result(judge, average)
            _check_per_example(judge, ours.scores)
            best = _score_best_input(judge, average, best_input, ours)
            evaluation = Evaluation(
                ours.scores.metrics,
                best.scores.metrics if best else None,
                subject=subject,
                basis={"average": ours.basis} | ({"best_input": best.basis} if best else {}),
                flaw=ours.flaw,
                device=describe_device(judge.device),
                code=code,
            )
            if config.alias and (number := judge.registry.holder(config.alias)):
                return _with_holder(judge, evaluation, ours, judge.registry.version(number))
    interval = _interval(judge, ours.scores, best.scores) if best else None
    return dataclasses.replace(evaluation, interval=interval)


def _score_result(judge: Judge, average: ScratchAverage | RegisteredAverage) -> tuple[str, Judged]:
    """What is scored, a new build or a version, and its scores."""
    if isinstance(average, RegisteredAverage):
        return average.uri, judge.score_version(average.version, is_holder=False)
    shipment, judged = prepare(judge, average, scoring=True)
    assert judged
    return shipment.uri if isinstance(shipment, Version) else shipment.build.id or "", judged


def _best_input(session: Session, config: GateConfig, average: Average) -> Checkpoint | None:
    """The best input, unless a registered version has outlived it."""
    if (ref := average.best_input) is None:
        return None
    if not isinstance(average, RegisteredAverage):
        return session.checkpoints.model(average.selection, ref, config.average.section)
    return surviving_input(session, average, ref, config.average.section)


def _score_best_input(
    judge: Judge, average: Average, checkpoint: Checkpoint | None, ours: Judged
) -> Judged | None:
    if not (checkpoint and average.best_input and judge.can_score_weights):
        return None
    is_unchanged = not average.refreshed and judge.config.average.dtype == "same"
    is_alone = average.selection.used == [average.best_input] and average.selection.merge.is_plain
    if is_unchanged and is_alone:
        # Scoring it twice could only let rounding decide between a model and itself.
        return Judged(ours.scores, "the average, which is that input alone")
    name = f"the best input, {average.best_input.label}"
    try:
        return judge.score_weights(checkpoint, name, judge.config.average.section)
    except MismatchError:
        if isinstance(average, RegisteredAverage):  # it is of an earlier model
            return None
        raise


def _with_holder(judge: Judge, evaluation: Evaluation, ours: Judged, holder: Version) -> Evaluation:
    evaluation = dataclasses.replace(evaluation, holder_version=holder.version)
    try:
        is_ours = holder.uri == evaluation.subject
        theirs = ours if is_ours else judge.score_version(holder, is_holder=True)
        interval = _interval(judge, ours.scores, theirs.scores)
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


def _check_per_example(judge: Judge, scores: Scores) -> None:
    promote = judge.config.promote
    if promote and promote.confidence and scores.per_example is None:
        raise InputError(
            f"promote.confidence needs a score for each example. Have {judge.spec.name} "
            f"return them under the key {PER_EXAMPLE!r}."
        )


def _interval(judge: Judge, ours: Scores, theirs: Scores) -> Interval | None:
    if ours.per_example is None or theirs.per_example is None or not len(ours.per_example):
        return None
    if len(ours.per_example) != len(theirs.per_example):
        raise InputError(
            f"{judge.spec.name} gave {len(ours.per_example)} per-example scores once and "
            f"{len(theirs.per_example)} another time. Score the same examples in one order."
        )
    promote, mode = judge.config.promote, judge.config.required_evaluate.direction
    confidence = (promote and promote.confidence) or _USUAL_CONFIDENCE
    return paired_interval(ours.per_example, theirs.per_example, mode, confidence)

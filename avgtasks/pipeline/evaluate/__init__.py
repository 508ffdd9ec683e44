"""The evaluate stage: score the average, its best input, its base and the alias's holder alike.

A version's score comes from the model that is stored for it, so a new result is exported first.
"""

import dataclasses
from pathlib import Path

from avgtasks.engine.devices import describe_device
from avgtasks.errors import InputError, MismatchError
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.models.bootstrap import paired_interval
from avgtasks.models.score import PER_EXAMPLE, Scores
from avgtasks.models.stored_model import ScoreResult
from avgtasks.pipeline import gate
from avgtasks.pipeline.discover import with_run_values
from avgtasks.pipeline.evaluate import baselines, blocking, measuring
from avgtasks.pipeline.evaluate.context import (
    EvaluationContext,
    any_surviving_input,
)
from avgtasks.pipeline.evaluate.export import prepare
from avgtasks.pipeline.evaluate.scorers import GateScorer, score_served, scorer_for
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
from avgtasks.tracking import lineage
from avgtasks.tracking.flavors.common import PACKAGE, WRAPPER
from avgtasks.tracking.flavors.export import AVERAGE_NAME, Export
from avgtasks.tracking.flavors.interface import changes_between, read_interface
from avgtasks.tracking.flavors.loading import flavor_of
from avgtasks.tracking.registry import Registry

# The level of the interval in a report, where the gate itself asks for none.
_DEFAULT_CONFIDENCE = 0.95


@dataclasses.dataclass(frozen=True)
class _Challenger:
    """The average as a model folder, which is a new export or a registered version."""

    # What stands for it in an evaluation: a build's id, or a version's URI.
    subject: str
    # What errors call it.
    name: str
    folder: Path | None
    # Its network's scores. With `promote.served`, they are needed only against the best input.
    network: ScoreResult | None
    # None for a new export.
    version: Version | None = None


def evaluate(
    session: Session, config: GateConfig, average: ScratchAverage | RegisteredAverage
) -> Evaluation:
    """Score the result, its best input and the alias's holder with the gate's evaluator."""
    selection = average.selection
    if isinstance(average, RegisteredAverage):
        registry = Registry(session.connection, average.version.name)
        if record := registry.pruned(average.version.version):
            return record.as_evaluation()
        selection = with_run_values(session, config.model, selection, average.version.run_id)
    config = config.for_selection(selection)
    with session.downloading():
        template: Checkpoint | None
        if isinstance(average, ScratchAverage):
            template = session.workspace.template(average.selection, config.average.options)
        else:
            template = any_surviving_input(session, average, config.average.options)
        described_by = template
        if template is None and average.key and not config.model.factory:  # its inputs are gone
            described_by = session.workspace.open(average.uri)
        with session.loader(config.model_spec, config.code, described_by) as loader:
            context = EvaluationContext(session, config, loader, template)
            return _evaluate(context, scorer_for(context), average)


def _evaluate(
    context: EvaluationContext, scorer: GateScorer, average: ScratchAverage | RegisteredAverage
) -> Evaluation:
    config, holder = context.config, context.holder(context.config.alias)
    challenger = _challenger(context, scorer, average)
    network = challenger.network

    changes, problem = [], None
    if holder and holder.uri != challenger.subject:
        changes = changes_between(context.interface_of(holder), read_interface(challenger.folder))
        problem = blocking.broken_clients(context, holder, changes)
    ours = _score_as_served(context, challenger, is_blocked=problem is not None) or network
    assert ours
    if problem is None:
        _check_per_example(config, ours.scores)
    if config.alias:
        problem = problem or blocking.too_few_examples(context, holder, ours.scores.examples)

    scored = {"average": ours, "network": None if network is ours else network}
    evaluation = Evaluation(
        ours.scores.metrics,
        best_input=None,
        holder_version=holder.version if holder else None,
        problem=problem,
        subject=challenger.subject,
        basis={who: result.basis for who, result in scored.items() if result},
        flaw=ours.flaw,
        device=describe_device(context.device),
        network=network.scores.metrics if network and network is not ours else None,
        examples=ours.scores.examples,
        interface_changes=tuple(change.describe() for change in changes),
    )
    evaluation = _with_record(context, scorer, average, challenger, evaluation)
    if holder and not problem:
        evaluation = _with_holder(context, scorer, evaluation, ours, holder)
    return _with_baselines(context, scorer, average, network, evaluation) if network else evaluation


def _with_baselines(
    context: EvaluationContext,
    scorer: GateScorer,
    average: Average,
    network: ScoreResult,
    evaluation: Evaluation,
) -> Evaluation:
    """Return the evaluation with the scores of the best input and of the base."""
    config = context.config
    if config.served:
        guards = baselines.network_guards(context, config.promote)
    else:
        guards = gate.constraints_from(evaluation.holder or {}, config.promote)
    ref, best, all_break_guards = baselines.best_input(context, scorer, average, network, guards)
    base = baselines.score_base(context, scorer, average)
    scored = {"best_input": best, "base": base}
    if best and evaluation.holder_version is None:
        interval = _interval(config, network.scores, best.scores)
        evaluation = dataclasses.replace(evaluation, interval=interval)
    return dataclasses.replace(
        evaluation,
        best_input=best.scores.metrics if best else None,
        best_input_label=ref.label if ref else None,
        inputs_break_guards=all_break_guards,
        base=base.scores.metrics if base else None,
        basis=evaluation.basis | {who: result.basis for who, result in scored.items() if result},
    )


def _challenger(
    context: EvaluationContext,
    scorer: GateScorer,
    average: ScratchAverage | RegisteredAverage,
) -> _Challenger:
    """Export a new result, and score the network of that export or of the result's version."""
    if isinstance(average, ScratchAverage):
        found, network = prepare(context, average, scorer)
        if isinstance(found, Version):
            return _Challenger(found.uri, found.uri, context.folder_of(found), network, found)
        return _Challenger(found.build.id or "", AVERAGE_NAME, Path(found.folder), network)

    config, uri, folder = context.config, average.uri, context.folder_of(average.version)
    if config.promote and not config.served and flavor_of(folder) in (PACKAGE, WRAPPER):
        raise InputError(
            f"{uri} has your own code around its network, so the gate can score it only as its "
            "clients call it. Add promote.served."
        )
    network = None
    has_inputs = context.template is not None
    if has_inputs or not config.served:
        try:
            network = scorer.score_version(average.version, is_holder=False)
        except MismatchError:
            if not config.served:  # otherwise, the recipe's model has changed since
                raise
    return _Challenger(uri, uri, folder, network, average.version)


def _score_as_served(
    context: EvaluationContext, challenger: _Challenger, is_blocked: bool
) -> ScoreResult | None:
    """Return the scores from `promote.served`, if the recipe has that."""
    if not context.config.served:
        return None
    try:
        return score_served(context, challenger.folder, challenger.name)
    except InputError:
        if is_blocked and challenger.network:  # the reason for the block says more
            return None
        raise


def _with_record(
    context: EvaluationContext,
    scorer: GateScorer,
    average: ScratchAverage | RegisteredAverage,
    challenger: _Challenger,
    evaluation: Evaluation,
) -> Evaluation:
    """Return the evaluation with the search's score, and with whether all is as on record."""
    config, version, folder = context.config, challenger.version, challenger.folder
    search_name = gate.SEARCH_PREFIX + config.deciding_metrics[0]

    def completed(scores: dict[str, float]) -> dict[str, float]:
        if not (folder and isinstance(average, ScratchAverage)):  # nothing was searched now
            return scores
        return measuring.with_search_score(context, Export(folder, flavor_of(folder), []), scores)

    def score_again() -> dict[str, float]:
        assert version
        served = _score_as_served(context, challenger, is_blocked=evaluation.problem is not None)
        return completed((served or scorer.score_version(version, is_holder=False)).scores.metrics)

    scores = completed(evaluation.average)
    evaluation = dataclasses.replace(evaluation, search_score=scores.get(search_name))
    if version is None:
        return evaluation
    recorded = measuring.recorded_scores(
        context, version, lineage.read(context.session.artifacts, version)
    )
    names = [*config.deciding_metrics, search_name]
    is_same = names[0] in recorded and not gate.differ_beyond_noise(
        recorded, scores, score_again, names
    )
    return dataclasses.replace(evaluation, is_as_on_record=is_same)


def _with_holder(
    context: EvaluationContext,
    scorer: GateScorer,
    evaluation: Evaluation,
    ours: ScoreResult,
    holder: Version,
) -> Evaluation:
    """Return the evaluation with the holder's scores, or with why it has none."""
    config = context.config
    try:
        if holder.uri == evaluation.subject:
            theirs = ours
        elif config.served:
            theirs = score_served(context, context.folder_of(holder), holder.uri)
        elif problem := blocking.another_model(context, holder):
            return dataclasses.replace(evaluation, problem=problem)
        else:
            theirs = scorer.score_version(holder, is_holder=True)
        interval = _interval(config, ours.scores, theirs.scores)
    except NoAccessError:
        raise
    except InputError as error:
        problem = f"the holder, version {holder.version}, could not be scored: {error}"
        return dataclasses.replace(evaluation, problem=problem)
    return dataclasses.replace(
        evaluation,
        holder=theirs.scores.metrics,
        holder_on_record=context.registry.read(holder.version).scores.get(
            config.deciding_metrics[0]
        ),
        interval=interval,
        basis=evaluation.basis | {"holder": theirs.basis},
    )


def _check_per_example(config: GateConfig, scores: Scores) -> None:
    """Raise if the gate needs a score for each example, and the evaluator gave none."""
    promote = config.promote
    if promote and promote.confidence and scores.per_example is None:
        raise InputError(
            f"promote.confidence needs a score for each example. Have {config.judge} return them "
            f"under the key {PER_EXAMPLE!r}."
        )


def _interval(config: GateConfig, ours: Scores, theirs: Scores) -> Interval | None:
    """Return the confidence interval of our gain, if both have a score for each example."""
    if ours.per_example is None or theirs.per_example is None or not len(ours.per_example):
        return None
    if len(ours.per_example) != len(theirs.per_example):
        raise InputError(
            f"{config.judge} gave {len(ours.per_example)} per-example scores once and "
            f"{len(theirs.per_example)} another time. Score the same examples in one order."
        )
    promote, mode = config.promote, config.required_evaluate.direction
    confidence = (promote and promote.confidence) or _DEFAULT_CONFIDENCE
    return paired_interval(ours.per_example, theirs.per_example, mode, confidence)

"""Scoring what a result must beat besides the holder: its best input, and a merge's base."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from avgtasks.errors import ChangedError, InputError, MismatchError
from avgtasks.formats.checkpoint import Checkpoint
from avgtasks.models.stored_model import ScoreResult
from avgtasks.pipeline import gate
from avgtasks.pipeline.evaluate.context import EvaluationContext, surviving_input
from avgtasks.pipeline.evaluate.scorers import GateScorer, scorer_for
from avgtasks.recipe import Promote
from avgtasks.records import Average, Ref, RegisteredAverage
from avgtasks.settings.evaluation import Constraint, rank
from avgtasks.settings.merge import Merge
from avgtasks.storage.failures import NoAccessError


class BestInput(NamedTuple):
    """The best input that keeps to the guards. There is none if all are gone, or break one."""

    ref: Ref | None = None
    result: ScoreResult | None = None
    all_break_guards: bool = False


def best_input(
    context: EvaluationContext,
    scorer: GateScorer,
    average: Average,
    ours: ScoreResult,
    guards: Sequence[Constraint],
) -> BestInput:
    """Score the input that was ranked first. If none was, or it breaks a guard, score them all."""
    config = context.config
    scored: dict[Ref, ScoreResult | None] = {}

    def passes(ref: Ref) -> bool:
        if ref not in scored:
            scored[ref] = _score_input(context, scorer, average, ref, ours)
        result = scored[ref]
        return result is not None and not any(g.excess(result.scores.metrics) for g in guards)

    # Where nothing had ranked the inputs, 0.1.0 stored the newest as the best.
    first = average.best_input
    was_ranked = average.trials or (first and first.metric is not None)
    if first and was_ranked:
        if passes(first):
            return BestInput(first, scored[first])
        if scored[first] is None:
            return BestInput()

    metric, mode = config.deciding_metrics[0], config.required_evaluate.direction
    passing = {ref: scored[ref] for ref in average.selection.used if passes(ref)}
    scores = {ref: found.scores.metrics[metric] for ref, found in passing.items() if found}
    if ranked := rank(scores, mode):
        return BestInput(ranked[0], scored[ranked[0]])
    return BestInput(all_break_guards=any(scored.values()))


def _open_input(context: EvaluationContext, average: Average, ref: Ref) -> Checkpoint | None:
    """Return an input as a whole model, or None if a registered version's is no longer there."""
    session, options = context.session, context.config.average.options
    if isinstance(average, RegisteredAverage):
        return surviving_input(session, average, ref, options)
    return session.workspace.model(average.selection, ref, options)


def _score_input(
    context: EvaluationContext, scorer: GateScorer, average: Average, ref: Ref, ours: ScoreResult
) -> ScoreResult | None:
    """Score one input, or return None if it cannot be scored any more."""
    config, selection = context.config, average.selection
    checkpoint = _open_input(context, average, ref)
    if not (checkpoint and scorer.can_score_weights):
        return None
    is_unchanged = not average.refreshed and config.average.dtype == "same"
    if is_unchanged and selection.used == [ref] and selection.merge.is_plain:
        # Scoring it twice could only let rounding decide between a model and itself.
        return ScoreResult(ours.scores, "the average, which is that input alone")
    try:
        return scorer.score_weights(checkpoint, f"the input {ref.label}", config.average.section)
    except MismatchError:
        if isinstance(average, RegisteredAverage):  # the recipe's model has changed since
            return None
        raise


def score_base(
    context: EvaluationContext, scorer: GateScorer, average: Average
) -> ScoreResult | None:
    """Score a merge's base. Return None if there is none, or a version's files are gone.

    It is scored as the merge at scale 0, so that it has the inputs' names, and any head it lacks.
    """
    selection = average.selection
    if not (selection.base and scorer.can_score_weights):
        return None
    at_zero = dataclasses.replace(selection.only_used().as_plain_mean(), merge=Merge(scale=0.0))
    try:
        plan = context.session.workspace.plan(at_zero, context.config.average.options)
    except NoAccessError:
        raise
    except (InputError, ChangedError):
        if isinstance(average, RegisteredAverage):
            return None
        raise
    return scorer.score_plan(plan, "the base")


def network_guards(context: EvaluationContext, promote: Promote | None) -> list[Constraint]:
    """Return the guards as the context's evaluator sees them, by scoring the holder's network.

    Guards on metrics that it does not give are left out. So are all of them if it cannot score the
    holder. The gate itself still applies each one.
    """
    if promote and promote.guards and (holder := context.holder(promote.alias)):
        try:
            result = scorer_for(context).score_version(holder, is_holder=True)
        except NoAccessError:
            raise
        except InputError:
            return []
        return gate.constraints_from(result.scores.metrics, promote)
    return []

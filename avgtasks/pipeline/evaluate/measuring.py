"""Measuring whether a version is still what a recipe makes of its checkpoints.

Nothing is traced or hashed, since a model and its scores may depend on any file or package.
"""

import dataclasses
import shutil
from collections.abc import Callable
from pathlib import Path

from avgtasks import storage
from avgtasks.engine.states import plan_one
from avgtasks.errors import InputError
from avgtasks.pipeline import gate, identity
from avgtasks.pipeline.evaluate.context import EvaluationContext, open_context
from avgtasks.pipeline.evaluate.existing_version import is_same_model, scores_if_same
from avgtasks.pipeline.evaluate.export import best_export, exporter_for
from avgtasks.pipeline.evaluate.scorers import ModelScorer, score_served, scorer_for
from avgtasks.pipeline.session import Session
from avgtasks.recipe.stage_config import GateConfig
from avgtasks.records import Average, RegisteredAverage, Selection, Version
from avgtasks.search.candidates import Candidate
from avgtasks.storage.copies import link, same_content
from avgtasks.storage.failures import NoAccessError
from avgtasks.tracking.flavors.common import PICKLE
from avgtasks.tracking.flavors.export import AVERAGE_NAME, Export
from avgtasks.tracking.flavors.loading import flavor_of, weights_in

Metrics = dict[str, float]


def is_current(
    session: Session, config: GateConfig, selection: Selection, known: RegisteredAverage
) -> bool:
    """Whether today's code makes the same model of a version's weights, with the same scores."""
    return _measure(session, config, selection, lambda context: _is_current(context, known))


def scores_as(
    session: Session, config: GateConfig, selection: Selection, weights: Path, recorded: Metrics
) -> bool:
    """Whether today's code gives some weights these scores. A pruned version has left no more."""

    def measure(context: EvaluationContext) -> bool:
        export = best_export(exporter_for(context, weights, None))
        try:
            return _scores_as(context, export, recorded)
        finally:
            shutil.rmtree(export.folder.parent)

    return _measure(session, config, selection, measure)


def _measure(
    session: Session,
    config: GateConfig,
    selection: Selection,
    measure: Callable[[EvaluationContext], bool],
) -> bool:
    with session.downloading():
        try:
            with open_context(session, config, selection) as context:
                return measure(context)
        except NoAccessError:
            raise
        except InputError:  # building the result again will show what is wrong, if anything is
            return False


def _is_current(context: EvaluationContext, known: RegisteredAverage) -> bool:
    version, config = known.version, context.config
    if (folder := context.folder_of(version)) is None:
        return False
    weights = _todays_weights(context, weights_in(folder), known.refreshed)
    exporter = exporter_for(context, weights, version)
    exporter.is_for_upload = False
    scorer = scorer_for(context) if config.evaluate else None
    as_built = None
    if isinstance(scorer, ModelScorer) and exporter.stores_code:  # the export needs its first call
        as_built = scorer.score_weights(exporter.weights, version.uri).scores.metrics
        exporter.evaluator_call = next(iter(context.evaluator_calls), None)
    export = exporter.pickle() if flavor_of(folder) == PICKLE else best_export(exporter)
    try:
        if scorer is None:
            return is_same_model(context, export, version)
        recorded = recorded_scores(context, version, known)
        if not _scores_as(context, export, recorded, None if config.served else as_built):
            return False
        # Only now, so that the models are also compared on what the evaluator has sent.
        if not is_same_model(context, export, version):
            return False
        if config.deciding_metrics[0] in recorded:
            return True
        # It was never judged as it would be today, so only its own model can be compared with.
        return bool(scores_if_same(context, scorer, version, export, scorer.score_export(export)))
    finally:
        shutil.rmtree(weights.parent)


def _todays_weights(context: EvaluationContext, stored: Path, is_refreshed: bool) -> Path:
    """Return a version's weights in a new folder, with any BatchNorm refreshed on today's data."""
    session = context.session
    if is_refreshed:
        plan, batches = (
            plan_one(session.workspace.open(str(stored))),
            context.config.average.refresh_batchnorm,
        )
        candidate = Candidate(plan, AVERAGE_NAME, context.loader, batches)
        first, second = (candidate.save(session.scratch.new_folder()) for _ in range(2))
        is_repeatable = same_content(storage.open(str(first)), storage.open(str(second)))
        shutil.rmtree(second.parent)
        if is_repeatable:
            return first
        shutil.rmtree(first.parent)
    # An export is written beside its weights, and these may be the store's own files.
    link(stored, weights := session.scratch.new_folder() / stored.name)
    return weights


def recorded_scores(context: EvaluationContext, version: Version, average: Average) -> Metrics:
    """Return the scores that a version was last judged on, and the one that it was chosen by."""
    config, record = context.config, context.registry.read(version.version)
    recorded = dict(record.judged_on(config.alias, identity.verdict_settings(config)))
    if config.is_searched:
        name = gate.SEARCH_PREFIX + config.deciding_metrics[0]
        chosen_by = [event.scores[name] for event in record.events if name in event.scores]
        if chosen_by:
            recorded[name] = chosen_by[-1]
        elif winner := average.winner:
            recorded[name] = winner.score
    return recorded


def _scores_as(
    context: EvaluationContext, export: Export, recorded: Metrics, first: Metrics | None = None
) -> bool:
    """Whether an export gets the recorded scores. `first` are its model's, if those are known."""
    metrics = context.config.deciding_metrics
    if not recorded:
        return True

    def score() -> Metrics:
        if context.config.served:
            scores = score_served(context, export.folder, AVERAGE_NAME).scores.metrics
        else:
            scores = scorer_for(context).score_export(export).scores.metrics
        return with_search_score(context, export, scores)

    names = [*metrics, gate.SEARCH_PREFIX + metrics[0]]
    todays = with_search_score(context, export, first) if first else score()
    return not gate.differ_beyond_noise(recorded, todays, score, names)


def with_search_score(context: EvaluationContext, export: Export, scores: Metrics) -> Metrics:
    """Return the gate's scores of an export, and the search's if it was chosen by an evaluator.

    That evaluator's data may change while the gate's own does not.
    """
    config, metric = context.config, context.config.deciding_metrics[0]
    if not config.is_searched:
        return scores
    by_search = scores
    if config.is_held_out or config.served:
        without_gate = dataclasses.replace(config, promote=None)
        other = EvaluationContext(context.session, without_gate, context.loader, context.template)
        by_search = scorer_for(other).score_export(export).scores.metrics
    return scores | {gate.SEARCH_PREFIX + metric: by_search[metric]}

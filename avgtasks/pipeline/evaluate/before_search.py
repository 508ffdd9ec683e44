"""What the gate contributes to a search: its constraints, and a trial of the user's code."""

import dataclasses
import shutil

from avgtasks.errors import NonFiniteError
from avgtasks.pipeline.evaluate.baselines import network_guards
from avgtasks.pipeline.evaluate.context import EvaluationContext, open_context
from avgtasks.pipeline.evaluate.export import best_export, exporter_for
from avgtasks.pipeline.evaluate.scorers import score_served, scorer_for
from avgtasks.pipeline.session import Session
from avgtasks.recipe.stage_config import GateConfig
from avgtasks.records import Selection
from avgtasks.search.candidates import Candidate
from avgtasks.settings.evaluation import Constraint


def before_search(session: Session, config: GateConfig, selection: Selection) -> list[Constraint]:
    """Raise for a fault that would show only after the search. Return its constraints."""
    with open_context(session, config, selection) as context:
        for ref in reversed(selection.checkpoints):
            try:
                _try_on(context, selection.with_checkpoints([ref]).as_plain_mean())
                break
            except NonFiniteError:  # the search leaves it out
                continue
    if config.average.search == "none":
        return []
    with open_context(session, dataclasses.replace(config, promote=None), selection) as context:
        return network_guards(context, config.promote)


def _try_on(context: EvaluationContext, alone: Selection) -> None:
    """Export one checkpoint with the user's code, and have the gate's evaluators score it."""
    session, config = context.session, context.config
    options, name = config.average.options, f"the input {alone.checkpoints[0].label}"
    if config.is_held_out or len(config.deciding_metrics) > 1:
        model = session.workspace.template(alone, options)
        scorer_for(context).score_weights(model, name, options.section)
    if not (config.model.factory or config.register.package or config.served):
        return
    folder = session.scratch.new_folder()
    try:
        weights = Candidate(session.workspace.plan(alone, options), name).save(folder)
        export = best_export(exporter_for(context, weights, context.holder(config.alias)))
        if config.served:
            score_served(context, export.folder, name)
    finally:
        shutil.rmtree(folder)

"""Finding that a run has nothing to do, before Prefect or torch is imported."""

from avgtasks.pipeline.average import file_marks, recall
from avgtasks.pipeline.discover import discover
from avgtasks.pipeline.promote import outcome_of, verdict_on_record
from avgtasks.pipeline.session import Session
from avgtasks.recipe import Recipe
from avgtasks.recipe.stage_config import AverageConfig, Code, GateConfig
from avgtasks.records import Outcome
from avgtasks.tracking import pruned
from avgtasks.tracking.registry import Registry


def outcome_if_idle(session: Session, recipe: Recipe) -> Outcome | None:
    """The flow's outcome, if it would write nothing. Otherwise the session keeps the selection."""
    selection = discover(session, recipe.source, recipe.select, recipe.average)
    session.selection = selection
    if selection.waiting:
        session.check_code(Code.of(recipe))  # a typo should not wait for the end of training
        return Outcome(recipe.registry.name, None, False, False, selection.waiting)
    config = AverageConfig.of(recipe)
    marks = file_marks(session, config, selection)
    known = recall(session, config, marks)
    registry = Registry(session.connection, recipe.registry.name)
    if known is None:
        return None
    is_pruned = pruned.record_of(registry, known.version.version)
    if not (is_pruned or registry.is_settled(known.version, marks)):
        return None
    verdict = verdict_on_record(session, GateConfig.of(recipe), known.version)
    return outcome_of(session, known.version, verdict) if verdict else None

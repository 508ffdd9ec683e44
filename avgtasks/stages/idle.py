"""Finding that a run has nothing to do, before Prefect or torch is imported."""

from avgtasks.recipe import Recipe
from avgtasks.recipe.needs import Code, Judging, Making
from avgtasks.records import Outcome
from avgtasks.session import Session
from avgtasks.stages.average import file_marks, recall
from avgtasks.stages.discover import discover
from avgtasks.stages.promote import outcome_of, verdict_on_record
from avgtasks.tracking import pruned
from avgtasks.tracking.registry import Registry


def outcome_if_idle(session: Session, recipe: Recipe) -> Outcome | None:
    """The flow's outcome, if it would write nothing. Otherwise the session keeps the selection."""
    selection = discover(session, recipe.source, recipe.select, recipe.average)
    session.selection = selection
    if selection.waiting:
        session.check_code(Code.of(recipe))  # a typo should not wait for the end of training
        return Outcome(recipe.registry.name, None, False, False, selection.waiting)
    making = Making.of(recipe)
    marks = file_marks(session, making, selection)
    known = recall(session, making, marks)
    registry = Registry(session.connection, recipe.registry.name)
    if known is None:
        return None
    is_pruned = pruned.record_of(registry, known.version.version)
    if not (is_pruned or registry.is_settled(known.version, marks)):
        return None
    verdict = verdict_on_record(session, Judging.of(recipe), known.version)
    return outcome_of(session, known.version, verdict) if verdict else None

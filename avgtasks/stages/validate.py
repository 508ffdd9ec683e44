"""Validate: everything that metadata and a small sample can tell, before weights are fetched."""

from avgtasks.engine.review import review
from avgtasks.errors import InputError
from avgtasks.models.build import check_buildable
from avgtasks.recipe.needs import Making
from avgtasks.records import Selection
from avgtasks.session import Session


def validate(session: Session, making: Making, selection: Selection) -> Selection:
    """Check keys, shapes and dtypes, and that there will be a model if one is needed."""
    refs = selection.checkpoints
    if not refs:
        raise InputError(f"There are no checkpoints to average. {selection.waiting or ''}".strip())
    with session.downloading():
        plan = session.checkpoints.plan(refs, making.average.options)
        notices = [*plan.notices, *review(plan)]
        if not making.model.factory:
            check_buildable(
                session.checkpoints.chosen(refs[-1]),
                runs=making.code.runs_models,
                refreshes=bool(making.average.refresh_batchnorm),
            )
    if unverified := sum(not ref.verified for ref in refs):
        notices.append(f"{unverified} inputs have no checksums, so their bytes are unverified.")
    return selection.with_notices(*notices)

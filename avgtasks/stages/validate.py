"""Validate: everything that metadata and a small sample can tell, before weights are fetched."""

import functools

from avgtasks.engine.review import idle_base, review
from avgtasks.errors import InputError
from avgtasks.models.build import check_buildable
from avgtasks.recipe.needs import Making
from avgtasks.records import Selection
from avgtasks.search.choice import plan_before_choosing
from avgtasks.session import Session


def validate(session: Session, making: Making, selection: Selection) -> Selection:
    """Check keys, shapes and dtypes, and that there will be a model if one is needed."""
    refs = selection.checkpoints
    if not refs:
        raise InputError(f"There are no checkpoints to average. {selection.waiting or ''}".strip())
    plan_of = functools.partial(session.checkpoints.plan, options=making.average.options)
    with session.downloading():
        if making.chooses:
            kept = None if making.searches else making.select.best or making.select.last
            plan = plan_before_choosing(selection, plan_of, kept)
        else:
            plan = plan_of(selection)
        notices = [*plan.notices, *review(plan), *([] if making.chooses else idle_base(plan))]
        if not making.model.factory:
            check_buildable(
                session.checkpoints.template(selection, making.average.section),
                runs=making.code.runs_models,
                refreshes=bool(making.average.refresh_batchnorm),
            )
    if unverified := sum(not ref.verified for ref in selection.with_base):
        notices.append(f"{unverified} inputs have no checksums, so their bytes are unverified.")
    return selection.with_notices(*notices)

"""Validate: everything that metadata and a small sample can tell, before weights are fetched."""

import functools

from avgtasks.engine.review import idle_base, review
from avgtasks.errors import InputError
from avgtasks.models.build import check_buildable
from avgtasks.pipeline.session import Session
from avgtasks.recipe.stage_config import AverageConfig
from avgtasks.records import Selection
from avgtasks.search.choice import plan_before_choosing


def validate(session: Session, config: AverageConfig, selection: Selection) -> Selection:
    """Check keys, shapes and dtypes, and that there will be a model if one is needed."""
    refs = selection.checkpoints
    if not refs:
        raise InputError(f"There are no checkpoints to average. {selection.waiting or ''}".strip())
    plan_of = functools.partial(session.checkpoints.plan, options=config.average.options)
    with session.downloading():
        if config.chooses:
            kept = None if config.searches else config.select.best or config.select.last
            plan = plan_before_choosing(selection, plan_of, kept)
        else:
            plan = plan_of(selection)
        notices = [*plan.notices, *review(plan), *([] if config.chooses else idle_base(plan))]
        if not config.model.factory:
            check_buildable(
                session.checkpoints.template(selection, config.average.section),
                runs=config.code.runs_models,
                refreshes=bool(config.average.refresh_batchnorm),
            )
    if unverified := sum(not ref.verified for ref in selection.with_base):
        notices.append(f"{unverified} inputs have no checksums, so their bytes are unverified.")
    return selection.with_notices(*notices)

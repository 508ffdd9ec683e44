"""Following a recipe's source with its evaluator. Nothing is registered."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from avgtasks import storage
from avgtasks.core.follow import Following
from avgtasks.core.follow import follow as follow_training
from avgtasks.core.keeping import list_saves, workspace_in
from avgtasks.core.search import Scorer
from avgtasks.core.workspace import Workspace
from avgtasks.discovery.kept import KeptFolder
from avgtasks.errors import InputError
from avgtasks.pipeline import identity
from avgtasks.pipeline.average import open_scorer
from avgtasks.pipeline.discover import lister_for, with_run_values
from avgtasks.pipeline.session import Session
from avgtasks.recipe import Recipe
from avgtasks.recipe.stage_config import AverageConfig
from avgtasks.records import Followed, Selection
from avgtasks.reports.curves import drawing_to
from avgtasks.reports.drawing import replaceable_picture
from avgtasks.settings.job import Settings
from avgtasks.settings.options import parse_windows
from avgtasks.tracking.curves import MlflowCurves
from avgtasks.tracking.tracker import MlflowTracker


def follow(
    session: Session,
    recipe: Recipe,
    *,
    once: bool,
    plot: str | os.PathLike[str] | None = None,
    scores: bool = True,
) -> Followed:
    """Follow a recipe's training. Without `scores`, its saves are only kept."""
    if recipe.follow is None:
        raise InputError(
            "The recipe has no follow section. Add one, as in follow: {keep: kept, windows: [4, 8]}"
        )
    if plot and not recipe.evaluate:
        raise InputError("There are no scores to plot. Add an evaluate section.")
    picture = replaceable_picture(plot) if plot else None
    config, source = AverageConfig.of(recipe), recipe.source.settings
    scores = scores and recipe.evaluate is not None

    @contextmanager
    def stores() -> Iterator[storage.OpenUri]:
        with session.downloading():
            yield session.artifacts.open

    @contextmanager
    def scorer(workspace: Workspace, selection: Selection) -> Iterator[Scorer]:
        filled = config.for_selection(with_run_values(session, recipe.model, selection))
        with open_scorer(session, workspace, filled, selection) as opened:
            yield opened

    if scores:
        session.check_code(config.code)
    run = None
    if source.has_runs:
        with workspace_in(stores) as workspace:
            found = list_saves(workspace, lister_for(session, source, may_be_absent=True))
        run = MlflowTracker(session.artifacts).run(found.runs[-1].run_id)
        if not source.resumed:  # an experiment's latest run may change meanwhile
            source = recipe.source.for_run(run.id).settings
    kept = KeptFolder.of(recipe._source_settings(), run.placeholder_values() if run else None)
    is_waited_for = run is None and not once
    lister = lister_for(session, source, may_be_absent=bool(kept.saves) or is_waited_for)

    given = config.settings
    job = Following(
        lister=lister,
        stores=stores,
        kept=kept,
        windows=parse_windows(recipe.follow.windows),
        settings=Settings(
            options=given.options,
            base=given.base,
            refresh_batchnorm=given.refresh_batchnorm,
            metric=given.metric,
        ),
        scorer=scorer if scores else None,
        evaluator=identity.evaluator_settings(config),
        run_log=MlflowCurves(session.connection) if run else None,
        run_id=run.id if run else None,
        show=drawing_to(picture, recipe.evaluate.direction if recipe.evaluate else None),
    )
    return follow_training(job, once=once)

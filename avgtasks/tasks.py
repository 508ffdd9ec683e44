"""The pipeline's steps as Prefect tasks, for use in flows of your own.

    selection = fetch(recipe, validate(recipe, discover(recipe)))
    result = average(recipe, selection)
    scores = evaluate(recipe, result)
    version = register(recipe, result, scores)
    verdict = promote(recipe, version, scores)

They work with `.submit`, `.map` and retries. `average` leaves its result in scratch space, so the
tasks from there to `register` run in one process.
"""

from prefect import task
from prefect.cache_policies import NO_CACHE

from avgtasks.orchestration.dask import dask_cluster
from avgtasks.orchestration.events import announce, announce_verdict
from avgtasks.orchestration.locks import model_lock
from avgtasks.orchestration.sessions import task_session
from avgtasks.recipe import Recipe
from avgtasks.recipe.needs import Judging, Making
from avgtasks.records import (
    Evaluation,
    RegisteredAverage,
    ScratchAverage,
    Selection,
    UploadedAverage,
    Verdict,
    Version,
)
from avgtasks.stages import average as average_stage
from avgtasks.stages import discover as discover_stage
from avgtasks.stages import fetch as fetch_stage
from avgtasks.stages import promote as promote_stage
from avgtasks.stages import register as register_stage
from avgtasks.stages import validate as validate_stage

__all__ = ["average", "discover", "evaluate", "fetch", "promote", "register", "validate"]

# Prefect would otherwise hash the inputs, and skip a repeated call whose answer has changed.
_step = task(cache_policy=NO_CACHE, persist_result=False)


@_step
def discover(recipe: Recipe) -> Selection:
    """Choose the checkpoints. While training has too few, the selection's `waiting` says so."""
    with task_session() as session:
        return session.selection or discover_stage.discover(
            session, recipe.source, recipe.select, recipe.average
        )


@_step
def validate(recipe: Recipe, selection: Selection) -> Selection:
    """Check keys, shapes and dtypes, from metadata alone."""
    with task_session() as session:
        return validate_stage.validate(session, Making.of(recipe), selection)


@_step
def fetch(recipe: Recipe, selection: Selection, *, wait: bool = True) -> Selection:
    """Download the weights, verify them and take their digests.

    Without `wait` the downloads only start, and `average` does the rest as the bytes arrive.
    """
    with task_session() as session:
        return fetch_stage.fetch(session, recipe.average.section, selection, wait)


@_step
def average(
    recipe: Recipe, selection: Selection, *, dask: str | None = None, force: bool = False
) -> ScratchAverage | RegisteredAverage:
    """Average, or search for the best average.

    `dask` is the address of a Dask scheduler. `force` does the work again even if these
    checkpoints and this code have a version, as is needed when the data has changed.
    """
    making = Making.of(recipe)
    with task_session() as session:
        if dask is None:
            return average_stage.average(session, making, selection, force=force)
        with dask_cluster(session, making, dask) as cluster:
            return average_stage.average(session, making, selection, cluster, force)


@_step
def evaluate(recipe: Recipe, result: ScratchAverage | RegisteredAverage) -> Evaluation:
    """Export the result, and score that, its best input and the alias's holder."""
    from avgtasks.stages import evaluate as evaluate_stage  # late: an idle run needs no torch

    with task_session() as session:
        return evaluate_stage.evaluate(session, Judging.of(recipe), result)


@_step
def upload(
    recipe: Recipe,
    result: ScratchAverage | UploadedAverage | RegisteredAverage,
    scores: Evaluation | None,
) -> UploadedAverage | RegisteredAverage:
    """Put the result in MLflow, unless it is there. A GPU job does this half of `register`."""
    if not isinstance(result, ScratchAverage):
        return result
    from avgtasks.stages.register import upload as upload_stage  # late, as in `evaluate`

    document = recipe.model_dump(mode="json", exclude_defaults=True)
    with task_session() as session:
        return upload_stage.upload(session, Judging.of(recipe), document, result, scores)


@_step
def register(
    recipe: Recipe,
    result: ScratchAverage | UploadedAverage | RegisteredAverage,
    scores: Evaluation | None = None,
) -> Version:
    """Upload the result, load it back and register it, once for each distinct result."""
    uploaded = upload.fn(recipe, result, scores)
    with task_session() as session, model_lock(recipe.registry.name):
        version = register_stage.register(session, Judging.of(recipe), uploaded, scores)
    if version.created:
        announce("registered", version)
    return version


@_step
def promote(
    recipe: Recipe,
    version: Version,
    scores: Evaluation | None,
    *,
    approved: bool = False,
    force: bool = False,
) -> Verdict:
    """Record the verdict and the report, and move the alias if the version wins.

    The verdict's `needs` is "scores" if the alias moved since `evaluate`, and "approval" if the
    recipe asks for one. Call this again with fresh scores, or with `approved`. `force` judges
    again a version whose verdict would otherwise stand.
    """
    judging = Judging.of(recipe)
    with task_session() as session, model_lock(version.name):
        verdict = promote_stage.promote(
            session, judging, version, scores, promote_stage.Say(approved=approved, force=force)
        )
    announce_verdict(version, verdict, judging.alias)
    return verdict

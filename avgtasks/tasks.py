"""The pipeline's steps as Prefect tasks, for use in flows of your own.

    selection = fetch(recipe, validate(recipe, discover(recipe)))
    result = average(recipe, selection)
    scores = evaluate(recipe, result)
    version = register(recipe, result, scores)
    verdict = promote(recipe, version, scores)

They work with `.submit`, `.map` and retries. `average` leaves its result in scratch space, so the
tasks from there to `register` run in one process.
"""

import os
from contextlib import nullcontext

from prefect import task
from prefect.cache_policies import NO_CACHE

from avgtasks.orchestration.artifacts import publish_candidates, showing_progress
from avgtasks.orchestration.dask import dask_cluster
from avgtasks.orchestration.events import announce
from avgtasks.orchestration.labels import links_to_prefect
from avgtasks.orchestration.locks import model_lock
from avgtasks.orchestration.promotion import promote_and_announce
from avgtasks.orchestration.sessions import task_session
from avgtasks.pipeline import follow as follow_stage
from avgtasks.pipeline import promote as promote_stage
from avgtasks.pipeline.driver import Result, Stages
from avgtasks.recipe import Recipe
from avgtasks.recipe.stage_config import GateConfig
from avgtasks.records import (
    Evaluation,
    Followed,
    RegisteredAverage,
    ScratchAverage,
    Selection,
    Verdict,
    Version,
)
from avgtasks.reports.text import Report
from avgtasks.tracking.results import label_run

__all__ = ["average", "discover", "evaluate", "fetch", "follow", "promote", "register", "validate"]

# Prefect would otherwise hash the inputs, and skip a repeated call whose answer has changed.
_step = task(cache_policy=NO_CACHE, persist_result=False)


@_step
def follow(
    recipe: Recipe, *, once: bool = True, plot: str | os.PathLike[str] | None = None
) -> Followed:
    """Copy the training's new saves, and log the scores of their windows to its run.

    Args:
        recipe: Its `follow` section says where the copies go, and `evaluate` how to score them.
        once: Do what is due now. With False, go on until the training's run has ended.
        plot: A .png, .svg or .pdf file to draw the curves in.

    Returns:
        The `points` so far, each with its `step`, `window` and `score`; the paths that are `kept`;
        and `notices`, such as of a save that was missed.

    Raises:
        InputError: The source is not one training, the folder is in use, or the evaluator failed.
    """
    with task_session() as session:
        return follow_stage.follow(session, recipe, once=once, plot=plot)


@_step
def discover(recipe: Recipe) -> Selection:
    """Choose the checkpoints, from listings, headers and logged scores.

    Args:
        recipe: Its `source` says where to look, and its `select` what to take.

    Returns:
        The selection: `checkpoints`, oldest first, and `skipped`, with a reason for each other
        file. While training has saved too few, `waiting` says so, and your flow should end there.

    Raises:
        InputError: There are too few for good, or the files can be read in two ways.
    """
    with task_session() as session:
        return Stages(session, recipe).discover()


@_step
def validate(recipe: Recipe, selection: Selection) -> Selection:
    """Check that the checkpoints can be averaged, and that MLflow can register the result.

    This compares keys, shapes and dtypes, and reads only a small sample of the weights.

    Args:
        recipe: The recipe that `discover` was given.
        selection: What `discover` returned.

    Returns:
        The selection, with any new `notices`.

    Raises:
        InputError: The checkpoints do not fit each other, or the server is not suitable.
    """
    with task_session() as session:
        return Stages(session, recipe).validate(selection)


@_step
def fetch(recipe: Recipe, selection: Selection, *, wait: bool = True) -> Selection:
    """Download the weights, verify them and take their digests.

    Args:
        recipe: The recipe that `discover` was given.
        selection: What `validate` returned.
        wait: With False the downloads only start, and `average` goes on as the bytes arrive.
            Inputs that do not fit the download cache are then downloaded once, and not twice.

    Returns:
        The selection. With `wait`, each checkpoint has its `digest`.

    Raises:
        AvgtasksError: A file is damaged or has changed, or its store does not answer.
    """
    with task_session() as session:
        return Stages(session, recipe).fetch(selection, wait)


@_step
def average(
    recipe: Recipe, selection: Selection, *, dask: str | None = None, force: bool = False
) -> ScratchAverage | RegisteredAverage:
    """Average, or search for the best average.

    Args:
        recipe: Its `average` section says how. A search also uses `model` and `evaluate`.
        selection: What `fetch` returned.
        dask: The address of a Dask scheduler, to spread shards or candidates over.
        force: Do the work again even if these checkpoints have a version that is still current.

    Returns:
        The result, whose `uri` `load_weights` opens. A new one lies in this process's scratch
        space; one whose version is still current is that version.

    Raises:
        InputError: A weight is not finite, or the recipe's code failed.
    """
    with task_session() as session:
        stages = Stages(session, recipe, force=force)
        on_cluster = dask_cluster(session, stages.average_config, dask) if dask else nullcontext()
        with on_cluster as cluster, showing_progress():
            result = stages.average_on(cluster, selection)
    if isinstance(result, ScratchAverage):
        publish_candidates(Report(stages.gate_config, result, None))
    return result


@_step
def evaluate(recipe: Recipe, result: ScratchAverage | RegisteredAverage) -> Evaluation:
    """Export the result, and score that, its best input and the version that holds the alias.

    Args:
        recipe: It needs an `evaluate` section. The evaluator in `promote`, if any, is used instead.
        result: What `average` returned.

    Returns:
        The scores by metric, as `average`, `best_input` and `holder`; the last two may be None.
        `holder_version` is the holder's number.

    Raises:
        InputError: The model cannot be built or exported, or the evaluator failed.
    """
    with task_session() as session:
        return Stages(session, recipe).evaluate(result)


@_step
def upload(recipe: Recipe, result: Result, scores: Evaluation | None) -> Result:
    """Put the result in MLflow, unless it is there. A GPU job does this half of `register`."""
    with task_session() as session:
        return Stages(session, recipe).upload(result, scores)


@_step
def register(recipe: Recipe, result: Result, scores: Evaluation | None = None) -> Version:
    """Upload the result, load it back and register it, once for each distinct result.

    Args:
        recipe: Its `register` section names the model.
        result: What `average` returned, in this process.
        scores: What `evaluate` returned, to be stored with the version.

    Returns:
        The version: its `name`, `version`, `uri` and `run_id`, and whether this call `created` it.

    Raises:
        AvgtasksError: The upload came back changed, or MLflow or the model's lock is not to be had.
    """
    with task_session() as session:
        stages = Stages(session, recipe)
        uploaded = stages.upload(result, scores)
        with model_lock(recipe.registry.name):
            version = stages.register(uploaded, scores)
            if version.created:
                label_run(session.connection, version, "registered", links_to_prefect())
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
    from_alias: str | None = None,
) -> Verdict:
    """Record the verdict and the report, and move the alias if the version wins.

    Args:
        recipe: Its `promote` section has the alias and the rules. Without one, no alias moves.
        version: What `register` returned.
        scores: What `evaluate` returned for this result. None if the recipe has no evaluator.
        approved: Whether a person has agreed, for a recipe with `promote.approval`.
        force: Judge again a version whose verdict would otherwise stand.
        from_alias: An alias that the version comes from. If it was rolled back there, it loses.

    Returns:
        The verdict: whether this call `promoted` the version, and the `reason`. If `needs` is set,
        there is no verdict yet. Call this again with fresh scores if it is "scores", since the
        alias has moved, or with `approved` if it is "approval".

    Raises:
        AvgtasksError: MLflow or the model's lock is not to be had.
    """
    config = GateConfig.of(recipe)
    options = promote_stage.PromoteOptions(approved=approved, force=force, from_alias=from_alias)
    with task_session() as session:
        return promote_and_announce(session, config, version, scores, options)

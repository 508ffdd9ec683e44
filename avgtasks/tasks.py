"""The pipeline's steps as Prefect tasks, for use in flows of your own.

    selection = fetch(recipe, validate(recipe, discover(recipe)))
    result = average(recipe, selection)
    scores = evaluate(recipe, result)
    version = register(recipe, result, scores)
    verdict = promote(recipe, version, scores)

`average` leaves its result in scratch space, so the tasks up to `register` run in one process.
"""

from prefect import task
from prefect.cache_policies import NO_CACHE

from avgtasks.orchestration.announcing import announce, announce_verdict
from avgtasks.orchestration.cluster import dask_cluster
from avgtasks.orchestration.locks import model_lock
from avgtasks.recipe import Recipe
from avgtasks.records import Average, Evaluation, Selection, Verdict, Version
from avgtasks.stages import averaging, choosing, fetching, judging, promoting, publishing

__all__ = ["average", "discover", "evaluate", "fetch", "promote", "register", "validate"]

# Prefect would otherwise hash the inputs, and skip a repeated call whose answer has changed.
_step = task(cache_policy=NO_CACHE, persist_result=False)


@_step
def discover(recipe: Recipe) -> Selection:
    """Choose the checkpoints. While training has too few, the selection's `waiting` says so."""
    return choosing.discover(recipe)


@_step
def validate(recipe: Recipe, selection: Selection) -> Selection:
    """Check keys, shapes and dtypes, from metadata alone."""
    return averaging.validate(recipe, selection)


@_step
def fetch(recipe: Recipe, selection: Selection, *, wait: bool = True) -> Selection:
    """Download the weights, verify them and take their digests.

    Without `wait` the downloads only start, and `average` does the rest as the bytes arrive.
    """
    return fetching.fetch(recipe, selection, wait)


@_step
def average(recipe: Recipe, selection: Selection, *, dask: str | None = None) -> Average:
    """Average, or search for the best average. `dask` is the address of a Dask scheduler."""
    if dask is None:
        return averaging.average(recipe, selection)
    with dask_cluster(dask, recipe) as spread:
        return averaging.average(recipe, selection, spread)


@_step
def evaluate(recipe: Recipe, result: Average) -> Evaluation:
    """Score the result, its best input and the alias's holder with the gate's evaluator."""
    return judging.evaluate(recipe, result)


@_step
def register(recipe: Recipe, result: Average, scores: Evaluation | None = None) -> Version:
    """Upload the result, load it back and register it, once for each distinct result."""
    uploaded = publishing.upload(recipe, result, scores)
    with model_lock(recipe.registry.name):
        version = publishing.register(recipe, uploaded, scores)
    if version.created:
        announce("registered", version)
    return version


@_step
def promote(
    recipe: Recipe, version: Version, scores: Evaluation | None, *, approved: bool = False
) -> Verdict:
    """Record the verdict and the report, and move the alias if the version wins.

    The verdict's `needs` is "scores" if the alias moved since `evaluate`, and "approval" if the
    recipe asks for one. Call this again with fresh scores, or with `approved`.
    """
    with model_lock(version.name):
        verdict = promoting.promote(recipe, version, scores, approved=approved)
    announce_verdict(version, verdict, recipe.promote.alias if recipe.promote else None)
    return verdict

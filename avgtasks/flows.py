"""The flow that joins the tasks."""

import dataclasses
from collections.abc import Callable

from prefect import flow, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.flow_runs import pause_flow_run

from avgtasks import tasks
from avgtasks.errors import AvgtasksError
from avgtasks.orchestration import gpu_pool
from avgtasks.orchestration.connecting import MlflowAddress, require_server
from avgtasks.orchestration.gpu_pool import Delivery, Order
from avgtasks.recipe import Recipe
from avgtasks.records import Evaluation, Outcome, Verdict, Version
from avgtasks.stages import averaging, code, promoting, publishing
from avgtasks.storage.scratch import workspace

__all__ = ["average_checkpoints"]

_MOST_ROUNDS = 10
_APPROVAL_SECONDS = 24 * 3600
_upload = task(cache_policy=NO_CACHE, persist_result=False)(publishing.upload)


@flow(name="average-checkpoints", persist_result=False)
def average_checkpoints(
    recipe: Recipe,
    *,
    run_id: str | None = None,
    connection: str | None = None,
    tracking_uri: str | None = None,
    dask: str | None = None,
    gpu_deployment: str | None = None,
    gpu_timeout: float = 6 * 3600,
) -> Outcome:
    """Average a recipe's checkpoints, then evaluate, register and promote the result.

    Args:
        recipe: What to do.
        run_id: Average this MLflow run instead of the recipe's source, unless that is a sweep.
        connection: The name of an MLflow Connection block.
        tracking_uri: MLflow's address, if there is neither a block nor MLFLOW_TRACKING_URI.
        dask: The address of a Dask scheduler, to spread shards or candidates over.
        gpu_deployment: The deployment that `avgtasks deploy --gpu-pool` made for the heavy stages.
        gpu_timeout: Seconds to wait for that job, its time in the queue included.
    """
    recipe, name = recipe._for_run(run_id), recipe.registry.name
    shared = {"connection": connection, "tracking_uri": tracking_uri, "dask": dask}

    def heavy(order: Order) -> Delivery:
        if gpu_deployment:
            return gpu_pool.delegate(recipe, order, gpu_deployment, gpu_timeout, shared)
        return _heavy_stages(recipe, order, dask)

    with MlflowAddress(connection, tracking_uri).in_effect(), workspace.in_use():
        if recipe.promote and recipe.promote.approval:
            require_server("promote.approval")
        selection = tasks.discover(recipe)
        if selection.waiting:
            return _logged(Outcome(name, None, False, False, selection.waiting))
        if known := averaging.recall(recipe, selection):
            built = Delivery(known, None)
        else:
            built = heavy(Order(selection=tasks.validate(recipe, selection)))
        version = tasks.register(recipe, built.average, built.evaluation)
        registered = dataclasses.replace(built.average, uri=version.uri, version=version.version)
        verdict = _judge(
            recipe, version, built.evaluation, lambda: heavy(Order(average=registered)).evaluation
        )
        return _logged(promoting.outcome_of(version, verdict))


def _heavy_stages(recipe: Recipe, order: Order, dask: str | None) -> Delivery:
    code.activate(recipe)
    if order.average:
        return Delivery(order.average, tasks.evaluate(recipe, order.average))
    assert order.selection
    # A cluster's workers fetch their own shards.
    selection = order.selection if dask else tasks.fetch(recipe, order.selection, wait=False)
    result = tasks.average(recipe, selection, dask=dask)
    scores = tasks.evaluate(recipe, result) if recipe.evaluate and result.version is None else None
    return Delivery(_upload(recipe, result, scores), scores)


@flow(name="average-checkpoints-gpu-job", persist_result=False)
def gpu_job(
    recipe: Recipe,
    mailbox: str,
    connection: str | None = None,
    tracking_uri: str | None = None,
    dask: str | None = None,
) -> None:
    """The heavy stages of average-checkpoints, which starts this flow itself."""
    with MlflowAddress(connection, tracking_uri).in_effect(), workspace.in_use():
        gpu_pool.post(mailbox, _heavy_stages(recipe, gpu_pool.collect(mailbox, Order), dask))


def _judge(
    recipe: Recipe,
    version: Version,
    scores: Evaluation | None,
    score_again: Callable[[], Evaluation | None],
) -> Verdict:
    approved = False
    for attempt in range(_MOST_ROUNDS):
        verdict = tasks.promote(recipe, version, scores, approved=approved)
        if verdict.needs is None:
            return verdict
        if verdict.needs == "scores":
            scores, approved = score_again(), False
        else:
            get_run_logger().info("%s Resume this run to approve, or cancel it.", verdict.reason)
            pause_flow_run(timeout=_APPROVAL_SECONDS, poll_interval=2, key=f"approval-{attempt}")
            approved = True
    raise AvgtasksError(f"The alias of {version.name} keeps moving. Run again when it is quiet.")


def _logged(outcome: Outcome) -> Outcome:
    get_run_logger().info("%s", f"{outcome.summary}\n{outcome.reason}".strip())
    return outcome

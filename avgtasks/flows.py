"""The flow that joins the tasks."""

import dataclasses
from collections.abc import Callable

from prefect import flow, get_run_logger

from avgtasks import tasks
from avgtasks.errors import AvgtasksError
from avgtasks.orchestration.approval import already_asked, check_can_pause, wait_for_approval
from avgtasks.orchestration.gpu_job import delegate, warned_without_gpu
from avgtasks.orchestration.labels import label_flow_run, link_to_mlflow
from avgtasks.orchestration.mailbox import BuildOrder, Delivery, Mailbox, Order
from avgtasks.orchestration.parameters import masking_flow
from avgtasks.orchestration.sessions import flow_session
from avgtasks.pipeline.average import file_marks, recall
from avgtasks.pipeline.promote import outcome_of
from avgtasks.pipeline.session import Session
from avgtasks.recipe import Recipe
from avgtasks.recipe.stage_config import AverageConfig, Code
from avgtasks.records import (
    Evaluation,
    Outcome,
    RegisteredAverage,
    ScratchAverage,
    Verdict,
    Version,
)
from avgtasks.tracking.labels import outcome_label

__all__ = ["average_checkpoints"]

_MOST_ROUNDS = 10


@masking_flow("average-checkpoints")
def average_checkpoints(
    recipe: Recipe,
    *,
    run_id: str | None = None,
    connection: str | None = None,
    tracking_uri: str | None = None,
    dask: str | None = None,
    gpu_deployment: str | None = None,
    gpu_timeout: float = 6 * 3600,
    force: bool = False,
    registry_uri: str | None = None,
    workspace: str | None = None,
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
        force: Search and judge again although the checkpoints and the code are as before.
        registry_uri: The registry's address, if neither a block nor MLFLOW_REGISTRY_URI has one.
        workspace: The MLflow workspace, if the block names none.

    Returns:
        The version that is the result, whether this run made and promoted it, and why.
    """
    recipe = recipe._for_run(run_id)
    config = AverageConfig.of(recipe)
    where = {"connection": connection, "tracking_uri": tracking_uri}
    # Only if they are set, as a GPU worker with the first release does not know them.
    later = {"registry_uri": registry_uri, "workspace": workspace}
    where |= {name: value for name, value in later.items() if value}
    shared = where | {"dask": dask}
    with flow_session(**where) as session:

        def heavy_stages(order: Order) -> Delivery:
            if gpu_deployment:
                return delegate(session, recipe, order, gpu_deployment, gpu_timeout, shared)
            return _heavy_stages(session, recipe, order, dask)

        label_flow_run(recipe.registry.name, None, "started")
        if recipe.promote and recipe.promote.approval:
            check_can_pause()
        selection = tasks.discover(recipe)
        if selection.waiting:
            label_flow_run(recipe.registry.name, None, "nothing yet")
            return _logged(Outcome(recipe.registry.name, None, False, False, selection.waiting))
        marks = file_marks(session, config, selection)
        if not force and (known := recall(session, config, marks)):
            built = Delivery(known, None)
        else:
            built = heavy_stages(BuildOrder(tasks.validate(recipe, selection), force))
        # A GPU worker of another release knows the result by other marks.
        average = dataclasses.replace(built.average, marks=(*built.average.marks, *marks))
        version = tasks.register(recipe, average, built.evaluation)
        link_to_mlflow(session.connection, version)
        registered = built.average.registered(version)
        verdict = _judge(
            recipe, version, built.evaluation, force, lambda: heavy_stages(registered).evaluation
        )
        alias = recipe.promote.alias if recipe.promote else None
        label_flow_run(version.name, version.version, outcome_label(verdict, alias))
        return _logged(outcome_of(session, version, verdict))


def _heavy_stages(session: Session, recipe: Recipe, order: Order, dask: str | None) -> Delivery:
    """Fetch, average, evaluate and upload; or only evaluate, if the order is for a version."""
    session.check_code(Code.of(recipe))
    if isinstance(order, RegisteredAverage):
        return Delivery(order, tasks.evaluate(recipe, order))
    # A cluster's workers fetch their own shards.
    selection = order.selection if dask else tasks.fetch(recipe, order.selection, wait=False)
    result = tasks.average(recipe, selection, dask=dask, force=order.force)
    is_new = isinstance(result, ScratchAverage)
    scores = tasks.evaluate(recipe, result) if recipe.evaluate and is_new else None
    return Delivery(tasks.upload(recipe, result, scores), scores)


@flow(name="average-checkpoints-gpu-job", persist_result=False)
def gpu_job(
    recipe: Recipe,
    mailbox: str,
    connection: str | None = None,
    tracking_uri: str | None = None,
    dask: str | None = None,
    registry_uri: str | None = None,
    workspace: str | None = None,
) -> None:
    """The heavy stages of average-checkpoints, which starts this flow itself."""
    with flow_session(
        connection=connection,
        tracking_uri=tracking_uri,
        registry_uri=registry_uri,
        workspace=workspace,
    ) as session:
        box = Mailbox(session, recipe.registry, mailbox)
        order = warned_without_gpu(box.collect_order(), recipe.average.device)
        box.post_delivery(_heavy_stages(session, recipe, order, dask))


def _judge(
    recipe: Recipe,
    version: Version,
    scores: Evaluation | None,
    force: bool,
    score_again: Callable[[], Evaluation | None],
) -> Verdict:
    """Ask for the verdict, and get it the fresh scores or the approval that it needs."""
    approved = False
    for attempt in range(_MOST_ROUNDS):
        verdict = tasks.promote(recipe, version, scores, approved=approved, force=force)
        if verdict.needs is None:
            return verdict
        if verdict.needs == "scores":
            scores, approved = score_again(), False
        elif other := already_asked(version):
            reason = f"Nothing new: version {version.version} waits for approval in run {other!r}."
            return Verdict(False, reason, repeated=True)
        else:
            wait_for_approval(version, verdict.reason, attempt)
            approved = True
    raise AvgtasksError(f"The alias of {version.name} keeps moving. Run again when it is quiet.")


def _logged(outcome: Outcome) -> Outcome:
    get_run_logger().info("%s", f"{outcome.summary}\n{outcome.reason}".strip())
    return outcome

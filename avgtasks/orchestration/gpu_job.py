"""Running the heavy stages as one job on another work pool. Records cross through MLflow."""

from __future__ import annotations

import dataclasses
import time
from contextlib import suppress
from typing import Any

from prefect import get_client, get_run_logger
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import filters
from prefect.client.schemas.objects import TERMINAL_STATES, FlowRun
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.runtime import deployment as this_deployment
from prefect.runtime import flow_run
from prefect.states import Cancelled, Cancelling

from avgtasks.errors import AvgtasksError, InputError
from avgtasks.orchestration.mailbox import BuildOrder, Delivery, Mailbox, Order
from avgtasks.orchestration.parameters import check_storable
from avgtasks.pipeline.session import Session
from avgtasks.recipe import Recipe
from avgtasks.tracking.results import Results
from avgtasks.utils.lazy import torch
from avgtasks.utils.progress import waiting_for

_POLL_SECONDS = 1
_PARENT = "avgtasks-parent:"


def delegate(
    session: Session,
    recipe: Recipe,
    order: Order,
    deployment: str,
    timeout: float,
    parameters: dict[str, Any],
) -> Delivery:
    """Start the deployment of `gpu_job` with an order, and wait for its delivery."""
    parameters = {"recipe": _as_parameter(recipe), **parameters}
    if not this_deployment.id:  # one from before 0.2.0 may hold a secret, and has stored it already
        check_storable(parameters, "A GPU job")
    results = Results(session.connection, recipe.registry.experiment)
    with results.mailbox() as model_id, get_client(sync_client=True) as client:
        mailbox = Mailbox(session, recipe.registry, model_id)
        mailbox.post_order(order)
        _cancel_orphans(client, deployment)
        start: Any = run_deployment
        child: FlowRun = start(
            deployment,
            parameters={"mailbox": model_id, **parameters},
            timeout=0,
            idempotency_key=model_id,
            tags=[f"{_PARENT}{flow_run.id}"],
            _sync=True,
        )
        with waiting_for(f"the GPU job {child.name}"):
            _wait(client, child, timeout)
        delivery = mailbox.collect_delivery()
    scores = delivery.evaluation
    if scores and scores.device == "cpu" and recipe.average.device != "cpu":
        get_run_logger().warning(
            "The GPU job %s found no usable GPU, and used the CPU.", child.name
        )
    return delivery


def warned_without_gpu(order: Order, device: str) -> Order:
    """Say in the job's log, and in the result's report, if the job is about to use the CPU."""
    if device != "auto" or torch.cuda.is_available():
        return order
    cause = "the driver shows it no device" if torch.version.cuda else "its torch is a CPU build"
    warning = (
        f"The GPU job found no usable GPU ({cause}), so it ran on the CPU. Fix the pool's worker. "
        "With average.device: cuda, such a job fails instead."
    )
    get_run_logger().warning("%s", warning)
    if isinstance(order, BuildOrder):
        return dataclasses.replace(order, selection=order.selection.with_notices(warning))
    return order


def _as_parameter(recipe: Recipe) -> dict[str, Any]:
    """The recipe without its defaults, whose keys a worker with an earlier release may not know."""
    return recipe.model_dump(exclude_defaults=True)


def _wait(client: SyncPrefectClient, child: FlowRun, timeout: float) -> None:
    """Wait for the child. run_deployment's own wait hides a failure, and cancels nothing."""
    deadline = time.monotonic() + timeout
    try:
        while not (child.state and child.state.is_final()):
            if time.monotonic() > deadline:
                raise AvgtasksError(
                    f"The GPU job {child.name} did not finish in {timeout:g} s, and is cancelled. "
                    "Check that its pool has a worker, or deploy with a longer --gpu-timeout."
                )
            time.sleep(_POLL_SECONDS)
            child = client.read_flow_run(child.id)
    except BaseException:
        with suppress(Exception):  # the next run cancels it otherwise
            _cancel(client, client.read_flow_run(child.id))
        raise
    if not child.state.is_completed():
        message = child.state.message or "See its logs in Prefect."
        raise AvgtasksError(f"The GPU job {child.name} ended as {child.state.name}: {message}")


def _cancel(client: SyncPrefectClient, run: FlowRun) -> None:
    if run.state and not run.state.is_final():
        state = Cancelled if run.state.is_scheduled() else Cancelling
        client.set_flow_run_state(run.id, state(message="Its parent no longer waits for it."))


def _cancel_orphans(client: SyncPrefectClient, deployment: str) -> None:
    """Cancel the jobs of parents that were killed, and so could not do it themselves."""
    try:
        found = client.read_deployment_by_name(deployment)
    except ObjectNotFound:
        raise InputError(f"There is no deployment {deployment}. Deploy the recipe again.") from None
    unfinished = filters.FlowRunFilterStateType(not_any_=list(TERMINAL_STATES))
    for run in client.read_flow_runs(
        flow_run_filter=filters.FlowRunFilter(
            deployment_id=filters.FlowRunFilterDeploymentId(any_=[found.id]),
            state=filters.FlowRunFilterState(type=unfinished),
        )
    ):
        parents = [tag.removeprefix(_PARENT) for tag in run.tags if tag.startswith(_PARENT)]
        if any(parent == str(flow_run.id) or _has_ended(client, parent) for parent in parents):
            _cancel(client, run)


def _has_ended(client: SyncPrefectClient, run_id: Any) -> bool:
    try:
        state = client.read_flow_run(run_id).state
    except ObjectNotFound:
        return True
    return bool(state and state.is_final())

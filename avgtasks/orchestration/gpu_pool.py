"""Running the heavy stages as one job on another work pool. Records cross through MLflow."""

import dataclasses
import json
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import filters
from prefect.client.schemas.objects import TERMINAL_STATES, FlowRun
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run
from prefect.states import Cancelled, Cancelling
from pydantic import TypeAdapter

from avgtasks.errors import AvgtasksError, InputError
from avgtasks.recipe import Recipe
from avgtasks.records import Average, Evaluation, Selection
from avgtasks.storage.scratch import workspace
from avgtasks.storage.source import read_json
from avgtasks.tracking import artifacts, results

T = TypeVar("T")
_POLL_SECONDS = 1
_PARENT = "avgtasks-parent:"


@dataclass(frozen=True)
class Order:
    """Build from a selection, or only score a registered result."""

    selection: Selection | None = None
    average: Average | None = None


@dataclass(frozen=True)
class Delivery:
    average: Average
    evaluation: Evaluation | None


def post(mailbox: str, record: Order | Delivery) -> None:
    folder = workspace.new_folder()
    (folder / f"{type(record).__name__}.json").write_text(json.dumps(dataclasses.asdict(record)))
    results.upload_model(mailbox, folder)


def collect(mailbox: str, kind: type[T]) -> T:
    file = artifacts.open_folder(f"models:/{mailbox}").file(f"{kind.__name__}.json")
    return TypeAdapter(kind).validate_python(read_json(file))


def delegate(
    recipe: Recipe, order: Order, deployment: str, timeout: float, parameters: dict[str, Any]
) -> Delivery:
    with (
        results.mailbox(recipe.registry.experiment) as mailbox,
        get_client(sync_client=True) as client,
    ):
        post(mailbox, order)
        _cancel_orphans(client, deployment)
        start: Any = run_deployment
        child: FlowRun = start(
            deployment,
            parameters={"recipe": recipe.model_dump(mode="json"), "mailbox": mailbox, **parameters},
            timeout=0,
            idempotency_key=mailbox,
            tags=[f"{_PARENT}{flow_run.id}"],
            _sync=True,
        )
        _wait(client, child, timeout)
        return collect(mailbox, Delivery)


def _wait(client: SyncPrefectClient, child: FlowRun, timeout: float) -> None:
    """run_deployment's own wait returns normally when the child fails, and leaves it running."""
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
    """A parent that was killed could not cancel its child."""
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

"""Running the heavy stages as one job on another work pool.

The flow and the job share no disk, so they exchange their records as files in MLflow.
"""

from __future__ import annotations

import dataclasses
import importlib.metadata
import json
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
from pydantic import TypeAdapter

from avgtasks.errors import AvgtasksError, InputError
from avgtasks.orchestration.deployments import check_storable
from avgtasks.orchestration.prefect_private import call_sync
from avgtasks.pipeline.driver import Built
from avgtasks.pipeline.session import Session
from avgtasks.recipe import Recipe, Register
from avgtasks.records import (
    Evaluation,
    RegisteredAverage,
    ScratchAverage,
    Selection,
)
from avgtasks.storage.source import read_json
from avgtasks.tracking import lineage
from avgtasks.tracking.results import Results
from avgtasks.utils.lazy import torch
from avgtasks.utils.progress import waiting_for

_POLL_SECONDS = 1
_PARENT_TAG = "avgtasks-parent:"
# Every release uses these names, so a worker of another release is found out by the contents.
_REQUEST_FILE, _REPLY_FILE = "Order.json", "Delivery.json"


@dataclasses.dataclass(frozen=True)
class JobRequest:
    """What a GPU job is to do: build the result of a selection, or only score a version."""

    subject: Selection | RegisteredAverage
    force: bool = False


@dataclasses.dataclass(frozen=True)
class GpuJob:
    """The deployment of `flows.gpu_job`, as its parent flow starts it."""

    session: Session
    deployment: str
    timeout: float
    # The job's other parameters, such as MLflow's address.
    parameters: dict[str, Any]

    def run(self, recipe: Recipe, request: JobRequest) -> Built:
        """Start a job with this request, and wait for its reply."""
        parameters = {"recipe": recipe.model_dump(exclude_defaults=True), **self.parameters}
        # A deployment from before 0.2.0 may hold a secret, and has stored it already.
        if not this_deployment.id:
            check_storable(parameters, "A GPU job")
        results = Results(self.session.connection, recipe.registry.experiment)
        with results.mailbox() as model_id, get_client(sync_client=True) as client:
            mailbox = Mailbox(self.session, recipe.registry, model_id)
            mailbox.write_request(request)
            _cancel_orphans(client, self.deployment)
            child: FlowRun = call_sync(
                run_deployment,
                self.deployment,
                parameters={"mailbox": model_id, **parameters},
                timeout=0,
                idempotency_key=model_id,
                tags=[f"{_PARENT_TAG}{flow_run.id}"],
            )
            with waiting_for(f"the GPU job {child.name}"):
                _wait(client, child, self.timeout)
            built = mailbox.read_reply()
        scored_on_cpu = built.scores and built.scores.device == "cpu"
        if scored_on_cpu and recipe.average.device != "cpu":
            get_run_logger().warning(
                "The GPU job %s found no usable GPU, and used the CPU.", child.name
            )
        return built


class Mailbox:
    """The JSON files that a flow and its job exchange, in the temporary logged model `model_id`."""

    def __init__(self, session: Session, register: Register, model_id: str) -> None:
        self._session, self._register, self._model_id = session, register, model_id

    def write_request(self, request: JobRequest) -> None:
        if isinstance(request.subject, Selection):
            document = {"selection": dataclasses.asdict(request.subject), "average": None}
        else:
            document = {"selection": None, "average": lineage.to_document(request.subject)}
        self._write(_REQUEST_FILE, document | {"force": request.force})

    def read_request(self) -> JobRequest:
        document = self._read(_REQUEST_FILE)
        if document["selection"]:
            selection = TypeAdapter(Selection).validate_python(document["selection"])
            return JobRequest(selection, document["force"])
        version = lineage.from_document(document["average"], self._register.name)
        assert isinstance(version, RegisteredAverage)
        return JobRequest(version)

    def write_reply(self, built: Built) -> None:
        assert not isinstance(built.result, ScratchAverage)
        scores = built.scores and dataclasses.asdict(built.scores)
        self._write(_REPLY_FILE, {"average": lineage.to_document(built.result), "scores": scores})

    def read_reply(self) -> Built:
        document = self._read(_REPLY_FILE)
        result = lineage.from_document(document["average"], self._register.name)
        scores = document["scores"] and TypeAdapter(Evaluation).validate_python(document["scores"])
        return Built(result, scores)

    def _write(self, name: str, document: dict[str, Any]) -> None:
        folder = self._session.scratch.new_folder()
        (folder / name).write_text(json.dumps(document | {"avgtasks": _own_version()}))
        results = Results(self._session.connection, self._register.experiment)
        results.upload_model(self._model_id, folder)

    def _read(self, name: str) -> dict[str, Any]:
        folder = self._session.artifacts.open_folder(f"models:/{self._model_id}")
        document = read_json(folder.file(name))
        # Before 0.2.0, these files named no version.
        if (theirs := document.get("avgtasks", "0.1.0")) != _own_version():
            raise InputError(
                f"A flow and its GPU job need the same version of avgtasks. This worker has "
                f"{_own_version()}, and the other has {theirs}. Install one on both pools."
            )
        return document


def _own_version() -> str:
    return importlib.metadata.version("avgtasks")


def warn_without_gpu(request: JobRequest, device: str) -> JobRequest:
    """Say in the job's log, and in the result's report, if the job is about to use the CPU."""
    if device != "auto" or torch.cuda.is_available():
        return request
    cause = "the driver shows it no device" if torch.version.cuda else "its torch is a CPU build"
    warning = (
        f"The GPU job found no usable GPU ({cause}), so it ran on the CPU. Fix the pool's worker. "
        "With average.device: cuda, such a job fails instead."
    )
    get_run_logger().warning("%s", warning)
    if isinstance(request.subject, Selection):
        return dataclasses.replace(request, subject=request.subject.with_notices(warning))
    return request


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
        parents = [tag.removeprefix(_PARENT_TAG) for tag in run.tags if tag.startswith(_PARENT_TAG)]
        if any(parent == str(flow_run.id) or _has_ended(client, parent) for parent in parents):
            _cancel(client, run)


def _has_ended(client: SyncPrefectClient, run_id: Any) -> bool:
    try:
        state = client.read_flow_run(run_id).state
    except ObjectNotFound:
        return True
    return bool(state and state.is_final())

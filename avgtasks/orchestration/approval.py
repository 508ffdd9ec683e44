"""Pause a flow run until a person approves. A deployment has one such run at a time."""

import re

from prefect import get_client, get_run_logger
from prefect.client.base import ServerType
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import filters
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.flow_runs import pause_flow_run
from prefect.runtime import deployment, flow_run
from prefect.states import Cancelling

from avgtasks.errors import InputError
from avgtasks.orchestration.labels import label_flow_run, version_tag
from avgtasks.orchestration.server import require_server, server_client
from avgtasks.records import Version
from avgtasks.utils.progress import tell

_APPROVAL_HOURS = 24
_POLL_SECONDS = 2
# Servers up to this one take a deployed run's slot away when it pauses, which crashes the run.
_LAST_SERVER_THAT_CRASHES = [3, 9, 4]


def check_can_pause() -> None:
    """Raise unless the current flow run could wait for an approval."""
    require_server("promote.approval")
    if deployment.id:
        with server_client("promote.approval") as client:
            check_server_can_pause(client)


def check_server_can_pause(client: SyncPrefectClient) -> None:
    """Raise if the server is so old that it would crash a deployed run that pauses."""
    if client.server_type == ServerType.CLOUD:  # it has no version
        return
    found = client.api_version()
    if [int(number) for number in re.findall(r"\d+", found)[:3]] <= _LAST_SERVER_THAT_CRASHES:
        raise InputError(
            f"promote.approval needs a newer Prefect server than {found}, which crashes a deployed "
            "run while it is paused. Upgrade the server to 3.9.8 or later."
        )


def already_asked(version: Version) -> str | None:
    """Return the name of another run of this deployment that is paused for this version."""
    asking = (run.name for run in _paused_runs() if version_tag(version.version) in run.tags)
    return next(asking, None)


def wait_for_approval(version: Version, reason: str, attempt: int) -> None:
    """Cancel the runs that wait with earlier results, then pause until this run is resumed."""
    with get_client(sync_client=True) as client:
        for run in _paused_runs():
            message = f"Version {version.version} waits for approval in its place."
            client.set_flow_run_state(run.id, Cancelling(message=message))
    label_flow_run(version.name, version.version, "waiting for approval")
    request = (
        f"{reason} Approve within {_APPROVAL_HOURS} hours with "
        f"`prefect flow-run resume {flow_run.id}`, or cancel it."
    )
    get_run_logger().info("%s", request)
    tell(request)
    # Prefect pauses only once for each key.
    key = f"approval-{attempt}"
    pause_flow_run(timeout=_APPROVAL_HOURS * 3600, poll_interval=_POLL_SECONDS, key=key)


def _paused_runs() -> list[FlowRun]:
    """Return the paused runs of the current deployment."""
    if not deployment.id:
        return []
    wanted = filters.FlowRunFilter(
        deployment_id=filters.FlowRunFilterDeploymentId(any_=[deployment.id]),
        state=filters.FlowRunFilterState(
            type=filters.FlowRunFilterStateType(any_=[StateType.PAUSED])
        ),
    )
    with get_client(sync_client=True) as client:
        return client.read_flow_runs(flow_run_filter=wanted)

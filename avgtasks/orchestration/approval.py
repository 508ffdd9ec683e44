"""Pausing a flow run until a person approves. A deployment has one such run at a time."""

from packaging.version import Version as Release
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
from avgtasks.orchestration.server import prefect_server, require_server
from avgtasks.records import Version
from avgtasks.utils.progress import tell

_SECONDS = 24 * 3600
# Servers up to this one take a deployed run's slot away when it pauses, which crashes the run.
_LAST_THAT_CRASHES = Release("3.9.4")


def check_can_pause() -> None:
    require_server("promote.approval")
    if deployment.id:
        with prefect_server("promote.approval") as client:
            check_server_can_pause(client)


def check_server_can_pause(client: SyncPrefectClient) -> None:
    if client.server_type == ServerType.CLOUD:  # it has no version
        return
    if Release(found := client.api_version()) <= _LAST_THAT_CRASHES:
        raise InputError(
            f"promote.approval needs a newer Prefect server than {found}, which crashes a deployed "
            "run while it is paused. Upgrade the server to 3.9.8 or later."
        )


def already_asked(version: Version) -> str | None:
    """The name of another run of this deployment that is paused for this version."""
    asking = (run.name for run in _paused_runs() if version_tag(version.version) in run.tags)
    return next(asking, None)


def wait_for_approval(version: Version, reason: str, attempt: int) -> None:
    """Pause until this run is resumed. Its request replaces those for earlier results."""
    with get_client(sync_client=True) as client:
        for run in _paused_runs():
            message = f"Version {version.version} waits for approval in its place."
            client.set_flow_run_state(run.id, Cancelling(message=message))
    label_flow_run(version.name, version.version, "waiting for approval")
    how = f"Approve within 24 hours with `prefect flow-run resume {flow_run.id}`, or cancel it."
    get_run_logger().info("%s %s", reason, how)
    tell(f"{reason} {how}")
    pause_flow_run(timeout=_SECONDS, poll_interval=2, key=f"approval-{attempt}")


def _paused_runs() -> list[FlowRun]:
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

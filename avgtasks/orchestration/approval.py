"""Let a flow run wait for a person's answer, and take that answer from Prefect's own buttons.

A deployment's run is suspended, so it holds no worker, and starts from the top once it is resumed.
Any other run pauses in its process. Resuming a run approves its version, and cancelling refuses it.
"""

import logging
import time

from prefect import get_client, get_run_logger, runtime
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import filters
from prefect.client.schemas.objects import FlowRun, State, StateType
from prefect.client.schemas.responses import SetStateStatus
from prefect.flow_runs import suspend_flow_run
from prefect.states import Cancelled, Completed, Paused

from avgtasks.errors import InputError
from avgtasks.orchestration import labels
from avgtasks.orchestration.events import announce_verdict, resource_id
from avgtasks.orchestration.locks import model_lock
from avgtasks.orchestration.prefect_private import call_sync, local_flow_run
from avgtasks.orchestration.promotion import notice_move_by_hand
from avgtasks.orchestration.server import server_client, server_url, waiting_for_prefect
from avgtasks.pipeline import approval
from avgtasks.pipeline.session import Session
from avgtasks.records import Verdict, Version
from avgtasks.tracking.registry import Registry
from avgtasks.tracking.results import outcome_label
from avgtasks.utils.progress import tell

_PAUSE_SECONDS = 24 * 3600
_POLL_SECONDS = 2
_SUPERSEDED = "superseded"
_CANCELLED = StateType.CANCELLED, StateType.CANCELLING


def answer_by_command(
    session: Session, version: Version, alias: str, approves: bool, by: str
) -> Verdict:
    """Record a person's answer, unless someone has already refused by cancelling a flow run.

    Only Prefect knows of that, so an approval fails if Prefect cannot be asked.
    """
    if approves and server_url():
        with server_client("An approval"):  # for its error if Prefect is down
            refuse_if_cancelled(session, version.name)
    return _answer(session, version, alias, approves, by)


def _answer(session: Session, version: Version, alias: str, approves: bool, by: str) -> Verdict:
    """Record a person's answer, and end the flow runs that wait for it."""
    registry = Registry(session.connection, version.name)
    with model_lock(version.name):
        # First, since a mistyped alias must leave no tag.
        request = approval.open_request(registry, version, alias)
        if approves and request.flow_run and not server_url():
            raise InputError(
                f"Prefect's flow run {request.flow_run} asked for this approval, and someone may "
                "have refused by cancelling it. Set PREFECT_API_URL, so that this can be checked."
            )
        notice_move_by_hand(session, registry, alias)
        verdict = (approval.approve if approves else approval.refuse)(session, version, alias, by)
    if server_url():
        announce_verdict(version, verdict, alias)
        with server_client("An answer") as client:
            for run in _asking_runs(client, version.name, StateType.PAUSED):
                if (labels.version_of(run), labels.alias_asked_by(run)) == (version.version, alias):
                    _release(client, run, version, outcome_label(verdict.outcome(alias), alias))
    return verdict


def wait_for_answer(
    session: Session, version: Version, alias: str, request: Verdict
) -> Verdict | None:
    """Return a person's answer, or the request if this run does not wait for it.

    Returns None if the version has to be judged again, as when the alias has moved meanwhile.
    """
    running = local_flow_run()
    if not (running and server_url()):
        return request
    with get_client(sync_client=True) as client:
        for run in _asking_runs(client, version.name, StateType.PAUSED):
            if labels.alias_asked_by(run) == alias:
                if labels.version_of(run) == version.version:
                    return request
                _give_way(client, run, version)

        this = running[1]
        is_deployed = this.deployment_id and not this.parent_task_run_id
        if runtime.deployment.id and not is_deployed:  # Prefect cannot suspend a subflow
            return request
        labels.label_flow_run(
            version.name, version.version, outcome_label("waiting", alias), asks_for=alias
        )
        get_run_logger().info("%s", request.reason)
        if is_deployed:
            # This ends the process. Prefect suspends a run only once for each key.
            call_sync(suspend_flow_run, key=str(time.time_ns()))
        tell(request.reason)
        state = _pause(client, this)
    if state in (StateType.RUNNING, *_CANCELLED):
        return _answer_from_run(this, session, version, alias, approves=state == StateType.RUNNING)
    return request  # the time is up, or the run was ended in some other way


def refuse_if_cancelled(session: Session, name: str) -> None:
    """Record a refusal for each of a model's waiting runs that a person has cancelled since."""
    if not server_url():
        return
    registry = Registry(session.connection, name)
    with waiting_for_prefect(), get_client(sync_client=True) as client:
        for run in _asking_runs(client, name, *_CANCELLED):
            number, alias = labels.version_of(run), labels.alias_asked_by(run)
            if not (number and alias and run.state and registry.has(number)):
                continue
            record = registry.read(number)
            # An earlier model of this name may have had the same number.
            verdict = None
            if record.created <= run.state.timestamp:
                verdict = _answer_from_run(run, session, record.version, alias, approves=False)
            label = outcome_label(verdict.outcome(alias), alias) if verdict else _SUPERSEDED
            labels.relabel(client, run, name, number, label)


def approve_if_resumed(session: Session, name: str) -> tuple[Version, str, Verdict] | None:
    """Approve what the current flow run asked for, if it has been suspended and resumed.

    Returns the version, the alias and the verdict, or None if there is nothing to approve any more.
    """
    if (running := local_flow_run()) is None:
        return None
    run, registry = running[1], Registry(session.connection, name)
    number, alias = labels.version_of(run), labels.alias_asked_by(run)
    was_suspended = run.empirical_policy.pause_keys  # and did not crash just before
    if not (was_suspended and number and alias and registry.has(number)):
        return None
    version = registry.version(number)
    verdict = _answer_from_run(run, session, version, alias, approves=True)
    return (version, alias, verdict) if verdict else None


def _pause(client: SyncPrefectClient, run: FlowRun) -> StateType | None:
    """Pause a run, and return its next state. Prefect's own pause outlasts a cancellation."""
    # The server's limit is for a process that has been killed.
    paused: State[None] = Paused(timeout_seconds=_PAUSE_SECONDS + 600)
    if client.set_flow_run_state(run.id, paused).status != SetStateStatus.ACCEPT:
        return None
    deadline = time.monotonic() + _PAUSE_SECONDS
    while (state := client.read_flow_run(run.id).state_type) == StateType.PAUSED:
        if time.monotonic() > deadline:
            client.resume_flow_run(run.id)
            break
        time.sleep(_POLL_SECONDS)
    if state == StateType.CANCELLING:  # no worker watches this run, to complete that
        client.set_flow_run_state(run.id, Cancelled())
    return state


def _answer_from_run(
    run: FlowRun, session: Session, version: Version, alias: str, *, approves: bool
) -> Verdict | None:
    """Return the answer on record, or else record that a person resumed or cancelled a run."""
    record = Registry(session.connection, version.name).read(version.version)
    latest = record.latest_verdict(alias)
    if latest and latest.event in ("approval", "refusal"):
        return Verdict(latest.promoted, latest.reason)
    by = f"whoever {'resumed' if approves else 'cancelled'} Prefect's flow run {run.id}"
    try:
        return _answer(session, version, alias, approves, by)
    except InputError as error:  # the request no longer holds
        logging.getLogger("avgtasks").warning("%s", error)
        return None


def _is_suspended(run: FlowRun) -> bool:
    """Whether a paused run has no process, and so cannot end itself."""
    return bool(run.state and run.state.state_details.pause_reschedule)


def _release(client: SyncPrefectClient, run: FlowRun, version: Version, outcome: str) -> None:
    """End the wait of a run whose request has been answered."""
    if _is_suspended(run):
        labels.relabel(client, run, version.name, version.version, outcome)
        client.set_flow_run_state(run.id, Completed(message=outcome))
    else:
        client.resume_flow_run(run.id)


def _give_way(client: SyncPrefectClient, run: FlowRun, newer: Version) -> None:
    """End a suspended run that waits with another version. That is no refusal."""
    if _is_suspended(run):
        labels.relabel(client, run, newer.name, labels.version_of(run), _SUPERSEDED)
        message = f"Version {newer.version} waits for approval in its place."
        client.set_flow_run_state(run.id, Cancelled(message=message))


def _asking_runs(client: SyncPrefectClient, name: str, *states: StateType) -> list[FlowRun]:
    """Return the flow runs in these states that have asked for approval of a model's version."""
    wanted = filters.FlowRunFilter(
        tags=filters.FlowRunFilterTags(all_=[resource_id(name), labels.WAITING_TAG]),
        state=filters.FlowRunFilterState(type=filters.FlowRunFilterStateType(any_=list(states))),
    )
    return client.read_flow_runs(flow_run_filter=wanted)

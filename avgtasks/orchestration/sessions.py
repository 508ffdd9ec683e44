"""Open a run's `Session`, and find the one that a task should use.

In our flow, a task uses the flow's session. In a user's flow, the tasks of one flow run share a
session. Anywhere else, each call has its own.
"""

import atexit
import dataclasses
import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from uuid import UUID

from prefect import Flow, get_client, runtime
from prefect.client.schemas.objects import FlowRun, State

from avgtasks.blocks import MlflowConnection
from avgtasks.errors import InputError
from avgtasks.orchestration.prefect_private import add_end_hook, call_sync, local_flow_run
from avgtasks.pipeline.session import Session
from avgtasks.storage.scratch import Scratch, cache_root
from avgtasks.tracking.address import WORKSPACE, Address
from avgtasks.tracking.credentials import Credentials
from avgtasks.tracking.timeouts import shorten_waits

# Prefect's scheduler gives each run that it makes this tag.
_SCHEDULED_TAG = "auto-scheduled"
# Prefect copies the context into the threads of `.submit` and `.map`.
_current_session: ContextVar[Session | None] = ContextVar("avgtasks_session", default=None)
# The sessions of users' own flows that are running, by flow run.
_user_flow_sessions: dict[UUID, Session] = {}
_user_flow_lock = threading.Lock()


def open_session(
    connection: str | None = None,
    tracking_uri: str | None = None,
    registry_uri: str | None = None,
    workspace: str | None = None,
) -> Session:
    """Return a new session. `connection` names an MLflow Connection block.

    Each address is taken from the block, else from this process's environment, else from the
    arguments. A workspace has the same name on every machine, so there the argument comes before
    the environment.
    """
    address = Address.of_process()
    address = dataclasses.replace(address, registry_uri=address.registry_uri or registry_uri)
    if connection:
        address = _address_from_block(connection, address)
    elif tracking_uri and address.is_default:
        address = address.with_tracking_uri(tracking_uri)
    if workspace and workspace != address.workspace:
        variables = {WORKSPACE: workspace, **address.variables}
        address = dataclasses.replace(address, variables=variables)
    return Session(address, block=connection)


@contextmanager
def used_by_tasks(session: Session) -> Iterator[Session]:
    """Have the tasks and the flow that are called inside use this session."""
    token = _current_session.set(session)
    try:
        yield session
    finally:
        _current_session.reset(token)


@contextmanager
def flow_session(**where: str | None) -> Iterator[Session]:
    """Yield the session for one of our flows: that of the command that started it, or a new one.

    `where` holds the arguments of `open_session`. If any is set, the session is always new.
    """
    if (session := _current_session.get()) and not any(where.values()):
        yield session
        return
    if (
        runtime.deployment.id
    ):  # a deployed run has the process to itself, so it may change the environment
        shorten_waits()
    with open_session(**where) as session, used_by_tasks(session):
        session.is_scheduled = _is_scheduled()
        yield session


@contextmanager
def task_session() -> Iterator[Session]:
    """Yield the session of the flow run that a task is in, or else one for this call alone."""
    if session := _current_session.get():
        yield session
    elif running := local_flow_run():
        yield _user_flow_session(*running)
    else:
        with Session(results=_results_until_exit(cache_root())) as session:
            yield session


def _user_flow_session(flow: Flow[..., Any], flow_run: FlowRun) -> Session:
    """Return the session of a user's flow run. The first call opens it."""
    with _user_flow_lock:
        if flow_run.id not in _user_flow_sessions:
            session = Session(results=_results_until_exit(cache_root()))
            session.is_scheduled = _is_scheduled()
            _user_flow_sessions[flow_run.id] = session
        add_end_hook(flow, end_avgtasks_session)
        return _user_flow_sessions[flow_run.id]


def _is_scheduled() -> bool:
    """Whether a schedule started the current flow run, or the one that this is a subflow of."""
    tags = runtime.flow_run.tags
    if runtime.flow_run.parent_flow_run_id:
        with get_client(sync_client=True) as client:
            tags = client.read_flow_run(runtime.flow_run.root_flow_run_id).tags
    return _SCHEDULED_TAG in tags


def end_avgtasks_session(flow: Flow[..., Any], flow_run: FlowRun, state: State) -> None:
    """Forget a flow run's session. It closes once no running task refers to it."""
    _user_flow_sessions.pop(flow_run.id, None)


@functools.cache
def _results_until_exit(root: Path) -> Scratch:
    """Return the scratch space where `average` leaves results that its caller may use at any time.

    `root` only serves as the cache's key, so that each cache folder gets its own.
    """
    results = Scratch()
    atexit.register(results.close)
    return results


def _address_from_block(name: str, process: Address) -> Address:
    """Return the process's address, with what the block called `name` sets in its place."""
    try:
        block: MlflowConnection = call_sync(MlflowConnection.load, name)
    except ValueError:
        raise InputError(
            f"Prefect has no MLflow Connection block called {name!r}. Save one with "
            "avgtasks.blocks.MlflowConnection(...).save(NAME)."
        ) from None
    variables = {key: value.get_secret_value() for key, value in block.environment.items() if value}
    uri = variables.pop("MLFLOW_TRACKING_URI", None) or block.tracking_uri.get_secret_value()
    password = block.password.get_secret_value() if block.password else None
    token = block.token.get_secret_value() if block.token else None
    has_credentials = block.username or password or token
    return dataclasses.replace(
        process.with_tracking_uri(uri) if uri else process,
        registry_uri=variables.get("MLFLOW_REGISTRY_URI") or process.registry_uri,
        credentials=Credentials(block.username, password, token) if has_credentials else None,
        variables=variables,
    )

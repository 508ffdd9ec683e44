"""Opening a run's session, and how a task finds it."""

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

from prefect import Flow
from prefect.client.schemas.objects import FlowRun, State
from prefect.context import FlowRunContext
from prefect.runtime import deployment

from avgtasks.blocks import MlflowConnection
from avgtasks.errors import InputError
from avgtasks.pipeline.session import Session
from avgtasks.storage.scratch import Scratch, cache_root
from avgtasks.tracking.address import WORKSPACE, Address
from avgtasks.tracking.credentials import Credentials
from avgtasks.tracking.timeouts import shorten_waits

# Prefect copies the context into the threads of `.submit` and `.map`.
_current: ContextVar[Session | None] = ContextVar("avgtasks_session", default=None)
# The sessions of users' own flows that are running, by flow run.
_of_flow_runs: dict[UUID, Session] = {}
_lock = threading.Lock()


def open_session(
    connection: str | None = None,
    tracking_uri: str | None = None,
    registry_uri: str | None = None,
    workspace: str | None = None,
) -> Session:
    """A new session. Each address is the block's, else this process's, else the one given.

    A workspace is called the same on every machine, so the one given comes before the process's.
    """
    address = Address.of_process()
    address = dataclasses.replace(address, registry_uri=address.registry_uri or registry_uri)
    if connection:
        address = _from_block(connection, address)
    elif tracking_uri and address.is_default:
        address = address.with_tracking_uri(tracking_uri)
    if workspace and workspace != address.workspace:
        variables = {WORKSPACE: workspace, **address.variables}
        address = dataclasses.replace(address, variables=variables)
    return Session(address, block=connection)


@contextmanager
def used_by_tasks(session: Session) -> Iterator[Session]:
    """Have the tasks and the flow that are called inside use this session."""
    token = _current.set(session)
    try:
        yield session
    finally:
        _current.reset(token)


@contextmanager
def flow_session(**where: str | None) -> Iterator[Session]:
    """The session of one of our flows: the command's that started it, or else its own."""
    if (session := _current.get()) and not any(where.values()):
        yield session
        return
    if deployment.id:  # then the process is ours
        shorten_waits()
    with open_session(**where) as session, used_by_tasks(session):
        yield session


@contextmanager
def task_session() -> Iterator[Session]:
    """The session of the flow run that a task is in. Away from any, one for this call alone."""
    context = FlowRunContext.get()
    if session := _current.get():
        yield session
    elif context and context.flow and context.flow_run and not context.detached:
        yield _session_of(context.flow, context.flow_run)
    else:
        with Session(results=_results_until_exit(cache_root())) as session:
            yield session


def _session_of(flow: Flow[..., Any], flow_run: FlowRun) -> Session:
    with _lock:
        if flow_run.id not in _of_flow_runs:
            _of_flow_runs[flow_run.id] = Session(results=_results_until_exit(cache_root()))
        if end_avgtasks_session not in flow.on_completion_hooks:
            for add in (flow.on_completion, flow.on_failure, flow.on_cancellation, flow.on_crashed):
                add(end_avgtasks_session)
        return _of_flow_runs[flow_run.id]


def end_avgtasks_session(flow: Flow[..., Any], flow_run: FlowRun, state: State) -> None:
    """Let go of a flow run's session. It closes once no task that is still running has it."""
    _of_flow_runs.pop(flow_run.id, None)


@functools.cache
def _results_until_exit(root: Path) -> Scratch:
    """Where `average` leaves a result for its caller, who may use it at any later time."""
    results = Scratch()
    atexit.register(results.close)
    return results


def _from_block(name: str, process: Address) -> Address:
    load: Any = MlflowConnection.load
    try:
        block: MlflowConnection = load(name, _sync=True)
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

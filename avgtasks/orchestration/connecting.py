"""Finding the servers: Prefect's own, and MLflow from wherever a flow runs."""

import os
import re
import signal
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Any

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.settings import get_current_settings

from avgtasks.blocks import MlflowConnection
from avgtasks.errors import AvgtasksError, InputError, UnavailableError, redact
from avgtasks.storage.scratch import file_lock

# The block that this flow run uses, for the other machines that it asks for help.
active_connection: ContextVar[str | None] = ContextVar("active_connection", default=None)


def server_url() -> str | None:
    return get_current_settings().api.url


def require_server(needed_by: str) -> str:
    if not (url := server_url()):
        raise InputError(
            f"{needed_by} needs a Prefect server. Start one with `prefect server start`, and set "
            "PREFECT_API_URL, for example to http://127.0.0.1:4200/api."
        )
    return url


@contextmanager
def prefect_server(needed_by: str) -> Iterator[SyncPrefectClient]:
    require_server(needed_by)
    with prefect_explained(), get_client(sync_client=True) as client:
        yield client


@contextmanager
def prefect_explained() -> Iterator[None]:
    """Turn the failures of Prefect's client into our own."""
    url = server_url() or "its embedded address"
    try:
        yield
    except httpx.HTTPStatusError as error:
        raise AvgtasksError(
            redact(
                f"Prefect at {url} refused a request: {str(error)[:400]}. Check PREFECT_API_URL."
            )
        ) from None
    except httpx.HTTPError as error:
        raise UnavailableError(
            redact(f"Prefect does not answer at {url} ({error}). Start it, or fix PREFECT_API_URL.")
        ) from None


def reach_prefect() -> None:
    """Check the server, or start the embedded one."""
    if server_url():
        with prefect_server("The flow") as client:
            client.hello()
        return
    with ThreadPoolExecutor(1) as thread:
        thread.submit(copy_context().run, _start_embedded).result()


def _start_embedded() -> None:
    # The server inherits this thread's mask. If Ctrl-C ended it too, the flow would wait for
    # minutes to tell it so; Prefect stops it at exit.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    # Two first starts at once would both create the embedded server's database.
    with file_lock("embedded-prefect"), get_client(sync_client=True) as client:
        client.hello()


def without_credentials(uri: str) -> str | None:
    """An address that may be stored in a flow's parameters, if there is one."""
    plain = re.sub(r"(?<=://)[^/]*@", "", uri)
    if plain.startswith(("http://", "https://", "sqlite:")):
        return plain
    return uri if uri == plain and "?" not in uri else None


@dataclass(frozen=True)
class MlflowAddress:
    """A block comes first, then the worker's own environment, then the deployer's address."""

    connection: str | None = None
    tracking_uri: str | None = None

    @contextmanager
    def in_effect(self) -> Iterator[None]:
        variables = {}
        if self.connection:
            variables = load_connection(self.connection)._variables()
        elif self.tracking_uri and not os.environ.get("MLFLOW_TRACKING_URI"):
            variables = {"MLFLOW_TRACKING_URI": self.tracking_uri}
        before = {name: os.environ.get(name) for name in variables}
        os.environ.update(variables)
        token = active_connection.set(self.connection)
        try:
            yield
        finally:
            active_connection.reset(token)
            for name, value in before.items():
                os.environ.pop(name, None)
                os.environ.update({} if value is None else {name: value})


def load_connection(name: str) -> MlflowConnection:
    load: Any = MlflowConnection.load
    try:
        block: MlflowConnection = load(name, _sync=True)
    except ValueError:
        raise InputError(
            f"Prefect has no MLflow Connection block called {name!r}. Save one with "
            "avgtasks.blocks.MlflowConnection(...).save(NAME)."
        ) from None
    return block

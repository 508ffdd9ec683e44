"""Finding Prefect's server, or starting the embedded one."""

import signal
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.settings import get_current_settings

from avgtasks.errors import AvgtasksError, InputError, UnavailableError, redact
from avgtasks.storage.locks import machine_lock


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
    with (
        machine_lock("embedded-prefect", "the lock for starting Prefect", 600),
        get_client(sync_client=True) as client,
    ):
        client.hello()

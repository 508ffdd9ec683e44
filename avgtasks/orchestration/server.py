"""Finding Prefect's server, and explaining its failures."""

from collections.abc import Iterator
from contextlib import contextmanager

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings

from avgtasks.errors import AvgtasksError, InputError, UnavailableError
from avgtasks.orchestration.embedded import embedded_server, is_embedded
from avgtasks.orchestration.outages import watched
from avgtasks.utils.progress import status, waiting_for


def server_url() -> str | None:
    """The address of the server that outlasts this command, if there is one."""
    url = get_current_settings().api.url
    return None if is_embedded(url) else url


def require_server(needed_by: str) -> str:
    if not (url := server_url()):
        raise InputError(
            f"{needed_by} needs a Prefect server. Start one with `prefect server start`, and set "
            "PREFECT_API_URL, for example to http://127.0.0.1:4200/api."
        )
    return url


@contextmanager
def prefect_server(needed_by: str) -> Iterator[SyncPrefectClient]:
    waiting = waiting_for(f"Prefect at {require_server(needed_by)}")
    with prefect_explained(), waiting, get_client(sync_client=True) as client:
        yield client


@contextmanager
def prefect_explained() -> Iterator[None]:
    """Turn the failures of Prefect's client into our own."""
    url = server_url() or "its embedded address"
    try:
        yield
    except httpx.HTTPStatusError as error:
        raise AvgtasksError(
            f"Prefect at {url} refused a request: {str(error)[:400]}. Check PREFECT_API_URL."
        ) from None
    except httpx.HTTPError as error:
        raise UnavailableError(
            f"Prefect does not answer at {url} ({error}). Start it, or fix PREFECT_API_URL."
        ) from None


@contextmanager
def prefect_for_flows() -> Iterator[None]:
    """Wait for the configured server, or else the embedded one, and have the flows use it."""
    if url := server_url():
        with prefect_server("The flow") as client:
            client.hello()
        with prefect_explained(), watched(url):
            yield
        return
    with status("Starting Prefect"):
        embedded_server().wait_until_ready()
    with temporary_settings({PREFECT_API_URL: embedded_server().url}), prefect_explained():
        yield

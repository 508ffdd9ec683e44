"""Finding Prefect's server, and explaining its failures."""

import atexit
import functools
import select
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.settings import PREFECT_API_URL, get_current_settings, temporary_settings

from avgtasks.errors import AvgtasksError, InputError, UnavailableError
from avgtasks.orchestration.outages import watched
from avgtasks.storage.locks import lock_file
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


_START_SECONDS, _STOP_SECONDS = 300, 30
_PROGRAM = Path(__file__).with_name("embedded_server.py")


class EmbeddedServer:
    """A server that starts at once, beside other work, and lasts as long as this process."""

    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._is_ready = False
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
            arguments = str(listener.fileno()), lock_file("embedded-prefect")
            self._process = subprocess.Popen(
                [sys.executable, "-P", _PROGRAM, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                pass_fds=[listener.fileno()],
                # If Ctrl-C ended it too, the flow would wait for minutes to tell it so.
                start_new_session=True,
            )
        # Exit handlers run last to first, so Prefect's own still find the server.
        atexit.register(self._stop)

    def wait_until_ready(self) -> None:
        output = self._process.stdout
        assert output
        while not self._is_ready:
            has_spoken = select.select([output], [], [], _START_SECONDS)[0]
            if not (has_spoken and (line := output.readline())):
                raise self._failure("has ended" if has_spoken else f"took over {_START_SECONDS} s")
            self._is_ready = line == b"ready\n"

    def _failure(self, what: str) -> UnavailableError:
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        cause = next((f" ({line[:400]})" for line in reversed(lines) if "Error" in line), "")
        return UnavailableError(
            f"The embedded Prefect server {what} while starting{cause}. Its database is in "
            "PREFECT_HOME: name another folder there, or a server in PREFECT_API_URL."
        )

    def _stop(self) -> None:
        try:
            self._process.communicate(timeout=_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
        self._log.close()


embedded_server = functools.cache(EmbeddedServer)


def is_embedded(url: str | None) -> bool:
    return bool(embedded_server.cache_info().currsize) and url == embedded_server().url

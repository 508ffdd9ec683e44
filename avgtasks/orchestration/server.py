"""Reach Prefect's server, or start an embedded one for a command that has no other.

Prefect can start a server itself, but it imports the whole server twice while the caller waits,
and a command that is killed leaves that server running.
"""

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
from avgtasks.orchestration.prefect_private import SERVER_APP_FACTORY
from avgtasks.storage.locks import lock_file
from avgtasks.utils.progress import status, waiting_for

# The first start creates the database, which takes minutes on a small, busy machine.
_START_SECONDS = 300
_STOP_SECONDS = 30
_QUOTED_CHARACTERS = 400
_SERVER_PROGRAM = Path(__file__).with_name("embedded_server.py")


def server_url() -> str | None:
    """Return the address of the user's server, or None if there is only the embedded one."""
    url = get_current_settings().api.url
    is_embedded_started = embedded_server.cache_info().currsize > 0
    if is_embedded_started and url == embedded_server().url:
        return None
    return url


def require_server(needed_by: str) -> str:
    """Return the address of the user's server, or raise and say that `needed_by` needs one."""
    if not (url := server_url()):
        raise InputError(
            f"{needed_by} needs a Prefect server. Start one with `prefect server start`, and set "
            "PREFECT_API_URL, for example to http://127.0.0.1:4200/api."
        )
    return url


@contextmanager
def server_client(needed_by: str) -> Iterator[SyncPrefectClient]:
    """Yield a client of the user's server. Its failures become errors with a remedy."""
    require_server(needed_by)
    with _translating_errors(), waiting_for_prefect(), get_client(sync_client=True) as client:
        yield client


@contextmanager
def waiting_for_prefect() -> Iterator[None]:
    """Tell the user if the requests in a block take long, as they do while the server is down."""
    with waiting_for(f"Prefect to answer at {_address_for_messages()}"):
        yield


def retry_seconds() -> int:
    """Return for how long Prefect's client retries a request to a server that has gone.

    It pauses for 2 seconds before the first retry, and twice as long before each further one.
    """
    retries = get_current_settings().client.max_retries
    return sum(2**retry for retry in range(1, retries + 1))


@contextmanager
def prefect_for_flows() -> Iterator[None]:
    """Wait for the user's server, or else the embedded one, and have a block's flows use it."""
    if server_url():
        with server_client("The flow") as client:
            client.hello()
        with _translating_errors():
            yield
        return
    with status("Starting Prefect"):
        embedded_server().wait_until_ready()
    with temporary_settings({PREFECT_API_URL: embedded_server().url}), _translating_errors():
        yield


def _address_for_messages() -> str:
    return server_url() or "its embedded address"


@contextmanager
def _translating_errors() -> Iterator[None]:
    """Turn the failures of Prefect's client into our own errors."""
    address = _address_for_messages()
    try:
        yield
    except httpx.HTTPStatusError as error:
        refusal = str(error)[:_QUOTED_CHARACTERS]
        raise AvgtasksError(
            f"Prefect at {address} refused a request: {refusal}. Check PREFECT_API_URL."
        ) from None
    except httpx.HTTPError as error:
        raise UnavailableError(
            f"Prefect does not answer at {address} ({error}). Start it, or fix PREFECT_API_URL."
        ) from None


class EmbeddedServer:
    """A Prefect server in a child process. It starts in the background, and ends when we do."""

    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._is_ready = False
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
            arguments = SERVER_APP_FACTORY, str(listener.fileno()), lock_file("embedded-prefect")
            self._process = subprocess.Popen(
                # Without -P, the modules beside the program would hide libraries such as dask.
                [sys.executable, "-P", _SERVER_PROGRAM, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                pass_fds=[listener.fileno()],
                # If Ctrl-C ended the server too, the flow would try for minutes to report its end.
                start_new_session=True,
            )
        # Exit handlers run last to first, so Prefect's own still find the server.
        atexit.register(self._stop)

    def wait_until_ready(self) -> None:
        """Wait until the server takes requests. Raise if it ends or takes too long."""
        output = self._process.stdout
        assert output
        while not self._is_ready:
            readable, _, _ = select.select([output], [], [], _START_SECONDS)
            if not readable:
                raise self._start_error(f"took over {_START_SECONDS} s")
            if not (line := output.readline()):
                raise self._start_error("has ended")
            self._is_ready = line == b"ready\n"

    def _start_error(self, what_happened: str) -> UnavailableError:
        """Return the error for a failed start, which quotes the last error in the server's log."""
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        errors = [line for line in lines if "Error" in line]
        cause = f" ({errors[-1][:_QUOTED_CHARACTERS]})" if errors else ""
        return UnavailableError(
            f"The embedded Prefect server {what_happened} while starting{cause}. Its database is "
            "in PREFECT_HOME: name another folder there, or a server in PREFECT_API_URL."
        )

    def _stop(self) -> None:
        try:
            self._process.communicate(timeout=_STOP_SECONDS)  # closing its input tells it to end
        except subprocess.TimeoutExpired:
            self._process.kill()
        self._log.close()


@functools.cache
def embedded_server() -> EmbeddedServer:
    """Return this process's embedded server. The first call starts it, and does not wait."""
    return EmbeddedServer()
